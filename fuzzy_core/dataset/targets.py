"""Compute class labels, regression targets and integer row weights over all shards.

For regression, a row's label is its target's stratum, which takes the role of a class in sampling and folds.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fuzzy_core.dataset.columns import factorize_as_text, infer_column_kind, numpy_to_arrow, to_float_array
from fuzzy_core.dataset.messages import ErrorHints, WarningMessage, format_list, format_row_count
from fuzzy_core.dataset.numeric_profile import ValueHistogram, WeightedValues, find_target_codes
from fuzzy_core.dataset.source import ColumnRoles, FilteredSource, Rows, Source, dictionary_encode_source
from fuzzy_core.errors import MAX_CLASSES, InputError, format_suggestion
from fuzzy_core.numerics import EXACT_SUM_SCALE, compute_exact_sums
from fuzzy_core.parsing.notation import Notation
from fuzzy_core.shards import PerShardArgument, Shards

MEAN_WEIGHT = 2.0**7  # The mean integer weight is 1 to 2 times this, so int64 sums cannot overflow for 10^10 rows.
TARGET_MIN_WEIGHT = 2.0**10  # A smaller table scales its smallest weight up to this, to reduce rounding error,
MAX_TOTAL_WEIGHT = 2.0**36  # provided that the total stays below this.
MIN_CLASS_WEIGHT = 32  # So that no class rounds to nothing.
CLASS_TOTAL_SCALE = 2.0**28  # The fixed-point value of a class's largest weight, while its total is computed.

STRATUM_COUNT = 10  # Quantiles of the targets that are not zero.
TARGET_QUANTILE_ROWS = 50_000
MAX_LOG_OFFSET = 30.0  # A larger offset under a log link is an amount whose logarithm was not taken.

Label = bool | int | float | str
MAX_UNCHECKED_CLASSES = 20


def rescale_weights(shards: Shards[Rows], factors: np.ndarray, row_count: int) -> Shards[Rows]:
    """Multiply each class's weights by `factors`, and rescale by a power of two so that integer weights stay exact."""
    ranges = np.array(shards.map(_compute_class_weight_ranges))
    min_weights, max_weights = ranges[:, 0].min(axis=0), ranges[:, 1].max(axis=0)
    totals = shards.total(_compute_class_weight_totals, max_weights) / CLASS_TOTAL_SCALE * max_weights * factors
    smallest, largest = (min_weights * factors).min(), (max_weights * factors).max()
    if smallest == largest:
        return shards.derive(Rows.scale_weights, factors * (MEAN_WEIGHT / largest))
    fine_scale = TARGET_MIN_WEIGHT / floor_power_of_two(max(smallest, largest * 1e-100))
    fine_scale = min(fine_scale, floor_power_of_two(MAX_TOTAL_WEIGHT / totals.sum()))
    scale = max(MEAN_WEIGHT / floor_power_of_two(totals.sum() / row_count), fine_scale)
    return shards.derive(Rows.scale_weights, factors * np.maximum(scale, MIN_CLASS_WEIGHT / totals))


def floor_power_of_two(value: float) -> float:
    """Return the largest power of two that does not exceed `value`."""
    return float(np.ldexp(0.5, np.frexp(value)[1]))


