"""Decisions carry over through `start_from`, and held-out rows are new to every model in the chain."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from msgspec.structs import replace

from fuzzy_core import HedgeRuleClassifier, HedgeRuleRegressor
from fuzzy_core.dataset.source import ArrowSource, ColumnRoles
from fuzzy_core.dataset.targets import load_labeled_data
from fuzzy_core.errors import InputError
from fuzzy_core.export.tables import get_consequent
from fuzzy_core.learners.hedge import estimator as hedge_estimator
from fuzzy_core.model import row_filter
from fuzzy_core.model.serialization import read_model, write_model
from fuzzy_core.shards import LocalShards

LOSSES = ["log_loss", "squared_error", "poisson", "gamma", "quantile"]


def generate_table(loss, seed, row_count=1500):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({name: rng.normal(size=row_count).round(3) for name in ("load", "wear", "heat")})
    X["site"] = rng.choice(["north", "south", "east", "west"], row_count)
    X["gender"] = rng.choice(["f", "m"], row_count, p=[0.7, 0.3])
    score = (
        1.2 * (X.load > 0.8) + 1.0 * (X.wear > 0.6) + 0.9 * (X.site == "east") + (X.gender == "m") + 0.8 * (X.heat > 1)
    )
    if loss == "log_loss":
        return X, np.where(rng.logistic(size=row_count) < 2 * score - 3, "fault", "ok")
    if loss == "poisson":
        X["years"] = rng.uniform(0.5, 2, row_count).round(2)
        return X, rng.poisson(np.exp(score - 1) * X.years)
    return X, rng.gamma(8, np.exp(score) / 8) if loss == "gamma" else score + rng.normal(0, 0.4, row_count)


def create_estimator(loss, /, **settings):
    return (HedgeRuleClassifier if loss == "log_loss" else HedgeRuleRegressor)(generations=1, **settings)


def fit_first_model(loss, X, y, **settings):
    task_settings = {"log_loss": {"threshold": {"fault": 0.2}}, "quantile": {"loss": loss, "quantile": 0.8}}
    estimator = create_estimator(loss, **task_settings.get(loss, {"loss": loss}) | settings)
    return estimator.fit(X.drop(columns="gender"), y, **get_exposure(loss))


def get_exposure(loss):
    return {"exposure": "years"} if loss == "poisson" else {}


def list_rules_on(model, column, outcome):
    return [
        r
        for r in model.predictor.rules
        if get_consequent(r, model) == outcome and column in {c.column for c in r.conditions}
    ]


def find_unseen(model, X, cuts=()):
    table = pa.Table.from_pandas(X.assign(y=np.arange(len(X)) % 2))
    bounds = [0, *cuts, len(X)]
    shards = LocalShards([ArrowSource(table[a:b]) for a, b in pairwise(bounds)])
    return np.concatenate(load_labeled_data(shards, ColumnRoles("y")).shards.map(model.seen_rows.find_unseen))


@pytest.mark.integration
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("loss", LOSSES)
def test_start_from_keeps_decisions_for_two_generations(loss, seed, tmp_path):
    path, rules_path = tmp_path / "model.json", tmp_path / "rules.yaml"
    outcome, weight = (
        "fault" if loss == "log_loss" else "higher",
        round(np.random.default_rng(seed).uniform(0.2, 0.7), 4),
    )
    X, y = generate_table(loss, seed)
    first = fit_first_model(loss, X, y, monotone={"load": outcome}, max_conditions=2, max_rules=12)
    first.save_rules(rules_path)
    entries = yaml.safe_load(rules_path.read_text())["rules"]
    remaining = [entry for entry in entries if not {"wear", "site"} & {parts[0] for parts in entry["if"]}]
    next(entry for entry in remaining if entry["then"] == outcome)["weight"] = weight
    rules_path.write_text(yaml.safe_dump({"rules": remaining}))
    assert list_rules_on(first.model_, "wear", outcome)
    original = first.edit_rules(rules_path, X, y, **get_exposure(loss)).model_
    (fixed,) = (rule for rule in original.predictor.rules if rule.fixed)
    deleted = [
        {parts[0] for parts in entry["if"]} for entry in entries if entry not in remaining and entry["then"] == outcome
    ]
    first.save(path)
    for generation in (1, 2):
        estimator = create_estimator(loss, start_from=path).fit(*generate_table(loss, 10 * generation + seed))
        estimator.save(path)
        model = read_model(path)
        assert (model.decision, model.regression_target) == (original.decision, original.regression_target)
        assert "gender" not in [column.name for column in model.columns]
        assert all(
            model.settings[name] == original.settings[name] for name in ("monotone", "max_conditions", "max_rules")
        )
        (rule,) = (rule for rule in model.predictor.rules if rule.fixed)
        assert (rule.identity, rule.weight) == (fixed.identity, weight)
        assert [model.predictor.get_word(c) for c in rule.conditions] == [
            original.predictor.get_word(c) for c in rule.conditions
        ]
        assert not any({c.column for c in r.conditions} in deleted for r in list_rules_on(model, "wear", outcome))
        warnings = " ".join(estimator.summary_.notices)
        assert all(text in warnings for text in ("monotone", "deleted rule", "fixed weight", "'gender'"))


def test_start_from_explicit_settings_replace_carried_ones(tmp_path):
    X, y = generate_table("log_loss", 0)
    fit_first_model("log_loss", X, y, max_conditions=1).save(tmp_path / "model.json")
    settings = {"costs": {"fault": {"ok": 3}}, "max_conditions": 3, "new_columns": ["gender"]}
    model = create_estimator("log_loss", start_from=tmp_path, **settings).fit(X, y).model_
    assert model.settings["threshold"] is None and model.decision.matrix[0][1] == 3
    assert model.settings["max_conditions"] == 3 and "gender" in model.used_columns
    assert create_estimator("log_loss", start_from=tmp_path, costs={}).fit(X, y).model_.decision is None


def test_start_from_explicit_default_loss_replaces_carried_loss(tmp_path):
    X, y = generate_table("gamma", 0)
    fit_first_model("gamma", X, y).save(tmp_path / "model.json")
    retrained = create_estimator("gamma", start_from=tmp_path, loss="squared_error").fit(X, y)
    assert retrained.model_.regression_target.loss == "squared_error"


def test_start_from_rejects_missing_exposure_and_fixed_weight_in_other_units(tmp_path):
    X, y = generate_table("poisson", 0)
    pinned = [{"if": [["site", "is", "west"]], "then": "lower", "weight": 0.3}]
    first = fit_first_model("poisson", X, y, pinned=pinned)
    assert [rule.weight for rule in first.model_.predictor.rules if rule.fixed] == [-0.3]
    first.save(tmp_path / "model.json")
    with pytest.raises(InputError, match="exposure 'years'"):
        create_estimator("poisson", start_from=tmp_path).fit(X.drop(columns="years"), y)
    with pytest.raises(InputError, match="other units"):
        create_estimator("poisson", start_from=tmp_path, loss="squared_error").fit(X, y)


def test_start_from_file_without_records_keeps_fixed_weight_and_columns(tmp_path):
    X, y = generate_table("log_loss", 0)
    model = fit_first_model("log_loss", X, y).model_
    first, *others = model.predictor.rules
    predictor = replace(model.predictor, rules=(replace(first, weight=0.25, fixed=True), *others))
    write_model(replace(model, predictor=predictor, seen_rows=None), tmp_path / "model.json")
    retrained = create_estimator("log_loss", start_from=tmp_path, conformal_level=0.9).fit(X, y).model_
    assert [rule.weight for rule in retrained.predictor.rules if rule.fixed] == [0.25]
    assert "gender" not in retrained.used_columns
    assert retrained.conformal is None and retrained.seen_rows is None


def test_deleted_rule_with_remaining_variant_bans_only_itself(tmp_path):
    X, y = generate_table("squared_error", 0)
    rules = [{"if": [["wear", "is", word]], "then": "higher"} for word in ("high", "extremely high")]
    estimator = fit_first_model("squared_error", X, y)
    for entries in (rules, rules[:1]):
        (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"rules": entries}))
        estimator.edit_rules(tmp_path / "rules.yaml", X, y)
    assert any(entry["if"] == rules[1]["if"] and entry.get("exact") for entry in estimator.deleted)
    estimator.save(tmp_path / "model.json")
    retrained = create_estimator("squared_error", start_from=tmp_path).fit(X, y)
    assert list_rules_on(retrained.model_, "wear", "higher")


def test_start_from_reads_file_once(tmp_path, monkeypatch):
    X, y = generate_table("log_loss", 0, 300)
    fit_first_model("log_loss", X, y).save(tmp_path / "model.json")
    paths = []
    monkeypatch.setattr(hedge_estimator, "read_model", lambda path: paths.append(path) or read_model(path))
    create_estimator("log_loss", start_from=tmp_path).fit(X, y)
    assert len(paths) == 1


@pytest.mark.parametrize("loss", ["log_loss", "gamma"])
def test_conformal_calibration_uses_only_unseen_rows(loss, tmp_path):
    X, y = generate_table(loss, 0, 2000)
    fit_first_model(loss, X[:1000], y[:1000]).save(tmp_path / "model.json")
    retrained = create_estimator(loss, start_from=tmp_path, conformal_level=0.8).fit(X[:1500], y[:1500])
    assert 50 < (retrained.model_.conformal or retrained.model_.intervals).rows < 130
    with pytest.raises(InputError, match="fitted on"):
        retrained.calibrate(pd.concat([X[:200], X[1500:]]), np.append(y[:200], y[1500:]))
    calibrated = retrained.calibrate(X[1500:], y[1500:]).model_
    assert (calibrated.conformal or calibrated.intervals).rows == 500


@pytest.mark.parametrize("max_bits", [2**18, 2**10])
def test_row_filter_matches_every_ancestor_row_in_any_type(max_bits, tmp_path, monkeypatch):
    monkeypatch.setattr(row_filter, "MAX_BITS", max_bits)
    X, y = generate_table("squared_error", 0, 6000)
    fit_first_model("squared_error", X[:600], y[:600]).save(tmp_path / "model.json")
    model = create_estimator("squared_error", start_from=tmp_path).fit(X[600:3000], y[600:3000]).model_
    retyped = X.astype({"load": "float32", "wear": "float32"}).assign(site=X.site.str.upper().astype("category"))
    unseen = find_unseen(model, retyped, cuts=(7, 4000))
    assert not unseen[:3000].any() and 0.05 < unseen[3000:].mean() < 0.9
    assert (unseen == find_unseen(model, X)).all() and 8 * len(model.seen_rows.bits) <= max_bits


def test_row_filter_absent_when_inputs_do_not_identify_rows():
    X, y = generate_table("log_loss", 0)
    assert create_estimator("log_loss").fit(X[["site", "gender"]], y).model_.seen_rows is None
