"""Prepare a training table: global statistics on the driver, and the rows on their shards."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from fuzzy_core.dataset.binning import BinnedRows, Binning, bin_rows, get_class_histograms
from fuzzy_core.dataset.columns import Column, ColumnKind, infer_column_kind
from fuzzy_core.dataset.messages import WarningMessage, format_quoted_list
from fuzzy_core.dataset.numeric_profile import WeightedValues
from fuzzy_core.dataset.profiling import (
    ColumnDeclarations,
    ColumnProfiles,
    DatasetSummary,
    Distribution,
    profile_columns,
)
from fuzzy_core.dataset.source import ColumnRoles, Rows, Source
from fuzzy_core.dataset.statistical_tests import apply_benjamini_hochberg, compute_independence_p_value
from fuzzy_core.dataset.targets import (
    Label,
    LabeledData,
    TargetProfile,
    check_classes,
    check_target_codes,
    describe_unexposed_rows,
    format_label,
    load_labeled_data,
    profile_target,
    rescale_weights,
)
from fuzzy_core.dataset.text_columns import parse_text_columns
from fuzzy_core.errors import MAX_COLUMNS, InputError, format_suggestion
from fuzzy_core.parsing.text import is_untyped_text
from fuzzy_core.shards import PerShardArgument, Shards

ClassWeight = Literal["balanced"] | dict[Any, float] | None
PROFILE_SAMPLE_ROWS = 20_000
PROFILE_SAMPLE_CELLS = 4_000_000
DEFAULT_MAX_BINS = 64
COARSE_BINS = 5
SCREENING_FDR = 0.2


@dataclass(frozen=True)
class BinnedDataset:
    shards: Shards[BinnedRows]
    binning: Binning
    class_weight_sums: np.ndarray
    row_count: int


@dataclass(frozen=True)
class Dataset:
    shards: Shards[Rows]
    classes: tuple[Label, ...]
    class_counts: np.ndarray
    features: tuple[Column, ...]  # The columns that rules may use.
    profiles: Mapping[str, WeightedValues]
    summary: DatasetSummary
    seed: int
    target: TargetProfile | None = None  # For regression, where `classes` are only strata.
    warnings: list[str] = field(default_factory=list)  # Added by learners. Shared with every sample of the table.
    _binning_cache: dict[Any, Binning] = field(default_factory=dict)  # Shared with every sample of the table.

    @property
    def row_count(self) -> int:
        return int(self.class_counts.sum())

    @cached_property
    def class_weight_sums(self) -> np.ndarray:
        """Total integer weight by class."""
        return self.shards.total(Rows.sum_weights_by_class)

    @property
    def prior(self) -> tuple[float, ...]:
        return tuple((self.class_weight_sums / self.class_weight_sums.sum()).tolist())

    def select_features(self, max_count: int, keep: Collection[str] = ()) -> Dataset:
        """Keep `max_count` features: those in `keep`, then the most informative, then the first of the others.

        Features with no significant association with the class are not ranked. Their order would differ between folds,
        and the folds' scores would not describe the saved model.
        """
        if len(self.features) <= max_count:
            return self
        relevance = np.array([self.summary.distributions[column.name].compute_relevance() for column in self.features])
        relevance[~apply_benjamini_hochberg(self._compute_feature_p_values(), SCREENING_FDR)] = -1
        relevance[[column.name in keep for column in self.features]] = np.inf
        best, rest = map(np.sort, np.split(np.argsort(-relevance, kind="stable"), [max_count]))
        names = [self.features[index].name for index in rest]
        text = (
            f"The learner takes {max_count:,} columns: those that clearly say most about the class on their own, and "
            f"then the first. It left out {len(names):,} of the {len(self.features):,}: "
            f"{format_quoted_list(names, 10)}. To choose yourself, {self.summary.hints.select_columns}."
        )
        if text not in self.warnings:
            self.warnings.append(WarningMessage.from_text("screened", text, columns=names, limit=max_count))
        return replace(self, features=tuple(self.features[index] for index in best))

    def _compute_feature_p_values(self) -> np.ndarray:
        """Test each feature for independence from the class, in fine and coarse bins with a Bonferroni correction."""
        rows = self.sample_rows(_get_profile_sample_size(len(self.features))).shards.derive(Rows.with_uniform_weights)
        binning = self._get_binning(DEFAULT_MAX_BINS)
        counts = rows.derive(bin_rows, binning).total(get_class_histograms).transpose(1, 2, 0)
        p_values = []
        for fine, column, size in zip(counts, self.features, binning.value_bin_counts, strict=True):
            coarse = np.add.reduceat(fine[:size], np.unique(np.arange(COARSE_BINS) * size // COARSE_BINS))
            tables = [fine, np.vstack([coarse, fine[size:]])] if column.is_numeric else [fine]
            p_values.append(len(tables) * min(map(compute_independence_p_value, tables)))
        return np.array(p_values)

    def sample_rows(self, size: int, reweighted: bool = True) -> Dataset:
        """Sample about `size` rows, which stay on their shards. Rare classes keep all their rows.

        If `reweighted`, the sample's sums estimate the table's. Otherwise its classes are more balanced.
        """
        if size >= self.row_count:
            return self
        names = [column.name for column in self.features]
        shards = _sample_shards(self.shards, self.class_counts, names, size, self.seed, reweighted)
        return replace(self, shards=shards, class_counts=shards.total(Rows.count_by_class))

    def bin_features(self, max_bins: int = DEFAULT_MAX_BINS) -> BinnedDataset:
        binning = self._get_binning(max_bins)
        return BinnedDataset(self.shards.derive(bin_rows, binning), binning, self.class_weight_sums, self.row_count)

    def _get_binning(self, max_bins: int) -> Binning:
        key = (max_bins, tuple(column.name for column in self.features))
        if key not in self._binning_cache:
            self._binning_cache[key] = Binning.from_profiles(self.features, self.profiles, max_bins)
        return self._binning_cache[key]


def prepare_dataset(
    shards: Shards[Source],
    roles: ColumnRoles,
    class_weight: ClassWeight,
    seed: int,
    declared: ColumnDeclarations | None = None,
) -> Dataset:
    """Label, profile and weight the rows. If `declared` is None, as in editing, the target is not checked for codes."""
    labeled = load_labeled_data(shards, roles)
    if roles.is_regression:
        warnings = describe_unexposed_rows(labeled.shards, roles)
    else:
        warnings = check_classes(labeled, roles.target, roles.hints)
    rows, sample, profiles = profile_inputs(labeled, roles, seed, declared)
    if roles.is_regression and declared is not None:
        check_target_codes(sample, roles.target, declared.special_values.get(roles.target))
    target = profile_target(rows, sample, roles) if roles.is_regression else None
    features = profiles.features
    if not features:
        raise InputError("No column is left to learn from: each is constant or an identifier.")
    binning = Binning.from_profiles(features, profiles.profiles, DEFAULT_MAX_BINS)
    class_rows = dict(zip(labeled.class_names, labeled.class_counts.tolist(), strict=True))
    distributions = _compute_distributions(sample, binning)
    summary = DatasetSummary(
        roles.target,
        class_rows,
        labeled.unlabeled_count,
        profiles.columns,
        distributions,
        (*warnings, *profiles.warnings),
    )
    summary = replace(summary, is_regression=roles.is_regression, hints=roles.hints)
    if class_weight is not None:
        rows = rescale_weights(rows, compute_class_weights(class_weight, labeled), summary.rows)
    binnings = {(DEFAULT_MAX_BINS, tuple(column.name for column in features)): binning}
    return Dataset(
        rows, labeled.classes, labeled.class_counts, features, profiles.profiles, summary, seed, target, [], binnings
    )


def profile_inputs(
    labeled: LabeledData, roles: ColumnRoles, seed: int, declared: ColumnDeclarations | None = None
) -> tuple[Shards[Rows], Shards[Rows], ColumnProfiles]:
    """Return the rows with text encoded or parsed, the profiling sample, and the column profiles."""
    kinds = _infer_input_kinds(labeled, roles)
    rows = labeled.shards.derive(Rows.with_dictionaries, [name for name in kinds if kinds[name] == "category"])
    sample_size = _get_profile_sample_size(len(kinds))
    sample = _sample_shards(rows, labeled.class_counts, list(kinds), sample_size, seed, reweighted=True)
    declared = declared or ColumnDeclarations()
    if roles.is_regression:  # The target's entry is for `check_target_codes`.
        codes = {name: values for name, values in declared.special_values.items() if name != roles.target}
        declared = replace(declared, special_values=codes)
    categorical = {*roles.categorical, *declared.ordered}
    text_names = [name for name in kinds if is_untyped_text(labeled.schema.field(name)) and name not in categorical]
    rows, sample, parsed_fields, warnings = parse_text_columns(rows, sample, labeled.schema, text_names, roles.hints)
    schema = pa.schema(parsed_fields.get(stored.name, stored) for stored in labeled.schema)
    kinds |= {name: infer_column_kind(parsed) for name, parsed in parsed_fields.items()}
    profiles = profile_columns(rows, sample, schema, kinds, int(labeled.class_counts.sum()), declared)
    return rows, sample, profiles._replace(warnings=(*warnings, *profiles.warnings))


def _get_profile_sample_size(column_count: int) -> int:
    return min(PROFILE_SAMPLE_ROWS, max(PROFILE_SAMPLE_CELLS // column_count, 2_000))


def _infer_input_kinds(labeled: LabeledData, roles: ColumnRoles) -> dict[str, ColumnKind]:
    skipped = {*roles.columns_by_role.values(), *roles.ignore}
    inputs = [column for column in labeled.schema if column.name not in skipped]
    if not inputs:
        raise InputError(f"The table has no column to learn from besides the target {roles.target!r}.")
    if len(inputs) > MAX_COLUMNS:
        raise InputError(f"The table has {len(inputs):,} input columns; the limit is {MAX_COLUMNS:,}. Leave some out.")
    return {each.name: "category" if each.name in roles.categorical else infer_column_kind(each) for each in inputs}


def compute_sampling_rates(class_counts: np.ndarray, size: int) -> np.ndarray:
    """Return each class's sampling rate for a sample of about `size` rows that keeps all rows of rare classes."""
    ascending = np.sort(class_counts)
    # The per-class cap at which the sum of min(class count, cap) equals `size`.
    cap = ((size - (np.cumsum(ascending) - ascending)) / np.arange(len(ascending), 0, -1)).max()
    return np.minimum(max(cap, 20) / np.maximum(class_counts, 1), 1)


