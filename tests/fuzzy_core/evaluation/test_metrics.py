import numpy as np
import pytest
from sklearn import metrics

from fuzzy_core.dataset.source import ColumnRoles
from fuzzy_core.errors import InputError
from fuzzy_core.evaluation.metrics import compute_metrics, pool_fold_metrics
from tests.samples import make_fast_estimator, make_mixed_table, split_into_shards

TRAIN, TEST = make_mixed_table(400, 0, classes=2), make_mixed_table(900, 1, classes=2)


@pytest.fixture(scope="module")
def fitted():
    return make_fast_estimator("hedge").fit(TRAIN.drop(["class"]), TRAIN["class"])


def test_metrics_match_sklearn(fitted):
    X, y, weights = TEST.drop(["class"]), TEST["class"].to_numpy(), np.arange(900) % 3 + 1
    actual = compute_metrics(
        fitted.model_, split_into_shards(TEST.append_column("w", [weights]), 0, 500), ColumnRoles("class", "w")
    ).to_dict()
    predicted, probabilities = fitted.predict(X), fitted.predict_proba(X)
    expected = {
        "accuracy": metrics.accuracy_score(y, predicted, sample_weight=weights),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted, sample_weight=weights),
        "log_loss": metrics.log_loss(y, probabilities, sample_weight=weights),
        "auc": metrics.roc_auc_score(y, probabilities[:, 1], sample_weight=weights),
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_metrics_unknown_class_is_incorrect(fitted):
    assert (
        compute_metrics(
            fitted.model_, split_into_shards(make_mixed_table(300, 2, classes=4)), ColumnRoles("class")
        ).to_dict()["accuracy"]
        <= 0.5
    )
    with pytest.raises(InputError, match="None of the classes"):
        compute_metrics(fitted.model_, split_into_shards(TEST), ColumnRoles("colour"))


def test_metrics_match_classes_across_types():
    table = make_mixed_table(classes=2)
    X, y = table.drop(["class"]), table["class"].to_numpy() == "a"
    estimator = make_fast_estimator("rough_tree").fit(X, y)
    assert estimator.assess(X, y.astype(str)).to_dict() == estimator.assess(X, y).to_dict()
    assert estimator.assess(X, y.astype(int)).to_dict() == estimator.assess(X, y).to_dict()


@pytest.mark.parametrize(("learner", "target"), [("hedge", "class"), ("hedge_regressor", "size")])
def test_pool_fold_metrics_matches_whole_table(learner, target):
    model = make_fast_estimator(learner).fit(TRAIN.drop([target]), TRAIN[target]).model_
    whole, *folds = (
        compute_metrics(model, split_into_shards(table), ColumnRoles(target))
        for table in (TEST, TEST[:200], TEST[200:])
    )
    pooled = pool_fold_metrics(model, [(model, fold) for fold in folds])
    assert pooled.row_count == 900 and pooled.summarize(0) == whole.summarize(0)
    assert len(whole.rule_cases) == len(whole.rule_means) == model.n_rules > len(pooled.rule_cases) == 0
