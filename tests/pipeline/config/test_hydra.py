"""Tests of Hydra's flags, keys and plugins, through the command line."""

import json
from pathlib import Path

import pytest
import yaml

import fuzzy_core
from fuzzy_core.errors import InputError
from pipeline.config.app import parse_jobs
from pipeline.config.command_line import parse_settings
from pipeline.config.schema import RunSettings

FILES = {
    "experiment/mine.yaml": {"data": {"weight": "w"}, "learner": {"max_rules": 3, "class_weight": {"xấu": 5, "b": 2}}},
    "experiment/grid.yaml": {"hydra": {"mode": "MULTIRUN", "sweeper": {"params": {"learner.max_rules": "2,3"}}}},
    "experiment/mixed.yaml": {"hydra": {"sweeper": {"params": {"learner": "hedge,chi", "learner.language": "vi"}}}},
    "experiment/typo.yaml": {"hydra": {"sweeper": {"params": {"learner.max_rulez": "2,3"}}}},
    "experiment/placed.yaml": {"hydra": {"run": {"dir": "runs/${seed}"}}},
    "site/large.yaml": {"folds": 9},
    "team.yaml": {"defaults": ["config", "_self_"], "seed": 7},
}


@pytest.fixture
def conf(tmp_path):
    for name, content in FILES.items():
        (file := tmp_path / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("# @package _global_\n" + yaml.safe_dump(content, sort_keys=False))
    return f"--config-dir={tmp_path / 'conf'}"


def test_cfg_flag_prints_without_running(hedgerules):
    override = ["data.target=1.10", "learner.class_weight={xấu:5}", "tracking.uri=http://ann:pw@host", "seed=3"]
    output = yaml.safe_load(hedgerules("train", *override, "--cfg", "job", "--resolve").out)
    assert (output["data"]["target"], output["learner"]["class_weight"]) == ("1.10", {"xấu": 5})
    assert output["learner"]["random_state"] == 3 and "max_rules" in output["learner"]
    assert "pw" not in output["tracking"]["uri"] and not list(Path().iterdir())
    assert "learner" not in yaml.safe_load(hedgerules("predict", "--cfg", "job").out)


def test_info_flag_lists_defaults_and_plugins(hedgerules):
    assert "learner: chi" in hedgerules("train", "learner=chi", "--info", "defaults-tree").out
    assert "SideBySideLauncher" in hedgerules("train", "--info", "plugins").out


def test_deleted_key_takes_default(conf):
    deleted = ["~data.weight", "~learner.max_rules", "~learner.class_weight.b", "~output"]
    given = parse_settings(RunSettings, [conf, "experiment=mine", *deleted])
    assert given.data.weight is None and given.learner["class_weight"] == {"xấu": 5}
    assert given.learner["max_rules"] == fuzzy_core.HedgeRuleClassifier().max_rules
    with pytest.raises(InputError, match=r"Did you mean 'data\.weight'"):
        parse_settings(RunSettings, ["~data.wieght"])


@pytest.mark.parametrize(
    ("override", "weights"),
    [("={c:1}", {"c": 1}), (".xấu=1", {"xấu": 1, "b": 2}), (".c=1", {"xấu": 5, "b": 2, "c": 1})],
)
def test_mapping_override_replaces_or_merges(conf, override, weights):
    given = parse_settings(RunSettings, [conf, "experiment=mine", f"learner.class_weight{override}"])
    assert given.learner["class_weight"] == weights


def test_custom_primary_config_and_group(conf):
    given = parse_settings(RunSettings, [conf, "--config-name", "team", "+site=large"])
    assert (given.seed, given.folds) == (7, 9)


@pytest.mark.integration
def test_sweeper_params_overridden_by_arguments(conf):
    assert [job.swept_overrides for job in parse_jobs(RunSettings, [conf, "experiment=grid"])] == [
        {"learner.max_rules": "2"},
        {"learner.max_rules": "3"},
    ]
    (job,) = parse_jobs(RunSettings, [conf, "experiment=grid", "learner.max_rules=5"])
    assert job.settings.learner["max_rules"] == 5
    mixed = parse_jobs(RunSettings, [conf, "experiment=mixed", "-m"])
    assert [(job.swept_overrides["learner"], job.settings.learner["language"]) for job in mixed] == [
        ("hedge", "vi"),
        ("chi", "vi"),
    ]
    with pytest.raises(InputError, match=r"Did you mean 'learner\.max_rules'"):
        parse_jobs(RunSettings, [conf, "experiment=typo", "-m"])


def test_sweep_strings_verbatim():
    jobs = parse_jobs(RunSettings, ["-m", "data.target=1.10,nợ (€)", "learner.class_weight.xấu=range(2,3)"])
    assert [job.settings.data.target for job in jobs] == ["1.10", "nợ (€)"]
    assert jobs[1].settings.learner["class_weight"] == {"xấu": 2}


@pytest.mark.integration
def test_nested_learner_settings(hedgerules, quick):
    hedgerules("train", *quick, "output=1.10")
    learner = parse_settings(
        RunSettings,
        [
            "learner.words={sodium:{low:[135,130],high:[145,150]},Na+ (mmol/l):{very low:[1e2,-.5]}}",
            "learner.special_values={score:[-7,-8,-9]}",
            "learner.start_from=1.10",
        ],
    ).learner
    assert learner["words"] == {
        "sodium": {"low": [135, 130], "high": [145, 150]},
        "Na+ (mmol/l)": {"very low": [100, -0.5]},
    }
    assert (learner["special_values"], learner["start_from"]) == ({"score": [-7, -8, -9]}, "1.10")


@pytest.mark.integration
def test_run_dir_is_default_output(hedgerules, quick, conf):
    hedgerules("train", *quick, conf, "experiment=placed", "output=null", "seed=4")
    assert Path("runs/4/model.json").exists()


def test_optuna_minimizes_held_out_loss(hedgerules, quick, store):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "learner.max_rules=range(1,8)"]
    search += ["learner.class_weight.bad=interval(0.5,4)", "validation=holdout", "tracking=mlflow"]
    result = hedgerules("train", "-m", *quick, *search)
    losses = {file.parent: json.loads(file.read_text())["log_loss"] for file in Path("out").glob("*/metrics.json")}
    best = min(losses, key=losses.get)
    assert len(set(losses.values())) == 3
    assert yaml.safe_load(Path("out/optimization_results.yaml").read_text())["best_value"] == losses[best]
    assert next(line for line in result.out.splitlines() if line.startswith("Best run")).endswith(str(best))
    runs = store.search_runs([store.get_experiment_by_name("hedgerules").experiment_id])
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    children = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    winner = min(children, key=lambda run: run.data.metrics["log_loss"])
    assert len(children) == 3 and any(winner.info.run_id in tag for tag in parent.data.tags.values())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (["learner.max_rules=interval(1,5)"], "hydra/sweeper=optuna"),
        (["hydra/sweeper=optuna", "seed=range(3)"], "validation=none"),
        (["hydra/sweeper=optuna", "learner.max_rules=range(0,3)"], "max_rules=0"),
        (["hydra/sweeper=optuna", "seed=range(3)", "hydra.sweeper.direction=maximize"], "held-out loss"),
        (["hydra/sweeper=optuna", "seed=range(3)", "hydra.sweeper.storage=sqlite:///study.db"], "SQLAlchemy"),
        (["hydra/sweeper=optnua", "seed=0,1"], "optuna"),
        (["hydra.swep.dir=x", "seed=0,1"], "hydra.swep.dir"),
    ],
)
def test_invalid_sweep_runs_no_job(hedgerules, quick, override, message):
    assert message in hedgerules("train", "-m", *quick, *override, status=2).err
    assert [path.name for path in Path().iterdir()] == ["credit.csv"]
