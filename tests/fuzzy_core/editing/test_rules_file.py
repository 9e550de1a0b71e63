import re

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

from fuzzy_core import ESTIMATORS, SGERDClassifier, load
from fuzzy_core.editing.reader import read_rules_file
from fuzzy_core.editing.terms import rename_model_words
from fuzzy_core.editing.writer import format_rules_file
from fuzzy_core.errors import InputError
from fuzzy_core.export.document import export_text
from fuzzy_core.model.serialization import serialize_model
from tests.awkward import (
    BAD_LABEL,
    GOOD_LABEL,
    apply_rules_file,
    get_fitted_estimator,
    make_edge_case_table,
    make_minimal_estimator,
)
from tests.by_hand import make_classification_model, make_loan_model

HIGH_DEBT = "{if: [[debt, is at least, high]], then: bad's"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rules.yaml"


@pytest.mark.parametrize("learner", ESTIMATORS)
@pytest.mark.integration
def test_unedited_file_round_trips(learner, path):
    model = get_fitted_estimator(learner)
    model.save_rules(path)
    # The file always states the language, so editing resolves the default `language=None`.
    expected = replace(model.model_, settings=model.model_.settings | {"language": "en"})
    assert serialize_model(model.edit_rules(path).model_) == serialize_model(expected)


def test_conditions_round_trip(path):
    typed = [
        ["late", "is at least", "2"],
        ["late", "is at most", ["4", "1"]],
        ["late", "is not", ["2", "3"]],
        ["score", "is", "-7"],
        ["score", "is not", ["-8", "-7"]],
        ["age", "is not", "very high"],
        ["age", "is present"],
        ["purpose", "is", ["car", "tv, radio", "another value"]],
        ["grade", "is at least", "D"],
    ]
    model = make_classification_model(*(([parts], 0, 2) for parts in typed))
    path.write_text(format_rules_file(model).replace("    then:", "    pinned: true\n    then:"), encoding="utf-8")
    for start in (model, make_classification_model()):
        edited = read_rules_file(path, start).model
        assert [pin["if"] for pin in edited.settings["pinned"]] == [[parts] for parts in typed]
        assert all(rule.pinned for rule in edited.predictor.rules)
        assert edited.predictor.words == model.predictor.words
        assert [rule.identity for rule in edited.predictor.rules] == [rule.identity for rule in model.predictor.rules]


def test_custom_words_replace_learned_words(path):
    custom_words = "own_words: {age: {low: [25, 21], old: [60, 65]}}\n"
    path.write_text(custom_words)
    model = read_rules_file(path, make_loan_model()).model
    assert model.settings["words"] == {"age": {"low": [25, 21], "old": [60, 65]}}
    assert "age is low (21 or less, partly below 25)" in export_text(model)
    path.write_text(format_rules_file(model), encoding="utf-8")
    assert custom_words in format_rules_file(model) and read_rules_file(path, model).model == model
    assert [word.name for word in model.predictor.words["age"]] == ["low", "old"]
    path.write_text("own_words: {age: {old: [60, 65]}}")
    assert "age is low (27 or less" in export_text(read_rules_file(path, make_loan_model()).model)
    path.write_text("own_words: {agee: {old: [60, 65]}}")
    with pytest.raises(InputError, match="Did you mean 'age'"):
        read_rules_file(path, make_loan_model())


def test_rules_file_omits_unused_columns():
    text = format_rules_file(make_classification_model(([["grade", "is", "A"]], 0, 2)))
    assert "A, B, C" in text and "radio" not in text


def test_yaml_special_names_round_trip(path):
    names = ["no", "1.10", "null", "a: b", "#x", "- y", "[z]", "*", "a\x85b", "~"]
    X = pd.DataFrame({"on": names * 30})
    model = make_minimal_estimator("chi").fit(X, np.where(X["on"].isin(names[::2]), "yes", "007"))
    before = serialize_model(model.model_)
    model.save_rules(path)
    assert model.n_rules_ == len(names) and serialize_model(model.edit_rules(path).model_) == before


