"""The Ray Jobs API client, and the shell commands that it runs on the head node."""

import base64
import io
import logging
import math
import os
import shlex
import sys
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any

from fuzzy_core.errors import InputError
from pipeline.config.secrets import redact_secrets
from pipeline.distributed.connection import AUTH_TOKEN_HINT, check_reachable
from pipeline.distributed.jobs.bundle import WORK_DIRECTORY

# The shell outlives the command, so that the uploads are removed even if it is stopped, is killed or cannot start.
JOB_SCRIPT_TEMPLATE = """\
python={python}; trap : TERM; \
IFS=:; for entry in $PYTHONPATH; do [ -d "$entry/{work}" ] && work=$entry/{work}; done; unset IFS; \
cd "${{work:?}}" || exit; \
"$python" -m pipeline {arguments}; status=$?; \
"$python" -m pipeline.distributed.jobs.cleanup $status {archive}; cd /; rm -rf "$work"; exit $status"""

# The Jobs API returns nothing but a log. Ray keeps that, so the archive is no longer needed.
# Each line has a prefix and is written in one call, because Ray may log between any two writes.
ARCHIVE_SCRIPT_TEMPLATE = """\
[ ! -f {archive} ] || {{ base64 -w 800 {archive} | while read -r line; do echo "{mark}$line"; done \
&& rm {archive}; }}"""
ARCHIVE_LINE_PREFIX = "archive:"

MIN_POLL_SECONDS = 0.2
MAX_POLL_SECONDS = 5.0
JOB_START_TIMEOUT_SECONDS = 15.0
JOB_STOP_TIMEOUT_SECONDS = 60.0
STOPPED_EXIT_STATUS = 130  # As after Ctrl-C.


def build_job_script(arguments: Sequence[str], python: str | None, job_id: str) -> str:
    return JOB_SCRIPT_TEMPLATE.format(
        python=_format_interpreter(python),
        work=WORK_DIRECTORY,
        arguments=shlex.join(arguments),
        archive=_format_archive_path(job_id),
    )


def build_archive_script(job_id: str) -> str:
    return ARCHIVE_SCRIPT_TEMPLATE.format(archive=_format_archive_path(job_id), mark=ARCHIVE_LINE_PREFIX)


def _format_archive_path(job_id: str) -> str:
    return f'"${{TMPDIR:-/tmp}}"/{shlex.quote(f"hedgerules-{job_id}.zip")}'


def _format_interpreter(python: str | None) -> str:
    """Return the interpreter as a shell word. Prefer this virtual environment on a node that also has it."""
    if python or sys.prefix == sys.base_prefix:
        return shlex.quote(python or "python")
    return f'"$(command -v {shlex.quote(sys.executable)} || echo python)"'


@dataclass(frozen=True)
class JobState:
    name: str
    status: str  # pending, running, succeeded, failed or stopped.
    start_time: datetime
    exit_code: int | None
    message: str
    metadata: Mapping[str, str]

    @classmethod
    def from_job_details(cls, details: Any) -> JobState:
        start_time = datetime.fromtimestamp(details.start_time / 1000, UTC).astimezone()
        status, message = details.status.value.lower(), details.message or ""
        return cls(details.submission_id, status, start_time, details.driver_exit_code, message, details.metadata or {})

    @property
    def has_ended(self) -> bool:
        return self.status not in ("pending", "running")

    @property
    def exit_status(self) -> int:
        """Exit status by the shell's convention."""
        if self.exit_code is None:
            return STOPPED_EXIT_STATUS if self.status == "stopped" else 1
        return self.exit_code if self.exit_code >= 0 else 128 - self.exit_code


