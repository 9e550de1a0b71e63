"""Export of a rule base as an ONNX graph of default-domain operators, which repeats the scorer's float64 arithmetic."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.targets import MAX_LOG_OFFSET
from fuzzy_core.errors import InputError
from fuzzy_core.files import write_atomically
from fuzzy_core.fuzzy_sets.membership import ConditionArrays
from fuzzy_core.model.decision import CostDecision, ThresholdDecision
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.model import Model

OPSET_VERSION = 20  # The first with RegexFullMatch.
OUTPUT_NAMES = ("prediction", "probabilities", "prediction_sets", "lower", "upper", "covered")
INPUT_DESCRIPTIONS = {
    "category": 'Text; "" is missing.',
    "date": "Days since 1970-01-01, in local time; NaN is missing.",
    "time": "Hours since midnight; NaN is missing.",
}
# The characters that `str.strip` removes. RE2's \s has only five of them.
WHITESPACE_PATTERN = "[\t-\r\x1c- \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]*"


class Tensor(str):
    """The name of a value in the graph. Any other operand is a constant."""


class GraphBuilder:
    """An ONNX graph under construction. `onnx` is imported on use, so that scoring does not load it."""

    def __init__(self, column_names: Iterable[str]) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: dict[str, Any] = {}
        self.outputs: list[Any] = []
        self._reserved_names = {*column_names, *OUTPUT_NAMES}

    def _reserve_name(self, name: str) -> Tensor:
        while name in self._reserved_names:
            name += "_"
        self._reserved_names.add(name)
        return Tensor(name)

    def add_input(self, name: str, dtype: type, description: str) -> Tensor:
        """Declare the input of the column `name`. ONNX forbids an empty name, and one that an output has."""
        if name not in self.inputs:
            input_name = self._reserve_name(f"input_{name}") if name in ("", *OUTPUT_NAMES) else name
            self.inputs[name] = _create_value_info(input_name, dtype, ["rows", 1], description)
        return Tensor(self.inputs[name].name)

    def add_output(self, name: str, value: Tensor, dtype: Any, column_count: int | None = None) -> None:
        from onnx import helper

        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(_create_value_info(name, dtype, ["rows", column_count] if column_count else ["rows"]))

    def add_node(self, operator: str, *operands: Any, **attributes: Any) -> Tensor:
        from onnx import helper

        inputs = [operand if isinstance(operand, Tensor) else self._add_constant(operand) for operand in operands]
        output = self._reserve_name(f"{operator}_{len(self.nodes)}")
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def _add_constant(self, value: Any) -> Tensor:
        from onnx import numpy_helper

        name = self._reserve_name(f"constant_{len(self.constants)}")
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def serialize_model(self, metadata: dict[str, str]) -> bytes:
        from onnx import helper

        graph = helper.make_graph(self.nodes, "hedgerules", list(self.inputs.values()), self.outputs, self.constants)
        opsets = [helper.make_opsetid("", OPSET_VERSION)]
        model = helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="hedgerules")
        helper.set_model_props(model, metadata)
        return bytes(model.SerializeToString())


def _create_value_info(name: str, dtype: Any, shape: Sequence[str | int], description: str = "") -> Any:
    from onnx import helper

    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape, description)


def write_onnx(model: Model, path: str | os.PathLike[str]) -> None:
    content = export_onnx(model)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def export_onnx(model: Model) -> bytes:
    """Return an ONNX file with one [rows, 1] input for each used column, and the outputs of `predict`."""
    scorer = model.scorer
    if not isinstance(scorer, RuleScorer):
        raise InputError(f"A {model.learner} model has no words, and so no ONNX form. Score it with `predict`.")
    graph = GraphBuilder([*(column.name for column in model.columns), model.exposure or "", model.offset or ""])
    degrees, unknown_count = _add_degrees(graph, model, scorer)
    scores = _add_class_scores(graph, scorer, degrees)
    if model.is_regression:
        _add_regression_outputs(graph, model, scorer, scores)
    else:
        _add_classification_outputs(graph, model, _add_probabilities(graph, scorer, scores))
    if model.has_neutral_unknowns:
        graph.add_output("covered", graph.add_node("Equal", unknown_count, 0.0), bool)
    classes = json.dumps(model.classes, ensure_ascii=False)
    return graph.serialize_model({"learner": model.learner, "target": model.target, "classes": classes})


def _add_column_input(graph: GraphBuilder, column: Column) -> Tensor:
    description = INPUT_DESCRIPTIONS.get(column.kind, "A number; NaN is missing.")
    return graph.add_input(column.name, np.float64 if column.is_numeric else object, description)


def _add_degrees(graph: GraphBuilder, model: Model, scorer: RuleScorer) -> tuple[Tensor, Tensor]:
    """Return the degrees [row, condition], and each row's count of values of a kind that training never saw.

    The degrees have a last column of ones, which the padding index -1 selects.
    """
    add = graph.add_node
    # A model without rules uses no column, but needs an input for the row count.
    shape = add("Shape", _add_column_input(graph, (scorer.columns or model.columns)[0]))
    blocks, order, unknown_count = [], [], add("Expand", 0.0, shape)
    for index, column in enumerate(scorer.columns):
        (conditions,) = np.nonzero(scorer.condition_arrays.column_indices == index)
        if column.is_numeric:
            values = _add_numeric_input(graph, column)
            blocks.append(_add_numeric_degrees(graph, scorer.condition_arrays, values, column.codes, conditions))
            if model.has_neutral_unknowns and model.unknown_kinds[index].blank:
                unknown_count = add("Add", unknown_count, add("Where", add("IsNaN", values), 1.0, 0.0))
        else:
            rows = _add_category_lookup(graph, column, _build_category_table(model, scorer, index, conditions))
            blocks.append(add("Gather", rows, np.arange(len(conditions)), axis=1))
            unknown_count = add("Add", unknown_count, add("Gather", rows, [-1], axis=1))
        order += conditions.tolist()
    degrees = add("Concat", *blocks, add("Expand", 1.0, shape), axis=1)
    return add("Gather", degrees, np.argsort([*order, len(order)]), axis=1), add("Squeeze", unknown_count, [1])


def _add_numeric_input(graph: GraphBuilder, column: Column) -> Tensor:
    values = _add_column_input(graph, column)
    for marker in column.missing_values:
        values = graph.add_node("Where", graph.add_node("Equal", values, marker), np.nan, values)
    return values


def _add_numeric_degrees(
    graph: GraphBuilder, arrays: ConditionArrays, values: Tensor, codes: Sequence[float], conditions: np.ndarray
) -> Tensor:
    """Return the degrees [row, condition] of one column's `values`, as `ConditionArrays.compute_degrees` does."""
    add = graph.add_node
    start, top, edge, end = arrays.corners[conditions].T
    is_rising = add("Less", values, top)
    with np.errstate(invalid="ignore"):  # An open side has a width of NaN, and so a position of 0.
        widths = add("Where", is_rising, top - start, end - edge)
    position = add("Div", add("Sub", values, add("Where", is_rising, start, edge)), widths)
    position = add("Min", add("Where", add("Greater", position, 0.0), position, 0.0), 1.0)
    if arrays.is_s_curve:
        remainder = add("Sub", 1.0, position)
        convex = add("Mul", add("Mul", 4.0, position), position)
        concave = add("Sub", 1.0, add("Mul", add("Mul", remainder, remainder), 4 / 3))
        position = add("Where", add("LessOrEqual", position, 0.25), convex, concave)
    degrees = add("Where", is_rising, position, add("Sub", 1.0, position))
    if (is_empty := np.isnan(top) | np.isnan(edge)).any():
        degrees = add("Where", is_empty, 0.0, degrees)
    if (is_negated := arrays.is_negated[conditions]).any():
        degrees = add("Where", is_negated, add("Sub", 1.0, degrees), degrees)
    for code, code_degrees in zip(codes, arrays.code_degrees[conditions].T, strict=False):
        degrees = add("Where", add("Equal", values, float(code)), code_degrees, degrees)
    return add("Where", add("IsNaN", values), arrays.missing_degrees[conditions], degrees)