def test_edit_rules_fits_and_counts_new_rules(tmp_path, caplog):
    text = f"""
    rules:
      - {HIGH_DEBT}}}
      - {{if: [[flag, is, 'TRUE']], then: bad's, weight: 0.3}}
      - {{if: [[debt, is at most, low]], then: bad's}}
    """
    (X, y), model = make_edge_case_table(800), apply_rules_file(tmp_path, text)
    rules = model.rules_table()
    assert rules["weight"][1] > 0.5 and rules["weight"][2] == 0.3 and rules["weight"][3] == 0
    assert (rules["cases"][2], rules["correct"][2]) == (X["flag"].sum(), (X["flag"] & (y == BAD_LABEL)).sum())
    assert "Rule 3 got the weight 0" in caplog.text
    model.save_rules(tmp_path / "again.yaml")
    assert "    weight: 0.3\n" in (tmp_path / "again.yaml").read_text(encoding="utf-8")


def test_edit_rules_ignores_class_order(path):
    X, y = make_edge_case_table(400)
    y = np.where(y == BAD_LABEL, 2, 10)
    path.write_text("rules: [{if: [[debt, is at least, high]], then: 2}]")
    edited = [make_minimal_estimator("hedge").fit(X, y).edit_rules(path, X, labels) for labels in (y, y.astype(str))]
    assert edited[0].model_.predictor == edited[1].model_.predictor and edited[0].rules_table()["weight"][1] > 0.5


def test_pinned_rule_survives_save_and_fit(tmp_path):
    model = apply_rules_file(
        tmp_path, "rules: [{if: [[debt, is, medium], [flag, is, 'false']], then: good, pinned: true}]"
    )
    model.save(tmp_path / "model.json")
    retrained = load(tmp_path / "model.json").fit(*make_edge_case_table(500, seed=5))
    assert retrained.n_rules_ > 1
    (rule,) = retrained.rules_table().query("pinned").to_dict("records")
    assert re.fullmatch(r"debt is medium \(.*\) AND flag is false", rule["if"]) and rule["then"] == GOOD_LABEL


def test_edit_rules_requires_data_and_drops_calibration(path, caplog):
    model = (
        get_fitted_estimator("hedge")
        .decide_by(threshold={BAD_LABEL: 0.2})
        .calibrate(*make_edge_case_table(200, seed=1))
    )
    path.write_text(f"rules: [{HIGH_DEBT}}}]")
    with pytest.raises(InputError, match="need X and y"):
        model.edit_rules(path)
    with pytest.raises(InputError, match=r"Rule 1 .* needs a `weight:`"):
        model.edit_rules(path, *make_edge_case_table(800), refit=False)
    model.edit_rules(path, *make_edge_case_table(800))
    assert model.model_.conformal is None and model.model_.decision and "Calibrate them again" in caplog.text


def test_edit_rules_on_non_additive_learners(path):
    path.write_text(f"rules: [{HIGH_DEBT}, weight: 0.7}}]")
    assert get_fitted_estimator("ifrg").edit_rules(path, *make_edge_case_table(800)).rules_table()[
        "weight"
    ].tolist() == [0.7]
    with pytest.raises(InputError, match="cannot be edited"):
        get_fitted_estimator("rough_tree").edit_rules(path, *make_edge_case_table(800))
    path.write_text(f"rules: [{HIGH_DEBT}, pinned: true}}]")
    with pytest.raises(InputError, match="Only hedge"):
        get_fitted_estimator("ifrg").edit_rules(path, *make_edge_case_table(800))


