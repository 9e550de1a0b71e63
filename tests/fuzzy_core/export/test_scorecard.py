"""The printed scorecard and its frames, checked against predictions and against the training rows."""

import functools
import math
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from msgspec.structs import replace
from scipy.special import softmax
from wcwidth import wcswidth

from fuzzy_core import HedgeRuleClassifier, HedgeRuleRegressor
from fuzzy_core.dataset.columns import Column
from fuzzy_core.errors import InputError
from fuzzy_core.export.document import RENDERERS, export_text
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.export.scorecard import build_pair_frames, build_scorecard_frame
from fuzzy_core.export.tables import build_rule_frame
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.model.model import Model
from fuzzy_core.model.points import PointsCard
from fuzzy_core.model.rule_base import InferenceConfig, Line, MainEffect, PairTable, Rule, RuleBase
from tests.by_hand import make_loan_model, make_regression_model

NUMBER_PATTERN = re.compile(r"[-+]?\d[\d,]*\.?\d*")
AGE_WORDS = (Word("low", None, (20, 30)), Word("medium", (20, 30), (30, 61)), Word("high", (30, 61)))
REGIONS = tuple("abcdefghijklmnop")


def make_scorecard(age="age", region="region", categories=REGIONS, classes=("default", "repaid")):
    """Build a two-class scorecard with two main effects, a pair table and an interaction rule."""
    first, rest = categories[:8], categories[8:]
    groups = (
        Word(" or ".join(first), categories=first),
        Word(" or ".join([*rest, "another value"]), categories=rest, others=True),
    )
    low, medium, high = (Condition(age, "is", word.name) for word in AGE_WORDS)
    listed, other = (Condition(region, "is", word.name) for word in groups)
    missing, older = Condition(age, "is missing"), Condition(age, "is at least", "medium")

    def make_rule(conditions, factor, kind, rate=0.3):
        label = int(factor < 1)
        rate = 1 - rate if label else rate
        return Rule(conditions, label, abs(math.log(factor)), share=0.2, rate=rate, kind=kind, error=0.1)

    rules = (
        make_rule((low,), 4, "main_effect"),
        make_rule((high,), 0.5, "main_effect", 0.05),
        make_rule((missing,), 9, "main_effect", 1.0),
        make_rule((listed,), 1.5, "main_effect"),
        make_rule((low, listed), 2, "pair_table"),
        make_rule((older, listed), 0.8, "interaction", 0.06),
    )
    ages = [(low, 0.2, 0.3), (medium, 0.5, 0.1), (high, 0.29, 0.05), (missing, 0.01, 1.0)]
    regions = [(listed, 0.2, 0.3), (other, 0.8, 0.08)]
    effects = tuple(
        MainEffect(name, tuple(Line(c, round(1000 * share), share, (rate, 1 - rate)) for c, share, rate in lines), 1)
        for name, lines in ((age, ages), (region, regions))
    )
    base = RuleBase(
        rules,
        {age: AGE_WORDS, region: groups},
        "linear",
        InferenceConfig(from_prior=True),
        (0.12, 0.88),
        baseline=(0.0, math.log(10)),
        rows=1000,
        main_effects=effects,
        pair_tables=(PairTable((low, older), (listed, other)),),
    )
    columns = (
        Column(age, "number", 18, 90, whole=True, blanks=True),
        Column(region, "category", categories=categories, pooled=True),
    )
    return Model("hedge", {}, "status", classes, columns, base)


@functools.cache
def fit_additive_model(task):
    """Return an estimator with only main effects, and its training data."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.integers(18, 80, 3000), "ratio": rng.integers(0, 40, 3000) / 10})
    X["region"] = rng.choice(list("abcd"), len(X))
    score = 1.5 * np.sin(X["age"] / 12) + 0.5 * np.abs(X["ratio"] - 2) + (X["region"] == "a") - 1
    noisy, settings = score + rng.logistic(size=len(X)), {"max_conditions": 1, "generations": 0}
    if task in ("binary", "multiclass"):
        y = noisy > 1 if task == "binary" else pd.qcut(noisy, 7, labels=list("ABCDEFG")).astype(str)
        return HedgeRuleClassifier(**settings).fit(X, y), X, y
    y = pd.Series(rng.poisson(np.exp(score)) if task == "poisson" else 1000 * noisy)
    return HedgeRuleRegressor(loss=task, **settings).fit(X, y), X, y


def normalize_whitespace(text):
    return " ".join(text.split())


def parse_numbers(text):
    return [float(number.replace(",", "")) for number in NUMBER_PATTERN.findall(text)]


def parse_tables(markdown):
    """Return each table as a list of (header, cells)."""
    blocks = (block.splitlines() for block in markdown.replace("\\", "").split("\n\n") if block.startswith("|"))
    tables = ([[cell.strip() for cell in line.split("|")[1:-1]] for line in lines] for lines in blocks)
    return [[(header, cells) for header, _, *cells in zip(*rows, strict=True)] for rows in tables]


def look_up_effects(table, effects, X):
    """Return each row's effect from a printed main effect, interpolating between the words of a numeric column."""
    name, words = table[0]
    if name == "region":
        return X[name].map({c: e for word, e in zip(words, effects, strict=True) for c in word.split(", ")}).to_numpy()
    return np.interp(X[name], [parse_numbers(cell)[0] for cell in dict(table).get("Holds fully at", words)], effects)


