"""Read concept hierarchies, and generalize a column's values to concepts by attribute-oriented induction."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.messages import CONFIG_HINTS, ErrorHints
from fuzzy_core.errors import InputError
from fuzzy_core.fuzzy_sets.membership import Word
from fuzzy_core.fuzzy_sets.partitions import compute_partition_corners
from fuzzy_core.fuzzy_sets.vocabulary import OTHER_CATEGORY

# A concept maps to its subconcepts, its categories, or the two bounds of its range.
type Hierarchy = "dict[str, Hierarchy | list[str]]"
ConceptPath = tuple[str, ...]  # Concepts from the broadest down.
MAX_HIERARCHY_DEPTH = 8


def read_hierarchies(source: str | Mapping[Any, Any] | None) -> dict[str, Hierarchy]:
    """Read each column's hierarchy from a YAML path or a mapping, converting all names and values to strings."""
    if source is None:
        return {}
    try:
        # The base loader keeps `no` and `01` as they are written.
        columns = yaml.load(Path(source).read_bytes(), yaml.BaseLoader) if isinstance(source, str) else source
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read the concept hierarchies: {error}") from None
    if not isinstance(columns, Mapping):
        raise InputError("Concept hierarchies must map columns to concepts, as in `purpose: {car: [new, used]}`.")
    return {str(column): _parse_concepts(concepts, (str(column),)) for column, concepts in columns.items()}


def _parse_concepts(concepts: Any, path: ConceptPath) -> Hierarchy:
    if not isinstance(concepts, Mapping) or not concepts or "" in concepts or len(path) > MAX_HIERARCHY_DEPTH:
        raise InputError(
            f"In the concept hierarchies, {' > '.join(path)} must hold named concepts, "
            f"at most {MAX_HIERARCHY_DEPTH} levels deep, "
            "each with a list of values or with narrower concepts, as in `{car: [new, used], home: [repairs]}`."
        )
    hierarchy: Hierarchy = {}
    for name, children in concepts.items():
        if isinstance(children, list | tuple) and not any(isinstance(c, list | tuple | Mapping) for c in children):
            hierarchy[str(name)] = [str(value).lower() if isinstance(value, bool) else str(value) for value in children]
        else:
            hierarchy[str(name)] = _parse_concepts(children, (*path, str(name)))
    return hierarchy


def _iter_leaf_concepts(hierarchy: Hierarchy, path: ConceptPath = ()) -> Iterator[tuple[ConceptPath, list[str]]]:
    for name, children in hierarchy.items():
        if isinstance(children, dict):
            yield from _iter_leaf_concepts(children, (*path, name))
        else:
            yield (*path, name), children


def generalize_column(
    column: Column, hierarchy: Hierarchy, max_concepts: int, hints: ErrorHints = CONFIG_HINTS
) -> tuple[Word, ...]:
    """Return the words of the deepest level with at most `max_concepts` concepts, or else of the top level."""
    leaves = list(_iter_leaf_concepts(hierarchy))
    for level in range(max(len(lineage) for lineage, _ in leaves), 0, -1):
        concepts = [(lineage[:level][-1], values) for lineage, values in leaves]
        if column.is_numeric:
            words = _create_range_words(column, concepts, hints)
        else:
            words = _create_category_words(column, concepts)
        if len(words) <= max_concepts:
            break
    return words


def find_unlisted_categories(column: Column, hierarchy: Hierarchy) -> list[str]:
    """Return the column's categories that are not in `hierarchy`."""
    listed_codes = {column.get_category_code(value) for _, values in _iter_leaf_concepts(hierarchy) for value in values}
    return [category for code, category in enumerate(column.categories) if code not in listed_codes]


def _create_category_words(column: Column, concepts: list[tuple[str, list[str]]]) -> tuple[Word, ...]:
    """Create one word per concept, and one per category that no concept lists."""
    concept_by_code: dict[float, str] = {}
    for concept, values in concepts:
        for value in values:
            code = column.get_category_code(value)
            if code < column.other_code and concept_by_code.setdefault(code, concept) != concept:
                raise InputError(
                    f"The hierarchy of {column.name!r} has {value!r} under both "
                    f"{concept_by_code[code]!r} and {concept!r}. Keep one."
                )
    members: dict[str, list[str]] = defaultdict(list, {concept: [] for concept, _ in concepts})
    for code, category in enumerate(column.categories):
        members[concept_by_code.get(code, category)].append(category)
    other_name = OTHER_CATEGORY if column.pooled else None
    names = [name for name in dict.fromkeys([*members, OTHER_CATEGORY]) if members[name] or name == other_name]
    return tuple(Word(name, categories=tuple(members[name]), others=name == other_name) for name in names)


def _create_range_words(column: Column, concepts: list[tuple[str, list[str]]], hints: ErrorHints) -> tuple[Word, ...]:
    """Create one trapezoid per concept, with its range as the core and the gaps between ranges as the slopes."""
    bounds: dict[str, list[float]] = defaultdict(list)
    for concept, values in concepts:
        bounds[concept] += _parse_concept_range(column, concept, values, hints)
    cores = sorted((min(points), max(points), concept) for concept, points in bounds.items())
    for (_, end, concept), (start, _, next_concept) in pairwise(cores):
        if start <= end:
            raise InputError(
                f"In the hierarchy of {column.name!r}, {concept!r} and {next_concept!r} meet or overlap. "
                "Leave a gap between their ranges: the one fades into the other across it."
            )
    sets = compute_partition_corners([(np.array(start), np.array(end)) for start, end, _ in cores]).tolist()
    return tuple(
        Word(concept, (a, b) if np.isfinite(a) else None, (c, d) if np.isfinite(d) else None)
        for (*_, concept), (a, b, c, d) in zip(cores, sets, strict=True)
    )


def _parse_concept_range(column: Column, concept: str, values: list[str], hints: ErrorHints) -> list[float]:
    try:
        if column.kind == "date":
            bounds = (np.array(values, "datetime64[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "D")
        else:
            bounds = np.array(values, float)
    except ValueError:
        bounds = np.empty(0)
    if len(bounds) != 2 or not np.isfinite(bounds).all():
        raise InputError(
            f"Column {column.name!r} holds {column.kind}s, so its concept {concept!r} needs a range, [from, to], not "
            f"{values}. If its values are codes, {hints.make_categorical}."
        )
    return bounds.tolist()
