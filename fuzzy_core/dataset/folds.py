"""Split rows into folds, for cross-validation, the report's holdout and conformal calibration.

Folds are stratified, keep groups and duplicate rows together, or follow time. They do not depend on sharding.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from fuzzy_core.dataset.columns import infer_column_kind, to_float_array
from fuzzy_core.dataset.groups import (
    Duplicates,
    GroupSketch,
    KeyedRows,
    find_duplicates,
    find_groups,
    hash_group_column,
)
from fuzzy_core.dataset.messages import WarningMessage, format_row_count
from fuzzy_core.dataset.source import ColumnRoles, FilteredSource, Rows, Source, draw_uniform
from fuzzy_core.dataset.targets import LabeledData, load_labeled_data
from fuzzy_core.errors import InputError
from fuzzy_core.shards import PerShardArgument, Shards

SplitMethod = Literal["rows", "repeats", "group", "time"]
UNASSIGNED = -1
TIME_QUANTILE_ROWS = 100_000


class FoldIndices(NamedTuple):
    """Each row's fold. By time, fold 0 is the latest, and the earliest rows come after the last fold."""

    folds: np.ndarray
    latest_group_folds: np.ndarray | None = None  # By time only: the latest fold that has a row of this row's group.
    scorable: np.ndarray | None = None  # The rows that a fold may hold out. None means all.

    def get_test_mask(self, fold: int) -> np.ndarray:
        return self.folds == fold if self.scorable is None else (self.folds == fold) & self.scorable

    def get_train_mask(self, fold: int) -> np.ndarray:
        return self.folds != fold if self.latest_group_folds is None else self.latest_group_folds > fold

    def select_rows(self, keep: np.ndarray) -> FoldIndices:
        return FoldIndices._make(None if part is None else part[keep] for part in self)


class FoldAssignment(NamedTuple):
    rows: Rows
    fold_indices: FoldIndices


@dataclass(frozen=True)
class FoldSplitter:
    labeled: LabeledData
    shards: Shards[FoldAssignment]
    roles: ColumnRoles
    method: SplitMethod
    warnings: tuple[WarningMessage, ...] = ()

    def split_fold(self, fold: int) -> tuple[Shards[Source], Shards[Source]]:
        """Return the training sources and the held-out sources of `fold`."""
        if self.method != "rows" and not all(self.shards.total(_count_split_rows, fold)):
            raise InputError(_format_empty_fold_error(self.roles, fold))
        return self.shards.derive(_select_split, fold, False), self.shards.derive(_select_split, fold, True)

    def get_fold_indices(self, row_indices: np.ndarray) -> FoldIndices:
        """Return the folds of the labeled rows at the ascending global `row_indices`."""
        parts = zip(*self.shards.map(_get_shard_fold_indices, row_indices), strict=True)
        return FoldIndices._make(None if part[0] is None else np.concatenate(part) for part in parts)

    def restrict_held_out(self, select_rows: Callable[[Rows], np.ndarray]) -> FoldSplitter:
        """Hold out only the rows in the mask that `select_rows` returns. Each fold's training rows stay the same."""
        return replace(self, shards=self.shards.derive(_restrict_held_out, select_rows))

    def count_held_out(self, fold: int) -> int:
        return int(self.shards.total(_count_split_rows, fold)[1])


def split_train_test(
    shards: Shards[Source], roles: ColumnRoles, folds: int, fold: int, seed: int
) -> tuple[Shards[Source], Shards[Source]]:
    return assign_folds(shards, roles, folds, seed).split_fold(fold)


def assign_folds(shards: Shards[Source], roles: ColumnRoles, folds: int, seed: int) -> FoldSplitter:
    """Assign each labeled row to one of `folds` folds: by time, by group, by duplicates, or else stratified."""
    labeled = load_labeled_data(shards, roles)
    row_count = int(labeled.class_counts.sum())
    if row_count < folds:
        raise InputError(f"{row_count} rows cannot make {folds} folds. Use fewer folds, or validation=none.")
    if roles.time is not None:
        return _create_time_splitter(labeled, roles, roles.time, folds)
    if roles.group is not None:
        keyed = labeled.shards.derive(hash_group_column, roles.group)
        groups = find_groups(keyed)
        if len(groups.keys) < folds:
            cause = f"{len(groups.keys)} groups in {roles.group!r} cannot make {folds} folds."
            raise InputError(f"{cause} Use fewer folds.")
        text = f"Rows with the same {roles.group!r} stay in one fold."
        warning = WarningMessage.from_text("group", text, column=roles.group)
        return FoldSplitter(labeled, _assign_by_group(keyed, groups, folds, seed), roles, "group", (warning,))
    if duplicates := find_duplicates(labeled, roles):
        assigned = _assign_by_group(duplicates.keyed_shards, duplicates.groups, folds, seed)
        return FoldSplitter(labeled, assigned, roles, "repeats", (_create_duplicates_warning(duplicates, roles),))
    assigned = _assign_stratified(labeled.shards.derive(_create_unassigned), folds, seed)
    return FoldSplitter(labeled, assigned, roles, "rows")