def _build_category_table(model: Model, scorer: RuleScorer, column_index: int, conditions: np.ndarray) -> np.ndarray:
    """Score each category, any other value, and a missing value. A row has the degrees, then 1 if it is unknown."""
    codes = np.append(np.arange(scorer.columns[column_index].other_code + 1), np.nan)
    values = np.full((len(scorer.columns), len(codes)), np.nan)
    values[column_index] = codes
    degrees = scorer.condition_arrays.compute_degrees(values)[conditions]
    return np.column_stack([*degrees, model.find_unknown(values)[column_index]])


def _add_category_lookup(graph: GraphBuilder, column: Column, table: np.ndarray) -> Tensor:
    """Match text as `CategoryEncoder` does, and select its row of `table`, whose last row is for a missing value.

    ONNX cannot trim text, and its case folding needs a system locale. So all categories with equal rows share one
    regular expression, which accepts every text that has one of their canonical forms.
    """
    encoder, text = column.category_encoder, _add_column_input(graph, column)
    distinct_rows, row_indices = np.unique(table, axis=0, return_inverse=True)

    def get_row_index(code: float) -> int:
        return int(row_indices[-1 if np.isnan(code) else int(code)])

    canonical_patterns, exact_patterns = defaultdict(list), defaultdict(list)
    for key, code in encoder.canonical_codes.items():
        if key == key.casefold() and get_row_index(code) != get_row_index(column.other_code):
            canonical_patterns[get_row_index(code)].append(_build_canonical_pattern(key, column.case_only))
    for key, code in encoder.exact_codes.items():
        canonical_code = encoder.canonical_codes.get(encoder.canonicalize(key), column.other_code)
        if get_row_index(code) != get_row_index(canonical_code):
            exact_patterns[get_row_index(code)].append(re.escape(key))
    indices = graph.add_node("Expand", get_row_index(column.other_code), graph.add_node("Shape", text))
    for flags, patterns_by_index in (("i", canonical_patterns), ("", exact_patterns)):  # The last match wins.
        for index, patterns in patterns_by_index.items():
            pattern = f"{WHITESPACE_PATTERN}(?{flags}:{'|'.join(patterns)}){WHITESPACE_PATTERN}"
            indices = graph.add_node("Where", graph.add_node("RegexFullMatch", text, pattern=pattern), index, indices)
    return graph.add_node("Gather", distinct_rows, graph.add_node("Squeeze", indices, [1]))