def _compute_class_weight_ranges(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's minimum and maximum weight, before rounding."""
    if rows.row_weights is None:
        return rows.class_scale, rows.class_scale
    min_weights, max_weights = np.full(len(rows.class_scale), np.inf), np.zeros(len(rows.class_scale))
    for span in rows.iter_slices():
        np.minimum.at(min_weights, rows.labels[span], rows.compute_float_weights(span))
        np.maximum.at(max_weights, rows.labels[span], rows.compute_float_weights(span))
    return min_weights, max_weights


def _compute_class_weight_totals(rows: Rows, max_weights: np.ndarray) -> np.ndarray:
    if rows.row_weights is None:
        return rows.count_by_class() * int(CLASS_TOTAL_SCALE)
    totals = np.zeros(len(max_weights), np.int64)
    for span in rows.iter_slices():
        labels = rows.labels[span]
        scaled = rows.compute_float_weights(span) / max_weights[labels] * CLASS_TOTAL_SCALE
        np.add.at(totals, labels, np.ceil(scaled).astype(np.int64))
    return totals


class TargetProfile(NamedTuple):
    low: float
    high: float
    profile: WeightedValues  # The target per unit of exposure, in the profiling sample.
    exposure: str | None = None  # The exposure column's name.
    notation: Notation = Notation()
    offset: str | None = None  # The offset column's name.


def load_regression_targets(shards: Shards[Source], roles: ColumnRoles) -> tuple[Shards[Rows], np.ndarray, int]:
    """Return the rows that have a target and a weight, each stratum's row count, and the excluded row count."""
    rows = shards.derive(_create_regression_rows, roles)
    sizes, excluded = np.array(rows.map(_get_row_counts)).T
    if not sizes.sum():
        required = "a weight" if roles.exposure is None else "a weight and an exposure"
        raise InputError(f"The table has no rows with a number in {roles.target!r} and {required} above zero.")
    rows = rows.derive(Rows.with_row_offset, PerShardArgument((np.cumsum(sizes) - sizes).tolist()))
    sampled = np.concatenate(rows.map(_sample_nonzero_targets, TARGET_QUANTILE_ROWS / sizes.sum()))
    quantiles = (
        np.quantile(sampled, np.arange(1, STRATUM_COUNT) / STRATUM_COUNT, method="lower") if len(sampled) else sampled
    )
    upper_bounds = np.unique([*quantiles, -np.finfo(float).tiny, 0, np.inf])
    counts = rows.total(_count_rows_by_stratum, upper_bounds)
    return rows.derive(_assign_strata, upper_bounds[counts > 0]), counts[counts > 0], int(excluded.sum())


def profile_target(rows: Shards[Rows], sample: Shards[Rows], roles: ColumnRoles) -> TargetProfile:
    lows, highs, sizes = zip(*rows.map(_compute_target_range), strict=True)
    if min(lows) == max(highs):
        problem = "only one sample" if sum(sizes) == 1 else "the same number in every row"
        raise InputError(f"The target {roles.target!r} has {problem}, so there is nothing to learn.")
    profile = ValueHistogram.from_histograms(sample.map(_build_target_histogram)).to_weighted_values()
    notation = rows.map(_get_column_notation, roles.target)[0]
    return TargetProfile(min(lows) + 0.0, max(highs) + 0.0, profile, roles.exposure, notation, roles.offset)


def describe_unexposed_rows(rows: Shards[Rows], roles: ColumnRoles) -> list[WarningMessage]:
    """Return a warning about the rows that were excluded for an exposure of 0, with the sum of their targets."""
    row_count, exact_total = rows.total(_sum_unexposed) if roles.exposure is not None else (0, 0)
    if not row_count:
        return []
    total = exact_total / EXACT_SUM_SCALE
    text = (
        f"Left out {format_row_count(row_count)} whose exposure {roles.exposure!r} is 0. "
        f"There {roles.target!r} adds up to {total:,.10g}."
    )
    params = {"rows": row_count, "exposure": roles.exposure, "column": roles.target, "total": total}
    return [WarningMessage.from_text("zero_exposure", text, **params)]


def check_target_codes(sample: Shards[Rows], name: str, declared: Sequence[float | str] | None) -> None:
    """Raise an InputError if the target holds special codes. `declared` codes replace the detected ones."""
    values, _, row_counts = ValueHistogram.from_histograms(sample.map(_count_target_values))
    codes = find_target_codes(values, row_counts) if declared is None else values[np.isin(values, declared)]
    if len(codes):
        raise InputError(
            f"The target {name!r} holds {format_list([f'{code:.10g}' for code in codes])}, which looks like a code "
            "for a missing value and would be averaged with the measurements. Make those cells blank, and their rows "
            f"are left out. If the values are real, give {name!r} an empty list in special_values."
        )


def _sum_unexposed(rows: Rows) -> tuple[int, int]:
    assert rows.unexposed_targets is not None
    return len(rows.unexposed_targets), compute_exact_sums(rows.unexposed_targets[None])[0, 0]


def _count_target_values(rows: Rows) -> ValueHistogram:
    return ValueHistogram.from_values(_get_targets(rows), np.ones(len(rows)))


def check_weights(weights: np.ndarray, name: str | None) -> None:
    _check_values(weights, np.isfinite(weights) & (weights >= 0), f"Weights in {name!r} must be zero or more")


def _check_values(values: np.ndarray, valid: np.ndarray, requirement: str) -> None:
    if not valid.all():
        first = values[~valid][0]
        raise InputError(f"{requirement}, but one is {'blank (NaN)' if np.isnan(first) else f'{first:g}'}.")


def validate_exposure(exposure: np.ndarray, name: str) -> np.ndarray:
    rule = f"The exposure {name!r} is a time at risk, and must be zero or more in every row"
    _check_values(exposure, np.isfinite(exposure) & (exposure >= 0), rule)
    return exposure


def validate_offsets(offsets: np.ndarray, name: str, is_logarithmic: bool = False) -> np.ndarray:
    _check_values(offsets, np.isfinite(offsets), f"The offset {name!r} must be a finite number in every row")
    if is_logarithmic:
        rule = (
            f"The offset {name!r} is added to the logarithm of the prediction, so it must be a logarithm, such as "
            f"log(tariff), between -{MAX_LOG_OFFSET:g} and {MAX_LOG_OFFSET:g}"
        )
        _check_values(offsets, np.abs(offsets) <= MAX_LOG_OFFSET, rule)
    return offsets


def absorb_offsets(
    targets: np.ndarray, exposure: np.ndarray | None, offsets: np.ndarray, is_logarithmic: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the targets and the exposure whose ratio is each row's rate at an offset of 0."""
    units = 1.0 if exposure is None else exposure
    return (targets, units * np.exp(offsets)) if is_logarithmic else (targets - offsets * units, exposure)


def convert_numeric_column(cells: pa.Array, name: str, role: str, hint: str = "") -> np.ndarray:
    if infer_column_kind(pa.field(name, cells.type)) in ("date", "time"):
        raise InputError(f"The {role} {name!r} must hold numbers, but holds {cells.type}.")
    try:
        return to_float_array(cells)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"The {role} {name!r} must hold numbers, but has text ({error}). {hint}".rstrip()) from None


def _read_numeric_column(source: Source, name: str, role: str, hint: str = "") -> np.ndarray:
    parts = (convert_numeric_column(batch[0], name, role, hint) for batch in source.iter_batches([name]))
    return np.concatenate([np.empty(0), *parts])


def _create_regression_rows(source: Source, roles: ColumnRoles) -> Rows:
    targets = _read_numeric_column(source, roles.target, "target", roles.hints.use_classifier)
    _check_values(targets, ~np.isinf(targets), f"The target {roles.target!r} must hold finite numbers")
    mask = ~np.isnan(targets)
    weights = exposure = offsets = None
    if roles.weight is not None:
        weights = _read_numeric_column(source, roles.weight, "weight")
        check_weights(weights[mask], roles.weight)
        mask &= weights > 0
    excluded, unexposed_targets = int(np.count_nonzero(~mask)), None
    if roles.exposure is not None:
        exposure = _read_numeric_column(source, roles.exposure, "exposure")
        validate_exposure(exposure[mask], roles.exposure)
        unexposed_targets = targets[mask & (exposure == 0)]
        mask &= exposure > 0
    if roles.offset is not None:
        offsets = validate_offsets(_read_numeric_column(source, roles.offset, "offset")[mask], roles.offset)
    weights, exposure = (None if values is None else values[mask] for values in (weights, exposure))
    source = source if mask.all() else FilteredSource(source, mask)
    labels = np.zeros(np.count_nonzero(mask), np.int16)
    return Rows(source, labels, weights, np.ones(1), 0, targets[mask], exposure, excluded, unexposed_targets, offsets)


def _get_row_counts(rows: Rows) -> tuple[int, int]:
    return len(rows), rows.excluded_count


def _get_targets(rows: Rows) -> np.ndarray:
    assert rows.targets is not None
    return rows.targets


def _sample_nonzero_targets(rows: Rows, rate: float) -> np.ndarray:
    targets = _get_targets(rows)[rows.draw_sample_mask(np.array([rate]), 0, "strata")]
    return targets[targets != 0]


def _count_rows_by_stratum(rows: Rows, upper_bounds: np.ndarray) -> np.ndarray:
    return _assign_strata(rows, upper_bounds).count_by_class()


def _assign_strata(rows: Rows, upper_bounds: np.ndarray) -> Rows:
    """Label with stratum s the targets in (upper_bounds[s - 1], upper_bounds[s]]."""
    labels = np.zeros(len(rows), np.int16)
    for bound in upper_bounds[:-1]:
        labels += _get_targets(rows) > bound
    return replace(rows, labels=labels, class_scale=np.ones(len(upper_bounds)))


def _compute_target_range(rows: Rows) -> tuple[float, float, int]:
    return float(_get_targets(rows).min(initial=np.inf)), float(_get_targets(rows).max(initial=-np.inf)), len(rows)


def _get_column_notation(rows: Rows, name: str) -> Notation:
    return Notation.from_field(rows.source.schema.field(name))


def _build_target_histogram(rows: Rows) -> ValueHistogram:
    rates = _get_targets(rows) if rows.exposure is None else _get_targets(rows) / rows.exposure
    return ValueHistogram.from_values(rates, rows.compute_integer_weights(slice(0, len(rows))))


class ShardLabelCounts(NamedTuple):
    class_counts: Counter[str]
    unlabeled_count: int
    max_weight: float


@dataclass(frozen=True)
class LabeledData:
    """The rows that have a label and a positive weight. For regression, the classes are strata, numbered from 0."""

    shards: Shards[Rows]
    schema: pa.Schema
    classes: tuple[Label, ...]
    class_names: tuple[str, ...]
    class_counts: np.ndarray
    unlabeled_count: int


def format_label(label: Label) -> str:
    """Format `label` as text, identically whether it was read as text or typed."""
    if isinstance(label, float | np.floating):  # Not pa.scalar, which imports pandas.
        return numpy_to_arrow(np.array([label]))[0].cast(pa.string()).as_py()
    return str(label).lower() if isinstance(label, bool | np.bool_) else str(label)


def load_labeled_data(shards: Shards[Source], roles: ColumnRoles) -> LabeledData:
    schema = shards.map(_get_source_schema)[0]
    _check_roles(schema, roles)
    if not roles.is_regression:
        return _load_class_labels(shards, schema, roles)
    rows, counts, unlabeled_count = load_regression_targets(shards, roles)
    strata = tuple(range(len(counts)))
    weighted = rescale_weights(rows, np.ones(len(strata)), counts.sum())
    return LabeledData(weighted, schema, strata, tuple(map(str, strata)), counts, unlabeled_count)


def _load_class_labels(shards: Shards[Source], schema: pa.Schema, roles: ColumnRoles) -> LabeledData:
    shards = shards.derive(dictionary_encode_source, [roles.target])  # Both passes below would hash each label.
    shard_counts = shards.map(_count_shard_labels, roles)
    counts: Counter[str] = sum((shard.class_counts for shard in shard_counts), Counter())
    if len(counts) > MAX_CLASSES:
        raise InputError(
            f"The class column {roles.target!r} has over {MAX_CLASSES:,} distinct values, so it looks continuous or "
            f"like an identifier. {roles.hints.use_regressor} Otherwise {roles.hints.change_target}, or group the "
            "values into classes."
        )
    if not counts:
        raise InputError(f"The table has no rows with a class in {roles.target!r} and a weight above zero.")
    typed_labels = _cast_labels(list(counts), schema.field(roles.target).type)
    classes, class_names = zip(*sorted(zip(typed_labels, counts, strict=True)), strict=True)
    row_offsets = np.cumsum([0] + [shard.class_counts.total() for shard in shard_counts]).tolist()
    scale = MEAN_WEIGHT / floor_power_of_two(max(shard.max_weight for shard in shard_counts))
    rows = shards.derive(_create_classification_rows, roles, class_names, scale, PerShardArgument(row_offsets))
    if roles.weight is not None:
        rows = rescale_weights(rows, np.ones(len(counts)), counts.total())
    class_counts = np.array([counts[text] for text in class_names])
    unlabeled_count = sum(shard.unlabeled_count for shard in shard_counts)
    return LabeledData(rows, schema, classes, class_names, class_counts, unlabeled_count)


def check_classes(labeled: LabeledData, target: str, hints: ErrorHints) -> list[WarningMessage]:
    """Raise an InputError for a constant or continuous class column, and warn about one with many integer classes."""
    class_count, row_count = len(labeled.classes), labeled.class_counts.sum()
    if class_count == 1:
        label = labeled.class_names[0]
        raise InputError(f"The class column {target!r} has only one class, {label!r}. Training needs at least two.")
    if class_count <= MAX_UNCHECKED_CLASSES:
        return []
    numbers = _parse_numeric_labels(labeled.class_names)
    if 2 * class_count > row_count or any(number % 1 for number in numbers):
        raise InputError(
            f"The class column {target!r} looks continuous: it has {class_count:,} distinct values in {row_count:,} "
            f"rows. {hints.use_regressor} Otherwise {hints.change_target}, or group the values into classes."
        )
    text = f"The {class_count:,} whole numbers in {target!r} are taken as classes with no order. {hints.use_regressor}"
    return [WarningMessage.from_text("numeric_classes", text, column=target, classes=class_count)] if numbers else []


def _parse_numeric_labels(class_names: tuple[str, ...]) -> list[float]:
    """Parse the class names as numbers. Return an empty list unless all are numbers."""
    try:
        return [float(text.replace(",", ".")) for text in class_names]
    except ValueError:
        return []


def _get_source_schema(source: Source) -> pa.Schema:
    return source.schema


def _check_roles(schema: pa.Schema, roles: ColumnRoles) -> None:
    if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise InputError(f"Two columns are named {repeated[0]!r}. Rename one.")
    for name in (*roles.columns_by_role.values(), *roles.ignore, *roles.categorical):
        if name not in schema.names:
            raise InputError(f"The table has no column {name!r}.{format_suggestion(name, schema.names)}")
    for role, name in roles.columns_by_role.items():
        if role != "target" and name == roles.target:
            raise InputError(f"Column {name!r} cannot be both the target and the {role}.")
    if roles.exposure is not None and not roles.is_regression:
        raise InputError(f"The exposure {roles.exposure!r} only applies to a count. {roles.hints.use_regressor}")
    if roles.offset is not None and not roles.is_regression:
        raise InputError(f"The offset {roles.offset!r} only applies to a numeric target. {roles.hints.use_regressor}")
    if roles.offset is not None and roles.offset == roles.exposure:
        raise InputError(f"Column {roles.offset!r} cannot be both the exposure and the offset.")
    if roles.weight is not None and infer_column_kind(field := schema.field(roles.weight)) != "number":
        raise InputError(f"The weight column {roles.weight!r} must hold numbers, not {field.type}.")


def _cast_labels(class_names: list[str], stored_type: pa.DataType) -> list[Label]:
    stored_type = stored_type.value_type if pa.types.is_dictionary(stored_type) else stored_type
    keeps_type = (
        pa.types.is_integer(stored_type) or pa.types.is_floating(stored_type) or pa.types.is_boolean(stored_type)
    )
    wide_type = pa.float64() if pa.types.is_floating(stored_type) else stored_type
    return pa.array(class_names).cast(wide_type if keeps_type else pa.string()).to_pylist()


def _iter_label_batches(
    source: Source, roles: ColumnRoles
) -> Iterator[tuple[list[str | None], np.ndarray, np.ndarray | None]]:
    """Yield for each batch the distinct label texts, each row's index into them, and the row weights or None."""
    for batch in source.iter_batches([roles.target] if roles.weight is None else [roles.target, roles.weight]):
        texts, indices = factorize_as_text(batch.column(roles.target))
        texts = [text if text and text.strip() else None for text in texts]
        weights = None if roles.weight is None else to_float_array(batch.column(roles.weight))
        if weights is not None:
            check_weights(weights[np.array([text is not None for text in texts])[indices]], roles.weight)
        yield texts, indices, weights


def _count_shard_labels(source: Source, roles: ColumnRoles) -> ShardLabelCounts:
    counts: Counter[str] = Counter()
    row_count, max_weight = 0, 1.0 if roles.weight is None else 0.0
    for texts, indices, weights in _iter_label_batches(source, roles):
        row_count += len(indices)
        if weights is not None:
            is_valid = (weights > 0) & np.array([text is not None for text in texts])[indices]
            indices = indices[is_valid]
            max_weight = max(max_weight, weights[is_valid].max(initial=0))
        for text, count in zip(texts, np.bincount(indices).tolist(), strict=False):
            if text is not None and count:
                counts[text] += count
        if len(counts) > MAX_CLASSES:
            break
    return ShardLabelCounts(counts, row_count - counts.total(), max_weight)


def read_labels(
    source: Source, roles: ColumnRoles, class_names: tuple[str, ...]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return each row's class index, which is -1 without a label or a positive weight, and the row weights or None."""
    index_by_name: dict[str | None, int] = {text: index for index, text in enumerate(class_names)}
    labels, row_weights = [np.empty(0, np.int16)], [np.empty(0)]
    for texts, indices, weights in _iter_label_batches(source, roles):
        batch_labels = np.array([index_by_name.get(text, -1) for text in texts], np.int16).take(indices)
        labels.append(batch_labels if weights is None else np.where(weights > 0, batch_labels, np.int16(-1)))
        if weights is not None:
            row_weights.append(weights)
    return np.concatenate(labels), None if roles.weight is None else np.concatenate(row_weights)


def _create_classification_rows(
    source: Source, roles: ColumnRoles, class_names: tuple[str, ...], scale: float, row_offset: int
) -> Rows:
    labels, weights = read_labels(source, roles, class_names)
    mask = labels >= 0
    if not mask.all():
        source, labels, weights = FilteredSource(source, mask), labels[mask], None if weights is None else weights[mask]
    return Rows(source, labels, weights, np.full(len(class_names), scale), row_offset)
