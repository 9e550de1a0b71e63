"""Write the tutorial's files into the working directory: invented loans, as a European spreadsheet exports them."""

import csv
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.tables import make_loans

EUROPEAN_SEPARATORS = str.maketrans(",.", ".,")


def format_euros(amount: float) -> str:
    return f"{amount:,.2f} €".translate(EUROPEAN_SEPARATORS)


def format_loan(loan: dict[str, Any], rng: np.random.Generator, start_date: date, day_count: int) -> dict[str, object]:
    has_outcome = rng.random() > 0.01
    return {
        "customer": loan["customer_id"],
        "applied": f"{start_date + timedelta(int(rng.integers(day_count))):%d.%m.%Y}",
        "age": loan["age"],
        "income": rng.choice(["n/a", "?", ""]) if loan["income"] is None else format_euros(loan["income"]),
        "amount": format_euros(loan["amount"]),
        "months": loan["months"],
        "arrears": loan["arrears"],
        "card usage": f"{loan['card_usage']:.0%}",
        "housing": rng.choice([loan["housing"], loan["housing"].title(), loan["housing"] + " "], p=[0.9, 0.05, 0.05]),
        "purpose": loan["purpose"],
        "currency": "EUR",
        "status": loan["class"] if has_outcome else "",
        "reminders": rng.integers(3, 9) if loan["class"] == "default" else rng.integers(0, 2),
    }


def make_drifted_month(month: int, rng: np.random.Generator) -> list[dict[str, object]]:
    """Generate a month with two kinds of drift: fewer small amounts, and more defaults among study loans."""
    rows = []
    for loan in make_loans(7_000, seed=month, first=10_000 * month).to_pylist():
        if loan["purpose"] == "study" and rng.random() < 0.3:
            loan["class"] = "default"
        if loan["amount"] > 6_000 or rng.random() < 0.2:
            branch = rng.choice(["north", "south", "online"])
            rows.append(format_loan(loan, rng, date(2024, month, 1), 30) | {"branch": branch})
    return rows


def write_csv(name: str, rows: list[dict[str, object]], excluded_columns: tuple[str, ...] = ()) -> None:
    column_names = [column for column in rows[0] if column not in excluded_columns]
    with Path(name).open("w", encoding="cp1252", newline="") as file:
        file.write("Loan book, all branches\r\n\r\n")
        writer = csv.DictWriter(file, column_names, delimiter=";", extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    print(f"Wrote {len(rows):,} rows to {name}.")


def main() -> None:
    rng = np.random.default_rng(0)
    rows = [format_loan(loan, rng, date(2022, 1, 1), 730) for loan in make_loans(5_200).to_pylist()]
    write_csv("loans.csv", rows[:5_000])
    write_csv("applications.csv", rows[5_000:], excluded_columns=("status", "reminders"))
    write_csv("june.csv", make_drifted_month(6, rng), excluded_columns=("reminders",))
    write_csv("july.csv", make_drifted_month(7, rng), excluded_columns=("status", "reminders"))


if __name__ == "__main__":
    main()
