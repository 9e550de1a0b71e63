"""Extreme values of a numeric target: which are typing errors, and how far the others may influence a fit.

A row's distance is that of its target, per unit of exposure, from the median. A row is a typing error only if it is
alone, its distance is implausible for the tail below it, and none of its inputs is exceptional too.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.dataset.messages import WarningMessage, format_list, format_row_count
from fuzzy_core.dataset.source import RowBlock, Rows

SAMPLE_ROWS = 100_000
LARGEST_TARGET = 1e140  # Targets are clipped to this magnitude, so that weighted sums stay finite.
TAIL_SHARE = 0.001  # The reference distance is exceeded by this share of the rows,
AGREEING_ROWS = 3  # and reached by at least this many.
FENCE_FACTOR = 4  # The fence, in reference distances. Also the least ratio of a typing error to the next distance.
TAIL_ROWS = 50  # The order statistics from which the tail index is estimated.
MAX_TYPING_ERRORS = 3
SIGNIFICANCE = 0.01  # The probability that a Pareto tail's true maximum is taken for a typing error.

type Clipping = Literal["structure", "weights", "none"]


@dataclass(frozen=True)
class TargetLimits:
    """Thresholds on a row's distance. An infinite threshold affects no row."""

    median: float
    min_exposure: float  # A smaller exposure counts as this one, since one claim in a day is not an extreme rate.
    fence: float = np.inf  # The structure search sees larger distances on a logarithmic scale.
    max_distance: float = np.inf  # Rule weights are fitted with larger distances clipped to this.
    error_distance: float = np.inf  # A row at a larger distance is a typing error.
    anchor: float = np.inf  # The least distance beyond the fence, at which the logarithmic scale starts.

    @property
    def clips(self) -> bool:
        """Whether the result of `clip_targets` depends on `clipping` for any row of the table."""
        return self.fence < np.inf

    def compute_deviations(self, block: RowBlock) -> tuple[np.ndarray, np.ndarray | float]:
        """Return each row's signed distance, and the exposure that its target was divided by."""
        assert block.targets is not None
        exposure = 1.0 if block.exposure is None else np.maximum(block.exposure, self.min_exposure)
        return block.targets.clip(-LARGEST_TARGET, LARGEST_TARGET) / exposure - self.median, exposure

    def clip_targets(self, block: RowBlock, clipping: Clipping) -> tuple[np.ndarray, np.ndarray]:
        """Return the targets, and a mask that is false for typing errors, whose targets become the median."""
        assert block.targets is not None
        deviations, exposure = self.compute_deviations(block)
        distances = np.abs(deviations)
        is_valid = distances <= self.error_distance
        clipped = np.where(is_valid, distances if clipping == "none" else distances.clip(max=self.max_distance), 0)
        if clipping == "structure" and self.clips:
            # Closes the gap below the anchor but keeps ratios visible, so that the search can tell segments apart.
            compressed = min(self.anchor, 2 * self.fence) * (1 + np.log(clipped.clip(min=self.anchor) / self.anchor))
            clipped = np.where(clipped >= self.anchor, compressed, clipped)
        replacements = (self.median + np.copysign(clipped, deviations)) * exposure
        targets = np.where(clipped == distances, block.targets, replacements)
        return targets.clip(-LARGEST_TARGET, LARGEST_TARGET), is_valid


def sample_targets(data: Dataset) -> RowBlock:
    """Draw the targets, exposure and weights of about `SAMPLE_ROWS` rows, without their inputs."""
    parts = data.shards.map(_sample_shard, SAMPLE_ROWS / data.row_count, data.seed)
    targets, exposure, weights = np.concatenate(parts, axis=1)
    return RowBlock(np.empty((0, len(targets))), np.zeros(len(targets), np.int16), weights, targets, exposure)


def find_target_limits(data: Dataset, sample: RowBlock, min_exposure: float) -> TargetLimits:
    """Derive the limits from `sample` and the table's extreme rows. Typing errors are added to `data.warnings`."""
    median = float(np.quantile(TargetLimits(0.0, min_exposure).compute_deviations(sample)[0], 0.5, method="lower"))
    unlimited = TargetLimits(median, min_exposure)
    sampled = np.abs(unlimited.compute_deviations(sample)[0])
    sampled = np.sort(sampled[sampled > 0])[::-1]
    extremes = np.concatenate(data.shards.map(_find_extreme_rows, unlimited), axis=1)
    distances, indices, targets = extremes[:, np.lexsort((extremes[1], -extremes[0]))[:TAIL_ROWS]]
    if len(distances) <= AGREEING_ROWS or not len(sampled):
        return unlimited

    error_count = _count_isolated(distances + np.median(sampled))
    rank = max(int(TAIL_SHARE * len(sampled)), error_count + AGREEING_ROWS)
    fence = FENCE_FACTOR * float(sampled[min(rank, len(sampled)) - 1])
    if not error_count and distances[0] <= fence:
        return unlimited

    suspect_count = min(error_count + AGREEING_ROWS, len(distances)) - 1
    is_explained = _find_exceptional_inputs(data, indices[:suspect_count].astype(np.int64))
    unexplained_count = int(np.append(is_explained, True).argmax())
    error_count = min(error_count, unexplained_count)
    error_distance = float(distances[error_count]) if error_count else np.inf
    if error_count:
        data.warnings.append(_describe_errors(data.summary.target, targets[:error_count].tolist()))
    if distances[error_count] <= fence:
        return TargetLimits(median, min_exposure, error_distance=error_distance)
    max_distance = max(fence, FENCE_FACTOR * float(distances[unexplained_count]))
    anchor = min(*data.shards.map(_find_min_distance, unlimited, fence), max_distance)
    return TargetLimits(median, min_exposure, fence, max_distance, error_distance, anchor)


