"""Load and format the pages' messages from page/LANGUAGE.toml. Messages about rules are in fuzzy_core."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from fuzzy_core.dataset.messages import MAX_LISTED_COLUMNS, WarningMessage
from fuzzy_core.export.formatter import Formatter

PAGE_DIRECTORY = Path(__file__).with_name("page")


@cache
def load_phrases(language: str) -> dict[str, str]:
    tables = tomllib.loads((PAGE_DIRECTORY / f"{language}.toml").read_text("utf-8"))
    return {f"{section}.{key}": text for section, table in tables.items() for key, text in table.items()}


class PhraseFormatter:
    def __init__(self, formatter: Formatter) -> None:
        self._formatter = formatter
        self._phrases = load_phrases(formatter.language)

    def __call__(self, key: str, /, **arguments: object) -> str:
        """Format the message `key`, localizing integer arguments."""
        format_number = self._formatter.format_number
        texts = {name: format_number(value) if type(value) is int else value for name, value in arguments.items()}
        return self._phrases[key].format(**texts)

    def format_warning(self, warning: str) -> str:
        """Translate `warning`, or return it unchanged if the language has no message for it."""
        if not isinstance(warning, WarningMessage) or f"notices.{warning.key}" not in self._phrases:
            return warning
        arguments = {name: self._format_argument(value) for name, value in warning.params.items()}
        return self(f"notices.{warning.key}", **arguments)

    def _format_argument(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            items = [f"“{name}” ({self._formatter.format_number(count)})" for name, count in value.items()]
        elif isinstance(value, list | tuple):
            items = [f"“{name}”" for name in value]
        else:
            return self._formatter.format_exact(value) if isinstance(value, float) else value
        return ", ".join(items[:MAX_LISTED_COLUMNS]) + ", …" * (len(items) > MAX_LISTED_COLUMNS)
