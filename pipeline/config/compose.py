"""Compose a Hydra config from `conf/` and overrides or Python keywords, and convert it to typed settings.

The primary config lists, in order: the defaults of the command's dataclass, conf/command.yaml, the config files, and
the mappings that the command line replaces. Hydra applies the overrides to the result.
"""

import argparse
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, cast

import hydra
import msgspec
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

import fuzzy_core
from fuzzy_core.errors import InputError, format_suggestion
from pipeline.config.overrides import (
    decode_nested_keys,
    format_override_value,
    get_literal_choices,
    quote_value,
    split_sweep_values,
)
from pipeline.config.schema import (
    TARGET_KEY,
    KeySpec,
    RunSettings,
    build_estimator,
    flatten_config,
    get_learner_keys,
    get_schema_keys,
    make_unknown_key_error,
    unflatten_config,
)
from pipeline.environment import override_environment

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel holds conf/ inside the package; a checkout has it beside the package.
_WHEEL_CONFIG_DIRECTORY = _PACKAGE_DIRECTORY / "conf"
CONFIG_DIRECTORY = _WHEEL_CONFIG_DIRECTORY if _WHEEL_CONFIG_DIRECTORY.is_dir() else _PACKAGE_DIRECTORY.parent / "conf"

PRIMARY_CONFIG_NAME = "hedgerules"
HYDRA_VERSION_BASE = "1.3"

type _ConfigCache = dict[tuple[object, ...], DictConfig]
_built_in_configs: _ConfigCache = {}  # Only the files in conf/ cannot change during a process.


class ConfigGroups:
    def __init__(self, user_directory: Path | None) -> None:
        if user_directory and not user_directory.is_dir():
            raise InputError(f"--config-dir {user_directory} is not a directory.")
        self.user_directory = user_directory and user_directory.resolve()
        self.choices: dict[str, list[str]] = {"experiment": []}
        for directory in filter(None, (CONFIG_DIRECTORY, user_directory)):
            for file in sorted(directory.glob("*/*.yaml")):
                self.choices.setdefault(file.parent.name, []).append(file.stem)

    def check_choice(self, group: str, choice: str) -> None:
        choices = self.choices[group]
        if choice in choices:
            return
        if group == "data":
            raise InputError(f"data={choice} names no config file. For a table, write data.path={choice}")
        hint = " To try several, add -m." if "," in choice or "(" in choice else format_suggestion(choice, choices)
        raise InputError(f"There is no {group} {choice!r}.{hint} Choose from: {', '.join(choices)}.")