def compute_class_offsets(by_shard: np.ndarray) -> PerShardArgument:
    """From counts of shape (shards, classes), compute each shard's offsets in the table sorted by class."""
    return PerShardArgument(list((np.cumsum(by_shard.T) - by_shard.T.ravel()).reshape(by_shard.T.shape).T))


def assign_round_robin(positions: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Assign each run of `folds` consecutive positions to distinct folds, starting at a random fold."""
    return (positions + (draw_uniform(seed, "folds", positions // folds) * folds).astype(np.int64)) % folds


def _select_split(assigned: FoldAssignment, fold: int, held_out: bool) -> Source:
    mask = assigned.fold_indices.get_test_mask(fold) if held_out else assigned.fold_indices.get_train_mask(fold)
    return FilteredSource(assigned.rows.source, mask)


def _restrict_held_out(assigned: FoldAssignment, select_rows: Callable[[Rows], np.ndarray]) -> FoldAssignment:
    return FoldAssignment(assigned.rows, assigned.fold_indices._replace(scorable=select_rows(assigned.rows)))


def _get_shard_fold_indices(assigned: FoldAssignment, row_indices: np.ndarray) -> FoldIndices:
    local_indices = row_indices - assigned.rows.row_offset
    return assigned.fold_indices.select_rows(local_indices[(local_indices >= 0) & (local_indices < len(assigned.rows))])


def _count_split_rows(assigned: FoldAssignment, fold: int) -> tuple[int, int]:
    return int(assigned.fold_indices.get_train_mask(fold).sum()), int(assigned.fold_indices.get_test_mask(fold).sum())


def _format_empty_fold_error(roles: ColumnRoles, fold: int) -> str:
    cause = "the table has too few different rows"
    if roles.time is not None:
        cause = f"{roles.time!r} has too few different times"
        cause += f", or every {roles.group!r} also has later rows" if roles.group else ""
    return f"Fold {fold + 1} has no rows to train on or none to hold out: {cause}. Use fewer folds, or validation=none."


def _create_unassigned(rows: Rows) -> FoldAssignment:
    return FoldAssignment(rows, FoldIndices(np.full(len(rows), UNASSIGNED, np.int32)))


def _assign_stratified(shards: Shards[FoldAssignment], folds: int, seed: int) -> Shards[FoldAssignment]:
    """Assign the unassigned rows round-robin, by their positions in the table sorted by class."""
    offsets = compute_class_offsets(np.array(shards.map(_count_unassigned_by_class)))
    return shards.derive(_assign_remaining_rows, offsets, folds, seed)


def _count_unassigned_by_class(assigned: FoldAssignment) -> np.ndarray:
    return replace(
        assigned.rows, labels=assigned.rows.labels[assigned.fold_indices.folds == UNASSIGNED]
    ).count_by_class()


def _assign_remaining_rows(assigned: FoldAssignment, starts: np.ndarray, folds: int, seed: int) -> FoldAssignment:
    fold_ids, starts = assigned.fold_indices.folds.copy(), starts.copy()
    for span in assigned.rows.iter_slices():
        rest = span.start + np.flatnonzero(fold_ids[span] == UNASSIGNED)
        labels = assigned.rows.labels[rest]
        counts = np.bincount(labels, minlength=len(starts))
        positions = np.empty(len(labels), np.int64)
        positions[np.argsort(labels, kind="stable")] = np.arange(len(labels))
        positions += (starts - (np.cumsum(counts) - counts))[labels]
        starts += counts
        fold_ids[rest] = assign_round_robin(positions, folds, seed)
    return FoldAssignment(assigned.rows, FoldIndices(fold_ids))


def _assign_by_group(keyed: Shards[KeyedRows], groups: GroupSketch, folds: int, seed: int) -> Shards[FoldAssignment]:
    """Assign groups round-robin, sorted by class and size, or at random if the sketch `groups` is incomplete."""
    if not groups.is_complete:
        return _assign_stratified(keyed.derive(_assign_groups_randomly, folds, seed), folds, seed)
    tie_breakers = draw_uniform(seed, "groups", groups.keys)
    order = np.lexsort((tie_breakers, -groups.row_counts, groups.max_labels, groups.min_labels))
    fold_ids = np.empty(len(order), np.int32)
    fold_ids[order] = assign_round_robin(np.arange(len(order)), folds, seed)
    return _assign_stratified(keyed.derive(_assign_listed_groups, groups.keys, fold_ids), folds, seed)


def _look_up_sorted(
    keys: np.ndarray, sorted_keys: np.ndarray, values: np.ndarray, default: int | np.ndarray
) -> np.ndarray:
    if not len(sorted_keys):
        return np.full(len(keys), default, values.dtype)
    positions = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[positions] == keys, values[positions], default)


def _assign_listed_groups(keyed: KeyedRows, keys: np.ndarray, fold_ids: np.ndarray) -> FoldAssignment:
    return FoldAssignment(keyed.rows, FoldIndices(_look_up_sorted(keyed.keys, keys, fold_ids, UNASSIGNED)))


def _assign_groups_randomly(keyed: KeyedRows, folds: int, seed: int) -> FoldAssignment:
    fold_ids = (draw_uniform(seed, "groups", keyed.keys) * folds).astype(np.int32)
    return FoldAssignment(keyed.rows, FoldIndices(np.where(keyed.keys > 0, fold_ids, UNASSIGNED)))


def _create_duplicates_warning(duplicates: Duplicates, roles: ColumnRoles) -> WarningMessage:
    size = "About " * (not duplicates.groups.is_complete) + format_row_count(duplicates.row_count)
    text = (
        f"{size} equal another row in every input, which chance does not explain. A row's copies stay in one fold, "
        "so that held-out rows are new to the model. If a column says whose rows they are, "
        f"{roles.hints.group_rows}."
    )
    return WarningMessage.from_text("repeats", text, rows=duplicates.row_count)


class _TimedRows(NamedTuple):
    rows: Rows
    times: np.ndarray


def _create_time_splitter(labeled: LabeledData, roles: ColumnRoles, name: str, folds: int) -> FoldSplitter:
    """Split by forward chaining: each fold is a time interval, and trains on the rows before it."""
    if infer_column_kind(labeled.schema.field(name)) == "category":
        raise InputError(f"The time column {name!r} must hold dates or numbers, but holds text.")
    timed = labeled.shards.derive(_read_times, name)
    sampled, missing_counts = zip(
        *timed.map(_sample_times, TIME_QUANTILE_ROWS / labeled.class_counts.sum()), strict=True
    )
    assigned = timed.derive(_assign_by_time, _compute_fold_start_times(np.concatenate(sampled), folds))
    text = f"Held-out rows are the latest by {name!r}, and are scored by a model trained on earlier rows only."
    if roles.group is not None:
        by_shard = assigned.map(_find_latest_group_folds, roles.group, folds)
        keys, latest = _find_min_fold_by_key(*map(np.concatenate, zip(*by_shard, strict=True)))
        assigned = assigned.derive(_attach_latest_group_folds, roles.group, keys, latest)
        text += f" It trains on no row of a held-out {roles.group!r}."
    if sum(missing_counts):
        text += f" No fold holds out the {format_row_count(sum(missing_counts))} without a time."
    warning = WarningMessage.from_text("time", text, column=name, group=roles.group, blank_rows=sum(missing_counts))
    return FoldSplitter(labeled, assigned, roles, "time", (warning,))


def _read_times(rows: Rows, name: str) -> _TimedRows:
    parts = (to_float_array(batch.column(0)) for batch in rows.source.iter_batches([name]))
    return _TimedRows(rows, np.concatenate([np.empty(0), *parts]))


def _sample_times(timed: _TimedRows, rate: float) -> tuple[np.ndarray, int]:
    sampled = timed.times[timed.rows.draw_sample_mask(np.full(len(timed.rows.class_scale), rate), 0, "times")]
    return sampled[~np.isnan(sampled)], int(np.isnan(timed.times).sum())


def _compute_fold_start_times(times: np.ndarray, folds: int) -> np.ndarray:
    """Give fold 0 the latest 1 / `folds` of the rows, and divide the rest among the other folds and the earliest rows.

    Rows with equal times share a fold. A fold for which no distinct time is left starts at -inf.
    """
    distinct, counts = np.unique(times, return_counts=True)
    earlier_counts = np.cumsum(counts) - counts
    starts, end = np.full(folds, -np.inf), len(distinct)
    for fold in range(min(folds, len(distinct) - 1)):
        target_count = len(times) * (1 - 1 / folds) * (1 - fold / folds)
        nearest = int(np.abs(earlier_counts - target_count).argmin())
        end = min(max(nearest, 1), end - 1)
        starts[fold] = distinct[end] if end > 0 else -np.inf
    return starts


def _assign_by_time(timed: _TimedRows, starts: np.ndarray) -> FoldAssignment:
    fold_ids = np.zeros(len(timed.times), np.int32)
    for start in starts:
        fold_ids += ~(timed.times >= start)
    return FoldAssignment(timed.rows, FoldIndices(fold_ids, fold_ids))


def _find_min_fold_by_key(keys: np.ndarray, fold_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct keys, and each one's lowest fold."""
    order = np.argsort(fold_ids, kind="stable")
    distinct, first_indices = np.unique(keys[order], return_index=True)
    return distinct, fold_ids[order][first_indices]


def _find_latest_group_folds(assigned: FoldAssignment, group: str, folds: int) -> tuple[np.ndarray, np.ndarray]:
    keys, fold_ids = hash_group_column(assigned.rows, group).keys, assigned.fold_indices.folds
    held_out = (keys > 0) & (fold_ids < folds)
    return _find_min_fold_by_key(keys[held_out], fold_ids[held_out])


def _attach_latest_group_folds(
    assigned: FoldAssignment, group: str, keys: np.ndarray, latest: np.ndarray
) -> FoldAssignment:
    fold_ids = assigned.fold_indices.folds
    group_folds = _look_up_sorted(hash_group_column(assigned.rows, group).keys, keys, latest, fold_ids)
    return FoldAssignment(assigned.rows, FoldIndices(fold_ids, group_folds))
