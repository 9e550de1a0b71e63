"""Choose a name and a color that distinguish a new run from the earlier runs of its experiment."""

import colorsys
import re
from collections.abc import Mapping

from mlflow.entities import Run

from pipeline.tracking import tags
from pipeline.tracking.store import TrackingStore
from pipeline.tracking.views import format_equality_filter, to_like_pattern

# Settings that change no score. `learner.random_state` repeats `seed`.
UNNAMED_SETTINGS = re.compile(r"output|report|by|(engine|tracking)\..*|learner\.(random_state|n_jobs)")
MAX_NAMED_SETTINGS = 2
MAX_NAMED_VALUE_LENGTH = 30
FIRST_HUE = 0.58
HUE_STEP = 0.381966  # The golden angle, in turns, which keeps any number of successive hues apart.
LIGHTNESS_CYCLE = (0.42, 0.42, 0.42, 0.68, 0.68, 0.68, 0.27, 0.27, 0.27)
SATURATION = 0.7
MUTED_SATURATION = 0.3


def choose_unique_name(store: TrackingStore, name: str, params: Mapping[str, str]) -> str:
    """Return `name` if it is unused. Otherwise add the `params` that differ from its run's, or else a number."""
    if not (namesake := _find_named_run(store, name)):
        return name
    previous = namesake.data.params
    changes = [
        f"{key.removeprefix('learner.')}={_shorten_value(value)}"
        for key, value in params.items()
        if previous.get(key, value) != value and not UNNAMED_SETTINGS.fullmatch(key)
    ]
    stem = candidate = ", ".join([*changes[:MAX_NAMED_SETTINGS], name])
    latest = store.find_latest_run(f"attributes.run_name LIKE '{to_like_pattern(stem)} (%)'")
    number = _parse_number(latest.info.run_name if latest else "")
    while _find_named_run(store, candidate):
        number += 1
        candidate = f"{stem} ({number})"
    return candidate


def _find_named_run(store: TrackingStore, name: str) -> Run | None:
    return store.find_latest_run(format_equality_filter("attributes.run_name", name))


def _shorten_value(value: str) -> str:
    return value if len(value) <= MAX_NAMED_VALUE_LENGTH else f"...{value[3 - MAX_NAMED_VALUE_LENGTH :]}"


def _parse_number(name: str) -> int:
    match = re.search(r" \((\d+)\)$", name)
    return int(match[1]) if match else 1


def build_color_tags(store: TrackingStore, group: str, is_muted: bool = False) -> dict[str, str]:
    """Build the tags that give a run the next color in `group`. The UI would hash its ID to one of a few colors."""
    latest = store.find_latest_run(format_equality_filter(f"tags.`{tags.COLOR_GROUP}`", group))
    index = int(latest.data.tags.get(tags.COLOR_INDEX, -1)) + 1 if latest else 0
    hue, lightness = (FIRST_HUE + index * HUE_STEP) % 1, LIGHTNESS_CYCLE[index % len(LIGHTNESS_CYCLE)]
    saturation = MUTED_SATURATION if is_muted else SATURATION
    color = bytes(round(255 * channel) for channel in colorsys.hls_to_rgb(hue, lightness, saturation))
    return {tags.COLOR: f"#{color.hex()}", tags.COLOR_GROUP: group, tags.COLOR_INDEX: str(index)}
