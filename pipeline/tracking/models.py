"""Log and register models in MLflow, and fetch models and outputs from it.

A logged model consists of model.json and this project's source, with no pickle.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from importlib.metadata import version
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities import LoggedModelOutput, Run
from mlflow.exceptions import MlflowException
from mlflow.models import Model as MlflowModel
from mlflow.models import ModelSignature
from mlflow.store.artifact.utils.models import get_model_name_and_version
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType

import fuzzy_core
import pipeline
from fuzzy_core.errors import InputError
from fuzzy_core.model.model import Model
from fuzzy_core.model.serialization import read_model
from pipeline.config.schema import TrackingSettings
from pipeline.config.secrets import redact_secrets
from pipeline.errors import TrackingError
from pipeline.scoring import build_output_schema, get_input_columns
from pipeline.tracking import records, tags
from pipeline.tracking.store import (
    TrackingStore,
    connect_to_store,
    format_root_cause,
    resolve_store_uri,
    use_default_store,
)
from pipeline.tracking.tracker import set_mlflow_defaults

LOGGED_MODEL_NAME = "model"
LOADER_PACKAGE = "hedgerules_model"  # Not "pipeline", which the program that loads the model may have a module of.
# MLflow, and every distribution that the logged code imports.
SERVING_REQUIREMENTS = (
    *("joblib", "llvmlite", "matplotlib", "mlflow", "msgspec", "numba", "numpy", "pandas", "pyarrow", "pyyaml"),
    *("scikit-learn", "scipy", "threadpoolctl", "wcwidth"),
)
MLFLOW_TYPES = {"int64": "long", "bool": "boolean"}

UNITY_CATALOG_SCHEMES = ("databricks-uc", "uc")
UNITY_CATALOG_NAME = re.compile(r"[^.\s]+\.[^.\s]+\.[^.\s]+")

TRACKING_ONLY_ARTIFACTS = ("config.yaml", "columns.txt")
RUNS_PER_PAGE = 1000


def log_model(model: Model, file: Path, store: TrackingStore, run_id: str) -> str:
    """Log `model` as an output of the run, and return its model ID.

    These are the steps of MLflow's `Model.log`, which cannot be retried as a whole: only some are idempotent.
    """
    client = store.client
    logged = store.call_once(
        client.create_logged_model, store.experiment_id, LOGGED_MODEL_NAME, run_id, model_type=model.learner
    )
    model_id = str(logged.model_id)
    try:
        store.call_once(client.log_outputs, run_id, [LoggedModelOutput(model_id, step=0)])
        with TemporaryDirectory() as directory:
            metadata = MlflowModel(logged.artifact_location, run_id, model_uuid=model_id, model_id=model_id)
            model_directory = _save_model(model, file, metadata, Path(directory))
            store.call_with_retry(client.log_model_artifacts, model_id, model_directory)
    except Exception:
        with suppress(Exception):  # The first error is the one to report.
            store.call_with_retry(client.finalize_logged_model, model_id, "FAILED")
        raise
    store.call_with_retry(client.finalize_logged_model, model_id, "READY")
    return model_id


def _save_model(model: Model, file: Path, metadata: MlflowModel, directory: Path) -> str:
    model_directory = str(directory / LOGGED_MODEL_NAME)
    with redirect_stderr(StringIO()):  # MLflow asks for an input example, which would be a training row.
        mlflow.pyfunc.save_model(
            model_directory,
            loader_module=f"{LOADER_PACKAGE}.serving",
            data_path=str(file),
            code_paths=_copy_code(directory),
            mlflow_model=metadata,
            pip_requirements=[f"{package}=={version(package)}" for package in SERVING_REQUIREMENTS],
            signature=_build_signature(model),
        )
    return model_directory


def _copy_code(directory: Path) -> list[str]:
    core_root, pipeline_root = Path(fuzzy_core.__path__[0]), Path(pipeline.__path__[0])
    _copy_modules(core_root.rglob("*.py"), core_root, directory / core_root.name)
    _copy_modules(
        [pipeline_root / "serving.py", pipeline_root / "scoring.py"], pipeline_root, directory / LOADER_PACKAGE
    )
    (directory / LOADER_PACKAGE / "__init__.py").touch()
    return [str(directory / core_root.name), str(directory / LOADER_PACKAGE)]


def _copy_modules(modules: Iterable[Path], root: Path, package: Path) -> None:
    """Copy `modules` without permissions. MLflow preserves them, and cannot delete a read-only copy."""
    for module in modules:
        copy = package / module.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(module.read_bytes())


def _build_signature(model: Model) -> ModelSignature:
    """Build a signature with untyped inputs, or MLflow would reject an integer or a null in a double column."""
    inputs = [ColSpec(AnyType(), c.name, required=c.name != model.exposure) for c in get_input_columns(model)]
    schema = build_output_schema(model)
    outputs = [ColSpec(MLFLOW_TYPES.get(str(field.type), str(field.type)), field.name) for field in schema]
    params = ParamSchema([ParamSpec("reasons", "long", 0), ParamSpec("points", "boolean", False)])
    return ModelSignature(Schema([*inputs]) if inputs else None, Schema([*outputs]), params)


def check_registry(store: TrackingStore, name: str) -> None:
    """Raise InputError if the registry rejects `name` or denies access. Write access has no read-only test."""
    with use_default_store(store.uri):
        registry_uri = mlflow.get_registry_uri()
    if registry_uri.partition(":")[0] in UNITY_CATALOG_SCHEMES and not UNITY_CATALOG_NAME.fullmatch(name):
        raise InputError(
            f"tracking.register={name} is not a Unity Catalog name, which has three levels and no spaces: "
            "CATALOG.SCHEMA.MODEL."
        )
    try:
        store.call_with_retry(_check_access, store, name)
    except Exception as error:  # Each registry plugin has its own exception types.
        raise InputError(
            f"Cannot use tracking.register={name} in the model registry at {redact_secrets(registry_uri)}: "
            f"{format_root_cause(error)}\nCheck your permissions, or leave out tracking.register."
        ) from error


def _check_access(store: TrackingStore, name: str) -> None:
    try:
        store.client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code == "PERMISSION_DENIED":
            # A server that grants no default permission also denies reading a name that does not exist yet.
            store.client.create_registered_model(name)
        elif error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
            raise


def register_model(store: TrackingStore, name: str, model_id: str, description: str) -> str:
    """Add the logged model `model_id` as a new version of `name`, and return the version."""

    def create_version() -> str:
        with redirect_stderr(StringIO()):  # MLflow prints its progress.
            return str(mlflow.register_model(f"models:/{model_id}", name).version)

    version = store.call_once(create_version)
    store.call_with_retry(store.client.update_model_version, name, version, description)
    return version


def find_registered_version(uri: str, settings: TrackingSettings) -> tuple[str, str] | None:
    store_uri = resolve_store_uri(settings)
    connect_to_store(store_uri)
    with use_default_store(store_uri):
        try:
            name, *versions = get_model_name_and_version(MlflowClient(), uri)
        except Exception as error:  # Each registry plugin has its own exception types.
            raise InputError(f"Cannot fetch {uri}: {format_root_cause(error)}") from error
    return (name, str(versions[0])) if versions else None


def read_logged_model(uri: str, settings: TrackingSettings) -> Model:
    store_uri = resolve_store_uri(settings)
    client = connect_to_store(store_uri)
    with TemporaryDirectory() as directory, use_default_store(store_uri):
        try:
            if uri.startswith("runs:/"):
                run_id, _, path = uri.removeprefix("runs:/").strip("/").partition("/")
                file = Path(
                    client.download_artifacts(run_id, "model.json" if path in ("", "model") else path, directory)
                )
            else:
                file = Path(download_artifacts(uri, dst_path=directory), "data", "model.json")
        except Exception as error:  # Each artifact store has its own exception types.
            raise InputError(f"Cannot fetch {uri}: {format_root_cause(error)}") from error
        if not file.is_file():
            raise InputError(f"{uri} is not a hedgerules model.")
        return read_model(file)


@dataclass(frozen=True)
class JobRuns:
    """The runs that one submitted job recorded."""

    settings: TrackingSettings
    job_id: str

    def download_outputs(self) -> Iterator[tuple[str, dict[str, bytes]]]:
        """Yield each run's subdirectory of the job's output, with its files by name."""
        store = TrackingStore(resolve_store_uri(self.settings), "", self.settings.wait_seconds)
        with set_mlflow_defaults():
            try:
                for run in store.call_with_retry(self._search_runs, store.client):
                    if tags.UPLOADED in run.data.tags and tags.SUBDIRECTORY in run.data.tags:
                        subdirectory = Path(run.data.tags[tags.SUBDIRECTORY]).name
                        yield subdirectory, store.call_with_retry(_download_run_files, store.client, run)
            except Exception as error:
                cause = format_root_cause(error)
                raise TrackingError(f"Cannot fetch from {redact_secrets(store.uri)}: {cause}") from error

    def end_unfinished_runs(self, status: str, reason: str) -> None:
        """End the runs that are still RUNNING because the job was killed or could not reach MLflow."""
        with set_mlflow_defaults():
            client = connect_to_store(resolve_store_uri(self.settings))
            try:
                for run in self._search_runs(client):
                    if run.info.status == "RUNNING":
                        client.log_batch(run.info.run_id, tags=records.build_failure_tags(reason, status == "FAILED"))
                        client.set_terminated(run.info.run_id, status)
            except Exception as error:
                raise TrackingError(f"MLflow failed: {format_root_cause(error)}") from error

    def _search_runs(self, client: MlflowClient) -> list[Run]:
        if not (experiment := client.get_experiment_by_name(self.settings.experiment)):
            return []
        query = f"tags.`{tags.JOB_ID}` = '{self.job_id}'"
        runs: list[Run] = []
        token = None
        while True:
            page = client.search_runs([experiment.experiment_id], query, max_results=RUNS_PER_PAGE, page_token=token)
            runs += page
            if not (token := page.token):
                return runs


def _download_run_files(client: MlflowClient, run: Run) -> dict[str, bytes]:
    with TemporaryDirectory() as download:
        root = Path(client.download_artifacts(run.info.run_id, "", download))
        files = {file.relative_to(root).as_posix(): file for file in root.rglob("*") if file.is_file()}
        return {name: file.read_bytes() for name, file in files.items() if name not in TRACKING_ONLY_ARTIFACTS}