def select_rows(values, text):
    """Return the mask of the `values` that a line's printed range or list of categories describes."""
    if values.name == "region":
        return values.isin(text.split(", "))
    low, high = parse_numbers(text)[0], parse_numbers(text)[-1]
    is_above = values >= low
    is_below = values < high if "under" in text else values <= high
    if " to " not in text and re.search("less|under", text):
        return is_below
    return is_above if " to " not in text and "more" in text else is_above & is_below


def test_export_text_lists_lines_cells_and_interactions():
    text = normalize_whitespace(export_text(make_scorecard())).replace("\N{MULTIPLICATION SIGN}", "x")
    assert "Start from odds of 0.1000 for default, a probability of 9.1%. Over all rows it is 12%." in text
    assert "low 20 or less x 4.000 3.29 to 4.87 24 or less 20% 30% medium 30 1 reference 25 to 45 50% 10%" in text
    assert "high 61 or more x 0.500 0.41 to 0.61 46 or more 29% 5.0% missing x 9.000 cannot be estimated" in text
    assert "a, b, c, d, e, f, x 1.500 1.23 to 1.82 20% 30% g, h any other value 1 reference 80% 8.0%" in text
    assert "low (20 or less) x 2.000 (1.64-2.43) 1 medium or higher (30 or more) 1 1" in text
    assert "IF age is medium or higher (30 or more, partly above 20) x 0.800 0.66 to 0.97 20% 6.0% AND region" in text
    assert f"in {make_scorecard().n_lines} lines" in text and "at least medium" not in text


def test_printed_pair_table_and_rule_give_prediction():
    model = make_scorecard()
    age, region, pair, rule = (dict(table) for table in parse_tables(export_text(model, "markdown")))
    cells = age["Odds"][0], region["Odds"][0], pair["a, b, c, d, e, f, g, h"][0], rule["Odds"][0]
    factors = [parse_numbers(cell)[0] for cell in cells]
    odds = 0.1 * math.prod(np.power(factors, [0.7, 1, 0.7, 0.3]))
    (probabilities,) = model.classify_batch(pa.table({"age": [23], "region": ["h"]})).probabilities
    assert probabilities[0] == pytest.approx(odds / (1 + odds))


def test_printed_points_with_pair_table_give_total():
    model = make_scorecard()
    text = export_text(model, "markdown", points=True)
    age, region, pair, rule = (dict(table) for table in parse_tables(text))
    cells = age["Points"][0], region["Points"][0], pair["a, b, c, d, e, f, g, h"][0], rule["Points"][0]
    parts = np.multiply([parse_numbers(cell)[0] for cell in cells], [0.7, 1, 0.7, 0.3])
    total = int(re.search(r"Start from (\d+) points", text)[1]) + np.floor(parts + 0.5).sum()
    assert PointsCard(model).compute_totals(model.encode_batch(pa.table({"age": [23], "region": ["h"]}))) == [total]
    assert age["Points"][0] == "-40" and "changes at about 487 points" in text
    assert "changes at about 527 points" in export_text(model.with_decision({"default": 0.2}), "markdown", points=True)


@pytest.mark.parametrize(
    ("task", "header"), [("binary", "Odds"), ("poisson", "Relativity"), ("squared_error", "Effect")]
)
def test_printed_main_effects_give_prediction(task, header):
    estimator, X, _ = fit_additive_model(task)
    text, to_raw = estimator.rules_text("markdown"), np.array if header == "Effect" else np.log
    scores = to_raw(parse_numbers(re.search(r"[Ss]tarts? from .*", text)[0])[0])
    for table in parse_tables(text):
        scores = scores + look_up_effects(table, to_raw([parse_numbers(cell)[0] for cell in dict(table)[header]]), X)
    expected = estimator.decision_function(X) if task == "binary" else to_raw(estimator.predict(X))
    assert np.ptp(expected) > 1 and scores == pytest.approx(expected, abs=0.01)


