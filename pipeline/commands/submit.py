"""Run train, evaluate, predict or monitor on a Ray cluster.

  hedgerules submit address=http://127.0.0.1:8265 train data.path=loans.csv tracking.uri=http://HOST:5000 output=out
  hedgerules submit predict model=out/model.json data.path=s3://bucket/new/ output=s3://bucket/scored/
  hedgerules submit detach=true train ...    print the job's name and return
  hedgerules submit status [job=NAME]        one job, or all
  hedgerules submit attach job=NAME          follow the log; with fetch=FOLDER, then fetch the outputs
  hedgerules submit stop job=NAME

Settings before the command are submit's; those after it are the job's. A relative output= is a folder here, fetched
from MLflow when the job ends, as is fetch=FOLDER. A URI or an absolute output= is written by the cluster, and predict
needs one. Local models and tables of up to 100 MB are uploaded, and removed when the job ends; upload=false skips the
tables. The cluster's token is read from ~/.ray/auth_token or RAY_AUTH_TOKEN.
"""

import logging
import re
import secrets
import shlex
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

from fuzzy_core.errors import InputError, format_suggestion
from pipeline.config.command_line import parse_settings
from pipeline.config.schema import SubmittedJob, TrackingSettings
from pipeline.config.secrets import redact_secrets
from pipeline.data.storage import Location
from pipeline.data.writing import METRICS_FILE, MODEL_FILE, replace_outputs
from pipeline.distributed.jobs.bundle import JobBundle, Submission
from pipeline.distributed.jobs.cleanup import SCRATCH_OUTPUT_DIRECTORY
from pipeline.distributed.jobs.client import JobClient, JobState, build_job_script
from pipeline.errors import TrackingError
from pipeline.tracking import get_job_runs

log = logging.getLogger(__name__)

COMMANDS = ("train", "evaluate", "predict", "monitor")
ACTIONS = ("status", "attach", "stop")
JOB_NAME_PREFIX = "hedgerules-"
JOB_NAME_PATTERN = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
NO_SERVER_MESSAGE = "Outputs are fetched from an MLflow server, and this job records none on one. Leave out fetch=."


@dataclass(kw_only=True)
class Settings:
    address: str = "http://127.0.0.1:8265"
    detach: bool = False
    fetch: str | None = None
    upload: bool = True
    python: str | None = None  # The interpreter on the nodes.
    job: str | None = None


def main(arguments: list[str]) -> int:
    index = next((index for index, action in enumerate(arguments) if "=" not in action), None)
    action = "" if index is None else arguments[index]
    if action in COMMANDS:
        settings = parse_settings(Settings, arguments[:index])
        command = import_module(f"pipeline.commands.{action}")
        schema = command.schema_for(arguments[index:]) if hasattr(command, "schema_for") else command.Settings
        return _submit_job(settings, Submission.from_arguments(arguments[index:], schema))
    if action not in ACTIONS:
        hint = format_suggestion(action, COMMANDS + ACTIONS)
        raise InputError(f"submit needs one of: {', '.join(COMMANDS + ACTIONS)}.{hint} Add --help for examples.")
    settings = parse_settings(Settings, [argument for argument in arguments if argument != action])
    if action == "status":
        return _print_job_status(JobClient(settings.address), settings.job)
    if settings.job is None:
        raise InputError(f"submit {action} needs job=NAME. `hedgerules submit status` lists the jobs.")
    if action == "attach":
        return _attach_to_job(JobClient(settings.address), settings.job, settings)
    _end_unfinished_runs(state := JobClient(settings.address).stop_job(settings.job))
    print(_format_job_state(state))
    return 0


def _submit_job(settings: Settings, submission: Submission) -> int:
    if settings.fetch and not submission.is_tracked:
        raise InputError(NO_SERVER_MESSAGE)
    job_id = secrets.token_hex(8)
    name = settings.job or JOB_NAME_PREFIX + job_id[:8]
    if not JOB_NAME_PATTERN.fullmatch(name):
        raise InputError(f"job={name} is not a job's name. Use up to 100 letters, digits, '-', '_' and '.'.")
    settings.fetch = settings.fetch or submission.local_output
    if settings.fetch:
        Location.from_path(settings.fetch).check_writable(as_directory=True)
    tracking = submission.runs[0].tracking
    metadata = {
        "hedgerules": submission.arguments[0],
        "id": job_id,
        "mlflow": (submission.is_tracked and submission.tracking_server) or "",
        "experiment": tracking.experiment,
        "wait_seconds": str(tracking.wait_seconds),
    }
    with tempfile.TemporaryDirectory(prefix=JOB_NAME_PREFIX) as directory:
        bundle = JobBundle(Path(directory))
        script = build_job_script(submission.build_job_arguments(bundle, settings.upload), settings.python, job_id)
        scratch_output = None if submission.cluster_output else SCRATCH_OUTPUT_DIRECTORY
        job = SubmittedJob(name, job_id, scratch_output, bundle.sources)
        client = JobClient(settings.address)
        client.submit_job(name, script, bundle.build_runtime_env(job), metadata)
    log.info("Submitted %s.", name)
    if not settings.detach:
        return _attach_to_job(client, name, settings)
    log.info("To follow it: %s", _format_submit_command("attach", name, settings))
    print(name)
    return 0


