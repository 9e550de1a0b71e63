"""Validate a command's arguments, and parse them into typed settings."""

import argparse
import io
import json
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fuzzy_core.errors import InputError
from pipeline.config.compose import (
    ConfigComposer,
    ConfigGroups,
    collect_key_specs,
    convert_to_settings,
    fill_defaults,
    resolve_config,
    to_unresolved_dict,
)
from pipeline.config.overrides import (
    SWEEP_FUNCTION_PATTERN,
    decode_keys,
    is_string_hint,
    quote_value,
    resolve_entry_key,
    split_sweep_values,
    translate_value,
)
from pipeline.config.schema import TARGET_KEY, KeySpec, flatten_config, get_schema_keys, make_unknown_key_error
from pipeline.config.secrets import redact_secrets
from pipeline.errors import EarlyExit

HYDRA_KEY_PREFIXES = ("hydra.", "hydra/")
# Any other group is appended to the defaults list with +.
DEFAULTS_LIST_GROUPS = ("data", "learner", "engine", "tracking", "experiment")


class CommandLine:
    def __init__(self, schema: type, arguments: Sequence[str]) -> None:
        self._flags = _parse_flags(arguments)
        self.composer = ConfigComposer(schema, ConfigGroups(self._flags.config_dir), self._flags.config_name)
        self._raw_overrides: dict[str, str | None] = {}  # A repeated key takes its last value.
        for argument in self._flags.overrides:
            key, equals, text = argument.partition("=")
            if not equals and not key.startswith("~"):
                raise InputError(f"{argument!r} is not key=value. Put quotes around a value that holds spaces.")
            # Strip Hydra's "+", which would accept a misspelled key.
            self._raw_overrides[key if _is_hydra_key(key) else key.lstrip("+")] = text if equals else None
        self.overrides = [
            override for key, text in self._raw_overrides.items() if (override := self._translate_override(key, text))
        ]

    @property
    def info_flags(self) -> list[str]:
        """The flags that make Hydra print information instead of running."""
        flags = self._flags
        options = {"--cfg": flags.cfg, "--info": flags.info, "--package": flags.package}
        switches = {"--resolve": flags.resolve, "--hydra-help": flags.hydra_help}
        arguments = [f"{flag}={value}" for flag, value in options.items() if value]
        arguments += [flag for flag, is_set in switches.items() if is_set]
        if arguments and not (flags.info or flags.hydra_help or flags.cfg):
            raise InputError("--resolve and --package go with --cfg job.")
        return arguments

    @property
    def is_sweep(self) -> bool:
        return self._flags.multirun or (self.composer.has_learner and self.base_config.hydra.mode == RunMode.MULTIRUN)

    @property
    def may_configure_hydra(self) -> bool:
        """Whether the user's files or overrides can set Hydra's callbacks, logging, directories or environment."""
        return bool(self._flags.config_dir) or any(map(_is_hydra_key, self._raw_overrides))

    @cached_property
    def base_config(self) -> DictConfig:
        """The config files and Hydra's own settings, with the first choice of each group and no other override."""
        extra = [_format_hydra_override(key, text) for key, text in self._raw_overrides.items() if _is_hydra_key(key)]
        return self.composer.compose_config([*self._expand_group_choices(self._raw_overrides)[0], *extra])

    @cached_property
    def sweeper_params(self) -> dict[str, str]:
        """The `hydra.sweeper.params` of the config files."""
        params = self.base_config.hydra.sweeper.get("params") or {}
        return {str(key): str(text) for key, text in params.items()}

    @cached_property
    def _key_specs(self) -> dict[str, KeySpec]:
        """The keys of the schema and of every learner in the sweep."""
        composer = self.composer
        if not composer.has_learner:
            return get_schema_keys(composer.schema)
        params = {key.lstrip("+"): text for key, text in self.sweeper_params.items()} if self.is_sweep else {}
        choices = self._expand_group_choices(params | self._raw_overrides, ("learner", "experiment"))
        is_swept = len(choices) > 1 or "learner" in params
        configs = map(composer.compose_config, choices) if is_swept else [self.base_config]
        learners = [to_unresolved_dict(config).get("learner") or {} for config in configs]
        if target := self._raw_overrides.get(f"learner.{TARGET_KEY}"):
            learners = [{TARGET_KEY: target}]
        keys: dict[str, KeySpec] = {}
        for learner in learners:
            keys |= collect_key_specs(composer.schema, {"learner": learner})
        if len({learner[TARGET_KEY] for learner in learners}) == 1:
            composer.learner_keys = {key: spec for key, spec in keys.items() if key.startswith("learner.")}
        for key in params:
            if not composer.has_group(key):
                _resolve_key(key, keys)
        return keys

    def load_learner_defaults(self) -> None:
        """Add the learner's defaults to the primary config, even if no override names a learner key."""
        _ = self._key_specs

    def _expand_group_choices(
        self, overrides: Mapping[str, str | None], swept: Sequence[str] = ()
    ) -> list[tuple[str, ...]]:
        """Return all combinations of the choices in the `swept` groups, with the first choice of every other group."""
        axes = []
        for group, text in overrides.items():
            if text is not None and self.composer.has_group(group):
                choices = self._parse_group_choices(group, text, allow_sweep=True)[: None if group in swept else 1]
                axes.append([f"{_format_group_key(group)}={_quote_choice(choice)}" for choice in choices])
        return list(product(*axes))

    def _parse_group_choices(self, group: str, text: str, allow_sweep: bool) -> list[str]:
        groups = self.composer.groups
        if text == "null" and group not in DEFAULTS_LIST_GROUPS[:-1]:
            return [text]
        choices = split_sweep_values(text) if allow_sweep and text not in groups.choices[group] else [text]
        if allow_sweep and (matched := self.expand_glob(group, text)) is not None:
            # A sweep cannot mix classifiers and regressors.
            choices = [choice for choice in matched if not choice.endswith("_regressor")] or matched
        if not choices:
            raise InputError(f"The sweep over {group} has no values.")
        for choice in choices:
            groups.check_choice(group, choice)
        return choices

    def expand_glob(self, group: str, text: str) -> list[str] | None:
        """Return the choices of `group` that match `text`, or None if it is not a glob(...)."""
        override = parse_override(f"key={text}") if text.startswith("glob(") else None
        if override and isinstance(pattern := override.value(), Glob):
            return pattern.filter(sorted(set(self.composer.groups.choices.get(group, []))))
        return None

    def _translate_override(self, key: str, text: str | None) -> str | None:
        if _is_hydra_key(key):
            return _format_hydra_override(key, text)
        if key.startswith("~") or text is None:
            return self._translate_deletion(key.removeprefix("~"), text)
        if self.composer.has_group(key):
            choices = self._parse_group_choices(key, text, self.is_sweep)
            return None if choices == ["null"] else f"{_format_group_key(key)}={','.join(map(_quote_choice, choices))}"
        target, hint = _resolve_key(key, self._key_specs)
        _check_interpolations(key, text)
        values = self._translate_values(key, text, hint)
        is_mapping = any(value.startswith("{") for value in values)
        if is_mapping and key in self._key_specs and self._is_set_in_files(key):
            self.composer.replaced_keys = [*self.composer.replaced_keys, key]
        adds_keys = (is_mapping or key not in self._key_specs) and not key.startswith("learner.")  # Not in struct mode.
        return f"{'++' if adds_keys else ''}{target}={','.join(values)}"

    def _translate_values(self, key: str, text: str, hint: Any) -> list[str]:
        if not self.is_sweep:
            return [translate_value(text, hint)]
        values = split_sweep_values(text)
        sweep = parse_override(f"key={text}") if values == [text] and SWEEP_FUNCTION_PATTERN.fullmatch(text) else None
        if sweep and sweep.is_range_sweep():
            values = list(sweep.sweep_string_iterator())
        if not values:
            raise InputError(f"The sweep over {key} has no values.")
        if sweep and not (sweep.is_range_sweep() and is_string_hint(hint)):
            return [text]
        return [translate_value(value, hint) for value in values]

    def _translate_deletion(self, key: str, text: str | None) -> str | None:
        """Translate `~key`. Return None if the value is already null or absent, which Hydra cannot delete."""
        if self.composer.has_group(key):
            return f"~{key}"
        target, hint = _resolve_key(key, self._key_specs)
        if key in self._key_specs and not self._is_set_in_files(key):
            return None
        return f"~{target}" if text is None else f"~{target}={translate_value(text, hint)}"

    def _is_set_in_files(self, key: str) -> bool:
        value = dict(flatten_config(to_unresolved_dict(self.base_config), self._key_specs)).get(key)
        return value is not None and value != {}


