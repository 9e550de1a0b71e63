import numpy as np
import pyarrow as pa
import pytest

from fuzzy_core.dataset import groups
from fuzzy_core.dataset.folds import assign_folds
from fuzzy_core.dataset.source import ColumnRoles, read_table
from fuzzy_core.errors import InputError
from tests.samples import make_dataset, make_fast_estimator, split_into_shards

RNG = np.random.default_rng(0)
CUSTOMER = RNG.permutation(np.repeat(np.arange(150), 8))
COIN = (RNG.random(150) < 0.5)[CUSTOMER]
ROWS = len(CUSTOMER)
VISITS = pa.table({"customer": CUSTOMER, "day": RNG.integers(500, size=ROWS), "x": RNG.random(ROWS), "class": COIN})


def split_table(table, roles, fold, *cuts):
    splitter = assign_folds(split_into_shards(table, *cuts), roles, 5, 0)
    return [pa.concat_tables(side.map(read_table)) for side in splitter.split_fold(fold)]


def get_split_method(columns):
    rows = len(next(iter(columns.values())))
    return assign_folds(
        split_into_shards(pa.table(columns | {"class": np.arange(rows) % 2})), ColumnRoles("class"), 5, 0
    ).method


@pytest.mark.parametrize("max_groups", [1_000, 50])
@pytest.mark.parametrize("has_group_column", [True, False])
def test_assign_folds_keeps_groups_and_duplicates_together(has_group_column, max_groups, monkeypatch):
    monkeypatch.setattr(groups, "MAX_SAMPLED_GROUPS", max_groups)
    measured = {f"x{j}": cells[CUSTOMER] for j, cells in enumerate(RNG.normal(size=(4, 150)))}
    copies = pa.table({"customer": CUSTOMER, "row id": np.arange(ROWS), **measured, "class": COIN})
    table, roles = (
        (VISITS, ColumnRoles("class", group="customer"))
        if has_group_column
        else (copies, ColumnRoles("class", ignore=("customer",)))
    )
    held_out = []
    for fold in range(5):
        training, test = split_table(table, roles, fold)
        assert test == split_table(table, roles, fold, 0, 7, 800)[1]
        assert not np.isin(test["customer"], training["customer"]).any()
        assert len(test) == pytest.approx(ROWS / 5, rel=0.01 if max_groups > 150 else 0.5)
        held_out += test["customer"].to_pylist()
    assert sorted(held_out) == sorted(CUSTOMER)
    assert "stay in one fold" in assign_folds(split_into_shards(table), roles, 5, 0).warnings[0]


def test_assign_folds_ignores_chance_duplicates():
    measured = RNG.normal(size=(6, 3_000))
    assert get_split_method({f"x{j}": cells for j, cells in enumerate(measured)}) == "rows"
    measured[:, :20] = measured[:, :1]
    assert get_split_method({f"x{j}": cells for j, cells in enumerate(measured)}) == "repeats"
    assert get_split_method({f"x{j}": cells for j, cells in enumerate(RNG.integers(6, size=(5, 20_000)))}) == "rows"
    party = RNG.random(500) < 0.5
    assert get_split_method({f"vote{j}": party ^ (RNG.random(500) < 0.1) for j in range(16)}) == "rows"
    level = RNG.integers(16, size=20_000)
    assert get_split_method({"level": level, "name": level.astype(str), "sex": RNG.integers(2, size=20_000)}) == "rows"


def test_time_split_trains_on_earlier_rows():
    roles, last = ColumnRoles("class", time="day"), 500
    for fold in range(5):
        training, test = (np.array(side["day"]) for side in split_table(VISITS, roles, fold, 100))
        assert training.max() < test.min() and test.max() < last
        assert len(test) == pytest.approx(ROWS * (0.16 if fold else 0.2), rel=0.05)
        last = test.min()
    training, test = split_table(VISITS, ColumnRoles("class", group="customer", time="day"), 0, 100)
    assert max(training["day"].to_pylist()) < min(test["day"].to_pylist())
    assert not np.isin(test["customer"], training["customer"]).any()


@pytest.mark.integration
def test_group_role_is_excluded_and_splits_calibration():
    assert [column.name for column in make_dataset(VISITS, group="customer", time="day").summary.columns] == ["x"]
    fitted = make_fast_estimator("chi", conformal_level=0.8).fit_shards(
        split_into_shards(VISITS), ColumnRoles("class", group="customer")
    )
    assert fitted.summary_.rows == 120 * 8 and any("'customer' stay" in text for text in fitted.summary_.notices)


@pytest.mark.parametrize(
    ("cells", "role", "message"),
    [
        (CUSTOMER % 3, "group", "3 groups in 'g' cannot make 5 folds"),
        (CUSTOMER.astype(str), "time", "must hold dates or numbers"),
        (np.ones(ROWS), "time", "too few different times"),
    ],
)
def test_assign_folds_rejects_invalid_role_column(cells, role, message):
    with pytest.raises(InputError, match=message):
        split_table(VISITS.append_column("g", [cells]), ColumnRoles("class", **{role: "g"}), 0)
