"""The estimators, called from Python."""

from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pyarrow as pa
from sklearn.tree import DecisionTreeClassifier, export_text

from benchmarks.interfaces.bench import Bench, ResultRows, Timing, time_best, time_once
from fuzzy_core import load
from fuzzy_core.estimators.classifier import RuleClassifier

EXPLAINED_ROWS = 10


def time_learners(bench: Bench) -> ResultRows:
    """Fit is beside default LightGBM; predict, on every row, beside a scikit-learn tree of 64 leaves that is handed
    ready numbers; explain, of 10 rows as text, beside LightGBM's SHAP values."""
    for name, table in bench.tables.items():
        rows = table.drop_columns("class")
        peers = _time_peers(table)
        for learner in bench.learners:
            estimator, fit = bench.fit_learner(learner, name)
            ours = (
                fit,
                time_best(partial(estimator.predict, rows)),
                time_best(partial(_explain_as_text, estimator, rows)),
            )
            timings = dict(zip(("Fit", "Predict", "Explain"), map(Timing, ours, peers, strict=True), strict=True))
            yield {"Table": name, "Learner": learner, "Rules": f"{estimator.n_rules_:,}"}, timings


def time_exports(bench: Bench) -> ResultRows:
    """Text and SQL are beside scikit-learn's `export_text`, and saving and loading beside LightGBM's text file, each
    for one tree with as many leaves as the model has conditions."""
    path = bench.directory / "exported"
    for name in bench.select_tables("many-class"):
        X, labels = _encode_table(bench.tables[name])
        for learner in (learner for learner in bench.learners if learner != "neighborhood"):  # It has no SQL form.
            estimator = bench.fit_learner(learner, name)[0]
            leaves = max(estimator.n_conditions_, 2)
            text = time_best(partial(export_text, _fit_tree(X, labels, leaves), max_depth=leaves))
            settings = {"num_leaves": min(leaves, 2**17), "min_data_in_leaf": 1, "verbose": -1}
            booster = lightgbm.train(settings, lightgbm.Dataset(X, labels), num_boost_round=1)
            yield (
                {"Table": name, "Learner": learner, "Conditions": f"{estimator.n_conditions_:,}"},
                {
                    "Text": Timing(time_best(estimator.rules_text), text),
                    "SQL": Timing(time_best(partial(estimator.rules_sql, "cases")), text),
                    "Save and load": _time_save_and_load(estimator, booster, path),
                },
            )


def _time_save_and_load(estimator: RuleClassifier, booster: lightgbm.Booster, path: Path) -> Timing:
    ours = time_best(partial(estimator.save, path)) + time_best(partial(load, path))
    theirs = time_best(partial(booster.save_model, path)) + time_best(partial(lightgbm.Booster, model_file=path))
    return Timing(ours, theirs)


def _explain_as_text(estimator: RuleClassifier, rows: pa.Table) -> str:
    return str(estimator.explain(rows[:EXPLAINED_ROWS]))


def _time_peers(table: pa.Table) -> tuple[float, float, float]:
    X, labels = _encode_table(table)
    categorical_indices = [
        index for index, field in enumerate(_select_features(table).schema) if pa.types.is_string(field.type)
    ]
    boosted = lightgbm.LGBMClassifier(verbose=-1)
    return (
        time_once(partial(boosted.fit, X, labels, categorical_feature=categorical_indices)),
        time_best(partial(_fit_tree(X, labels, 64).predict, X)),
        time_best(partial(boosted.booster_.predict, X[:EXPLAINED_ROWS], pred_contrib=True)),
    )


def _fit_tree(X: np.ndarray, labels: np.ndarray, leaves: int) -> DecisionTreeClassifier:
    """Fit a tree with random splits, which is fast. Only its size matters."""
    return DecisionTreeClassifier(splitter="random", max_leaf_nodes=leaves, random_state=0).fit(X, labels)


def _select_features(table: pa.Table) -> pa.Table:
    """Drop the target, and the identifier, which the peers would treat as a category."""
    return table.select([name for name in table.column_names if name not in ("class", "customer_id")])


def _encode_table(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    def encode_column(column: pa.ChunkedArray) -> np.ndarray:
        cells = column.combine_chunks()
        return (cells.dictionary_encode().indices if pa.types.is_string(cells.type) else cells).to_numpy(False)

    return np.column_stack([encode_column(column) for column in _select_features(table).columns]), encode_column(
        table["class"]
    )
