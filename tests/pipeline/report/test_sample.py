import numpy as np
import pyarrow as pa
import pytest

from fuzzy_core.dataset.folds import assign_folds, split_train_test
from fuzzy_core.dataset.source import ArrowSource, ColumnRoles
from fuzzy_core.dataset.targets import load_labeled_data
from fuzzy_core.shards import LocalShards
from pipeline.report.baselines import MAX_SAMPLE_ROWS, draw_report_sample

ROLES = ColumnRoles("class", "weight")


def make_shards(rows, count):
    number = np.arange(rows)
    table = pa.table({"number": number, "weight": 1 + number % 3, "class": np.where(number % 1000, "usual", "rare")})
    cuts = np.linspace(0, rows, count + 1).astype(int)
    return LocalShards([ArrowSource(table[cuts[shard] : cuts[shard + 1]]) for shard in range(count)])


def draw_sample(shards):
    return draw_report_sample(load_labeled_data(shards, ROLES), ["number"], seed=3)


@pytest.mark.parametrize("rows", [30_000, 300_000])
def test_report_sample_is_bounded_and_representative(rows):
    sample = draw_sample(make_shards(rows, 1))
    assert len(sample) == pytest.approx(MAX_SAMPLE_ROWS, abs=2)
    assert (sample.labels == "rare").sum() == rows // 1000
    assert sample.weights.sum() == pytest.approx(2 * rows, rel=0.02)


def test_report_sample_is_shard_invariant():
    whole, parted = draw_sample(make_shards(30_000, 1)), draw_sample(make_shards(30_000, 7))
    assert whole.table.equals(parted.table) and np.array_equal(whole.weights, parted.weights)


def test_report_sample_has_labels_and_folds():
    shards = make_shards(30_000, 3)
    sample = draw_sample(shards)
    numbers = sample.table["number"].to_numpy()
    assert np.array_equal(sample.labels == "rare", numbers % 1000 == 0)
    by_shard = split_train_test(shards, ROLES, 5, 2, seed=3)[1].map(
        lambda source: list(source.iter_batches(["number"]))
    )
    held_out = np.concatenate([batch["number"] for batches in by_shard for batch in batches])
    assert np.array_equal(
        assign_folds(shards, ROLES, 5, seed=3).get_fold_indices(sample.row_indices).get_test_mask(2),
        np.isin(numbers, held_out),
    )
