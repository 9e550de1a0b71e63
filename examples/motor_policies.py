"""Write the pricing tutorial's files into the working directory: two years of invented motor policies."""

import numpy as np
import pandas as pd

POLICY_COUNT = 40_000
AREA_RELATIVITIES = {"rural": 0.75, "town": 1.0, "city": 1.4}
MEAN_CLAIM_COST = 1_800


def make_policies(policy_count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Generate policies with Poisson claim counts and gamma claim costs, and a tariff that ignores young drivers."""
    age = np.minimum(18 + rng.gamma(2.5, 11, policy_count), 90).astype(int)
    power = 5 * np.rint(rng.lognormal(4.4, 0.35, policy_count) / 5).astype(int)
    area = rng.choice(list(AREA_RELATIVITIES), policy_count, p=[0.3, 0.45, 0.25])
    use = rng.choice(["private", "business"], policy_count, p=[0.85, 0.15])
    years = np.minimum(rng.uniform(0.05, 2, policy_count), 1).round(2)
    tariff_frequency = 0.1 * pd.Series(area).map(AREA_RELATIVITIES).to_numpy() * np.where(use == "business", 1.5, 1)
    claims = rng.poisson(years * tariff_frequency * (1 + 3 * np.exp((18 - age) / 6)) * (power / 80) ** 0.5)
    return pd.DataFrame(
        {
            "age": age,
            "power": power,
            "area": area,
            "use": use,
            "fuel": rng.choice(["petrol", "diesel", "electric"], policy_count),  # Has no effect.
            "years": years,
            "tariff": (1.2 * tariff_frequency * MEAN_CLAIM_COST).round(2),
            "claims": claims,
            "cost": rng.gamma(2 * claims, MEAN_CLAIM_COST / 2).round(2),
        }
    )


def main() -> None:
    rng = np.random.default_rng(0)
    for name in ("policies.csv", "next-year.csv"):
        make_policies(POLICY_COUNT, rng).to_csv(name, index=False)
        print(f"Wrote {POLICY_COUNT:,} rows to {name}.")


if __name__ == "__main__":
    main()
