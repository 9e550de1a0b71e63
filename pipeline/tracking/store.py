"""Open and configure an MLflow store, and retry calls through an outage."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import mlflow
import sqlalchemy
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from fuzzy_core.errors import InputError
from fuzzy_core.files import write_atomically
from pipeline.config.schema import TrackingSettings
from pipeline.config.secrets import redact_secrets
from pipeline.environment import override_environment
from pipeline.tracking.views import build_experiment_tags

log = logging.getLogger(__name__)

SQLITE_PREFIX = "sqlite:///"
DEFAULT_URI = f"{SQLITE_PREFIX}mlflow.db"
DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
ARTIFACT_DIRECTORY = "mlartifacts"
NO_HTTP_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
CONNECTION_PROBE_ENV = NO_HTTP_RETRIES | {"MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
TRANSIENT_CLIENT_ERRORS = (408, 429)  # Request Timeout and Too Many Requests ask the client to retry.
MAX_STORE_ATTEMPTS = 3  # For a call that fails while the store is reachable.
RETRY_DELAY_SECONDS = 1.0


_creation_lock = threading.Lock()


@dataclass
class TrackingStore:
    uri: str
    experiment_id: str
    wait_seconds: float
    outage_start_time: float | None = None  # Shared by all calls, so that `wait_seconds` applies once per outage.

    @property
    def client(self) -> MlflowClient:
        return MlflowClient(self.uri)

    def call_with_retry[Result](self, function: Callable[..., Result], *args: Any, **options: Any) -> Result:
        """Make an idempotent call, retrying transient errors and waiting while the store is unreachable."""
        failure_count = 0
        while True:
            try:
                with use_default_store(self.uri):
                    result = function(*args, **options)
            except Exception as error:  # Each artifact store and plugin has its own exception types.
                failure_count += 1
                if failure_count == MAX_STORE_ATTEMPTS or _is_client_error(error):
                    raise
                time.sleep(min(RETRY_DELAY_SECONDS, self.wait_seconds))
                if not self._wait_until_reachable():
                    raise
            else:
                self.outage_start_time = None
                return result

    def call_once[Result](self, function: Callable[..., Result], *args: Any, **options: Any) -> Result:
        """Wait for the store, then make a call that is not idempotent. A failed call may have taken effect."""
        self._wait_until_reachable()
        with use_default_store(self.uri), override_environment(NO_HTTP_RETRIES):
            result = function(*args, **options)
        self.outage_start_time = None
        return result

    def find_latest_run(self, search_filter: str) -> Run | None:
        runs = self.call_with_retry(self.client.search_runs, [self.experiment_id], search_filter, max_results=1)
        return runs[0] if runs else None

    @contextmanager
    def lock_run_creation(self) -> Iterator[None]:
        """Exclude other threads, and on SQLite other processes, between a search and the run that depends on it."""
        database = get_sqlite_path(self.uri)
        with _creation_lock, FileLock(f"{database}.lock") if database else nullcontext():
            yield

    def _wait_until_reachable(self) -> bool:
        while not self._is_reachable():
            if self.outage_start_time is None:
                self.outage_start_time = time.time()
                log.warning(f"MLflow does not answer. Waiting up to {self.wait_seconds:.0f} s for it.")
            if time.time() >= self.outage_start_time + self.wait_seconds:
                return False
            time.sleep(RETRY_DELAY_SECONDS)
        return True

    def _is_reachable(self) -> bool:
        try:
            connect_to_store(self.uri)
        except InputError as error:
            return _is_client_error(error)  # A rejection is an answer, and waiting would not change it.
        return True


def _is_client_error(error: BaseException) -> bool:
    """Check whether the server rejected the request with a 4xx status, which a retry would not change."""
    # The outermost status decides: the chain may end in an unrelated exception that was being handled.
    status = next(filter(None, map(_get_http_status, _list_causes(error))), 0)
    return 400 <= status < 500 and status not in TRANSIENT_CLIENT_ERRORS


def _get_http_status(error: BaseException) -> int | None:
    if isinstance(error, MlflowException):
        # MLflow maps a status that it has no error code for, such as 413, to 500. The message has the true one.
        match = re.search(r"failed with error code (\d{3})", error.message)
        return int(match[1] if match else error.get_http_status_code())
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None)


def _list_causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    return causes


def resolve_store_uri(settings: TrackingSettings) -> str:
    """Resolve the tracking URI and reject file stores. MLflow checks other schemes, because plugins add some."""
    uri = settings.uri or (mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else DEFAULT_URI)
    scheme = urlsplit(uri).scheme
    if scheme == "file" or (len(scheme) < 2 and not uri.startswith("databricks")):
        raise InputError(
            f"tracking.uri={uri} is not a store. Write {SQLITE_PREFIX}PATH.db, or a server's http:// address."
        )
    return f"{SQLITE_PREFIX}{database}" if (database := get_sqlite_path(uri)) else uri


def get_sqlite_path(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE_PREFIX)).expanduser().resolve() if uri.startswith(SQLITE_PREFIX) else None


def format_server_url(uri: str) -> str:
    return redact_secrets(uri).replace("***@", "").rstrip("/")


def format_run_url(uri: str, experiment_id: str, run_id: str) -> str:
    if uri.startswith(("http://", "https://")):
        return f"{format_server_url(uri)}/#/experiments/{experiment_id}/runs/{run_id}"
    return f"runs:/{run_id}"


def open_store(settings: TrackingSettings, experiment_id: str | None = None) -> TrackingStore:
    """Open a store for writing. Create the SQLite database and the experiment if they do not exist."""
    uri = resolve_store_uri(settings)
    if not (database := get_sqlite_path(uri)):
        client = connect_to_store(uri)
        with _translate_connection_errors(uri):
            experiment_id = experiment_id or _get_or_create_experiment(client, settings.experiment, None)
            _check_logged_model_support(client, uri, experiment_id)
        return TrackingStore(uri, experiment_id, settings.wait_seconds)
    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{database}.lock"), _translate_connection_errors(uri):
        if not database.exists():
            _create_sqlite_store(database)
        client = connect_to_store(uri)
        artifacts = database.with_name(ARTIFACT_DIRECTORY).as_uri()
        experiment_id = experiment_id or _get_or_create_experiment(client, settings.experiment, artifacts)
    return TrackingStore(uri, experiment_id, settings.wait_seconds)


def connect_to_store(uri: str) -> MlflowClient:
    """Return a client, or raise InputError if the store does not exist or is unreachable."""
    if (database := get_sqlite_path(uri)) and not database.exists():
        raise InputError(f"There is no MLflow store at {database}. Change to its directory, or set tracking.uri.")
    with _translate_connection_errors(uri), override_environment(CONNECTION_PROBE_ENV):
        if uri.partition(":")[0].partition("+")[0] in DATABASE_SCHEMES:
            # MLflow itself would try for over a minute.
            sqlalchemy.inspect(sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool)).get_table_names()
        client = MlflowClient(uri)
        client.search_experiments(max_results=1)
    return client


@contextmanager
def use_default_store(uri: str) -> Iterator[None]:
    """Make `uri` MLflow's default store within the context, for the calls that take no client."""
    with override_environment({"MLFLOW_TRACKING_URI": uri}):
        if (caller_uri := mlflow.get_tracking_uri()) == uri:
            yield
            return
        mlflow.set_tracking_uri(uri)
        try:
            yield
        finally:
            mlflow.set_tracking_uri(caller_uri)