def _attach_to_job(client: JobClient, name: str, settings: Settings) -> int:
    metadata = client.get_job_state(name).metadata
    if settings.fetch and not (metadata.get("mlflow") and metadata.get("id")):
        raise InputError(NO_SERVER_MESSAGE)
    try:
        state = client.follow_logs(name, lambda text: print(redact_secrets(text), end="", flush=True))
    except KeyboardInterrupt:
        log.info("The job goes on. To follow it again: %s", _format_submit_command("attach", name, settings))
        log.info("To end it: %s", _format_submit_command("stop", name, replace(settings, fetch=None)))
        raise
    _log_job_result(state)
    _end_unfinished_runs(state)
    if settings.fetch:
        try:
            _fetch_outputs(client, state, Location.from_path(settings.fetch))
        except TrackingError as error:
            raise TrackingError(f"{error}\nTo try again: {_format_submit_command('attach', name, settings)}") from error
    return state.exit_status


def _get_tracking_settings(state: JobState, wait: bool) -> TrackingSettings:
    metadata = state.metadata
    seconds = float(metadata["wait_seconds"]) if wait else 0.0
    return TrackingSettings(uri=metadata["mlflow"], experiment=metadata["experiment"], wait_seconds=seconds)


def _end_unfinished_runs(state: JobState) -> None:
    is_tracked = state.metadata.get("mlflow") and "id" in state.metadata
    if state.status == "succeeded" or not state.has_ended or not is_tracked:
        return
    reason = f"The job {state.name} ended with exit status {state.exit_status} before it could record why. See its log."
    with suppress(InputError, TrackingError):  # MLflow may be why the job failed. A later `attach` tries again.
        runs = get_job_runs(_get_tracking_settings(state, wait=False), state.metadata["id"])
        runs.end_unfinished_runs("KILLED" if state.status == "stopped" else "FAILED", reason)


def _fetch_outputs(client: JobClient, state: JobState, directory: Location) -> None:
    """Download a job's outputs. An unsuccessful job's come from the head node, since MLflow may lack them."""
    job_id = state.metadata["id"]
    succeeded = state.status == "succeeded"
    outputs: Iterable[tuple[str, Mapping[str, bytes]]]
    if not succeeded and (archived := client.fetch_archived_outputs(job_id)):
        outputs = _group_files_by_run(archived).items()
    else:
        outputs = get_job_runs(_get_tracking_settings(state, wait=succeeded), job_id).download_outputs()
    fetched = False
    for subdirectory, files in outputs:
        replace_outputs(files, directory / (subdirectory or "."))
        fetched = True
    log.info(f"Fetched the outputs into {directory}." if fetched else "The job has no outputs to fetch.")


def _group_files_by_run(files: Mapping[str, bytes]) -> dict[str, dict[str, bytes]]:
    """Group `files` by run directory: each one that contains a metrics or model file, or else the root."""
    run_paths = {name.rpartition("/")[0] for name in files if name.rpartition("/")[2] in (METRICS_FILE, MODEL_FILE)}
    prefixes = {directory: f"{directory}/".lstrip("/") for directory in run_paths or [""]}
    return {
        directory: {name.removeprefix(prefix): content for name, content in files.items() if name.startswith(prefix)}
        for directory, prefix in prefixes.items()
    }


def _format_submit_command(action: str, name: str, settings: Settings) -> str:
    fetch = [f"fetch={settings.fetch}"] if settings.fetch else []
    return shlex.join(["hedgerules", "submit", f"address={settings.address}", action, f"job={name}", *fetch])


def _log_job_result(state: JobState) -> None:
    if state.status != "failed":
        log.info("%s %s.", state.name, state.status)
    elif state.exit_code is None:  # Ray could not run the command, so its log says nothing.
        log.error("%s failed: %s", state.name, state.message)
    elif state.exit_code == 127 or "ModuleNotFoundError" in state.message:
        log.error("The nodes' Python lacks hedgerules' dependencies. Install them, or name another with python=PATH.")
    else:
        log.error("%s failed with exit status %d.", state.name, state.exit_status)


def _print_job_status(jobs: JobClient, name: str | None) -> int:
    states = [jobs.get_job_state(name)] if name else [job for job in jobs.list_jobs() if "hedgerules" in job.metadata]
    if not states:
        log.info("The cluster has no hedgerules jobs.")
    sys.stdout.writelines(f"{_format_job_state(state)}\n" for state in states)
    return 0


def _format_job_state(state: JobState) -> str:
    return f"{state.name}  {state.status:<9}  {state.start_time:%Y-%m-%d %H:%M}  {state.metadata.get('hedgerules', '')}"
