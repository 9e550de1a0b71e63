"""Run `train` and `evaluate` as a Hydra app, in which the sweeper chooses the jobs and the launcher starts them."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, Protocol, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from omegaconf import DictConfig, OmegaConf, open_dict

from fuzzy_core.errors import InputError
from pipeline.config.command_line import CommandLine, handle_info_flags, parse_override
from pipeline.config.compose import convert_to_settings, resolve_config
from pipeline.config.overrides import decode_keys, format_override_value, quote_value
from pipeline.config.schema import RunSettings
from pipeline.errors import EXPECTED_ERRORS

log = logging.getLogger(__name__)

UNSET_DIRECTORY = "."  # The value of Hydra's output directories in conf/command.yaml.
IN_PROCESS_LAUNCHERS = ("hedgerules", "basic")


@dataclass(frozen=True)
class Job:
    settings: RunSettings
    swept_overrides: dict[str, str]  # The overrides that differ between the jobs of the sweep.
    number: int = 0


class JobRunner(Protocol):
    """Run the jobs of a sweep. Must be picklable, since a launcher plugin may use other processes."""

    def run_job(self, job: Job) -> float | None:
        """Run `job` and return its held-out loss, which a sweeper may minimize."""

    def side_by_side[Result](self, launches: Sequence[Callable[[], Result]], most: int | None) -> list[Result]:
        """Call `launches` concurrently, up to the given limit. Each launch calls `run_job` once."""


class HydraApp:
    def __init__(self, schema: type, arguments: Sequence[str]) -> None:
        self._command_line = CommandLine(schema, arguments)
        self._command_line.load_learner_defaults()
        handle_info_flags(self._command_line)
        self._hydra_config = self._command_line.base_config.hydra
        if self._command_line.sweeper_params and not self._command_line.is_sweep:
            log.info("This is one run. To sweep over hydra.sweeper.params, add -m.")

    @property
    def is_search(self) -> bool:
        """Whether a sweeper plugin chooses the jobs as it goes."""
        return self._command_line.is_sweep and self._hydra_config.runtime.choices["hydra/sweeper"] != "basic"

    @property
    def launches_in_process(self) -> bool:
        launcher = self._hydra_config.runtime.choices["hydra/launcher"]
        return not self._command_line.is_sweep or launcher in IN_PROCESS_LAUNCHERS

    @cached_property
    def jobs(self) -> list[Job]:
        """All jobs, validated before any runs. For a search, the jobs at the bounds of its ranges."""
        axes = list(self._overrides_by_key.values())
        if self.is_search:
            self._check_direction()
            self._check_storage()
            first = [values[0] for values in axes]
            varied = ((*first[:i], value, *first[i + 1 :]) for i, values in enumerate(axes) for value in values)
            combinations = list(dict.fromkeys(varied))
        else:
            combinations = list(product(*axes))
        return [self._compose_job(number, overrides) for number, overrides in enumerate(combinations)]

    def run_jobs(self, runner: JobRunner, scratch: Path) -> None:
        """Run the jobs. Sweeper files go to `scratch`, unless hydra.sweep.dir is set."""
        if not self._command_line.is_sweep and not self._command_line.may_configure_hydra:
            runner.run_job(self.jobs[0])  # `hydra.main` would only compose the same config twice more.
            return
        arguments = list(self._command_line.overrides)
        if self._command_line.is_sweep:
            if self._hydra_config.sweep.dir == UNSET_DIRECTORY:
                arguments.append(f"hydra.sweep.dir={quote_value(str(scratch))}")
            if OmegaConf.select(self._hydra_config, "sweeper.sampler.seed", default=0) is None:
                arguments.append(f"hydra.sweeper.sampler.seed={self.jobs[0].settings.seed}")
            arguments.append("--multirun")
        task = _HydraTask(runner, self._job_reader, [] if self.launches_in_process else None)
        self._command_line.composer.run_hydra_main(task, arguments)
        if task.failures:
            raise task.failures[0]

    @cached_property
    def _overrides_by_key(self) -> dict[str, list[str]]:
        """The overrides that each key takes across the jobs."""
        params = self._command_line.sweeper_params if self._command_line.is_sweep else {}
        axes = {}
        for text in [*(f"{key}={values}" for key, values in params.items()), *self._command_line.overrides]:
            if not (override := parse_override(text)):
                raise InputError(f"Hydra cannot read {text}. In hydra.sweeper.params, put text in quotes.")
            key = override.get_key_element()
            is_swept = override.is_sweep_override() and not override.is_hydra_override()
            axes[key] = [f"{key}={value}" for value in self._expand_sweep(override)] if is_swept else [text]
        return axes

    def _expand_sweep(self, sweep: Override) -> list[str]:
        if isinstance(interval := sweep.value(), IntervalSweep):
            if not self.is_search:
                raise InputError(
                    f"{sweep.get_value_string()} has no list of values. "
                    "Use range(start,stop,step), or add hydra/sweeper=optuna."
                )
            return [str(interval.start), str(interval.end)]
        matched = self._command_line.expand_glob(sweep.key_or_group, sweep.get_value_string())
        values = list(sweep.sweep_string_iterator()) if matched is None else matched
        if not values:
            raise InputError(f"The sweep over {sweep.key_or_group} has no values.")
        return [values[0], values[-1]] if self.is_search and sweep.is_range_sweep() else values

    @cached_property
    def _job_reader(self) -> _JobReader:
        fixed = {key for key, overrides in self._overrides_by_key.items() if len(overrides) == 1}
        if not self._command_line.is_sweep:
            return _JobReader(fixed, [] if self._hydra_config.run.dir == UNSET_DIRECTORY else ["run.dir"])
        is_unset = self._hydra_config.sweep.dir == UNSET_DIRECTORY
        return _JobReader(fixed, [] if is_unset else ["sweep.dir", "sweep.subdir"])

    def _compose_job(self, number: int, overrides: Sequence[str]) -> Job:
        config = self._command_line.composer.compose_config(overrides)
        with open_dict(config):
            config.hydra.job.id = number
            config.hydra.job.num = number
        previous_config = HydraConfig.instance().cfg
        HydraConfig.instance().set_config(config)  # For ${hydra:...}, as when the job runs.
        try:
            return self._job_reader.read_job(config)
        finally:
            HydraConfig.instance().cfg = previous_config

    def _check_direction(self) -> None:
        direction = self._hydra_config.sweeper.get("direction", "minimize")
        if getattr(direction, "name", direction) != "minimize":
            raise InputError("A search minimises one figure, the held-out loss. Leave out hydra.sweeper.direction.")

    def _check_storage(self) -> None:
        """Reject a study database that the installed Optuna would corrupt: it never commits its schema version."""
        sweeper = self._hydra_config.sweeper
        if "optuna" in sweeper.get("_target_", "") and sweeper.get("storage") and version("optuna").startswith("2."):
            raise InputError(
                f"hydra.sweeper.storage cannot be used: Optuna {version('optuna')}, which hydra-optuna-sweeper "
                f"requires, is incompatible with SQLAlchemy {version('sqlalchemy')}. "
                "Leave it out: every trial is recorded in the output directory and in MLflow."
            )


@dataclass(frozen=True)
class _JobReader:
    fixed_keys: Collection[str]
    directory_keys: Sequence[str]
    """The keys under `hydra` that give the default of `output`, if the user has set them."""

    def read_job(self, config: DictConfig) -> Job:
        hydra: Any = HydraConfig.get()
        settings = convert_to_settings(RunSettings, resolve_config(RunSettings, config))
        if self.directory_keys and not settings.output:
            segments = (str(OmegaConf.select(hydra, key)) for key in self.directory_keys)
            settings.output = str(Path(hydra.runtime.cwd if hydra.job.chdir else "", *segments))
        texts = cast(list[str], OmegaConf.to_container(hydra.overrides.task))
        overrides = OverridesParser.create().parse_overrides(texts)
        varied = (override for override in overrides if override.get_key_element() not in self.fixed_keys)
        swept = {decode_keys(override.key_or_group): format_override_value(override.value()) for override in varied}
        return Job(settings, swept, hydra.job.get("num", 0) if "num" in hydra.job else 0)


@dataclass(frozen=True)
class _HydraTask:
    """Hydra's task function."""

    runner: JobRunner
    reader: _JobReader
    failures: list[Exception] | None
    """Errors to raise after Hydra returns, since it would print every override with them. None in a subprocess."""

    def __call__(self, config: DictConfig) -> float | None:
        try:
            return self.runner.run_job(self.reader.read_job(config))
        except EXPECTED_ERRORS as error:
            if self.failures is None:
                raise
            self.failures.append(error)
            return math.inf

    def side_by_side[Result](self, launches: Sequence[Callable[[], Result]], most: int | None) -> list[Result]:
        return self.runner.side_by_side(launches, most)


def parse_jobs(schema: type, arguments: Sequence[str]) -> list[Job]:
    """Return the validated `HydraApp.jobs` for `arguments`, without running them."""
    return HydraApp(schema, arguments).jobs