@dataclass
class ConfigComposer:
    schema: type
    groups: ConfigGroups
    config_name: str | None = None
    learner_keys: Mapping[str, KeySpec] = field(default_factory=dict)
    """Empty until the learner is known, and in a sweep over learners."""
    replaced_keys: Sequence[str] = ()
    """Keys to clear, since Hydra would merge a mapping on the command line into the config file's."""
    _user_configs: _ConfigCache = field(default_factory=dict, repr=False)

    @property
    def has_learner(self) -> bool:
        return any(spec.name == "learner" for spec in fields(self.schema))

    def has_group(self, group: str) -> bool:
        if group not in self.groups.choices:
            return False
        return self.has_learner or any(spec.name == group for spec in fields(self.schema))

    def compose_config(self, overrides: Sequence[str]) -> DictConfig:
        """Return the config with its `hydra` node, and with interpolations unresolved.

        Composition is slow, so it runs once for each choice of files. Overrides of values are applied to a copy.
        """
        with _translate_hydra_errors():
            parsed = OverridesParser.create().parse_overrides(list(overrides))
            task_overrides = [override for override in parsed if not override.is_hydra_override()]
            choices = [override for override in task_overrides if self.has_group(override.key_or_group)]
            hydra_overrides = [override for override in parsed if override.is_hydra_override()]
            config = deepcopy(self._compose_files(tuple(str(item.input_line) for item in choices + hydra_overrides)))
            for key in self.replaced_keys:
                OmegaConf.update(config, key, None, force_add=True)
            value_overrides = [override for override in task_overrides if override not in choices]
            ConfigLoaderImpl.validate_sweep_overrides_legal(value_overrides, RunMode.RUN, from_shell=False)
            ConfigLoaderImpl._apply_overrides_to_config(value_overrides, config)
            config.hydra.overrides.task = [override.input_line for override in task_overrides]
            config.hydra.runtime.cwd = str(Path.cwd())
            naming = config.hydra.job.config.override_dirname
            config.hydra.job.override_dirname = get_overrides_dirname(task_overrides, **naming)
            return config

    def _compose_files(self, overrides: tuple[str, ...]) -> DictConfig:
        """Compose the files that `overrides` select. The result is cached and must not be modified."""
        is_built_in = not self.groups.user_directory and not any("hydra" in override for override in overrides)
        cache = _built_in_configs if is_built_in else self._user_configs
        defaults = repr([spec.default for spec in get_schema_keys(self.schema).values()])  # Some read the environment.
        key = (self.schema, defaults, self.config_name, overrides)
        if key not in cache:
            if directory := self.groups.user_directory:
                overrides = (*overrides, f"hydra.searchpath=[{quote_value(f'file://{directory}')}]")
            with (
                replace(self, learner_keys={}, replaced_keys=())._isolate_hydra(),
                hydra.initialize_config_dir(str(CONFIG_DIRECTORY), PRIMARY_CONFIG_NAME, HYDRA_VERSION_BASE),
            ):
                cache[key] = hydra.compose(PRIMARY_CONFIG_NAME, list(overrides), return_hydra_config=True)
        return cache[key]

    def run_hydra_main(self, task: Callable[[DictConfig], Any], arguments: Sequence[str]) -> None:
        """Call `hydra.main`, which runs `task` once, sweeps it or prints information, according to `arguments`."""
        if self.groups.user_directory:
            arguments = [*arguments, f"--config-dir={self.groups.user_directory}"]
        with self._isolate_hydra(), _patch_process_state(arguments), _patch_argparse_help():
            hydra.main(str(CONFIG_DIRECTORY), PRIMARY_CONFIG_NAME, HYDRA_VERSION_BASE)(task)()

    @contextmanager
    def _isolate_hydra(self) -> Iterator[None]:
        """Clear Hydra's global state for the block and then restore it, since the caller may be a Hydra app."""
        caller_hydra, caller_version_base = GlobalHydra.instance().hydra, hydra.version.getbase()
        GlobalHydra.instance().clear()
        try:
            with _translate_hydra_errors():
                self._register_configs()
                yield
        finally:
            if caller_hydra:
                GlobalHydra.instance().initialize(caller_hydra)
                hydra.version.setbase(str(caller_version_base))

    def _register_configs(self) -> None:
        keys = {key: spec for key, spec in get_schema_keys(self.schema).items() if key != "learner"}
        keys.update(self.learner_keys)
        defaults = OmegaConf.create(unflatten_config({key: spec.default for key, spec in keys.items()}))
        if self.has_learner:
            defaults.setdefault("learner", {})
            OmegaConf.set_struct(defaults.learner, False)  # Its keys are checked later, against each job's estimator.
        name = PRIMARY_CONFIG_NAME
        defaults_list = [f"{name}_defaults", "command", *self._list_config_files(), f"{name}_replaced", "_self_"]
        store = ConfigStore.instance()
        store.store(f"{name}_defaults", defaults, provider=name)
        store.store(f"{name}_replaced", unflatten_config(dict.fromkeys(self.replaced_keys)), provider=name)
        store.store(name, {"defaults": defaults_list, "hydra": {"job": {"name": name}}}, provider=name)

    def _list_config_files(self) -> list[Any]:
        """Return the defaults list. A command without a learner takes only its groups from conf/config.yaml."""
        if self.config_name or self.has_learner:
            return [self.config_name or "config"]
        entries = yaml.safe_load((CONFIG_DIRECTORY / "config.yaml").read_bytes())["defaults"]
        return [entry for entry in entries if isinstance(entry, dict) and self.has_group(next(iter(entry)))]


@contextmanager
def _translate_hydra_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else ""
        message = f"{str(error).partition('Config search path:')[0].strip()}\n{cause}".strip()
        raise InputError(f"Hydra cannot use these settings: {message}") from error


@contextmanager
def _patch_process_state(arguments: Sequence[str]) -> Iterator[None]:
    """Pass `arguments` to `hydra.main` in sys.argv, make it raise its errors, and undo its logging setup."""
    argv, root = sys.argv, logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    sys.argv = [PRIMARY_CONFIG_NAME, *arguments]
    try:
        # Without NO_COLOR, a plugin's color codes would be printed as escape sequences.
        with override_environment({"HYDRA_FULL_ERROR": "1", "NO_COLOR": "1"}):
            yield
    finally:
        sys.argv = argv
        root.setLevel(level)
        root.handlers = handlers


@contextmanager
def _patch_argparse_help() -> Iterator[None]:
    """Drop non-string `help` values, which Hydra 1.3 passes to argparse and Python 3.14 rejects."""
    add_argument = argparse.ArgumentParser.add_argument

    def add_with_str_help(parser: argparse.ArgumentParser, *names: str, help: object = None, **options: Any) -> Any:
        return add_argument(parser, *names, help=help if isinstance(help, str) else None, **options)

    argparse.ArgumentParser.add_argument = add_with_str_help  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        argparse.ArgumentParser.add_argument = add_argument  # type: ignore[method-assign]


def to_unresolved_dict(config: DictConfig) -> dict[str, Any]:
    """Convert `config`, without its `hydra` node, to a dict with interpolations unresolved."""
    job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    return cast(dict[str, Any], decode_nested_keys(OmegaConf.to_container(job)))