def test_printed_points_give_predict_points():
    estimator, X, _ = fit_additive_model("binary")
    text = estimator.rules_text("markdown", points=True)
    totals, printed_points = int(re.search(r"Start from (\d+) points", text)[1]), []
    for table in parse_tables(text):
        points = [int(cell) for cell in dict(table)["Points"]]
        totals = totals + np.floor(look_up_effects(table, points, X) + 0.5 + 1e-9)
        printed_points += points
    assert np.array_equal(totals, estimator.predict_points(X))
    assert estimator.get_scorecard()["points"].tolist() == printed_points


def test_printed_multiclass_scores_give_probabilities():
    estimator, X, _ = fit_additive_model("multiclass")
    starts, *tables = parse_tables(estimator.rules_text("markdown"))
    scores = pd.DataFrame(dict(zip(starts[0][1], map(float, starts[1][1]), strict=True)), index=X.index)
    first_parts = {table[0][0]: table for table in tables}
    for table in tables:
        for label, cells in (column for column in table if column[0] in scores):
            effects = [0 if cell == "reference" else parse_numbers(cell)[0] for cell in cells]
            scores[label] += look_up_effects(first_parts[table[0][0].removesuffix(", continued")], effects, X)
    assert softmax(scores, axis=1) == pytest.approx(estimator.predict_proba(X))
    assert len(estimator.get_scorecard()) == 7 * estimator.n_lines_


@pytest.mark.parametrize("task", ["binary", "multiclass", "poisson", "squared_error"])
def test_get_scorecard_values_describe_counted_rows(task):
    estimator, X, y = fit_additive_model(task)
    frame = estimator.get_scorecard()
    assert {"age", "region"} <= set(frame["column"])
    for line in frame.to_dict("records"):
        rows = select_rows(X[line["column"]], line["values"])
        outcomes = y == line["class"] if task == "multiclass" else y
        assert (line["share"], line["observed"]) == pytest.approx((rows.mean(), outcomes[rows].mean()), rel=1e-3)


def test_get_scorecard_sums_exposure():
    _, X, rates = fit_additive_model("poisson")
    rng = np.random.default_rng(1)
    years = rng.uniform(0.01, 1, len(X))
    claims = rng.binomial(rates, years)
    estimator = HedgeRuleRegressor(loss="poisson", generations=0).fit(X.assign(years=years), claims, exposure="years")
    frame = estimator.get_scorecard()
    selections = [select_rows(X[line["column"]], line["values"]) for line in frame.to_dict("records")]
    assert frame["exposure"].tolist() == pytest.approx([years[rows].sum() for rows in selections], rel=1e-4)
    assert (frame["exposure"] * frame["observed"]).tolist() == pytest.approx(
        [claims[r].sum() for r in selections], rel=1e-3
    )
    assert frame["relativity"].tolist() == pytest.approx(np.exp(frame["effect"]).tolist())
    printed = dict(parse_tables(estimator.rules_text("markdown"))[0])["Exposure"]
    assert parse_numbers(printed[0]) == pytest.approx([frame["exposure"][0]], rel=0.005)


def test_scorecard_frames_use_raw_scale():
    model = make_scorecard()
    frame = build_scorecard_frame(model)
    low, reference, _, missing = (row for _, row in frame[frame["column"] == "age"].iterrows())
    assert low[["word", "values", "holds_fully", "points"]].tolist() == ["low", "24 or less", "20 or less", -40]
    assert low[["lower", "effect", "upper"]].tolist() == pytest.approx(np.add([-0.196, 0, 0.196], -math.log(4)))
    assert low["observed"] == 0.7 and reference["effect"] == 0 and math.isnan(missing["lower"])
    assert build_pair_frames(model)["age", "region"].to_numpy() == pytest.approx(np.log([[0.5, 1], [1, 1]]))
    rules = build_rule_frame(model)
    assert rules["kind"].tolist() == ["main_effect"] * 4 + ["pair_table", "interaction"]
    assert (rules["upper"] - rules["weight"]).tolist() == pytest.approx(
        [0.196] * 2 + [np.nan] + [0.196] * 3, nan_ok=True
    )


