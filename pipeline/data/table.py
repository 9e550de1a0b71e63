"""Open a planned table for training, testing or scoring."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pyarrow as pa

from fuzzy_core.dataset.columns import Column, create_auxiliary_column
from fuzzy_core.dataset.source import ColumnRoles, Source
from fuzzy_core.dataset.targets import format_label
from fuzzy_core.dataset.type_evidence import ColumnEvidence, TableEvidence
from fuzzy_core.dataset.type_inference import ColumnParser, ColumnTypeResolver
from fuzzy_core.errors import MAX_COLUMNS, InputError
from fuzzy_core.parsing.notation import DEFAULT_MISSING_MARKERS
from fuzzy_core.parsing.reader import ARROW_TYPES
from fuzzy_core.parsing.text import TEXT_DICTIONARY_TYPE, is_text_type, normalize_column_name
from fuzzy_core.shards import LocalShards, Shards
from pipeline.data.columns import find_column
from pipeline.data.plan import TablePart, TablePlan, merge_small_batches
from pipeline.data.scan import (
    FileSource,
    ScanRequest,
    collect_part_evidence,
    convert_columns,
    get_scan_evidence,
    scan_part,
    split_into_batches,
)

if TYPE_CHECKING:
    from fuzzy_core.model.model import Model

ShardFactory = Callable[[Sequence[TablePart]], Shards[TablePart]]


def open_table(
    plan: TablePlan, create_shards: ShardFactory = LocalShards, shards: int = 1, extra_columns: Sequence[str] = ()
) -> Shards[Source]:
    """Open training rows, with one schema on all shards. An ignored column is null, unless in `extra_columns`."""
    if len(plan.column_names) > MAX_COLUMNS + len(plan.roles.ignore) + len(plan.roles.columns_by_role):
        raise InputError(f"{plan.name} has {len(plan.column_names):,} columns, and the limit is {MAX_COLUMNS:,}.")
    roles, explicit_kinds = plan.roles, plan.explicit_kinds
    kinds = {name: explicit_kinds.get(name) for name in plan.column_names if name not in roles.ignore}
    kinds |= _get_role_kinds(roles)
    if roles.time and is_text_type(plan.layout.types.get(roles.time) or pa.null()):
        kinds[roles.time] = explicit_kinds.get(roles.time) or "date"
    extra = _match_columns(plan, extra_columns, "which by names")
    kinds = {raw: explicit_kinds.get(raw) for raw in extra.values() if raw not in kinds} | kinds
    raw_names = {name: name for name in plan.column_names}
    parts = create_shards(plan.split_into_parts(shards))
    sources, evidence = _open_sources(plan, _build_scan_request(plan, kinds), raw_names, parts)
    known = {name.casefold() for name in plan.column_names}
    for name, file in evidence.file_by_column.items():
        if name.casefold() not in known:
            plan.warnings.append(f"Left out {name!r}: {file} has it, but the first part does not.")
    return sources


def open_test_rows(
    plan: TablePlan,
    model: Model,
    roles: ColumnRoles,
    create_shards: ShardFactory = LocalShards,
    shards: int = 1,
    all_columns: bool = False,
    extra_columns: Sequence[str] = (),
    other: Model | None = None,
) -> Shards[Source]:
    """Open the columns that `model` uses, with the kinds that it stored, and the columns in `roles`.

    `all_columns` adds the inputs that the model could have used, and `extra_columns` adds columns of any kind.
    The columns that the model `other` needs are opened too.
    """
    kinds = {**_get_model_kinds(model, all_columns), **_get_role_kinds(roles)}
    other_kinds = {**_get_model_kinds(other), **({other.offset: "number"} if other.offset else {})} if other else {}
    other_kinds = {name: kind for name, kind in other_kinds.items() if name not in kinds}
    kinds |= other_kinds
    raw_names = _match_columns(plan, kinds, "which testing the model needs")
    label_type = TEXT_DICTIONARY_TYPE if all(isinstance(label, str) for label in model.classes) else None
    extra = _match_columns(plan, [name for name in extra_columns if name not in raw_names], "which by names")
    raw_kinds = {raw: plan.explicit_kinds.get(raw) for raw in extra.values()}
    raw_kinds |= {raw_names[name]: kind for name, kind in kinds.items()}
    raw_names |= extra
    request = _build_scan_request(plan, raw_kinds, model)
    parts = create_shards(plan.split_into_parts(shards))
    trained = _get_trained_columns(model, raw_names)
    if other:
        trained |= _get_trained_columns(other, {name: raw_names[name] for name in other_kinds})
    return _open_sources(plan, request, raw_names, parts, trained, label_type)[0]


@dataclass(frozen=True)
class ScoringReader:
    """A picklable reader that streams any part of one table."""

    parsers: Mapping[str, ColumnParser]
    input_names: Mapping[str, str]
    passthrough_names: Sequence[str]
    passthrough_schema: pa.Schema

    def read_batches(
        self, part: TablePart, skipped: list[int] | None = None
    ) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
        """Yield aligned batches of inputs, under the model's column names, and of unparsed passthrough columns."""
        names = [*self.parsers, *self.passthrough_names]
        batches = (
            batch
            for reader in part.open_slices()
            for batch in reader.read_batches(names, streamed=True, empty_row_counts=skipped)
        )
        for batch in merge_small_batches(batches):
            row_count, columns = batch.row_count, batch.columns
            typed = convert_columns({name: columns[name] for name in self.parsers}, self.parsers)
            inputs = {name: typed[raw] for name, raw in self.input_names.items()}
            passthrough = {
                field.name: columns[raw].cast(field.type)
                for raw, field in zip(self.passthrough_names, self.passthrough_schema, strict=True)
            }
            yield from zip(
                split_into_batches(row_count, inputs), split_into_batches(row_count, passthrough), strict=True
            )