def _count_isolated(distances: np.ndarray) -> int:
    """Count the leading `distances`, which descend, that are each implausibly larger than the next.

    In a Pareto tail, rank times the log spacing is exponential with the tail index as its mean (Renyi's
    representation). The Hill estimate of that mean is trimmed, because the gap below a rare segment would inflate it.
    """
    spacings = -np.diff(np.log(distances))
    scaled = spacings * np.arange(1, len(distances))
    for count in range(min(MAX_TYPING_ERRORS, len(spacings) - 2), 0, -1):
        rest = np.sort(scaled[count:])
        rest = rest[: len(rest) - len(rest) // 16]
        critical_ratio = len(rest) * (SIGNIFICANCE ** (-1 / len(rest)) - 1)
        if spacings[:count].min() > max(critical_ratio * rest.mean(), np.log(FENCE_FACTOR)):
            return count
    return 0


def _find_exceptional_inputs(data: Dataset, indices: np.ndarray) -> np.ndarray:
    """For each row in `indices`, test whether an input sets it apart from all rows that are not in `indices`."""
    columns = data.features
    if not columns:
        return np.zeros(len(indices), bool)
    row_by_index = {index: row for part in data.shards.map(_read_rows, columns, indices) for index, row in part.items()}
    values = np.column_stack([row_by_index[index] for index in indices.tolist()])
    lows, highs, matches = zip(*data.shards.map(_summarize_other_rows, columns, indices, values), strict=True)
    low, high = np.min(lows, axis=0)[:, None], np.max(highs, axis=0)[:, None]
    is_ordered = np.array([column.is_numeric for column in columns])[:, None]
    is_outside = (values > high + (high - low)) | (values < low - (high - low))
    is_unique = (np.sum(matches, axis=0) == 0) & ~np.isnan(values)
    return np.where(is_ordered, is_outside, is_unique).any(axis=0)


def _read_rows(rows: Rows, columns: tuple[Column, ...], indices: np.ndarray) -> dict[int, np.ndarray]:
    row_by_index: dict[int, np.ndarray] = {}
    start = rows.row_offset
    for block in rows.iter_blocks(columns):
        stop = start + len(block.labels)
        row_by_index |= {
            index: block.values[:, index - start].copy() for index in indices.tolist() if start <= index < stop
        }
        start = stop
    return row_by_index


def _summarize_other_rows(
    rows: Rows, columns: tuple[Column, ...], indices: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each column's minimum and maximum, and the count of cells equal to each of `values` [column, row]."""
    low, high = np.full(len(columns), LARGEST_TARGET), np.full(len(columns), -LARGEST_TARGET)
    matches, start = np.zeros(values.shape, np.int64), rows.row_offset
    for block in rows.iter_blocks(columns):
        others = block.values[:, ~np.isin(start + np.arange(len(block.labels)), indices)]
        start += len(block.labels)
        matches += (others[:, None, :] == values[:, :, None]).sum(axis=2)
        others = others.clip(-LARGEST_TARGET, LARGEST_TARGET)
        low = np.fmin(low, np.fmin.reduce(others, axis=1, initial=np.inf))
        high = np.fmax(high, np.fmax.reduce(others, axis=1, initial=-np.inf))
    return low, high, matches


def _describe_errors(column: str, values: list[float]) -> WarningMessage:
    formatted = [f"{value:.6g}" for value in values]
    text = (
        f"In {format_row_count(len(values))}, {column!r} looks mistyped ({format_list(formatted)}): no other row comes "
        "near it, and no input explains it. Such a row is left out of training and of the means beside the rules."
    )
    return WarningMessage.from_text("mistyped_targets", text, rows=len(values), column=column, values=formatted)


def _sample_shard(rows: Rows, rate: float, seed: int) -> np.ndarray:
    """Return the sampled rows by [(target, exposure, weight), row]."""
    assert rows.targets is not None
    mask = rows.draw_sample_mask(np.full(len(rows.class_scale), rate), seed, "targets")
    parts = (rows.compute_integer_weights(span)[mask[span]] for span in rows.iter_slices())
    weights = np.concatenate([np.empty(0), *parts])
    exposure = np.ones(len(weights)) if rows.exposure is None else rows.exposure[mask]
    return np.array([rows.targets[mask], exposure, weights])


def _find_min_distance(rows: Rows, limits: TargetLimits, fence: float) -> float:
    """Return the least distance above `fence`, or infinity."""
    distances = (np.abs(limits.compute_deviations(block)[0]) for block in rows.iter_blocks([]))
    return min((float(each[each > fence].min(initial=np.inf)) for each in distances), default=np.inf)


def _find_extreme_rows(rows: Rows, limits: TargetLimits) -> np.ndarray:
    """Return the `TAIL_ROWS` rows with the largest positive distances, by [(distance, row index, target), row]."""
    extremes, start = np.empty((3, 0)), rows.row_offset
    for block in rows.iter_blocks([]):
        assert block.targets is not None
        distances = np.abs(limits.compute_deviations(block)[0])
        larger = np.flatnonzero(distances > (extremes[0, -1] if extremes.shape[1] == TAIL_ROWS else 0))
        extremes = np.hstack([extremes, [distances[larger], start + larger, block.targets[larger]]])
        extremes = extremes[:, np.argsort(-extremes[0], kind="stable")[:TAIL_ROWS]]
        start += len(distances)
    return extremes
