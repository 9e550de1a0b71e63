"""Load the model that `model=` names: a file, its directory, a URI of either, or an MLflow URI."""

from collections.abc import Iterable
from dataclasses import dataclass

from fuzzy_core.errors import MAX_MODEL_BYTES, InputError
from fuzzy_core.model.model import Model
from fuzzy_core.model.serialization import deserialize_model
from pipeline.config.schema import TrackingSettings
from pipeline.data.storage import Location
from pipeline.data.writing import MLFLOW_SCHEMES, resolve_model_file


def load_model(source: str, tracking: TrackingSettings) -> Model:
    if source.startswith(MLFLOW_SCHEMES):
        from pipeline.tracking import fetch_model

        return fetch_model(source, tracking)
    file = resolve_model_file(source)
    if not file.is_file():
        raise InputError(f"Cannot read the model file {file}: No such file or directory.")
    if file.get_size() > MAX_MODEL_BYTES:
        raise InputError(f"{file} is larger than the limit for a model file, {MAX_MODEL_BYTES // 2**20} MB.")
    return deserialize_model(file.read_bytes(), str(file))


@dataclass(frozen=True)
class VersionedModel:
    model: Model
    source: str
    registered_version: tuple[str, str] | None  # The name and the version in MLflow's registry.


def load_versioned_model(source: str, tracking: TrackingSettings) -> VersionedModel:
    """Load a model, resolving an alias first, so that the version is that of the model even if the alias moves."""
    from pipeline.tracking import resolve_version

    version = resolve_version(source, tracking) if source.startswith("models:/") else None
    return VersionedModel(
        load_model("models:/{}/{}".format(*version) if version else source, tracking), source, version
    )


def resolve_output_file(output: str, inputs: Iterable[str | None]) -> Location:
    """Return the location of `output`, after checking that it is writable and is not one of `inputs`."""
    file = Location.from_path(output)
    input_files = (resolve_model_file(path) for path in inputs if path and not path.startswith(MLFLOW_SCHEMES))
    if file.is_file() and any(map(file.is_same_file, input_files)):
        raise InputError(f"output={file} would overwrite a file that this command reads. Choose another name.")
    file.check_writable()
    return file