def create_scoring_reader(
    plan: TablePlan, model: Model, keep: Sequence[str] = (), parts: Shards[TablePart] | None = None
) -> ScoringReader:
    """Scan the table, on `parts` or locally, so that an invalid cell raises an error before any row is scored."""
    kinds = _get_model_kinds(model)
    inputs = _match_columns(plan, kinds, "which the model's rules use")
    auxiliary = _find_exposure_column(plan, model) | _find_offset_column(plan, model)
    inputs |= auxiliary
    kinds |= dict.fromkeys(auxiliary, "number")
    passthrough = _match_columns(plan, keep, "which keep names")
    raw_kinds = {inputs[name]: kind for name, kind in kinds.items()}
    request = _build_scan_request(plan, dict.fromkeys(passthrough.values(), "category") | raw_kinds, model)
    request = replace(request, cache_rows=False)
    evidence = _merge_evidence((parts or LocalShards(plan.split_into_parts(1))).map(collect_part_evidence, request))
    schema = pa.schema({name: _get_passthrough_type(evidence.columns[raw], plan) for name, raw in passthrough.items()})
    parsers = _resolve_parsers(plan, evidence, replace(request, kinds=raw_kinds), _get_trained_columns(model, inputs))
    return ScoringReader(parsers, inputs, list(passthrough.values()), schema)


def _open_sources(
    plan: TablePlan,
    request: ScanRequest,
    raw_names: Mapping[str, str],
    parts: Shards[TablePart],
    trained: Mapping[str, Column] | None = None,
    label_type: pa.DataType | None = None,
) -> tuple[Shards[Source], TableEvidence]:
    kinds = request.kinds
    scans = parts.derive(scan_part, request)
    evidence = _merge_evidence(scans.map(get_scan_evidence))
    if not evidence.rows_by_file and not plan.layout.types:
        raise InputError(f"{plan.name} has column names but no rows.")
    parsers = _resolve_parsers(plan, evidence, request, trained or {})
    if label_type:
        parsers |= {name: replace(parsers[name], type=label_type) for name in kinds if kinds[name] == "label"}
    # Scan again the columns whose text was parsed early in a format that the whole table contradicts.
    assumed = {name: evidence.columns[name].assumed_formats for name in kinds}
    if misparsed := {name for name in kinds if not parsers[name].matches_assumptions(assumed[name])}:
        del scans
        scans = parts.derive(scan_part, replace(request, raw_text_columns=frozenset(misparsed)))
    return scans.derive(FileSource, parsers, raw_names), evidence


def _merge_evidence(shard_evidence: Iterable[TableEvidence]) -> TableEvidence:
    merged = TableEvidence()
    for evidence in shard_evidence:
        merged.merge(evidence)
    return merged