@contextmanager
def _translate_connection_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot use MLflow at {redact_secrets(uri)}: {format_root_cause(error)}\n"
            "Check tracking.uri and that the server is running, or use tracking=none."
        ) from error


def format_root_cause(error: BaseException) -> str:
    """Format the first line of the root cause if it is an OSError, or else of `error`, without secrets."""
    causes = _list_causes(error)
    cause = causes[-1] if isinstance(causes[-1], OSError) else error
    return redact_secrets((str(cause).strip() or type(cause).__name__).splitlines()[0])[:300]


def _check_logged_model_support(client: MlflowClient, uri: str, experiment_id: str) -> None:
    try:
        client.search_logged_models([experiment_id], max_results=1)
    except MlflowException as error:
        if error.error_code != "ENDPOINT_NOT_FOUND":
            raise
        raise InputError(
            f"The server at {redact_secrets(uri)} is older than MLflow 3, and cannot hold the model. Upgrade it, "
            f"record here with tracking.uri={DEFAULT_URI}, or use tracking=none."
        ) from error


def _create_sqlite_store(database: Path) -> None:
    """Create the database atomically, because a store whose creation was interrupted can never be opened."""
    log.info(f"Creating the MLflow store {database}.")
    with write_atomically(database) as temporary_path:
        MlflowClient(f"{SQLITE_PREFIX}{temporary_path}")


def _get_or_create_experiment(client: MlflowClient, name: str, artifacts: str | None) -> str:
    if not (experiment := client.get_experiment_by_name(name)):
        try:
            return client.create_experiment(name, artifacts, build_experiment_tags())
        except MlflowException:
            if not (experiment := client.get_experiment_by_name(name)):  # A concurrent run may have created it.
                raise
    if experiment.lifecycle_stage != "active":
        raise InputError(f"The MLflow experiment {name!r} was deleted. Restore it, or set tracking.experiment.")
    return str(experiment.experiment_id)


def get_active_run_ids(settings: TrackingSettings) -> tuple[str | None, str | None]:
    """Return the IDs of the caller's experiment and active run, unless `settings` name another store or experiment."""
    default = TrackingSettings()
    if settings.experiment != default.experiment or (settings.uri and not _is_active_store(settings)):
        return None, None
    if run := mlflow.active_run():
        return run.info.experiment_id, run.info.run_id
    return os.environ.get("MLFLOW_EXPERIMENT_ID"), None  # Set by `mlflow.set_experiment`.


def _is_active_store(settings: TrackingSettings) -> bool:
    caller_uri = mlflow.get_tracking_uri()
    is_file_store = caller_uri.startswith(("file:", "/"))
    return not is_file_store and resolve_store_uri(settings) == resolve_store_uri(TrackingSettings(uri=caller_uri))
