"""The model file: JSON with a format version and a checksum. Loading it never runs code."""

import os
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from fuzzy_core.dataset.targets import format_label
from fuzzy_core.errors import MAX_MODEL_BYTES, InputError
from fuzzy_core.files import write_atomically
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import Rule, RuleBase

FORMAT_VERSION = 3
# The fields of `Model` and `RuleBase` that format 3 added. They are omitted when empty.
OPTIONAL_FIELDS = ("roles", "seen_rows", "main_effects", "pair_tables", "neutral_unknowns", "rarer_label")


class _FileHeader(msgspec.Struct):
    format_version: int


class _FileEnvelope(_FileHeader, forbid_unknown_fields=True):
    checksum: str
    model: msgspec.Raw


def _compute_checksum(content: bytes | msgspec.Raw) -> str:
    """Hash the canonical JSON of `content`, so that line endings and indentation do not matter."""
    return sha256(msgspec.json.encode(msgspec.json.decode(content), order="sorted")).hexdigest()


def _intern_defaults(value: Any) -> Any:
    """Replace each field that equals its default with the default object, which msgspec omits by identity."""
    if isinstance(value, dict):
        return {key: _intern_defaults(item) for key, item in value.items()}
    if isinstance(value, tuple) and value and isinstance(value[0], msgspec.Struct):
        return tuple(map(_intern_defaults, value))
    if not isinstance(value, msgspec.Struct):
        return value
    fields = msgspec.structs.asdict(value)
    defaults = dict(zip(reversed(fields), reversed(value.__struct_defaults__), strict=False))
    interned = {name: default for name, default in defaults.items() if fields[name] == default}
    return type(value)(**{name: _intern_defaults(item) for name, item in fields.items()} | interned)


def _migrate_model(model: Model) -> Model:
    """Make the behaviour that format 1 implied explicit. All other fields of later formats have defaults.

    Format 1 is detected by its absent fields, because 0.2.0 re-saved such models as format 2 without adding them.
    """
    columns = tuple(replace(c, case_only=True) if c.categories and not c.notation else c for c in model.columns)
    predictor = model.predictor
    if isinstance(predictor, RuleBase):
        rules = tuple(_migrate_rule(rule, model) if rule.share is None else rule for rule in predictor.rules)
        predictor = replace(predictor, rules=rules)
    return replace(model, columns=columns, predictor=predictor)


def _migrate_rule(rule: Rule, model: Model) -> Rule:
    """Derive a format 1 rule's `rate` from its counts, and `pinned` from the model's settings."""
    if model.is_regression:
        return rule
    is_pinned = any(
        {" ".join(map(format_label, parts)).strip() for parts in pin["if"]}
        == {condition.to_text().strip() for condition in rule.conditions}
        and format_label(pin["then"]) == format_label(model.classes[rule.label])
        for pin in model.settings.get("pinned") or ()
    )
    return replace(rule, pinned=rule.pinned or is_pinned, rate=rule.correct / rule.cases if rule.cases else None)


def _omit_empty_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in fields.items()
        if name not in OPTIONAL_FIELDS or value or type(value) is int  # The label 0 is not empty.
    }


def _validate_model(model: Model) -> None:
    """Check what decoding cannot. Compiling the rules detects unknown columns and words."""
    try:
        if isinstance(model.predictor, RuleBase):
            model.predictor.validate_tables()
            names = {condition.column for condition in model.predictor.list_conditions()}
            if unknown := names - {column.name for column in model.columns}:
                raise ValueError(f"it has no column {min(unknown)!r}")
        _ = model.scorer
    except ValueError as error:
        raise msgspec.ValidationError(str(error)) from None


def serialize_model(model: Model) -> bytes:
    fields = _omit_empty_fields(msgspec.structs.asdict(_intern_defaults(model)))
    fields["predictor"] = _omit_empty_fields(msgspec.to_builtins(fields["predictor"]))
    content = msgspec.json.encode(fields)
    envelope = _FileEnvelope(FORMAT_VERSION, _compute_checksum(content), msgspec.Raw(content))
    return msgspec.json.format(msgspec.json.encode(envelope), indent=1) + b"\n"


def deserialize_model(data: bytes, name: str = "The model file") -> Model:
    try:
        version = msgspec.json.decode(data, type=_FileHeader).format_version
        if version > FORMAT_VERSION:
            raise InputError(
                f"{name} has format version {version}, and this hedgerules reads up to {FORMAT_VERSION}. "
                "Upgrade hedgerules."
            )
        envelope = msgspec.json.decode(data, type=_FileEnvelope)
        if _compute_checksum(envelope.model) != envelope.checksum:
            raise InputError(f"{name} was edited or damaged after it was saved: its checksum does not match.")
        model = _migrate_model(msgspec.json.decode(envelope.model, type=Model))
        _validate_model(model)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, LookupError) as error:
        raise InputError(f"{name} is damaged or is not a hedgerules model: {error}") from None
    return model


def write_model(model: Model, path: str | os.PathLike[str]) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_model(model))


def read_model(path: str | os.PathLike[str]) -> Model:
    file = Path(path)
    try:
        if file.stat().st_size > MAX_MODEL_BYTES:
            raise InputError(f"{file} is larger than the limit for a model file, {MAX_MODEL_BYTES // 2**20} MB.")
        return deserialize_model(file.read_bytes(), str(file))
    except OSError as error:
        raise InputError(f"Cannot read the model file {file}: {error.strerror}.") from None