def _resolve_parsers(
    plan: TablePlan, evidence: TableEvidence, request: ScanRequest, trained: Mapping[str, Column]
) -> dict[str, ColumnParser]:
    settings = tuple(plan.settings.missing), plan.settings.decimal, plan.settings.date_order
    resolver = ColumnTypeResolver(
        evidence.columns, *settings, request.missing_markers, plan.layout.delimiter, plan.warnings, trained
    )
    return resolver.resolve_parsers(request.kinds)


def _build_scan_request(plan: TablePlan, kinds: Mapping[str, str | None], model: Model | None = None) -> ScanRequest:
    """Build a request whose missing markers combine the settings' with those that `model` stored."""
    markers = tuple(plan.settings.missing)
    added = () if markers == DEFAULT_MISSING_MARKERS else markers
    stored = next((column.notation.missing for column in model.columns if column.notation), None) if model else None
    classes = {format_label(label) for label in model.classes} if model else set()

    def get_markers(name: str) -> tuple[str, ...]:
        if kinds[name] == "text":  # The model matches its categories before its missing markers.
            return added
        defaults = () if kinds[name] in ("category", None) else DEFAULT_MISSING_MARKERS
        candidates = markers if stored is None else dict.fromkeys((*defaults, *stored, *added))
        exempt = set(DEFAULT_MISSING_MARKERS) if name in plan.layout.literal_columns else set()
        exempt |= classes if kinds[name] == "label" else set()
        return tuple(marker for marker in candidates if marker not in exempt)

    return ScanRequest(kinds, {name: get_markers(name) for name in kinds})


def _get_trained_columns(model: Model, raw_names: Mapping[str, str]) -> dict[str, Column]:
    others = [name for name in raw_names if name not in {column.name for column in model.columns}]
    columns = [*model.columns, *(create_auxiliary_column(model.columns, name) for name in others)]
    has_notation = any(column.notation for column in model.columns)
    return {raw_names[column.name]: column for column in columns if has_notation and column.name in raw_names}


def _find_exposure_column(plan: TablePlan, model: Model) -> dict[str, str]:
    """Map the model's exposure column to the table's. It may be absent, unless data.exposure names it."""
    if not model.exposure:
        if plan.settings.exposure:
            raise InputError("This model was trained without an exposure, so data.exposure does not apply.")
        return {}
    is_present = normalize_column_name(model.exposure) in map(normalize_column_name, plan.column_names)
    if not plan.settings.exposure and not is_present:
        return {}
    name = plan.settings.exposure or model.exposure
    return {model.exposure: find_column(name, plan.column_names, plan.name, "which holds the exposure")}


def _find_offset_column(plan: TablePlan, model: Model) -> dict[str, str]:
    """Map the model's offset column to the table's, which data.offset may name."""
    if not model.offset:
        if plan.settings.offset:
            raise InputError("This model was trained without an offset, so data.offset does not apply.")
        return {}
    name = plan.settings.offset or model.offset
    return {model.offset: find_column(name, plan.column_names, plan.name, "which holds the offset")}


def _match_columns(plan: TablePlan, names: Iterable[str], purpose: str) -> dict[str, str]:
    return {name: find_column(name, plan.column_names, plan.name, purpose) for name in names}


def _get_role_kinds(roles: ColumnRoles) -> dict[str, str | None]:
    """Return the kind of each column with a role. The time column has None, as it may hold dates or numbers."""
    target = "number" if roles.is_regression else "label"
    kinds = {
        "target": target,
        "weight": "number",
        "exposure": "number",
        "offset": "number",
        "group": "category",
        "time": None,
    }
    return {name: kinds[role] for role, name in roles.columns_by_role.items()}


def _get_model_kinds(model: Model, all_columns: bool = False) -> dict[str, str]:
    used = set(model.used_columns)
    kinds: dict[str, str] = {}
    for column in model.columns:
        if (column.kind in ARROW_TYPES or column.kind == "category") and (all_columns or column.name in used):
            kinds[column.name] = "text" if column.categories and column.notation else column.kind
    return kinds


def _get_passthrough_type(evidence: ColumnEvidence, plan: TablePlan) -> pa.DataType:
    """Return the stored type if all parts agree on it, or else string."""
    return (
        next(iter(evidence.declared_types)) if len(evidence.declared_types) == 1 and plan.layout.types else pa.string()
    )
