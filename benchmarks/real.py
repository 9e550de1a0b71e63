"""`hedge` beside its peers on real tables: classes, numbers, claim counts, prediction intervals and stability."""

import argparse
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn import metrics
from threadpoolctl import threadpool_limits

from benchmarks.contenders import encode_inputs, get_contender, run_trial
from benchmarks.tables import make_loans, make_waveform
from fuzzy_core import HedgeRuleClassifier, HedgeRuleRegressor

MEDIUM = ["adult", "bank_marketing", "census_kdd", "diabetes130", "electricity", "hotel_bookings", "rain_australia"]
BINARY = [*MEDIUM, "lending_club", "online_shoppers", "skin", "taiwan_credit", "telco_churn"]
MULTICLASS = ["connect4", "covertype_sample", "letter", "shuttle"]
REGRESSION = ["abalone", "ames", "bike_sharing", "california_housing", "diamonds", "insurance_charges", "king_county"]
LARGE = ["covertype", "covid_mexico", "grocery_discount", "nba_shots"]
CREDIT = ["taiwan_credit", "lending_club", "give_me_some_credit"]
EXPOSURES = {"belgian_motor_claims": "expo", "french_motor_claims": "Exposure"}
MIN_JACCARD = 0.7  # At which two rules count as one.
Figures = dict[str, float]


def split_table(directory: Path, name: str, validation: bool = False) -> tuple[pa.Table, pa.Table]:
    """Hold out a quarter of a seeded shuffle. With `validation`, discard it and hold out a quarter of the rest."""
    table = pq.read_table(next(directory.glob(f"*/{name}.parquet")))
    is_test = np.random.default_rng(0).permutation(len(table)) % 4 == 0
    if validation:
        table = table.filter(~is_test)
        is_test = np.random.default_rng(1).permutation(len(table)) % 4 == 0
    return table.filter(~is_test), table.filter(is_test)


def run_regression_trial(name: str, train: pa.Table, test: pa.Table) -> Figures:
    peer = get_contender(name)
    X_train, X_test = encode_inputs(train, test, peer.encoding, "target")
    model, started = peer.make(), time.process_time()
    model.fit(X_train, train["target"].to_numpy())
    seconds = time.process_time() - started
    r2 = metrics.r2_score(test["target"], model.predict(X_test))
    return {"R2": r2, "lines": getattr(model, "n_lines_", np.nan), "seconds": seconds}


def measure_claims(train: pa.Table, test: pa.Table, exposure: str) -> Figures:
    """Return the test deviances of the default model, of LightGBM, and of a GLM with ten bands a column."""
    from lightgbm import LGBMRegressor
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.linear_model import PoissonRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder

    counts, years = (train[name].to_numpy() for name in ("target", exposure))
    tables = train.drop([exposure]), test.drop([exposure])
    X_train, X_test = encode_inputs(*tables, "raw", "target")
    ours = HedgeRuleRegressor(loss="poisson").fit(X_train, counts, exposure=years)
    rates = {"constant": np.full(len(test), counts.sum() / years.sum()), "hedge": ours.predict(X_test)}
    X_train, X_test = encode_inputs(*tables, "categories", "target")
    boosting = LGBMRegressor(objective="poisson", n_jobs=1, verbose=-1)
    rates["LightGBM"] = boosting.fit(X_train, counts / years, sample_weight=years).predict(X_test)
    bands = make_column_transformer(
        (KBinsDiscretizer(10, random_state=0), make_column_selector(dtype_include="number")),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    )
    glm = make_pipeline(bands, PoissonRegressor(alpha=1e-6, solver="newton-cholesky"))
    rates["GLM"] = glm.fit(X_train, counts / years, poissonregressor__sample_weight=years).predict(X_test)
    deviances = {
        k: metrics.mean_poisson_deviance(test["target"], r * test[exposure].to_numpy()) for k, r in rates.items()
    }
    share = (deviances["constant"] - deviances["hedge"]) / (deviances["constant"] - deviances["LightGBM"])
    return deviances | {"% of LightGBM's fall": 100 * share, "lines": ours.n_lines_}


def measure_coverage(train: pa.Table, test: pa.Table) -> Figures:
    X_train, X_test = encode_inputs(train, test, "raw", "target")
    y_train, y_test = train["target"].to_numpy(), test["target"].to_numpy()
    lower, upper = HedgeRuleRegressor(conformal_level=0.9).fit(X_train, y_train).predict_interval(X_test).T
    quantiles = HedgeRuleRegressor(loss="quantile", quantile=0.9).fit(X_train, y_train).predict(X_test)
    return {
        "% in the interval": 100 * np.mean((lower <= y_test) & (y_test <= upper)),
        "% under the quantile": 100 * np.mean(y_test <= quantiles),
    }


