"""The commands that work on a saved model: explain, rules, edit and calibrate."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from benchmarks.tables import make_loans
from fuzzy_core import HedgeRuleClassifier, load

NEW_RULE = """\
rules:
  - if:
      - [income, is at most, low]
      - [housing, is, "own, mortgaged"]
    then: default
    pinned: true
"""


@pytest.fixture(scope="module")
def model():
    rows = make_loans(2000).to_pandas()
    return HedgeRuleClassifier(generations=0).fit(rows.drop(columns=["class", "region"]), rows["class"])


@pytest.fixture(autouse=True)
def files(hedgerules, model):
    model.save("model.json")
    make_loans(2000).to_pandas().to_csv("loans.csv", index=False)
    make_loans(500, seed=1).to_pandas().to_csv("new.csv", index=False)


@pytest.mark.integration
def test_explain_row_by_index_or_key(hedgerules, model):
    (expected,) = model.explain(pd.read_csv("new.csv").drop(columns=["class", "region"])[17:18])
    command = ("explain", "model=model.json", "data.path=new.csv")
    assert str(expected) in hedgerules(*command, "row=17").out
    actual = json.loads(hedgerules(*command, "where.customer_id=C17", "format=json").out)
    assert actual == {"row": 17, **expected.to_dict()}
    assert "Quyết định là" in hedgerules(*command, "language=vi").out
    assert "has 500 rows" in hedgerules(*command, "row=500", status=2).err
    assert "No row" in hedgerules(*command, "where.customer_id=X", status=2).err


@pytest.mark.integration
def test_rules_formats(hedgerules, model):
    for text_format in ("text", "markdown", "latex", "html"):
        assert hedgerules("rules", "model=model.json", f"format={text_format}").out == model.rules_text(text_format)
    assert "needs table=" in hedgerules("rules", "model=model.json", "format=sql", status=2).err
    assert "overwrite" in hedgerules("rules", "model=.", "output=model.json", status=2).err


@pytest.mark.integration
def test_sql_matches_predict_with_costs_and_sets(hedgerules):
    hedgerules("edit", "model=model.json", "costs.default.repaid=5", "output=costly.json")
    calibrate = ("calibrate", "model=costly.json", "level=0.95", "output=sets.json")
    assert "fitted on" in hedgerules(*calibrate, "data.path=loans.csv", status=2).err
    assert "at least 95%" in hedgerules(*calibrate, "data.path=new.csv").out
    hedgerules("predict", "model=sets.json", "data.path=new.csv", "keep=[customer_id]", "output=scored.csv")
    query = hedgerules("rules", "model=sets.json", "format=sql", "table=new", "keep=[customer_id]").out
    with closing(sqlite3.connect(":memory:")) as database:
        pd.read_csv("new.csv").to_sql("new", database)
        selected, scored = pd.read_sql(query, database), pd.read_csv("scored.csv")
    pd.testing.assert_frame_equal(selected.astype(scored.dtypes), scored)
    assert ((scored["prediction"] == "default") == (scored["p_default"] > 1 / 6)).all() and "in_set_default" in scored


@pytest.mark.integration
def test_edit_adds_pinned_rule_and_retrains(hedgerules, model):
    export = ("rules", "model=model.json", "format=yaml", "output=rules.yaml")
    hedgerules(*export)
    file = Path("rules.yaml")
    file.write_text(file.read_text().replace("rules:\n", NEW_RULE).replace("\nwords: {}", "\nwords: {low: small}"))
    assert "may hold edits" in hedgerules(*export, status=2).err
    edit = ("edit", "model=model.json", "rules=rules.yaml", "output=edited.json")
    assert "need data.path=" in hedgerules(*edit, status=2).err

    def check_pinned_rule():
        (rule,) = load("edited.json").rules_table().query("pinned").to_dict("records")
        assert rule["if"].endswith(") AND housing is own, mortgaged") and rule["then"] == "default"

    printed = hedgerules(*edit, "data.path=loans.csv", "data.test_path=new.csv").out
    check_pinned_rule()
    assert "pinned" in printed and "After, on data.test_path" in printed
    assert load("edited.json").n_rules_ == model.n_rules_ + 1
    hedgerules(*edit, "data.path=new.csv", "retrain=true")
    check_pinned_rule()
    assert load("edited.json").feature_names_in_.tolist() == model.feature_names_in_.tolist()
    file.write_text(file.read_text().replace("[income, is at most, low]", "[incom, is at most, low]", 1))
    error = hedgerules(*edit, "data.path=loans.csv", status=2).err
    assert "Rule 1 " in error and "Did you mean 'income'?" in error


@pytest.mark.integration
def test_train_saves_decision_settings(hedgerules):
    settings = ("threshold.default=0.2", "conformal_level=0.9", "language=vi", "generations=0")
    common = ("data.path=new.csv", "tracking=none", "validation=none", "output=out")
    assert "Bảng điểm" in hedgerules("train", *common, *(f"learner.{setting}" for setting in settings)).out
    saved = load("out/model.json").model_
    assert (saved.decision.probability, saved.conformal.rows) == (0.2, 100)
