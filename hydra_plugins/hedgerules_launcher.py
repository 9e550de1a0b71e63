"""hedgerules' default launcher. Hydra looks for plugins in this package only, and imports them in every app."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from hydra.core.utils import JobReturn, run_job
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict


class SideBySideLauncher(Launcher):
    """Launcher that passes each batch of jobs to the task's `side_by_side`, which schedules them."""

    def __init__(self, n_jobs: int | None = None) -> None:
        self._n_jobs = n_jobs

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self._context = hydra_context
        self._task = task_function
        self._config = config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        launches = [partial(self._run_job, *job) for job in enumerate(job_overrides, initial_job_idx)]
        job = self._config.hydra.job
        changes_process = job.chdir or job.env_set  # Parallel jobs would share this process-wide state.
        return self._task.side_by_side(launches, 1 if changes_process else self._n_jobs)

    def _run_job(self, job_index: int, overrides: Sequence[str]) -> JobReturn:
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = job_index
            config.hydra.job.num = job_index
        return run_job(
            task_function=self._task,
            config=config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
            hydra_context=self._context,
        )