def measure_stability(train: pa.Table) -> Figures:
    """Count the rules that recur after a refit on 90% of the rows with another seed."""
    X, y = train.drop(["class"]), np.array(train["class"].to_pylist())
    first = HedgeRuleClassifier().fit(X, y)
    outcomes, cases = first.rules_table()["then"].to_numpy(), first.rule_firing(X).T >= 0.5
    figures: Figures = {"rules": len(outcomes)}
    is_kept = np.random.default_rng(1).random(len(y)) < 0.9
    with tempfile.TemporaryDirectory() as directory:
        first.save(f"{directory}/model.json")
        for name, start in (("recur", None), ("recur with start_from", directory)):
            second = HedgeRuleClassifier(random_state=1, start_from=start).fit(X.filter(is_kept), y[is_kept])
            other_cases = (second.rule_firing(X) >= 0.5).astype(np.float32)
            shared = cases @ other_cases
            jaccard = shared / np.maximum(cases.sum(axis=1)[:, None] + other_cases.sum(axis=0) - shared, 1)
            is_same_outcome = outcomes[:, None] == second.rules_table()["then"].to_numpy()
            figures[name] = ((jaccard >= MIN_JACCARD) & is_same_outcome).any(axis=1).sum()
    return figures


def compare_models(
    options: argparse.Namespace, tables: list[str], models: list[str], run: Callable[..., Figures]
) -> pd.DataFrame:
    rows = {}
    for table in tables:
        print(table, file=sys.stderr)
        parts = split_table(options.real, table, options.validation)
        rows |= {(model, table): run(model, *parts) for model in options.models or models}
    return pd.DataFrame(rows).T.dropna(axis=1, how="all").rename_axis(["model", "table"])


def summarize_models(figures: pd.DataFrame) -> pd.DataFrame:
    """Return each model's means, with times as geometric means."""
    means = figures.groupby("model", sort=False).mean()
    return means.assign(seconds=np.exp(np.log(figures["seconds"]).groupby("model").mean()))


def print_table(title: str, figures: pd.DataFrame | pd.Series) -> None:
    print(f"\n{title}\n\n{figures.round(4).to_string()}", flush=True)


def main() -> None:
    comparisons: dict[str, tuple[list[str], list[str], Callable[..., Figures]]] = {
        "two": (BINARY, ["hedge:generations=0", "hedge", "hedge:max_lines=45", "lightgbm"], run_trial),
        "many": (MULTICLASS, ["hedge", "lightgbm"], run_trial),
        "numbers": (REGRESSION, ["hedge_regressor", "lightgbm-numbers"], run_regression_trial),
        "large": (LARGE, ["hedge", "hedge:max_lines=1000", "lightgbm"], run_trial),
        "credit": (CREDIT, ["hedge:max_lines=60,max_conditions=1", "optbinning"], run_trial),
    }
    suites = [*comparisons, "claims", "coverage", "stability"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", type=Path, help="a directory whose subdirectories hold NAME.parquet")
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites)
    parser.add_argument("--models", nargs="+", help="peers, or learners with settings: hedge:effort=8")
    parser.add_argument("--validation", action="store_true", help="score on validation rows, for tuning")
    options = parser.parse_args()
    logging.getLogger("hedgerules").setLevel(logging.ERROR)
    for table in (make_loans(9000), make_waveform(9000)):  # Loads the kernels, and the peer's library.
        for model in ("hedge:search_rows=1000", "lightgbm"):
            run_trial(model, table, table)
    table = table.rename_columns([*table.column_names[:-1], "target"])
    run_regression_trial("hedge_regressor", table, table)
    for suite in options.suites:
        if suite in comparisons:
            figures = compare_models(options, *comparisons[suite])
            print_table(suite, figures)
            print_table("means", summarize_models(figures))
            losses = figures["log-loss"].unstack("model") if "log-loss" in figures else pd.DataFrame()
            if suite == "two" and {"hedge", "hedge:generations=0"} <= set(losses):
                falls = 100 * (1 - losses["hedge"] / losses["hedge:generations=0"]).loc[MEDIUM]
                print_table("% fall in log-loss from the search", pd.concat([falls, pd.Series({"mean": falls.mean()})]))
            if suite == "large" and "lightgbm" in losses:
                shares = {
                    name: split_table(options.real, name, options.validation)[1]["class"]
                    .to_pandas()
                    .value_counts(normalize=True)
                    for name in LARGE
                }
                entropies = pd.Series({name: -(share * np.log(share)).sum() for name, share in shares.items()})
                falls = losses.rsub(entropies, axis=0)
                print_table("% of LightGBM's fall in log-loss", 100 * falls.div(falls["lightgbm"], axis=0))
            continue
        tables = {"claims": EXPOSURES, "coverage": REGRESSION, "stability": BINARY}[suite]
        parts = {name: split_table(options.real, name, options.validation) for name in tables}
        if suite == "claims":
            rows = {name: measure_claims(*parts[name], exposure) for name, exposure in EXPOSURES.items()}
        elif suite == "coverage":
            rows = {name: measure_coverage(*both) for name, both in parts.items() if sum(map(len, both)) > 10_000}
        else:
            rows = {name: measure_stability(train) for name, (train, _) in parts.items()}
        print_table(suite, pd.DataFrame(rows).T)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