class JobClient:
    """Client for the jobs of the cluster whose dashboard is at `address`."""

    def __init__(self, address: str) -> None:
        if redact_secrets(address) != address:
            raise InputError(f"Take the credentials out of address=. {AUTH_TOKEN_HINT}")
        if not address.startswith(("http://", "https://")):
            raise InputError("address= is the URL of the cluster's dashboard, such as http://127.0.0.1:8265.")
        check_reachable(address, "Check address=. After `ray up`, forward the port with `ray dashboard cluster.yaml`.")
        self._address = os.environ["RAY_API_SERVER_ADDRESS"] = address  # Or Ray would prefer RAY_ADDRESS.
        from ray.job_submission import JobSubmissionClient

        for logger_name in ("ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk", "ray"):
            logging.getLogger(logger_name).setLevel(logging.ERROR)
        with self._translate_errors():
            self._client = JobSubmissionClient(address)

    def submit_job(self, name: str, command: str, runtime_env: dict[str, Any], metadata: dict[str, str]) -> None:
        if self._find_job(name):
            raise InputError(
                f"The cluster already has a job {name!r}. Choose another job=, or leave it out. "
                f"To see that one: hedgerules submit attach job={name}"
            )
        with self._translate_errors():
            self._client.submit_job(submission_id=name, entrypoint=command, runtime_env=runtime_env, metadata=metadata)

    def list_jobs(self) -> list[JobState]:
        """List the submitted jobs, oldest first."""
        with self._translate_errors():
            states = [JobState.from_job_details(job) for job in self._client.list_jobs() if job.submission_id]
        return sorted(states, key=lambda state: state.start_time)

    def get_job_state(self, name: str) -> JobState:
        if state := self._find_job(name):
            return state
        raise InputError(f"The cluster has no job {name!r}. `hedgerules submit status` lists its jobs.")

    def _find_job(self, name: str) -> JobState | None:
        return next((state for state in self.list_jobs() if state.name == name), None)

    def fetch_archived_outputs(self, job_id: str) -> dict[str, bytes]:
        """Fetch the files that a failed job left on the head node, through a second job that prints them."""
        name = f"outputs-of-{job_id}"
        if not self._find_job(name):
            self.submit_job(name, build_archive_script(job_id), {}, {})
        self._wait_for_job(name)
        with self._translate_errors():
            lines = self._client.get_job_logs(name).splitlines()
        chunks = [line.removeprefix(ARCHIVE_LINE_PREFIX) for line in lines if line.startswith(ARCHIVE_LINE_PREFIX)]
        if not chunks:
            return {}
        with zipfile.ZipFile(io.BytesIO(base64.b64decode("".join(chunks)))) as archive:
            paths = map(PurePosixPath, archive.namelist())
            return {str(path): archive.read(str(path)) for path in paths if not {"/", ".."} & set(path.parts)}

    def follow_logs(self, name: str, write: Callable[[str], None]) -> JobState:
        """Pass the job's log to `write` in whole lines until it ends. Polling needs no long-lived connection."""
        offset = 0
        for state in self._poll_job(name, math.inf):
            with self._translate_errors():
                text = self._client.get_job_logs(name)
            end = len(text) if state.has_ended else text.rfind("\n") + 1
            write(text[offset:end])
            offset = max(offset, end)
        return state

    def stop_job(self, name: str) -> JobState:
        """Stop the job. Wait for a pending job to start first, because its script removes the uploads."""
        if not self.get_job_state(name).has_ended:
            for state in self._poll_job(name, JOB_START_TIMEOUT_SECONDS):
                if state.status != "pending":
                    break
            with self._translate_errors():
                self._client.stop_job(name)
        return self._wait_for_job(name)

    def _wait_for_job(self, name: str) -> JobState:
        return list(self._poll_job(name, JOB_STOP_TIMEOUT_SECONDS))[-1]

    def _poll_job(self, name: str, timeout: float) -> Iterator[JobState]:
        """Yield the job's state, at growing intervals, until it ends or `timeout` seconds have passed."""
        start_time = time.monotonic()
        while True:
            with self._translate_errors():
                state = JobState.from_job_details(self._client.get_job_info(name))
            yield state
            elapsed = time.monotonic() - start_time
            if state.has_ended or elapsed > timeout:
                return
            time.sleep(min(MIN_POLL_SECONDS + elapsed / 100, MAX_POLL_SECONDS))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from ray.exceptions import AuthenticationError
        from requests import RequestException

        try:
            yield
        except AuthenticationError as error:
            raise InputError(
                f"The cluster at {self._address} needs its token, and this machine has none or another. "
                f"{AUTH_TOKEN_HINT} For a cluster without authentication, set RAY_AUTH_MODE=disabled."
            ) from error
        except BrokenPipeError:  # From this process's stdout, not from the cluster.
            raise
        except (ConnectionError, RequestException, RuntimeError) as error:
            raise InputError(
                f"The Ray Jobs API at {self._address} failed: {error}\nCheck that address= is the dashboard's URL "
                "(usually port 8265). A job that has started goes on: see `hedgerules submit status`."
            ) from error
