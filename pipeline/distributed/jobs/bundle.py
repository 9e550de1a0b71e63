"""Validate a command for submission, and bundle the code and files that it needs."""

import argparse
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import fuzzy_core
import pipeline
from fuzzy_core.errors import InputError
from pipeline.config.app import parse_jobs
from pipeline.config.command_line import parse_settings
from pipeline.config.compose import CONFIG_DIRECTORY
from pipeline.config.schema import (
    DataSettings,
    EngineSettings,
    RunSettings,
    SubmittedJob,
    TrackingSettings,
    get_learner_files,
)
from pipeline.config.secrets import redact_secrets
from pipeline.data import plan_table
from pipeline.data.writing import MLFLOW_SCHEMES, resolve_model_file
from pipeline.distributed.jobs.cleanup import SCRATCH_OUTPUT_DIRECTORY, UPLOADS_DIRECTORY

MAX_UPLOAD_BYTES = 100_000_000  # Ray's dashboard takes at most 100 MiB in one request.
WORK_DIRECTORY = "hedgerules_job"
LAUNCHER_PATH = "hydra_plugins/hedgerules_launcher.py"  # Other projects' plugins share its directory.
# numba's cached kernels are uploaded too. A node uses those that match its processor.
IGNORED_PATTERNS = ("*.pyc", "*.tmp*", ".*")
DELTA_METADATA_PATTERNS = ("_delta_log/**/*", "**/deletion_vector_*.bin")  # They determine which rows are live.
JOB_STOP_GRACE_SECONDS = 45  # For a stopped job to end its runs and clean up. Ray's default is 3.
MODEL_KEYS = ("model", "compare_model")


