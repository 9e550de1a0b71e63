import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def credit():
    """Generate a shared frame with numbers, nulls, a category, a date and an identifier. Copy before modifying."""
    rng, row_count = np.random.default_rng(0), 240
    debt, days = rng.uniform(0, 100, row_count).round(1), rng.integers(0, 1000, row_count)
    purpose = rng.choice(["car", "tv", "boat"], row_count)
    risk = debt + 45 * (purpose == "boat") + days / 12 + rng.normal(0, 8, row_count)
    return pd.DataFrame(
        {
            "id": [f"C{row:04}" for row in range(row_count)],
            "debt": debt,
            "income": np.where(rng.random(row_count) < 0.1, np.nan, rng.integers(10, 90, row_count)),
            "opened": (np.datetime64("2020-01-01") + days).astype(str),
            "purpose": purpose,
            "status": np.where(risk > 110, "bad", "good"),
        }
    )


@pytest.fixture
def quick(credit, tmp_path):
    """Write credit.csv, and return the overrides for a short, untracked run that writes to out/."""
    credit.to_csv(tmp_path / "credit.csv", index=False)
    search_overrides = ["learner.generations=3", "learner.population=6"]
    return [
        "data.path=credit.csv",
        "output=out",
        "tracking=none",
        "validation=none",
        "engine=local",
        "report=false",
        *search_overrides,
    ]