def collect_key_specs(schema: type, values: Mapping[str, Any]) -> dict[str, KeySpec]:
    keys = get_schema_keys(schema)
    if keys.pop("learner", None):
        keys |= get_learner_keys(values.get("learner") or {})
    return keys


def fill_defaults(schema: type, config: DictConfig) -> DictConfig:
    """Return a config with exactly the keys of `schema`. Absent and deleted keys take their defaults."""
    nested = to_unresolved_dict(config)
    keys = collect_key_specs(schema, nested)
    values = {key: spec.default for key, spec in keys.items()}
    for key, value in flatten_config(nested, keys):
        if key not in keys:
            raise make_unknown_key_error(key, keys)
        values[key] = value
    filled = OmegaConf.create(unflatten_config(values))
    OmegaConf.copy_cache(config, filled)  # ${now:...} must have one value per sweep.
    return filled


def resolve_config(schema: type, config: DictConfig) -> dict[str, Any]:
    try:
        resolved = OmegaConf.to_container(fill_defaults(schema, config), resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise InputError(f"This command needs {error.full_key}=... Add --help for an example.") from error
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    return cast(dict[str, Any], resolved)


def convert_to_settings[Settings](schema: type[Settings], values: Mapping[str, Any]) -> Settings:
    try:
        settings = msgspec.convert(values, schema)
    except msgspec.ValidationError as error:
        raise _make_validation_error(error, collect_key_specs(schema, values), values) from error
    if "learner" in values:
        build_estimator(values["learner"])
    return settings


def _make_validation_error(
    error: msgspec.ValidationError, keys: Mapping[str, KeySpec], values: Mapping[str, Any]
) -> InputError:
    message, _, path = str(error).partition(" - at `$.")
    key = re.split(r"[`\[]", path)[0]
    if key not in keys:
        return InputError(message)
    text = format_override_value(dict(flatten_config(values, keys))[key])
    if choices := get_literal_choices(keys[key].type_hint):
        message = f"{format_suggestion(text, choices).strip()} Choose from: {', '.join(choices)}".strip()
    sweep = " To try several values, add -m." if len(split_sweep_values(text)) > 1 or "(" in text else ""
    return InputError(f"{key}={text} is not valid. {message.replace('`', '')}.{sweep}")


def build_run_settings(keywords: Mapping[str, Any]) -> RunSettings:
    """Build run settings from Python keywords. Strings are literal, never interpolations.

    A keyword is a setting, a group's choice, a mapping of a section's settings, or a `data` setting without its prefix.
    """
    groups, run_keys = ConfigGroups(None), get_schema_keys(RunSettings)
    provided = {f"data.{key}" if f"data.{key}" in run_keys else key: value for key, value in keywords.items()}
    choices = {key: provided.pop(key) for key in groups.choices if isinstance(provided.get(key), str)}
    for group, choice in choices.items():
        groups.check_choice(group, choice)
    overrides = [f"{group}={quote_value(name)}" for group, name in choices.items()]
    config = ConfigComposer(RunSettings, groups).compose_config(overrides)
    if "seed" in provided:
        # Set before resolving, since learner.random_state interpolates it.
        config.seed = _to_builtin_value(provided["seed"])
    values = resolve_config(RunSettings, config)
    if not isinstance(provided.get("learner", {}), Mapping):
        values["learner"] = _estimator_to_config(provided.pop("learner"), values["seed"])
    keys = collect_key_specs(RunSettings, values)
    flat = dict(flatten_config(values, keys))
    for key, value in flatten_config(provided, keys):
        if key not in keys:
            raise make_unknown_key_error(key, keys, suffix="")
        is_single_item = keys[key].type_hint in (list[str], list[str] | None) and isinstance(value, str)
        flat[key] = [value] if is_single_item else value if key.startswith("learner.") else _to_builtin_value(value)
    return convert_to_settings(RunSettings, unflatten_config(flat))


def _estimator_to_config(estimator: Any, seed: int) -> dict[str, Any]:
    cls = type(estimator)
    if isinstance(estimator, type) or not hasattr(estimator, "fit_shards"):
        raise InputError(f"learner must be a learner's name or a hedgerules estimator, not {estimator!r}.")
    module = "fuzzy_core" if getattr(fuzzy_core, cls.__name__, None) is cls else cls.__module__
    params = estimator.check_settings()
    if params["random_state"] == 0:  # Its default.
        params["random_state"] = seed
    return {TARGET_KEY: f"{module}.{cls.__qualname__}", **params}


def _to_builtin_value(value: Any) -> Any:
    """Convert paths to strings, and NumPy and pandas values to built-in types."""

    def encode_object(other: Any) -> Any:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if hasattr(other, "tolist"):
            return other.tolist()
        raise InputError(f"A setting must be a string, number, path, list or mapping; got {type(other).__name__}.")

    return msgspec.to_builtins(value, enc_hook=encode_object)