def _build_canonical_pattern(key: str, case_only: bool) -> str:
    """Return a pattern that, if case is ignored, matches the texts whose canonical form is `key`."""
    if not case_only and (number := re.fullmatch(r"(-[0-9]+|[0-9]*)(?:\.([0-9]+))?", key)):
        return _build_number_pattern(number[1], number[2] or "")
    is_interval = not case_only and key.startswith(("(", "["))
    pattern = ""
    for token in re.findall("ss|i\u0307|, |.", key, re.S):
        forms = {token, *{"ss": "ß", "i\u0307": "\u0130"}.get(token, "")}  # RE2 folds only letter to letter.
        if not case_only:
            forms |= {token.replace(" ", "\xa0"), *(form for text in forms for form in _list_decompositions(text))}
        alternatives = "|".join(map(re.escape, sorted(forms)))
        pattern += r"(?:\.0)?" * (is_interval and token in (", ", "]", ")"))
        pattern += f"(?:{alternatives})" if len(forms) > 1 else alternatives
    return pattern


def _list_decompositions(letter: str) -> list[str]:
    """Return the full decomposition of `letter`, and those with one composed mark, as Vietnamese keyboards write."""
    decomposed = unicodedata.normalize("NFD", letter)
    base, marks = decomposed[0], decomposed[1:]
    partial_forms = (unicodedata.normalize("NFC", base + mark) + marks.replace(mark, "") for mark in marks)
    return [decomposed, *(form for form in partial_forms if unicodedata.normalize("NFD", form) == decomposed)]


def _build_number_pattern(integer: str, decimals: str) -> str:
    """Match a number with any leading and trailing zeros. A comma before three digits is not a decimal mark."""
    short_forms = [f",{decimals.ljust(width, '0')}" for width in (1, 2) if width >= len(decimals)]
    fractions = [rf"\.{decimals or 0}0*", f",{decimals.ljust(4, '0')}0*", *short_forms]
    forms = [f"{'0*' * (not integer.startswith('-'))}{integer or 0}(?:{'|'.join(fractions)}){'?' * (not decimals)}"]
    if not integer:
        forms.append(rf"\.{decimals}")
    elif 11 <= len(integer.lstrip("-")) <= 16:  # Arrow's format for a long code that is stored as a float.
        forms.append(re.escape(np.format_float_scientific(float(f"{integer}.{decimals}"), trim="-")))
    return "|".join(forms)


def _add_class_scores(graph: GraphBuilder, scorer: RuleScorer, degrees: Tensor) -> Tensor:
    """Return the sum, or the maximum, of firing times vote [row, class]. Rules with one premise share its firing."""
    add, uses_maximum = graph.add_node, scorer.inference.combine == "max"
    terms = np.pad(scorer.terms, ((0, 1), (0, not scorer.terms.shape[1])), constant_values=-1)  # Never empty.
    premises, premise_indices = np.unique(terms, axis=0, return_inverse=True)
    votes = np.zeros((len(premises), len(scorer.prior)))
    (np.maximum if uses_maximum else np.add).at(votes, premise_indices[:-1], scorer.votes)
    firing, *factors = (add("Gather", degrees, indices, axis=1) for indices in premises.T)
    for factor in factors:
        firing = add("Min" if scorer.inference.conjunction == "min" else "Mul", firing, factor)
    if not uses_maximum:
        return add("MatMul", firing, votes)
    return add("Concat", *(add("ReduceMax", add("Mul", firing, class_votes), [1]) for class_votes in votes.T), axis=1)


