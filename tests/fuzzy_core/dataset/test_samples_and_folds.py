import numpy as np
import pyarrow as pa
import pytest

from fuzzy_core.dataset import targets
from fuzzy_core.dataset.binning import get_class_histograms
from fuzzy_core.dataset.folds import split_train_test
from fuzzy_core.dataset.source import ColumnRoles, read_table
from tests.samples import get_single_shard, make_dataset, make_mixed_table, split_into_shards

ROWS = 5000
TABLE = pa.table({"x": np.arange(ROWS) + 0.5, "class": np.where(np.arange(ROWS) % 50, "common", "rare")})


def read_values(sources):
    parts = sources.map(lambda source: [x for batch in source.iter_batches(["x"]) for x in batch["x"].to_pylist()])
    return [x for part in parts for x in part]


def test_split_train_test_is_stratified_and_shard_invariant():
    held_out = []
    for fold in range(5):
        train, test = map(read_values, split_train_test(split_into_shards(TABLE), ColumnRoles("class"), 5, fold, 3))
        assert test == read_values(
            split_train_test(split_into_shards(TABLE, 0, 17, 3000), ColumnRoles("class"), 5, fold, 3)[1]
        )
        assert sorted(train + test) == TABLE["x"].to_pylist()
        assert (len(test), sum(x % 50 < 1 for x in test)) == (1000, 20)
        held_out += test
    assert sorted(held_out) == TABLE["x"].to_pylist()
    assert read_values(split_train_test(split_into_shards(TABLE), ColumnRoles("class"), 5, 4, 4)[1]) != test


def test_sample_rows_keeps_rare_class():
    whole, parts = make_dataset(TABLE), make_dataset(TABLE, 0, 17, 3000)
    rows = [read_values(data.sample_rows(1000).shards.derive(lambda rows: rows.source)) for data in (whole, parts)]
    assert rows[0] == rows[1]
    assert whole.sample_rows(1000).class_counts.tolist() == [pytest.approx(900, rel=0.1), 100]
    assert whole.sample_rows(1000).prior == pytest.approx(whole.prior, rel=0.1)


def test_integer_weights_match_repeated_rows():
    table, repeats = make_mixed_table(200), np.random.default_rng(0).integers(0, 4, 200)
    weighted = make_dataset(table.append_column("w", [repeats]), weight="w")
    repeated = make_dataset(table.take(np.repeat(np.arange(200), repeats)))
    one, other = (data.bin_features().shards.total(get_class_histograms) for data in (weighted, repeated))
    assert (one * other.sum() == other * one.sum()).all()


def test_class_weight_sets_prior():
    assert make_dataset(TABLE, class_weight="balanced").prior == pytest.approx((0.5, 0.5), abs=0.005)
    assert make_dataset(TABLE, class_weight={"rare": 49 / 3}).prior == pytest.approx((0.75, 0.25), abs=0.005)


@pytest.mark.parametrize("ratio", [5e3, 1e8])
@pytest.mark.parametrize("max_total", [2.0**36, 1.0])  # 1.0 simulates billions of rows.
def test_rescale_weights_preserves_ratio(ratio, max_total, monkeypatch):
    monkeypatch.setattr(targets, "MAX_TOTAL_WEIGHT", max_total)
    heavy = np.arange(ROWS) % 2 == 0
    table = pa.table({"x": TABLE["x"], "w": np.where(heavy, ratio, 1.0) / 3, "class": heavy})
    data = make_dataset(table, weight="w")
    assert data.class_weight_sums.tolist() == make_dataset(table, 0, 17, 3000, weight="w").class_weight_sums.tolist()
    assert data.class_weight_sums.min() > 0 and data.class_weight_sums.sum() < max(max_total, 257 * ROWS)
    if max_total > 1 or ratio < ROWS * 10:
        assert data.prior[0] == pytest.approx(1 / (1 + ratio), rel=0.001 if ratio * ROWS < max_total else 0.15)


def test_split_train_test_accepts_string_views():
    table = TABLE.append_column("town", TABLE["class"].cast(pa.string_view()))
    _, held_out = split_train_test(split_into_shards(table), ColumnRoles("class"), 5, 0, 0)
    assert read_table(get_single_shard(held_out))["town"].to_pylist().count("rare") == 20
