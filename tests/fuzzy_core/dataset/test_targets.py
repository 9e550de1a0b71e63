import numpy as np
import pyarrow as pa
import pytest

from fuzzy_core.dataset.dataset import prepare_dataset
from fuzzy_core.dataset.source import ColumnRoles
from fuzzy_core.errors import InputError
from tests.samples import get_single_shard, make_dataset, split_into_shards

ROWS = 3_000
RNG = np.random.default_rng(0)
YEARS = RNG.uniform(0.1, 1, ROWS)
COST = np.where(RNG.random(ROWS) < 0.8, 0, RNG.lognormal(size=ROWS))
ROLES = ColumnRoles("cost", exposure="years", is_regression=True)


def prepare_regression(*cuts, **changed):
    columns = {"row": np.arange(ROWS) + 0.5, "years": YEARS, "cost": COST} | changed
    return prepare_dataset(split_into_shards(pa.table(columns), *cuts), ROLES, None, 0)


def test_sample_rows_keeps_targets_and_exposure():
    data = prepare_regression(cost=pa.array(COST, mask=np.arange(ROWS) < 5))
    assert (data.row_count, data.summary.unlabelled, [column.name for column in data.features]) == (
        ROWS - 5,
        5,
        ["row"],
    )
    assert (data.target.low, data.target.high) == (0, COST[5:].max())
    assert np.average(*data.target.profile[:1], weights=data.target.profile.weight_sums) == pytest.approx(
        (COST / YEARS)[5:].mean()
    )
    (block,) = get_single_shard(data.sample_rows(1_000).shards).iter_blocks(data.features)
    rows = block.values[0].astype(int)
    assert (block.targets == COST[rows]).all() and (block.exposure == YEARS[rows]).all()
    assert np.average(block.targets, weights=block.weights) == pytest.approx(COST.mean(), rel=0.1)


def test_strata_are_quantiles_with_separate_zero():
    data = prepare_regression()
    assert data.class_counts[0] == (COST == 0).sum() and np.ptp(data.class_counts[1:]) <= 1 and len(data.classes) == 11
    assert (np.diff(get_single_shard(data.shards).labels[np.argsort(COST)]) >= 0).all()
    assert prepare_regression(0, 9, 2_000).class_counts.tolist() == data.class_counts.tolist()


@pytest.mark.parametrize(
    ("name", "first", "message"),
    [
        ("cost", "n/a", "must hold numbers, but has text.*n/a"),
        ("cost", np.inf, "must hold finite numbers"),
        ("years", -1, "zero or more in every row, but one is -1"),
        ("years", np.nan, "but one is blank"),
    ],
)
def test_regression_rejects_invalid_target_or_exposure(name, first, message):
    with pytest.raises(InputError, match=message):
        prepare_regression(**{name: np.array([first, *YEARS[1:]])})


def test_continuous_labels_suggest_regressor():
    for target in (YEARS, YEARS.round(2)):
        with pytest.raises(InputError, match="learner=hedge_regressor"):
            make_dataset(pa.table({"x": COST, "class": target}))
    (warning,) = make_dataset(pa.table({"x": COST, "class": (YEARS * 40).astype(int)})).summary.notices
    assert "learner=hedge_regressor" in warning