def _add_probabilities(graph: GraphBuilder, scorer: RuleScorer, scores: Tensor) -> Tensor:
    add = graph.add_node
    if scorer.inference.link == "share":
        probabilities = add("Div", scores, add("ReduceSum", scores, [1]))
    else:
        logits = add("Add", add("Mul", scores, float(scorer.inference.sharpness)), scorer.offsets.astype(float))
        probabilities = add("Softmax", logits, axis=1)
    if scorer.has_baseline:
        return probabilities
    is_covered = add("Greater", add("ReduceSum", add("Abs", scores), [1]), 0.0)
    return add("Where", is_covered, probabilities, scorer.prior)


def _add_classification_outputs(graph: GraphBuilder, model: Model, probabilities: Tensor) -> None:
    add, decision, class_indices = graph.add_node, model.decision, np.arange(len(model.classes))
    utilities = probabilities
    if isinstance(decision, ThresholdDecision):
        overrides = add("Where", add("GreaterOrEqual", probabilities, float(decision.probability)), 2.0, -1.0)
        utilities = add("Where", class_indices == decision.label, overrides, probabilities)
    elif isinstance(decision, CostDecision):
        utilities = add("MatMul", probabilities, -np.array(decision.matrix, float))
    labels, classes = add("ArgMax", utilities, axis=1, keepdims=0), np.array(model.classes)
    classes = classes.astype(object) if classes.dtype.kind == "U" else classes
    graph.add_output("prediction", add("Gather", classes, labels), classes.dtype)
    graph.add_output("probabilities", probabilities, np.float64, len(classes))
    if model.conformal:
        is_predicted = add("Equal", add("Unsqueeze", labels, [1]), class_indices)
        is_probable = add("GreaterOrEqual", probabilities, np.array(model.conformal.floors, float))
        graph.add_output("prediction_sets", add("Or", is_predicted, is_probable), bool, len(classes))


def _add_regression_outputs(graph: GraphBuilder, model: Model, scorer: RuleScorer, scores: Tensor) -> None:
    add = graph.add_node
    predictions = add("Add", scores, scorer.initial_scores)
    is_logarithmic = scorer.inference.link == "log"
    if model.offset:
        offsets = graph.add_input(model.offset, np.float64, "The offset, on the raw scale.")
        limit = float(MAX_LOG_OFFSET if is_logarithmic else np.finfo(float).max)
        is_valid = add("LessOrEqual", add("Abs", offsets), limit)
        requirement = f"a logarithm between -{limit:g} and {limit:g}" if is_logarithmic else "a finite number"
        message = f"The offset {model.offset} must be {requirement}"
        predictions = add("Add", predictions, _add_validation(graph, offsets, is_valid, message))
    if is_logarithmic:
        predictions = add("Exp", predictions)
    if model.exposure:
        exposure = graph.add_input(model.exposure, np.float64, "The exposure; 1 gives the rate.")
        is_valid = add("And", add("GreaterOrEqual", exposure, 0.0), add("Less", exposure, np.inf))
        message = f"The exposure {model.exposure} must be a finite number, zero or more"
        predictions = add("Mul", predictions, _add_validation(graph, exposure, is_valid, message))
    predictions = add("Squeeze", predictions, [1])
    graph.add_output("prediction", predictions, np.float64)
    if intervals := model.intervals:
        scale = add("Pow", predictions, float(intervals.power))
        floor = -np.inf if intervals.floor is None else float(intervals.floor)
        for name, distance in (("lower", intervals.low), ("upper", intervals.high)):
            bound = add("Add", predictions, add("Mul", scale, float(distance)))
            graph.add_output(name, add("Max", bound, floor), np.float64)


def _add_validation(graph: GraphBuilder, values: Tensor, is_valid: Tensor, message: str) -> Tensor:
    """Return `values`, or fail the run unless all are valid.

    ONNX has no assertion. An index out of bounds is an error, which the runtime reports with its node's name.
    """
    ones = graph.add_node("Gather", [1.0], graph.add_node("Where", is_valid, 0, 1), name=message)
    return graph.add_node("Mul", values, ones)
