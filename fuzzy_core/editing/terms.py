"""Rename, redefine and restore the words of a model's columns."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from fuzzy_core.dataset.binning import Binning
from fuzzy_core.dataset.dataset import DEFAULT_MAX_BINS, profile_inputs
from fuzzy_core.dataset.profiling import ColumnDeclarations, copy_column_values
from fuzzy_core.dataset.source import ColumnRoles, Source
from fuzzy_core.dataset.targets import load_labeled_data
from fuzzy_core.editing.scorecard import replace_main_effect
from fuzzy_core.editing.writer import get_editable_rule_base
from fuzzy_core.errors import InputError, format_suggestion
from fuzzy_core.export.formatter import RANKED_WORD_PATTERN, ModelFormatter
from fuzzy_core.fuzzy_sets.hedge_algebra import WORD_NAMES
from fuzzy_core.fuzzy_sets.membership import Word
from fuzzy_core.fuzzy_sets.parser import WORD_SYNONYMS, parse_custom_words
from fuzzy_core.fuzzy_sets.partitions import GeneRanges, GenomeDecoder
from fuzzy_core.learners.hedge.binning import create_default_words
from fuzzy_core.model.model import Model, Phrasing
from fuzzy_core.model.rule_base import RuleBase
from fuzzy_core.shards import Shards

UNTUNED_GENE_RANGES = GeneRanges(length=(2.0, 2.0), rank_share=(0.75, 0.75))


def rename_model_words(
    model: Model, names: Mapping[str, str], column: str | None = None, language: str | None = None
) -> Model:
    """Add display `names` for the words of `column`, or of all columns if it is None."""
    fields: dict[str, Any] = msgspec.structs.asdict(model.phrasing) | ({"language": language} if language else {})
    if column is None:
        fields["words"] = fields["words"] | dict(names)
    else:
        fields["column_words"] = fields["column_words"] | {column: fields["column_words"].get(column, {}) | dict(names)}
    try:
        return apply_phrasing(model, msgspec.convert(fields, Phrasing))
    except msgspec.ValidationError as error:
        raise InputError(f"names must map strings to strings, and language must be en or vi: {error}.") from None


def apply_phrasing(model: Model, phrasing: Phrasing) -> Model:
    model = replace(model, phrasing=phrasing, settings=model.settings | {"language": phrasing.language})
    formatter, words = ModelFormatter(model), model.predictor.words if isinstance(model.predictor, RuleBase) else {}
    by_column = {column: _list_renamable_words(originals) for column, originals in words.items()}
    numeric_words = [
        word for column, originals in by_column.items() if formatter.columns[column].is_numeric for word in originals
    ]
    algebra_words = list(WORD_NAMES.values()) * formatter.has_baseline  # A typed rule or a later fit may use any.
    _check_word_names(phrasing.words, numeric_words + algebra_words, "the model")
    for column, names in phrasing.column_words.items():
        if column not in formatter.columns:
            raise InputError(f"The model has no column {column!r}.{format_suggestion(column, formatter.columns)}")
        if column in by_column:  # A column that no rule uses may get words in a later fit.
            _check_word_names(
                names, by_column[column] + algebra_words * formatter.columns[column].is_numeric, repr(column)
            )
    for column, originals in by_column.items():
        meanings = {word: word for word in originals}
        for word in originals:
            name = formatter.format_word(column, word)
            if meanings.setdefault(name, word) != word:
                raise InputError(f"In {column!r}, {name!r} would mean both {meanings[name]!r} and {word!r}.")
    return model


def _list_renamable_words(words: Sequence[Word]) -> list[str]:
    """Return the names of linguistic words and of categories, including those that occur only in a set."""
    names = [word.name for word in words if not word.numeric and not word.codes]
    return list(dict.fromkeys([*names, *(category for word in words for category in word.categories)]))


def _check_word_names(names: Mapping[str, str], words: Iterable[str], owner: str) -> None:
    valid_names = {name for word in words for name in (word, RANKED_WORD_PATTERN.sub(r"\1", word))}
    valid_names |= {old for old, new in WORD_SYNONYMS.items() if new in valid_names}
    for word, name in names.items():
        if word not in valid_names:
            hint = format_suggestion(word, sorted(valid_names))
            raise InputError(f"Cannot rename {word!r}: {owner} has no such word.{hint}")
        if not name.strip():
            raise InputError(f"The new name for {word!r} is empty.")


def apply_custom_words(model: Model, specs: Any) -> Model:
    """Add custom words, replacing learned words of the same name, and store them in the `words` setting."""
    base = get_editable_rule_base(model)
    if not isinstance(specs, dict):
        raise InputError("`own_words:` must look like {sodium: {low: [135, 130], high: [145, 150]}}.")
    if base is None or not base.is_additive:
        if specs:
            raise InputError(f"A {model.learner} model cannot take `own_words:`. Only hedge can.")
        return model
    columns = {column.name: column for column in model.columns}
    words = dict(base.words)
    setting = {}
    for name, spec in specs.items():
        if name not in columns:
            hint = format_suggestion(name, columns)
            raise InputError(f"`own_words:` names the column {name!r}, which the model lacks.{hint}")
        custom = {word.name: word for word in parse_custom_words(columns[name], spec)}
        setting[name] = {word: list(map(_parse_breakpoint, points)) for word, points in spec.items()}
        if name in words and not set(custom.values()) <= set(words[name]):
            merged = {word.name: word for word in words[name]} | custom
            words[name] = tuple(sorted(merged.values(), key=lambda word: word.get_corners()[1:3]))
    settings = model.settings | ({"words": setting or None} if setting or "words" in model.settings else {})
    return replace(model, predictor=replace(base, words=words), settings=settings)


def replace_learned_words(model: Model, original: Model) -> Model:
    """Rebuild the main effect of each column whose custom words differ from `original`, and drop its unused words."""
    base = get_editable_rule_base(model)
    if base is None or not base.is_additive:
        return model
    specs, old_specs = (version.settings.get("words") or {} for version in (model, original))
    for column in model.columns:
        if column.name in base.words and (spec := specs.get(column.name)) and spec != old_specs.get(column.name):
            custom = parse_custom_words(column, spec)
            base = _drop_unused_words(replace_main_effect(base, column, custom), column.name, custom)
    return replace(model, predictor=base)


def drop_default_words(model: Model, original: Model) -> Model:
    """Drop the default words that `restore_columns` added to the columns of `original`, unless a rule uses them."""
    base, before = get_editable_rule_base(model), get_editable_rule_base(original)
    if base is None or before is None or not base.baseline:
        return model
    for column in model.columns:
        if column.is_numeric and column.name in before.words:
            spec = (model.settings.get("words") or {}).get(column.name)
            custom = parse_custom_words(column, spec) if spec else ()
            base = _drop_unused_words(base, column.name, (*before.words[column.name], *custom))
    return replace(model, predictor=base)


def _drop_unused_words(base: RuleBase, column: str, retained: Collection[Word]) -> RuleBase:
    used = {condition.word for condition in base.list_conditions() if condition.column == column}
    words = tuple(word for word in base.words[column] if word in retained or word.codes or word.name in used)
    return replace(base, words=base.words | {column: words})


def _parse_breakpoint(text: str) -> float | str:
    """Parse a plain number. A date or a number with a unit is returned as text."""
    try:
        return float(text)
    except ValueError:
        return text


def restore_columns(
    model: Model, names: Mapping[str, Collection[str]], shards: Shards[Source], roles: ColumnRoles
) -> Model:
    """Profile the columns `names` on `shards`, and add the untuned hedge-algebra words that they lack.

    `names` has each column's typed words, which may be hedged further than the nine plain ones.
    """
    base = model.predictor
    assert isinstance(base, RuleBase)
    labelled = load_labeled_data(shards, roles)
    if missing := [name for name in names if name not in labelled.schema.names]:
        raise InputError(f"The table lacks {missing[0]!r}, which a rule names.")
    categorical = tuple(column.name for column in model.columns if column.name in names and column.kind == "category")
    others = tuple(name for name in labelled.schema.names if name not in names)
    declared = ColumnDeclarations.from_settings(model.settings).select_columns(names)
    roles = dataclasses.replace(roles, ignore=others, categorical=categorical)
    *_, inputs = profile_inputs(labelled, roles, 0, declared)
    if excluded := [column for column in inputs.columns if column not in inputs.features]:
        raise InputError(f"A rule names {excluded[0].name!r}, which this table leaves out as {excluded[0].kind}.")
    if base.baseline:
        words = {}
        for column in inputs.features:
            existing = {word.name: word for word in base.words.get(column.name, ())}
            defaults = create_default_words(
                column, inputs.profiles.get(column.name), {*names[column.name]} - {*WORD_SYNONYMS}
            )
            added = (word for word in defaults if word.name not in existing and not (existing and word.codes))
            words[column.name] = (*existing.values(), *added)
    else:
        binning = Binning.from_profiles(inputs.features, inputs.profiles, DEFAULT_MAX_BINS)
        decoder = GenomeDecoder(
            binning, UNTUNED_GENE_RANGES, 2, "k0", "s" if base.curve == "s" else "trapezoid", clip_tails=True
        )
        words = decoder.vocabulary.build_words(decoder.decode_corners(decoder.default_genome[None])[0])
    profiled = {column.name: column for column in inputs.features if column.name not in base.words}
    columns = tuple(copy_column_values(c, profiled[c.name]) if c.name in profiled else c for c in model.columns)
    return replace(model, columns=columns, predictor=replace(base, words=base.words | words))