@pytest.mark.parametrize("language", ["en", "vi"])
@pytest.mark.parametrize("letter", ["x", "年", "x y"])
def test_export_text_wraps_long_names(letter, language):
    categories = tuple(letter * 70 + name for name in REGIONS)
    model = make_scorecard(letter * 200, letter * 150 + "r", categories, (letter * 130, "repaid"))
    text = export_text(replace(model, target=letter * 140), language=language)
    assert max(map(wcswidth, text.splitlines())) <= 120
    assert re.search(r"4[.,]000 +3[.,]29 \S+ 4[.,]87", text)


@pytest.mark.parametrize("text_format", RENDERERS)
def test_export_text_translates_every_part(text_format):
    text = export_text(make_scorecard(), text_format, "vi")
    assert "trung bình trở lên" in text and "3,29 đến 4,87" in text
    assert not re.search(r"\b(is|or|the|to|of|any|missing|reference)\b", text.removeprefix("%").partition("\n")[2])


def test_format_word_translates_run_of_words():
    assert ModelFormatter(make_scorecard(), "vi").format_word("age", "low to very high") == "thấp đến rất cao"


def test_export_text_lists_other_values_last():
    model = make_scorecard()
    age, region = model.predictor.main_effects
    (table,) = model.predictor.pair_tables
    effects = age, MainEffect("region", region.lines[::-1], 0)
    base = replace(model.predictor, main_effects=effects, pair_tables=(PairTable(table.rows, table.columns[::-1]),))
    assert export_text(replace(model, predictor=base)) == export_text(model)


def test_export_text_lists_multiclass_premise_once():
    model = make_scorecard()
    rule = model.predictor.rules[-1]
    rules = tuple(replace(rule, label=label, weight=weight) for label, weight in ((0, -0.5), (2, 1.25)))
    changes = {"prior": (0.2, 0.3, 0.5), "baseline": (0.0, 0.1, 0.2), "main_effects": (), "pair_tables": ()}
    model = replace(model, classes=("x", "y", "z"), predictor=replace(model.predictor, rules=rules, **changes))
    text = normalize_whitespace(export_text(model))
    assert text.count("IF ") == 1 and re.search(r"THEN x -0.500 ±0.20 .* THEN z \+1.250 ±0.20", text)


def test_export_text_lists_rule_outside_its_table():
    model = make_scorecard()
    text = export_text(replace(model, predictor=replace(model.predictor, pair_tables=())))
    assert re.search(r"IF age is low \(20 or less, partly below 30\) +. 2.000", text)


def test_export_text_defines_words_that_overlap():
    model = make_scorecard()
    words = model.predictor.words | {"age": (Word("low", None, (20, 40)), *AGE_WORDS[1:])}
    text = export_text(replace(model, predictor=replace(model.predictor, words=words)))
    assert "20 or less, partly below 40" in text and "30, partly between 20 and 61" in text


def test_export_text_empty_model():
    model = make_regression_model(loss="poisson", baseline=math.log(0.25), mean=0.25)
    text = normalize_whitespace(export_text(model))
    assert "No column says more about price than chance would" in text and "price starts from 0.2500." in text
    assert build_scorecard_frame(model).empty and build_pair_frames(model) == {}


def test_build_scorecard_frame_rejects_rule_list():
    with pytest.raises(InputError, match="not a scorecard"):
        build_scorecard_frame(make_loan_model())
    with pytest.raises(InputError, match="two classes"):
        export_text(make_regression_model(), points=True)


def test_export_text_has_one_row_per_line_with_seven_classes():
    model = make_scorecard()
    base = model.predictor
    rules = [
        replace(rule, label=label, weight=label + 0.5, error=0.25)
        for rule in base.rules
        if rule.kind == "main_effect"
        for label in range(7)
    ]
    effects = [
        replace(e, lines=tuple(replace(line, rates=(1 / 7,) * 7) for line in e.lines)) for e in base.main_effects
    ]
    base = replace(base, rules=tuple(rules), main_effects=tuple(effects), pair_tables=(), prior=(1 / 7,) * 7)
    predictor = replace(base, baseline=(0.0,) * 7)
    model = replace(model, classes=tuple(f"Cottonwood/{index}" for index in range(7)), predictor=predictor)
    _, *tables = parse_tables(export_text(model, "markdown"))
    assert sum(len(table[0][1]) for table in tables) == model.n_lines
    assert all(set(model.classes) <= set(dict(table)) for table in tables)
