"""Translate command-line values into Hydra's override grammar, using the type hint of each key.

The grammar rejects many characters and parses 1.10 as 1.1, so strings such as paths and column names are quoted.
Mapping keys cannot be quoted, so those that are not identifiers are hex-encoded.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from hydra.core.override_parser.types import Quote, QuotedString
from msgspec import Struct

SWEEP_FUNCTION_PATTERN = re.compile(r"((int|float|str)\()?(range|choice|glob|sort|shuffle|interval|tag)\(.*\)")
_QUOTED_ITEM_PATTERN = re.compile(r"""\s*("[^"]*"|'[^']*')\s*(?=[,:\]}]|$)""")
_SCALAR_PATTERN = re.compile(
    r"[-+]?(\.?\d[\d_.]*(e[-+]?\d+)?|inf|nan)|true|false|null|(int|float|bool)\([-+\w.]*\)", re.I | re.A
)
_IDENTIFIER_KEY_PATTERN = re.compile(r"(?!hex__|(true|false|null|inf|nan)$)[a-z_]\w*", re.I | re.A)
_ENCODED_KEY_PATTERN = re.compile(r"\bhex__((?:[0-9a-f]{2})*)\b")


def quote_value(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def translate_value(text: str, hint: Any) -> str:
    """Translate `text`, a single value of type `hint`, into Hydra's grammar."""
    options = _get_allowed_types(hint)
    if text == "null" and options & {NoneType, Any}:
        return text
    mapping, sequence = _find_container_type(options, Mapping), _find_container_type(options, Sequence)
    if mapping and text.startswith("{") and text.endswith("}"):
        return "{" + ",".join(_translate_entry(entry, _get_item_type(mapping)) for entry in _split_items(text)) + "}"
    if sequence and text.startswith("[") and text.endswith("]"):
        return "[" + ",".join(translate_value(item, _get_item_type(sequence)) for item in _split_items(text)) + "]"
    if sequence and sequence is not Any and options <= {sequence, NoneType}:
        return f"[{translate_value(text, _get_item_type(sequence))}]"
    if not is_string_hint(hint) and _SCALAR_PATTERN.fullmatch(text):
        return text
    return quote_value(os.path.expanduser(text) if text.startswith("~/") else _unquote_value(text))  # noqa: PTH111 (as typed)


def is_string_hint(hint: Any) -> bool:
    """Check whether `hint` makes a value that looks like a number a string."""
    options = _get_allowed_types(hint)
    return str in options and not options & {int, float, bool, Any}


def _translate_entry(entry: str, hint: Any) -> str:
    *name, value = _split_top_level(entry, ":")
    return f"{encode_key(_unquote_value(':'.join(name).strip()))}:{translate_value(value.strip(), hint)}"


def resolve_entry_key(name: str, hint: Any) -> tuple[str, Any] | None:
    """Return the encoded key and value type of entry `name` (bad in class_weight.bad=5), if `hint` is a mapping."""
    if not (mapping := _find_container_type(_get_allowed_types(hint), Mapping)):
        return None
    outer, _, inner = name.partition(".")
    if nested := inner and resolve_entry_key(inner, _get_item_type(mapping)):
        return f"{encode_key(outer)}.{nested[0]}", nested[1]
    return encode_key(name), _get_item_type(mapping)


def encode_key(name: str) -> str:
    return name if _IDENTIFIER_KEY_PATTERN.fullmatch(name) else f"hex__{name.encode(errors='surrogateescape').hex()}"


def decode_keys(text: str, format_key: Callable[[str], str] = str) -> str:
    """Undo `encode_key` everywhere in `text`, and apply `format_key` to each decoded key."""
    return _ENCODED_KEY_PATTERN.sub(lambda m: format_key(bytes.fromhex(m[1]).decode(errors="surrogateescape")), text)


def decode_nested_keys(value: Any) -> Any:
    """Decode mapping keys recursively. A command-line entry follows a file's of the same name, and overrides it."""
    if isinstance(value, list):
        return [decode_nested_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    decoded: dict[Any, Any] = {}
    for key, item in value.items():
        name = decode_keys(key) if isinstance(key, str) else key
        previous, item = decoded.get(name), decode_nested_keys(item)
        decoded[name] = previous | item if isinstance(previous, dict) and isinstance(item, dict) else item
    return decoded


def format_override_value(value: Any) -> str:
    """Format a parsed value compactly and without quotes, for run names and messages."""
    if isinstance(value, dict):
        entries = (f"{decode_keys(str(key))}:{format_override_value(item)}" for key, item in value.items())
        return "{" + ",".join(entries) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(format_override_value, value))}]"
    if isinstance(value, float):
        return str(value) if len(str(value)) < 12 else f"{value:.4g}"
    return {None: "null", True: "true", False: "false"}[value] if isinstance(value, bool | None) else str(value)


def get_literal_choices(hint: Any) -> list[str]:
    """Return the strings that the Literal types in `hint` allow."""
    if get_origin(hint) in (Union, UnionType):
        return [choice for option in get_args(hint) for choice in get_literal_choices(option)]
    return [choice for choice in get_args(hint) if isinstance(choice, str)]


def split_sweep_values(text: str) -> list[str]:
    """Split a sweep written as a,b or choice(a,b) into its values. Any other `text` is a single value."""
    if os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111 (pathlib raises on a long text)
        return [text]
    if text.startswith("choice(") and text.endswith(")"):
        return list(dict.fromkeys(_split_items(text.removeprefix("choice"))))
    values = _split_top_level(text, ",")
    is_one_name = any(not value or value.startswith(" ") for value in values)  # As in "income, net".
    return [text] if is_one_name else list(dict.fromkeys(values))


def _get_allowed_types(hint: Any) -> set[Any]:
    """Return the types that a union or a Literal allows."""
    if get_origin(hint) in (Union, UnionType):
        return set().union(*map(_get_allowed_types, get_args(hint)))
    if isinstance(hint, type) and issubclass(hint, Struct):  # Its fields are text, so that the code 007 is not 7.
        return {dict[str, str | None]}
    return set(map(type, get_args(hint))) if get_origin(hint) is Literal else {hint}


def _find_container_type(options: set[Any], base_class: Any) -> Any:
    for option in options - {str}:
        if isinstance(origin := get_origin(option) or option, type) and issubclass(origin, base_class):
            return option
    return Any if Any in options else None


def _get_item_type(container: Any) -> Any:
    """Return the type of a list's items or of a mapping's values."""
    return next((item for item in reversed(get_args(container)) if item is not Ellipsis), Any)


def _split_items(bracketed: str) -> list[str]:
    return [item.strip() for item in _split_top_level(bracketed[1:-1], ",") if item.strip()]


def _split_top_level(text: str, separator: str) -> list[str]:
    """Split outside brackets and quotes. Quotes count only around an entire item, so `owner's age` is unquoted."""
    parts, start, depth, index = [], 0, 0, 0
    while index < len(text):
        if (index == 0 or text[index - 1] in ",:[{") and (match := _QUOTED_ITEM_PATTERN.match(text, index)):
            index = match.end()
            continue
        depth = max(0, depth + (text[index] in "([{") - (text[index] in ")]}"))
        if text[index] == separator and depth == 0:
            parts.append(text[start:index])
            start = index + 1
        index += 1
    return [*parts, text[start:]]


def _unquote_value(text: str) -> str:
    return match[1][1:-1] if (match := _QUOTED_ITEM_PATTERN.fullmatch(text)) else text
