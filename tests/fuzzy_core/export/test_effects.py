import json
import re

import pyarrow as pa
import pytest
from msgspec.structs import replace

from fuzzy_core.dataset.columns import Column
from fuzzy_core.explanation.explanation import explain_rows
from fuzzy_core.export.document import export_text
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.export.tables import build_rule_frame
from fuzzy_core.parsing.notation import Notation
from tests.awkward import BAD_LABEL, GOOD_LABEL, get_fitted_estimator
from tests.by_hand import make_classification_model, make_loan_model

ORDINARY = {"late": 0, "age": 50, "score": 600.0, "purpose": "car", "grade": "D"}


def normalize_whitespace(text):
    return " ".join(str(text).split())


def explain_row(model, language=None, **cells):
    return explain_rows(model, pa.Table.from_pylist([ORDINARY | cells]), language)[0]


@pytest.mark.parametrize(
    ("conditions", "english", "vietnamese"),
    [
        ([["late", "is at least", 2]], "late is 2 or more", "late là 2 trở lên"),
        ([["late", "is at most", 0]], "late is 0", "late là 0"),
        ([["late", "is at least", [0, 4]]], "late is 2 or more (fully at 4 or more, partly above 0)", None),
        ([["late", "is at most", [3, 0]]], "late is 1 or less (fully at 0, partly below 3)", None),
        ([["late", "is not", 3]], "late is not 3", "late khác 3"),
        ([["late", "is at most", 4], ["late", "is at least", 2]], "late is 2 to 4", "late là 2 đến 4"),
        ([["age", "is", "low"]], "age is low (27 or less, partly below 35)", None),
        ([["age", "is not", "high"]], "age is not high (50 or less, partly below 58)", None),
        ([["age", "is", "medium"]], "age is medium (38 to 44, partly between 30 and 50)", None),
        ([["age", "is not", "medium"]], "age is not medium (30 or less, or 50 or more)", None),
        (
            [["age", "is not", "very low"], ["late", "is", 1], ["age", "is", "low"]],
            "age is low but not very low (26 to 27, partly between 22 and 35) AND late is 1",
            "age thấp nhưng không rất thấp (26 đến 27, một phần khi giữa 22 và 35) VÀ late là 1",
        ),
        (
            [["age", "is at least", "medium"], ["age", "is", "slightly low"]],
            "age is at least medium (38 or more, partly above 30) AND age is at most slightly low (35 or less, "
            "partly below 40)",
            None,
        ),
        ([["age", "is present"]], "age is present", "age có giá trị"),
        ([["score", "is", -7]], "score is -7 (a special code)", "score là -7 (mã đặc biệt)"),
        ([["score", "is at least", 612.5]], "score is 612.5 or more", "score là 612,5 trở lên"),
        ([["purpose", "is", ["study", "business"]]], "purpose is business or study", "purpose là business hoặc study"),
        ([["purpose", "is not", ["car", "study"]]], "purpose is neither car nor study", None),
        ([["purpose", "is", ["car", "tv, radio"]]], "purpose is “car” or “tv, radio”", None),
        ([["grade", "is at least", "D"]], "grade is D or higher", "grade là D trở lên"),
        ([["grade", "is at least", "B"], ["grade", "is at most", "D"]], "grade is B to D", None),
    ],
)
def test_clause_is_self_contained(conditions, english, vietnamese):
    model = make_classification_model((conditions, 0, 2))
    (rule,) = model.predictor.rules
    assert ModelFormatter(model).format_premise(rule) == english
    spoken = ModelFormatter(model, "vi").format_premise(rule)
    assert spoken == vietnamese if vietnamese else not re.search(r"\b(is|or|not|partly)\b", spoken)


def test_export_text_lists_baseline_and_effects():
    text = normalize_whitespace(export_text(make_loan_model()))
    assert "Where no rule holds, the probability of default is 3.0%. Over all rows it is 8.0%." in text
    raising, lowering = text.split("Rules that lower the odds of default")
    assert re.search(r"1 . 6.10 4.0% 41% 8.0% IF late is 2 or more THEN default 2 . 3.40", raising)
    assert "3 ÷ 2.20 15% 3.0% 8.0% IF grade is B or lower AND score is not -7 (a special code) THEN repaid" in lowering
    assert "weight" not in text and "no rule fires" not in text
    assert "÷ 2,20 15% 3,0% 8,0% NẾU" in normalize_whitespace(export_text(make_loan_model(), language="vi"))
    assert r"$\div$ 2.20" in export_text(make_loan_model(), "latex")
    figures = build_rule_frame(make_loan_model()).loc[3, ["then", "odds_ratio", "support", "rate", "overall_rate"]]
    assert figures.tolist() == ["repaid", pytest.approx(2.2), 0.15, 0.97, 0.92]