class JobBundle:
    """Staging directory with copies of a job's files, so that nothing else is sent and no .gitignore applies.

    Code and tables are separate uploads, so that a node keeps its compiled kernels between jobs.
    """

    def __init__(self, directory: Path) -> None:
        self._work_directory = directory / WORK_DIRECTORY
        self._code_directory = directory / "code"
        self._uploads: dict[Path, str] = {}
        self._upload_bytes = 0
        self._work_directory.mkdir()
        ignore = shutil.ignore_patterns(*IGNORED_PATTERNS)
        for package in (fuzzy_core, pipeline):
            source = Path(next(iter(package.__path__)))
            shutil.copytree(source, self._code_directory / source.name, ignore=ignore)
        shutil.copytree(CONFIG_DIRECTORY, self._code_directory / "pipeline" / "conf", dirs_exist_ok=True)
        _copy_file(Path(pipeline.__path__[0]).parent / LAUNCHER_PATH, self._code_directory / LAUNCHER_PATH)

    @property
    def sources(self) -> dict[str, str]:
        return {remote_path: str(local_path) for local_path, remote_path in self._uploads.items()}

    def build_runtime_env(self, job: SubmittedJob) -> dict[str, Any]:
        """Build a runtime environment that uploads the work directory as a module, on the job's PYTHONPATH.

        Each node would extract a `working_dir` again, so nodes that share a disk would delete the driver's copy.
        """
        (self._work_directory / "JOB").write_text(job.id)  # Identical uploads would share one directory.
        return {
            "py_modules": [str(path) for path in (self._work_directory, *sorted(self._code_directory.iterdir()))],
            "env_vars": job.to_env_vars() | {"RAY_JOB_STOP_WAIT_TIME_S": str(JOB_STOP_GRACE_SECONDS)},
            "config": {"eager_install": False},  # Only nodes that work on the table get a copy.
        }

    def add_table(self, settings: DataSettings, path: str) -> str:
        """Add a table and return its path in the job. A URI, or an absolute path absent here, is not uploaded."""
        local_path = Path(path).expanduser()
        if "://" in path or (local_path.is_absolute() and not local_path.exists()):
            return path
        files = [Path(name) for name in plan_table(settings, path).file_paths]
        if (local_path / "_delta_log").is_dir():
            for pattern in DELTA_METADATA_PATTERNS:
                files += filter(Path.is_file, local_path.resolve().glob(pattern))
        return self._add_upload(local_path, files)

    def add_file(self, path: str) -> str:
        local_path = Path(path).expanduser()
        return self._add_upload(local_path, [local_path.resolve()])

    def add_config_dir(self, arguments: Sequence[str]) -> list[str]:
        """Add the YAML files of --config-dir, if given, and return the arguments that point the job at the copy."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("-cd", "--config-dir", type=Path)
        directory = parser.parse_known_args(arguments)[0].config_dir
        if directory is None:
            return []
        for file in directory.rglob("*.yaml"):
            _copy_file(file, self._work_directory / UPLOADS_DIRECTORY / "config" / file.relative_to(directory))
        return [f"--config-dir={UPLOADS_DIRECTORY}/config"]

    def _add_upload(self, path: Path, files: Sequence[Path]) -> str:
        local_path = path.resolve()
        if local_path in self._uploads:
            return self._uploads[local_path]
        self._upload_bytes += sum(file.stat().st_size for file in files)
        if self._upload_bytes > MAX_UPLOAD_BYTES:
            raise InputError(
                f"{path} is too large to upload ({self._upload_bytes / 1e6:,.0f} MB; a job takes "
                f"{MAX_UPLOAD_BYTES / 1e6:.0f}). "
                "Put it on storage that every node can read and give its URI, such as s3://bucket/table/. "
                "If every node has it at this absolute path, add upload=false before the command."
            )
        remote_path = Path(UPLOADS_DIRECTORY, str(len(self._uploads)), local_path.name)
        for file in files:
            _copy_file(file, self._work_directory / remote_path / file.relative_to(local_path))
        self._uploads[local_path] = remote_path.as_posix()
        return self._uploads[local_path]


def _copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


class CommandSettings(Protocol):
    """The settings that every command that can be submitted has."""

    @property
    def data(self) -> DataSettings: ...
    @property
    def engine(self) -> EngineSettings: ...
    @property
    def tracking(self) -> TrackingSettings: ...
    @property
    def output(self) -> str | None: ...


@dataclass(frozen=True)
class Submission:
    arguments: Sequence[str]
    runs: Sequence[CommandSettings]
    tracking_server: str | None  # The MLflow server that will hold the results, or that has the model to score with.

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], schema: type[CommandSettings] = RunSettings) -> Submission:
        """Parse and validate `arguments`, which begin with the name of a command whose settings are `schema`."""
        _check_no_secrets(arguments)
        runs: list[CommandSettings]
        if schema is RunSettings:
            runs = [job.settings for job in parse_jobs(RunSettings, arguments[1:])]
        else:
            runs = [parse_settings(schema, arguments[1:])]
            if not runs[0].data.path:
                raise InputError(f"{arguments[0]} needs data.path=, the table to score.")
        if len({(_get_tracking_server(run), run.output) for run in runs}) > 1:
            raise InputError("The runs of a submitted sweep share one output= and one MLflow server.")
        submission = cls(arguments, runs, _get_tracking_server(runs[0]))
        for run in runs:
            paths = *_get_table_paths(run).values(), *_get_model_paths(run).values()
            _check_no_secrets(filter(None, (*paths, run.output, _get_tracking_uri(run))))
            run.tracking.validate()
            if run.engine.address:
                raise InputError("A submitted job runs on the cluster that it is sent to. Leave out engine.address.")
            submission._check_results_persist(run)
        return submission

    @property
    def is_tracked(self) -> bool:
        """Whether the job's outputs go to an MLflow server. `predict` records no run."""
        return bool(self.tracking_server) and self.arguments[0] != "predict"

    @property
    def cluster_output(self) -> str | None:
        """`output` if it is a URI or an absolute path, which the cluster writes and which outlives the job."""
        output = self.runs[0].output
        return output if output and ("://" in output or Path(output).is_absolute()) else None

    @property
    def local_output(self) -> str | None:
        """`output` if it is a relative path, to which the results are downloaded when the job ends."""
        return None if self.cluster_output else self.runs[0].output

    def build_job_arguments(self, bundle: JobBundle, upload: bool) -> list[str]:
        """Append overrides with the job's paths to the arguments. The last value of a repeated key wins."""
        paths: dict[str, dict[str, str]] = {}  # Remote values by key, then by local value.
        for run in self.runs:
            for key, path in _get_table_paths(run).items():
                if path not in (remote_paths := paths.setdefault(key, {})):
                    remote_paths[path] = bundle.add_table(run.data, path) if upload else _to_absolute_path(path)
            for key, path in _get_model_paths(run).items():
                paths[key] = {path: self._upload_model(run, key, path, bundle)}
        learners = [run.learner for run in self.runs if isinstance(run, RunSettings)]
        for key in {key for learner in learners for key, text in get_learner_files(learner).items() if _is_file(text)}:
            paths[f"learner.{key}"] = _upload_learner_files(key, [learner.get(key) for learner in learners], bundle)
        paths["output"] = {"": self.cluster_output or SCRATCH_OUTPUT_DIRECTORY}
        if self.tracking_server:
            paths["tracking.uri"] = {"": self.tracking_server}
        if os.environ.get("MLFLOW_EXPERIMENT_NAME"):  # The job does not inherit this environment.
            paths["tracking.experiment"] = {run.tracking.experiment: run.tracking.experiment for run in self.runs}
        appended = [f"{key}={','.join(map(_escape_override_value, values.values()))}" for key, values in paths.items()]
        return [*self.arguments, *bundle.add_config_dir(self.arguments), *appended]

    def _upload_model(self, run: CommandSettings, key: str, source: str, bundle: JobBundle) -> str:
        """Add a local model file and return its path in the job. Any other source is left for the cluster to read."""
        if source.startswith(MLFLOW_SCHEMES):
            if not (self.tracking_server or _has_absolute_store(run)):
                raise InputError(
                    f"{key}={source} is in an MLflow store that the cluster cannot reach. "
                    "Give tracking.uri=http://... of an MLflow server, or the path of the model's file."
                )
            return source
        if "://" in source:
            return source
        if (file := resolve_model_file(source)).is_file():
            return bundle.add_file(file.path)
        if not Path(source).is_absolute():
            raise InputError(f"Cannot read the model file {file}: No such file or directory.")
        return source

    def _check_results_persist(self, run: CommandSettings) -> None:
        if self.arguments[0] == "predict":
            if not self.cluster_output:
                raise InputError(
                    f"output={run.output} would be lost with the job's scratch directory on the cluster. Give a URI, "
                    "such as s3://bucket/scored/, or an absolute path on storage that the nodes share."
                )
            return
        if self.tracking_server:
            return
        if not self.cluster_output:
            raise InputError(
                "This job's results would be lost with its scratch directory on the cluster. Set tracking.uri to "
                "the http:// URL of an MLflow server that the cluster can reach, or output to a URI or absolute path."
            )
        if run.tracking.name != "none" and not _has_absolute_store(run):
            raise InputError(
                "This job's MLflow store would be lost with its scratch directory on the cluster. "
                "Give tracking.uri=http://... of an MLflow server, or tracking=none."
            )


