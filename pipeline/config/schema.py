"""Define the typed settings of a run, and map them to dotted keys.

A field without a default has one in conf/config.yaml. A learner's config names an estimator, whose fields supply the
keys, types and defaults.
"""

import codecs
import os
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from pathlib import PurePath
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, NamedTuple, get_type_hints

import msgspec
from msgspec import Meta

from fuzzy_core.errors import InputError, format_suggestion
from fuzzy_core.parsing.notation import DEFAULT_MISSING_MARKERS

DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}

REQUIRED_MARKER = "???"  # OmegaConf's marker for a mandatory value.

TARGET_KEY = "_target_"
FILE_SETTINGS = ("start_from", "hierarchies")
PERFORMANCE_SETTINGS = ("n_jobs",)  # They never change the model.

JOB_ENV_VAR = "HEDGERULES_JOB"


@dataclass
class DataSettings:
    """The table's location, column roles and file format. Options left as None are detected."""

    path: str | None = None
    target: str | None = None
    ignore: list[str] | None = None  # With `start_from`, an empty list lifts the exclusions that None carries over.
    categorical: list[str] = field(default_factory=list)
    numeric: list[str] = field(default_factory=list)
    weight: str | None = None
    group: str | None = None
    time: str | None = None
    exposure: str | None = None
    offset: str | None = None
    test_path: str | None = None

    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    header: int | None = None
    names: list[str] = field(default_factory=list)
    footer: int | None = None
    decimal: str | None = None
    date_order: str | None = None
    missing: list[str] = field(default_factory=lambda: list(DEFAULT_MISSING_MARKERS))

    def get_delimiter(self) -> str | None:
        """Return the character that `delimiter` names."""
        return self.delimiter and DELIMITER_NAMES.get(self.delimiter, self.delimiter)

    def validate(self) -> None:
        separator = self.get_delimiter()
        if separator and (len(separator.encode()) > 1 or separator in '"\r\n'):
            raise InputError(f"data.delimiter must be one ASCII character, tab or space, not {self.delimiter!r}.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"data.decimal must be '.' or ',', not {self.decimal!r}.")
        if self.date_order not in (None, "dmy", "mdy"):
            raise InputError(f"data.date_order must be dmy or mdy, not {self.date_order!r}.")
        if min(self.header or 0, self.footer or 0) < 0:
            raise InputError(f"data.header and data.footer must be at least 0; got {self.header} and {self.footer}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"data.encoding={self.encoding} is unknown. Try utf-8, utf-16 or cp1252.") from None


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    name: Literal["auto", "local", "ray"] = "auto"
    shards: Annotated[int, Meta(ge=1)] | None = None
    """By default, sized from the table and the free cores. In process, each shard has a thread."""
    address: str | None = None
    """A running cluster's HOST:PORT, or `auto`. Without one, Ray starts embedded."""
    wait_seconds: Annotated[float, Meta(gt=0)] = 600.0
    """Timeout for resources on a busy or autoscaling cluster, for all the steps of one allocation together."""


def is_inside_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def get_default_experiment() -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or "hedgerules"


@dataclass(kw_only=True)
class TrackingSettings:
    name: Literal["mlflow", "none"] = "mlflow"
    uri: str | None = None  # Default: MLFLOW_TRACKING_URI, or else mlflow.db in the working directory.
    experiment: str = field(default_factory=get_default_experiment)  # Default: MLFLOW_EXPERIMENT_NAME, if set.
    run_name: str | None = None  # Default: what the sweep varies, the learner and the table.
    register: str | None = None  # Add the model to the registry, as a new version of this name.
    wait_seconds: Annotated[float, Meta(ge=0)] = 300.0  # Timeout for an unresponsive store.

    def validate(self) -> None:
        """Reject a `register` name that MLflow would reject after training."""
        name = self.register
        if name is not None and (not name.strip() or set(name) & set("/:@") or len(name) > 256):
            suggestion = name.strip().translate(str.maketrans("/:@", "---"))[:60] or "credit"
            raise InputError(
                f"tracking.register={name} is not a name for MLflow's registry, which takes 1 to 256 characters "
                f"and no '/', ':' or '@'. Try tracking.register={suggestion}."
            )


@dataclass(kw_only=True)
class RunSettings:
    data: DataSettings
    learner: dict[str, Any]  # `_target_` names an estimator, whose fields are the schema of the other keys.
    engine: EngineSettings
    tracking: TrackingSettings
    seed: Annotated[int, Meta(ge=0, lt=2**32)]
    validation: Literal["auto", "cross", "holdout", "none"]
    folds: Annotated[int, Meta(ge=2, le=1000)]
    # Columns by which the held-out scores are split, or a mapping from such columns to cut points.
    by: list[str] | dict[str, list[Any] | None] = field(default_factory=list)
    report: bool = True  # Whether `train` writes report.html.
    output: str | None = None


class KeySpec(NamedTuple):
    type_hint: Any
    default: Any


def get_schema_keys(schema: Any, prefix: str = "") -> dict[str, KeySpec]:
    keys: dict[str, KeySpec] = {}
    hints = get_type_hints(schema)
    for schema_field in fields(schema):
        if is_dataclass(hint := hints[schema_field.name]):
            keys |= get_schema_keys(hint, f"{prefix}{schema_field.name}.")
        elif schema_field.init:
            keys[prefix + schema_field.name] = KeySpec(hint, _get_field_default(schema_field))
    return keys


def _get_field_default(field: Field[Any]) -> Any:
    if field.default_factory is not MISSING:
        return field.default_factory()
    return REQUIRED_MARKER if field.default is MISSING else field.default


def flatten_config(
    config: Mapping[str, Any], keys: Mapping[str, KeySpec], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield the dotted keys and values of a nested config. A mapping that is itself in `keys` is not expanded."""
    for name, value in config.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in keys:
            yield from flatten_config(value, keys, f"{key}.")
        else:
            yield key, value


def unflatten_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `flatten_config`."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        section = nested
        for segment in sections:
            section = section.setdefault(segment, {})
        section[name] = value
    return nested


def make_unknown_key_error(
    unknown_key: str, keys: Mapping[str, KeySpec], suffix: str = " Add --help to list the settings."
) -> InputError:
    """Build the error for an unknown key. Suggestions compare last segments, since a shared prefix hides typos."""
    section, _, leaf = unknown_key.rpartition(".")
    by_leaf = {key.rpartition(".")[2]: key for key in sorted(keys, key=lambda key: key.startswith(f"{section}."))}
    if section == "learner":  # Another learner's setting should not be taken for a mistyped data.* key.
        by_leaf = {other: key for other, key in by_leaf.items() if key.startswith("learner.") or other == leaf}
    hint = format_suggestion(leaf, by_leaf)
    for candidate, key in by_leaf.items():
        hint = hint.replace(repr(candidate), repr(key))
    return InputError(f"There is no setting {unknown_key!r}.{hint}{suffix}")


def resolve_estimator_class(learner: Mapping[str, Any]) -> Any:
    if not (target := learner.get(TARGET_KEY)):
        raise InputError("This command needs learner=NAME. Add --help to list the learners.")
    try:
        cls = resolve_name(str(target))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"learner.{TARGET_KEY}={target} cannot be imported: {error}") from error
    if not (is_dataclass(cls) and hasattr(cls, "fit_shards")):
        raise InputError(f"learner.{TARGET_KEY}={target} is not a hedgerules estimator.")
    return cls


def get_learner_keys(learner: Mapping[str, Any]) -> dict[str, KeySpec]:
    keys = {f"learner.{TARGET_KEY}": KeySpec(str, None)} | get_schema_keys(resolve_estimator_class(learner), "learner.")
    return keys | {"learner.random_state": KeySpec(int, "${seed}")}


def is_regression_learner(learner: Mapping[str, Any]) -> bool:
    return bool(resolve_estimator_class(learner).is_regression)


def get_learner_files(learner: Mapping[str, Any]) -> dict[str, str]:
    """Return the paths of the files that the learner reads, by setting."""
    return {name: learner[name] for name in FILE_SETTINGS if isinstance(learner.get(name), str)}


def is_importable(learner: Mapping[str, Any]) -> bool:
    """Check that another process can import the estimator, which fails if a script or notebook defines it."""
    return not learner[TARGET_KEY].startswith("__main__.")


def build_estimator(learner: Mapping[str, Any]) -> Any:
    params = {name: value for name, value in learner.items() if name != TARGET_KEY}
    estimator = resolve_estimator_class(learner)(**params)
    estimator.check_settings()
    return estimator


def get_learner_name(settings: RunSettings) -> str:
    return str(resolve_estimator_class(settings.learner).learner)


def get_table_name(settings: RunSettings) -> str:
    return get_path_stem(settings.data.path or "breast_cancer")


def get_path_stem(path: str) -> str:
    return PurePath(path.partition("?")[0]).name.split(".")[0] or "table"


class SubmittedJob(msgspec.Struct, frozen=True):
    name: str
    """The Ray submission ID, which is unique only within a cluster."""
    id: str
    scratch_output: str | None = None
    """The job's `output`, if that directory is deleted when the job ends."""
    sources: dict[str, str] = {}
    """Each uploaded file's path on the submitter's machine, by its path in the job."""

    def to_env_vars(self) -> dict[str, str]:
        return {JOB_ENV_VAR: msgspec.json.encode(self).decode()}


def get_submitted_job() -> SubmittedJob | None:
    return msgspec.json.decode(os.environ[JOB_ENV_VAR], type=SubmittedJob) if JOB_ENV_VAR in os.environ else None