def test_format_value_follows_column_notation():
    columns = (
        Column("year", "number", 1990, 2024, whole=True),
        Column("loss", "number", 0, 4000, whole=True),
        Column("senior", "number", 0, 1, whole=True),
        Column("usage", "number", 0, 1, notation=Notation(unit="%")),
    )
    cuts = {"year": 2015, "loss": 2015, "senior": 1, "usage": "62.5%"}
    model = make_classification_model(
        ([[name, "is at least", cut] for name, cut in cuts.items()], 0, 2), columns=columns
    )
    expected = "year is 2015 or more AND loss is 2,015 or more AND senior is 1 AND usage is 62.5% or more"
    assert ModelFormatter(model).format_premise(model.predictor.rules[0]) == expected


@pytest.mark.parametrize(
    ("whole", "cut", "expected"),
    [(True, 1499, "under 1,500"), (True, 1500, "1,500 or less"), (True, 4, "4 or less"), (False, 19, "19 or less")],
)
def test_upper_bound_prefers_round_number(whole, cut, expected):
    model = make_classification_model(
        ([["x", "is at most", cut]], 0, 2), columns=(Column("x", "number", 0, 4000, whole=whole),)
    )
    assert ModelFormatter(model).format_premise(model.predictor.rules[0]) == f"x is {expected}"


def test_last_level_is_named_alone():
    model = make_classification_model(([["grade", "is at least", "E"]], 0, 2), ([["grade", "is at most", "A"]], 1, 2))
    assert [ModelFormatter(model).format_premise(rule) for rule in model.predictor.rules] == [
        "grade is E",
        "grade is A",
    ]


def test_format_factor_caps_large_values():
    model = make_classification_model(([["late", "is", 1]], 0, 955_510), ([["late", "is", 2]], 1, 1000))
    text = normalize_whitespace(export_text(model))
    assert " over 1,000 " in text and "÷ 1,000 " in text and "955" not in text
    assert "multiplies the odds of default by over 1,000." in normalize_whitespace(explain_row(model, late=1))
    assert "hơn 1.000" in export_text(model, language="vi")


def test_rate_pair_distinguishes_rare_rates():
    rules = [([["late", "is", 1]], 0, 1.1, 0.2, 0.000204), ([["late", "is", 2]], 1, 9, 0.2, 0.99998)]
    text = normalize_whitespace(
        export_text(make_classification_model(*rules, prior=(0.0002, 0.9998), baseline=(0.0001, 0.9999)))
    )
    assert "0.0204% 0.0200% IF" in text and "0.0020% 0.020% IF" in text


def test_export_text_notes_weighting():
    model = make_loan_model()
    assert "by their weight" in normalize_whitespace(
        export_text(replace(model, predictor=replace(model.predictor, weighted=True)))
    )


def test_export_text_multiclass_effects():
    rules = [([["late", "is", 1]], 2, 3), ([["late", "is", 2]], 0, 4), ([["age", "is", "low"]], 2, 5)]
    model = make_classification_model(*rules, classes=("a", "b", "c"), prior=(0.2, 0.5, 0.3), baseline=(0.1, 0.7, 0.2))
    text = normalize_whitespace(export_text(model))
    assert "b (70%), c (20%), a (10%)" in text
    assert re.findall(r"(\d) . (\d).00 10% 50% (\d+)%", text) == [("3", "5", "30"), ("1", "3", "30"), ("2", "4", "20")]
    assert re.search("c 20% . 15.0 79%", normalize_whitespace(explain_row(model, late=1, age=20)))


def test_explanation_multiplies_odds():
    text = normalize_whitespace(explain_row(make_loan_model(), late=3, age=31, purpose="study", grade="A"))
    assert "Rule 1 multiplies the odds of default by 6.10." in text
    assert "Rule 2 holds to 0.500, so it multiplies the odds of default by 1.84" in text
    assert "Rule 3 divides the odds of default by 2.20." in text
    assert "from 3.0%, where none holds, to 14%." in text


def test_explanation_without_fired_rules():
    each = explain_row(make_loan_model())
    assert (
        each.covered
        and "an ordinary one" in normalize_whitespace(each)
        and "bình thường" in normalize_whitespace(explain_row(make_loan_model(), "vi"))
    )


def test_explanation_serializes_to_json():
    model = make_loan_model().with_decision(threshold={"default": 0.1})
    each = explain_row(model, age=40, purpose="study", score=-7.0).to_dict()

    def leaves(value):
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
        return [value] if inner is None else [leaf for item in inner for leaf in leaves(item)]

    assert each["changes"] and {type(leaf) for leaf in leaves(each)} <= {str, int, float, bool, type(None)}
    assert json.loads(json.dumps(each, allow_nan=False)) == each


def test_binary_costs_print_as_threshold():
    model = make_loan_model().with_decision(costs={"default": {"repaid": 4}})
    assert "default whenever its probability is above 20.0%" in normalize_whitespace(export_text(model))


def test_leaf_names_decided_class():
    tree = get_fitted_estimator("rough_tree").decide_by(threshold={BAD_LABEL: 0.1})
    decided = [BAD_LABEL if rule.shares[0] >= 0.1 else GOOD_LABEL for rule in tree.model_.predictor.rules]
    assert decided != get_fitted_estimator("rough_tree").rules_table()["then"].tolist()
    assert tree.rules_table()["then"].tolist() == re.findall(r"THEN (\S+)", tree.rules_text()) == decided