def _get_table_paths(run: CommandSettings) -> dict[str, str]:
    """Return the paths of the tables that `run` reads, by key. Only `monitor`'s `reference` is a path."""
    paths = {"data.path": run.data.path, "data.test_path": run.data.test_path}
    paths["reference"] = getattr(run, "reference", None)
    return {key: path for key, path in paths.items() if path and isinstance(path, str)}


def _get_model_paths(run: CommandSettings) -> dict[str, str]:
    return {key: path for key in MODEL_KEYS if (path := getattr(run, key, None))}


def _upload_learner_files(key: str, values: Sequence[object], bundle: JobBundle) -> dict[str, str]:
    if not all(isinstance(value, str) for value in values):
        raise InputError(f"learner.{key} names a file in only some of this sweep's runs. Submit them separately.")
    return {value: bundle.add_file(value) if _is_file(value) else value for value in map(str, values)}


def _has_absolute_store(run: CommandSettings) -> bool:
    return "sqlite:////" in (_get_tracking_uri(run) or "")


def _is_file(text: str) -> bool:
    return os.path.isfile(os.path.expanduser(text))  # noqa: PTH111, PTH113 (Path raises on a long text)


def _get_tracking_uri(run: CommandSettings) -> str | None:
    return None if run.tracking.name == "none" else run.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")


def _get_tracking_server(run: CommandSettings) -> str | None:
    """Return the tracking URI if it is a server. Other stores keep artifacts on the disk of the job's node."""
    uri = _get_tracking_uri(run)
    is_local = not uri or uri.startswith(("sqlite", "postgresql", "mysql", "mssql", "file:", "/", "."))
    return None if is_local or not (":" in str(uri) or uri == "databricks") else uri


def _check_no_secrets(texts: Iterable[str]) -> None:
    for text in texts:
        if redact_secrets(text) != text:
            raise InputError(
                f"{redact_secrets(text)} holds a secret, and everyone who uses a cluster can read a job's command. "
                "Set it on the nodes instead: MLFLOW_TRACKING_PASSWORD, AWS_SECRET_ACCESS_KEY or an instance role."
            )


def _to_absolute_path(path: str) -> str:
    return path if "://" in path else str(Path(path).absolute())


def _escape_override_value(text: str) -> str:
    """Escape `text` so that the job parses it as one literal value, even in a sweep."""
    quote = "'" if '"' in text else '"'
    return (f"{quote}{text}{quote}" if "," in text else text).replace("${", r"\${")
