"""Our learners and their peers behind one interface. The peers come with `pip install ".[peers]"`."""

import time
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn import metrics
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from yaml import safe_load

from fuzzy_core import LEARNERS, estimator_class


class Peer(NamedTuple):
    make: Callable[[], Any]
    size: Callable[[Any], tuple[float, float]] = lambda model: (np.nan, np.nan)  # Rules and conditions.
    encoding: str = "one-hot"  # Or "codes" or "categories", whichever suits the peer.
    two_classes_only: bool = False


def _get_leaf_depths(node: Any, depth: int = 0) -> list[int]:
    if node.left is None:
        return [depth]
    return _get_leaf_depths(node.left, depth + 1) + _get_leaf_depths(node.right, depth + 1)


def _measure_ex_fuzzy(model: Any) -> tuple[float, float]:
    rules = model.rule_base_.get_rules()
    return len(rules), sum(int(np.count_nonzero(np.asarray(rule.antecedents) >= 0)) for rule in rules)


def _measure_figs(model: Any) -> tuple[float, float]:
    depths = [depth for tree in model.trees_ for depth in _get_leaf_depths(tree)]
    return len(depths), sum(depths)


def _measure_deep_ferl(model: Any) -> tuple[float, float]:
    _, _, names = model.node_activation_matrix(np.zeros((1, model.n_features_in_)))[:3]
    depths = np.asarray(model.node_depths(names))[model.leaf_mask(names)]
    return len(depths), depths.sum()


def _make_lazy_factory(module: str, name: str, **settings: Any) -> Callable[[], Any]:
    return lambda: getattr(import_module(module), name)(**settings)


class _OptimalScorecard:
    """optbinning's scorecard with its defaults: optimal bins for each column, and then logistic regression."""

    def __init__(self) -> None:
        import_module("optbinning")  # So that the import is not timed.

    def fit(self, X: pd.DataFrame, y: np.ndarray) -> None:
        optbinning = import_module("optbinning")
        binning = optbinning.BinningProcess(list(X), categorical_variables=list(X.select_dtypes("category")))
        self._scorecard = optbinning.Scorecard(binning, LogisticRegression(max_iter=1000)).fit(X, y)

    def predict(self, X: pd.DataFrame) -> np.ndarray:
        return self._scorecard.predict(X)

    def predict_proba(self, X: pd.DataFrame) -> np.ndarray:
        return self._scorecard.predict_proba(X)


PEERS = {
    "optbinning": Peer(_OptimalScorecard, encoding="categories"),
    "forest": Peer(lambda: RandomForestClassifier(random_state=0)),
    "logistic": Peer(lambda: make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))),
    "lightgbm": Peer(_make_lazy_factory("lightgbm", "LGBMClassifier", n_jobs=1, verbose=-1), encoding="categories"),
    "ex-fuzzy": Peer(
        _make_lazy_factory("ex_fuzzy", "FuzzyRulesClassifier", random_state=0),
        _measure_ex_fuzzy,
        "codes",
    ),
    "deep-ferl": Peer(_make_lazy_factory("ex_fuzzy", "DeepFERL", random_state=0), _measure_deep_ferl),
    "figs": Peer(_make_lazy_factory("imodels", "FIGSClassifier", random_state=0), _measure_figs),
    "rulefit": Peer(
        _make_lazy_factory("imodels", "RuleFitClassifier", random_state=0),
        lambda model: (len(model.rules_) + int(np.count_nonzero(model.coef[: model.n_features_])), model.complexity_),
        two_classes_only=True,
    ),
    "lightgbm-numbers": Peer(
        _make_lazy_factory("lightgbm", "LGBMRegressor", n_jobs=1, verbose=-1), encoding="categories"
    ),
    "figs-numbers": Peer(_make_lazy_factory("imodels", "FIGSRegressor", max_rules=20), _measure_figs, "common one-hot"),
    "ebm-numbers": Peer(
        _make_lazy_factory("interpret.glassbox", "ExplainableBoostingRegressor", n_jobs=1, outer_bags=1),
        encoding="categories",
    ),
}


def get_contender(name: str) -> Peer:
    """Look up a peer by name, or a learner with optional settings: `hedge` or `ifrg:shape=triangle,partition=k1`."""
    learner, _, settings_text = name.partition(":")
    if learner not in LEARNERS:
        return PEERS[name]
    settings = {key: safe_load(value) for key, value in (pair.split("=") for pair in settings_text.split(",") if pair)}
    return Peer(
        lambda: estimator_class(learner)(**settings), lambda model: (model.n_rules_, model.n_conditions_), "raw"
    )


def encode_inputs(train: pa.Table, test: pa.Table, encoding: str, target: str = "class") -> tuple[Any, Any]:
    """Return the features of `train` and `test`. For peers, drop the identifier and apply `encoding`."""
    if encoding == "raw":
        return train.drop([target]), test.drop([target])
    frame = pa.concat_tables([train, test]).to_pandas().drop(columns=[target, "customer_id"], errors="ignore")
    frame = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
    if encoding == "categories":
        return frame[: len(train)], frame[len(train) :]
    if encoding == "codes":
        frame = frame.apply(lambda cells: cells.cat.codes if cells.dtype == "category" else cells)
    if encoding == "common one-hot":  # Keep each column's 40 most frequent categories, and impute medians.
        rare = {name: cells.value_counts().index[40:] for name, cells in frame.select_dtypes("category").items()}
        frame = frame.assign(**{name: frame[name].cat.remove_categories(levels) for name, levels in rare.items()})
        frame = frame.fillna(frame[: len(train)].median(numeric_only=True))
    array = pd.get_dummies(frame).to_numpy(float)
    return array[: len(train)], array[len(train) :]


def run_trial(name: str, train: pa.Table, test: pa.Table) -> dict[str, float]:
    """Fit on one core and score on the test rows. "seconds" is the CPU time of the fit."""
    peer = get_contender(name)
    classes, labels = np.unique(np.array(train["class"].to_pylist()), return_inverse=True)
    if peer.two_classes_only and len(classes) > 2:
        return {}
    y_test, (X_train, X_test) = np.array(test["class"].to_pylist()), encode_inputs(train, test, peer.encoding)
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        model, started = peer.make(), time.process_time()
        model.fit(X_train, labels)
        seconds = time.process_time() - started
        predictions, probabilities = classes[np.asarray(model.predict(X_test), int)], model.predict_proba(X_test)
        true_class_probabilities = (probabilities * (y_test[:, None] == classes)).sum(axis=1)
        return {
            "accuracy": 100 * metrics.accuracy_score(y_test, predictions),
            "balanced": 100 * metrics.balanced_accuracy_score(y_test, predictions),
            "log-loss": -np.log(np.maximum(true_class_probabilities, 1e-15)).mean(),
            "AUC": metrics.roc_auc_score(y_test == classes[1], probabilities[:, 1]) if len(classes) == 2 else np.nan,
            **dict(zip(("rules", "conditions"), peer.size(model), strict=True)),
            "lines": getattr(model, "n_lines_", np.nan),
            "seconds": seconds,
        }
