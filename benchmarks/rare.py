"""Whether more rows give a better model: how near `hedge` comes to the true risk of generated card payments."""

import argparse
import logging
import time

import numpy as np
import pyarrow as pa
from scipy.special import expit
from sklearn.metrics import log_loss

from fuzzy_core import HedgeRuleClassifier


def make_payments(rows: int, seed: int) -> tuple[pa.Table, np.ndarray, np.ndarray]:
    """Generate features, fraud labels and true probabilities. The riskiest segments are the rarest."""
    rng = np.random.default_rng([seed, rows])

    def draw_zipf(levels: int, exponent: float) -> np.ndarray:
        weights = 1 / np.arange(1, levels + 1) ** exponent
        return rng.choice(levels, rows, p=weights / weights.sum())

    shop, online, cash, phone = range(4)
    channel = rng.choice([shop, online, cash, phone], rows, p=[0.55, 0.35, 0.08, 0.02])
    codes = {
        "channel": channel,
        "country": draw_zipf(30, 2.2),
        "merchant": draw_zipf(2000, 0.8),
        "trade": draw_zipf(60, 0.7),
    }
    x: dict[str, np.ndarray] = {f"v{index}": rng.standard_normal(rows, np.float32) for index in range(1, 11)}
    x["amount"] = np.exp(3.6 + 1.4 * rng.standard_normal(rows)).round(2)
    x["distance"] = np.exp(3 + 1.8 * rng.standard_normal(rows)).round(1)
    x["hour"] = np.floor(14 + 4.5 * rng.standard_normal(rows)) % 24
    x["attempts"] = rng.geometric(0.8, rows)
    x["card_age"] = np.floor(rng.exponential(700, rows))
    x["past_visits"] = rng.negative_binomial(1, 0.25, rows)
    no_device = rng.random(rows) < 0.1

    def compute_ramp(name: str, low: float, high: float) -> np.ndarray:
        return np.interp(x[name], (low, high), (0, 1))

    web, foreign, night = channel == online, codes["country"] > 0, x["hour"] <= 4
    effects = [
        (1.2, compute_ramp("amount", 150, 600)),
        (5.5, compute_ramp("amount", 4000, 6000)),
        (1.6, compute_ramp("attempts", 1, 4)),
        (1.5, 1 - compute_ramp("card_age", 10, 60)),
        (-1.0, compute_ramp("past_visits", 2, 8)),
        (1.0, web & night),
        (1.1, web & no_device),
        (5.0, (channel == phone) & night & foreign),
        (1.3, np.isin(codes["country"], (7, 11, 19, 23))),
        (5.0, np.isin(codes["merchant"], (311, 642, 1207, 1530, 1888))),
        (2.0, foreign * compute_ramp("distance", 400, 1500)),
        (4.5, web * (x["attempts"] > 1) * (1 - compute_ramp("amount", 1, 2))),
        (4.0, compute_ramp("v3", 2.2, 2.6) * (1 - compute_ramp("v8", -1.6, -1.2))),
        (3.0, np.isin(codes["trade"], (17, 41)) * (1 - compute_ramp("card_age", 100, 200))),
    ]
    risk = expit(sum(size * degree for size, degree in effects) - 5.9)
    texts = {
        name: pa.array([f"{name} {n}" for n in range(indices.max() + 1)]).take(indices)
        for name, indices in codes.items()
    }
    table = pa.table({**x, **texts, "device_score": pa.array(rng.random(rows).round(3), mask=no_device)})
    return table, rng.random(rows) < risk, risk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 500_000, 5_000_000])
    options = parser.parse_args()
    logging.getLogger("hedgerules").setLevel(logging.ERROR)
    X_test, y_test, risk = make_payments(2_000_000, seed=1)
    null, best = log_loss(y_test, np.full(len(y_test), y_test.mean())), log_loss(y_test, risk)
    print("| Rows | % of the true model's fall in log-loss | Rules | Fit, s |\n|--:|--:|--:|--:|")
    for rows in options.rows:
        table, fraud, _ = make_payments(rows, seed=0)
        started = time.process_time()
        model = HedgeRuleClassifier().fit(table, fraud)
        seconds = time.process_time() - started
        share = (null - log_loss(y_test, model.predict_proba(X_test))) / (null - best)
        print(f"| {rows:,} | {100 * share:.1f} | {model.n_rules_} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