def _sample_shards(
    shards: Shards[Rows], class_counts: np.ndarray, names: list[str], size: int, seed: int, reweighted: bool
) -> Shards[Rows]:
    if size >= class_counts.sum():
        return shards
    rates = compute_sampling_rates(class_counts, size)
    sample = shards.derive(Rows.sample_rows, names, rates, seed, "sample")
    sample = sample.derive(Rows.with_row_offset, PerShardArgument(np.cumsum([0, *sample.map(len)]).tolist()))
    return sample.derive(Rows.scale_weights, 1 / rates) if reweighted else sample


def _compute_distributions(sample: Shards[Rows], binning: Binning) -> dict[str, Distribution]:
    weight_sums = sample.derive(bin_rows, binning).total(get_class_histograms)
    shares = weight_sums / weight_sums[:, 0].sum()
    distributions = {}
    for j, (column, size) in enumerate(zip(binning.columns, binning.value_bin_counts, strict=True)):
        codes = shares[:, j, size + 1 : binning.total_bin_counts[j]] if column.codes else None
        bins = binning.edges[j, : size - 1], binning.values[j, :size]
        distributions[column.name] = Distribution(*bins, shares[:, j, : size + 1], codes)
    return distributions


def compute_class_weights(class_weight: ClassWeight, labeled: LabeledData) -> np.ndarray:
    if not isinstance(class_weight, dict):
        weight_sums = labeled.shards.total(Rows.sum_weights_by_class)
        return weight_sums.mean() / weight_sums
    factors = np.ones(len(labeled.classes))
    for label, factor in class_weight.items():
        text = format_label(label)
        if text not in labeled.class_names:
            hint = format_suggestion(text, labeled.class_names)
            raise InputError(f"class_weight names {text!r}, which is not a class of the table.{hint}")
        if not 0 < factor < np.inf:
            raise InputError(f"class_weight for {text!r} must be finite and above zero, not {factor}.")
        factors[labeled.class_names.index(text)] = factor
    return factors