def parse_override(override: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException:
        return None


def _resolve_key(key: str, keys: Mapping[str, KeySpec]) -> tuple[str, Any]:
    """Return the Hydra key and the type hint of a setting, or of an entry in a mapping setting."""
    if key in keys:
        return key, keys[key].type_hint
    for parent, spec in keys.items():
        name = key.removeprefix(f"{parent}.")
        if name != key and (entry := resolve_entry_key(name, spec.type_hint)):
            return f"{parent}.{entry[0]}", entry[1]
    raise make_unknown_key_error(key, keys)


def _check_interpolations(key: str, text: str) -> None:
    try:
        OmegaConf.create({"value": text})
    except OmegaConfBaseException as error:
        raise InputError(rf"{key}={text} has a broken ${{...}} reference. For plain text, write \${{.") from error


def _is_hydra_key(key: str) -> bool:
    return key.lstrip("+~").startswith(HYDRA_KEY_PREFIXES)


def _format_hydra_override(key: str, text: str | None) -> str:
    if text is None:
        return key
    is_directory = key.endswith(".dir") and not text.startswith(("'", '"'))
    return f"{key}={text}" if not is_directory and parse_override(f"{key}={text}") else f"{key}={quote_value(text)}"


def _format_group_key(group: str) -> str:
    return group if group in DEFAULTS_LIST_GROUPS else f"+{group}"


def _quote_choice(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else quote_value(name)


class _FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. Settings are written key=value; add --help to list them.")


def _parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse Hydra's flags, which may be interleaved with the overrides."""
    flags = _FlagParser(add_help=False, allow_abbrev=False)
    flags.add_argument("-m", "--multirun", action="store_true")
    flags.add_argument("-cd", "--config-dir", type=Path)
    flags.add_argument("-cn", "--config-name")
    flags.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    flags.add_argument("-p", "--package")
    flags.add_argument("--resolve", action="store_true")
    flags.add_argument("--hydra-help", action="store_true")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    flags.add_argument("-i", "--info", nargs="?", const="all", choices=topics)
    flags.add_argument("overrides", nargs="*")
    return flags.parse_intermixed_args(arguments)


def parse_settings[Settings](schema: type[Settings], arguments: Sequence[str]) -> Settings:
    line = CommandLine(schema, arguments)
    handle_info_flags(line)
    if line.is_sweep:
        raise InputError("-m works with train and evaluate only.")
    return convert_to_settings(schema, resolve_config(schema, line.composer.compose_config(line.overrides)))


def handle_info_flags(line: CommandLine) -> None:
    """Print the redacted output of --cfg, --info or --hydra-help and raise EarlyExit, if one of them is set."""
    if not (flags := line.info_flags):
        return
    line.load_learner_defaults()
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        line.composer.run_hydra_main(lambda config: None, [*line.overrides, *flags])
    if not output.getvalue():
        raise InputError("There is nothing to show. --cfg job lists the sections that --package can name.")
    print(decode_keys(redact_secrets(output.getvalue()), lambda key: json.dumps(key, ensure_ascii=False)), end="")
    raise EarlyExit


def format_settings_help(schema: type, arguments: Sequence[str]) -> str:
    line = CommandLine(schema, arguments)
    composer = line.composer
    config = line.base_config if line.is_sweep or not line.overrides else composer.compose_config(line.overrides)
    available = {group: choices for group, choices in composer.groups.choices.items() if composer.has_group(group)}
    groups = "".join(f"  {group}={'|'.join(choices)}\n" for group, choices in available.items() if len(choices) > 1)
    yaml_text = redact_secrets(OmegaConf.to_yaml(fill_defaults(schema, config)))
    settings = "".join(f"  {row}\n" for row in yaml_text.splitlines())
    return (f"Choices:\n{groups}\n" if groups else "") + f"Settings (change one with section.key=value):\n{settings}"