def test_edit_rules_enforces_monotonicity(path):
    X, y = make_edge_case_table(800)
    model = make_minimal_estimator("hedge", monotone={"debt": BAD_LABEL}).fit(X, y)
    for condition, label in (
        ("is, medium", BAD_LABEL),
        ("is at most, low", BAD_LABEL),
        ("is at least, high", GOOD_LABEL),
    ):
        path.write_text(f"rules: [{{if: [[debt, {condition}]], then: {label}}}]")
        with pytest.raises(InputError, match=r"Rule 1 .* breaks the guarantee"):
            model.edit_rules(path, X, y)
    path.write_text(f"rules: [{HIGH_DEBT}}}, {{if: [[debt, is, lowest]], then: good, weight: 2}}]")
    risk = model.edit_rules(path, X, y).predict_proba(X.iloc[[0] * 99].assign(debt=np.linspace(-5, 15, 99)))[:, 0]
    assert (np.diff(risk) >= 0).all() and risk[-1] > risk[0]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("{if: [[dept, is, low]], then: good}", r"Rule 2 \(line 3\) names the column 'dept'.*Did you mean 'debt'"),
        ("{if: [[debt, is, very hihg]], then: good}", "Rule 2.*'very hihg'.*Did you mean 'very high'"),
        ("{if: [[debt, is, low]], then: god}", "Rule 2.*Did you mean 'good'"),
        ("{if: [[debt, is above, low]], then: good}", "Rule 2.*cannot say 'is above'"),
        ("{if: [[flag, is at least, 'true']], then: good}", "Rule 2.*cannot say 'is at least'"),
        ("{if: [[debt, is]], then: good}", "Rule 2.*needs a word"),
        ("{if: [[debt, is missing, low]], then: good}", "Rule 2.*takes no word"),
        ("{if: [debt is low], then: good}", "Rule 2.*list of conditions"),
        ("{if: [], then: good}", "Rule 2.*list of conditions"),
        ("{if: [[debt, is, low]]}", "Rule 2.*`then`"),
        ("{if: [[debt, is, low]], then: good, wieght: 1}", "Rule 2.*Did you mean 'weight'"),
        ("{if: [[debt, is, low]], then: good, weight: -1}", "Rule 2.*>= 0"),
        ("{if: [[debt, is, low]], then: good, weight: nan}", "Rule 2.*weight"),
        ("{if: [[debt, is, low]], then: good, then: good}", "line 3: 'then' is given twice"),
        ("{if: [[debt, is, low], then: good}", "line 3"),
        (HIGH_DEBT + "}", "Rule 2.*repeats rule 1"),
        ("debt", "Rule 2 needs `if:` and `then:`"),
    ],
)
def test_edit_errors_name_rule(second, message, tmp_path):
    with pytest.raises(InputError, match=message):
        apply_rules_file(tmp_path, f"rules:\n  - {HIGH_DEBT}}}\n  - {second}\n")


def test_rename_words_by_column_and_language(tmp_path, path):
    rules = "rules: [{if: [[debt, is at least, heavy], [select, is, low]], then: bad's, weight: 1}]"
    model, (X, _) = (
        apply_rules_file(tmp_path, "column_words: {debt: {high: heavy}}\n" + rules),
        make_edge_case_table(50),
    )
    before = model.predict_proba(X)
    assert re.search(r"IF debt is (at least )?heavy \(.*\) AND select is early \(", model.rules_text())
    model.rename_words({"high": "nặng"}, column="debt", language="vi").save(tmp_path / "model.json")
    model = load(tmp_path / "model.json")
    assert re.search(r"NẾU debt .*nặng .* VÀ select sớm \(.*\) THÌ bad's", model.rules_text())
    model.rename_words({"low": "cũ"}).save_rules(path)
    assert "select cũ (" in model.edit_rules(path).rules_text() and (model.predict_proba(X) == before).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"hihg": "big"},), "Did you mean 'high'"),
        (({"high": "big"}, "agee"), "Did you mean 'age'"),
        (({"high": "low"}, "age"), "would mean both"),
        (({"high": " "},), "is empty"),
        (({}, None, "fr"), "en or vi"),
    ],
)
def test_rename_words_rejects_invalid_names(arguments, message):
    with pytest.raises(InputError, match=message):
        rename_model_words(make_loan_model(), *arguments)


def test_winner_rules_not_described_as_additive(path):
    size = np.random.default_rng(0).random(400)
    model = SGERDClassifier(favour_rare_classes=True).fit(pd.DataFrame({"size": size}), size > 0.92)
    assert model.model_.predictor.inference.from_prior
    assert "odds_ratio" not in model.rules_table()
    model.save_rules(path)
    assert "own_words" not in path.read_text("utf-8")
