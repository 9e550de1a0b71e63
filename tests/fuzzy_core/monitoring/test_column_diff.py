import pytest
from msgspec.structs import replace

from fuzzy_core.model.serialization import write_model
from fuzzy_core.monitoring.model_diff import ModelComparison, ModelDiff
from tests.fuzzy_core.model.scorecards import MEDIUM, POINT, make_scorecard


def replace_rules(model, rules, **fields):
    return replace(model, predictor=replace(model.predictor, rules=tuple(rules), **fields).drop_empty_tables())


def diff_columns(old, new):
    return ModelDiff(ModelComparison(old, new), []).columns


def test_diff_columns_ignores_choice_of_reference():
    old = make_scorecard()
    base = old.predictor
    low, high, *others = base.rules
    lines = tuple(replace(line, share=1 / 3) for line in base.main_effects[0].lines)
    age, home = replace(base.main_effects[0], lines=lines), base.main_effects[1]
    shifted = [replace(low, conditions=(MEDIUM,), label=1), replace(high, weight=high.weight + low.weight), *others]
    new = replace_rules(old, shifted, main_effects=(replace(age, reference=0), home))
    columns = diff_columns(replace_rules(old, base.rules, main_effects=(age, home)), new)
    assert set(columns["status"]) == {"kept"} and columns["largest_change"].max() == pytest.approx(0)


def test_diff_columns_locates_largest_change():
    old = make_scorecard()
    low, high, *_ = old.predictor.rules
    new = replace_rules(old, [low, replace(high, weight=high.weight + 40 * POINT)])
    columns = diff_columns(old, new)
    assert columns["status"].to_dict() == {"age": "changed", "home": "dropped"}
    assert (columns["at"]["age"], columns["largest_change"]["age"]) == ("60", pytest.approx(40 * POINT))
    assert diff_columns(new, old)["status"]["home"] == "added"


def test_diff_columns_aligns_class_order():
    old = make_scorecard()
    new = replace_rules(old, [replace(rule, label=1 - rule.label) for rule in old.predictor.rules])
    assert set(diff_columns(old, replace(new, classes=old.classes[::-1]))["status"]) == {"kept"}
    assert set(diff_columns(old, new)["status"]) == {"changed"}


@pytest.mark.integration
def test_diff_command_prints_changed_column(hedgerules, tmp_path):
    old = make_scorecard()
    low, *others = old.predictor.rules
    write_model(old, tmp_path / "old.json")
    write_model(replace_rules(old, [replace(low, weight=60 * POINT), *others]), tmp_path / "new.json")
    text = " ".join(hedgerules("diff", "old=old.json", "new=new.json").out.split())
    assert "age Changed" in text and "home Kept" in text and "8.000" in text
