from dataclasses import dataclass, fields

import pytest

import fuzzy_core
from fuzzy_core.errors import InputError
from pipeline.config.app import parse_jobs
from pipeline.config.command_line import parse_settings
from pipeline.config.compose import ConfigGroups
from pipeline.config.schema import RunSettings, build_estimator

CHOICES = ConfigGroups(None).choices
AWKWARD = [
    "my data, v2 (final) [1].csv",
    "thu nhập",
    "收入",
    "a=b&c;d>e#f",
    "owner's",
    "1.10",
    "007",
    "no",
    "a\\b",
    "[x]",
]


def parse_run(*arguments):
    return parse_settings(RunSettings, arguments)


@pytest.mark.integration
@pytest.mark.parametrize("choice", [f"{group}={name}" for group, names in CHOICES.items() for name in names])
def test_config_choices_build(choice):
    assert build_estimator(parse_run(choice).learner).learner in CHOICES["learner"]


@pytest.mark.parametrize("learner", fuzzy_core.ESTIMATORS)
def test_learner_keys_from_estimator(learner):
    plain = fuzzy_core.estimator_class(learner)()
    configured = parse_run(f"learner={learner}").learner
    assert set(configured) == {"_target_", *(field.name for field in fields(plain))}
    assert build_estimator(configured).check_settings() == plain.check_settings()


@pytest.mark.parametrize("text", AWKWARD)
def test_parse_strings_verbatim(text):
    parsed = parse_run(f"data.path={text}", f"data.target={text}", f"output={text}")
    assert (parsed.data.path, parsed.data.target, parsed.output) == (text, text, text)


@pytest.mark.parametrize(
    ("override", "names"),
    [
        ("[id, customer name]", ["id", "customer name"]),
        ("[x (m, s),y[0],1.10,owner's age,tên]", ["x (m, s)", "y[0]", "1.10", "owner's age", "tên"]),
        ("""["income, net",'a]']""", ["income, net", "a]"]),
        ("income, net", ["income, net"]),
        ("[]", []),
    ],
)
def test_parse_name_lists(override, names):
    assert list(parse_run(f"data.ignore={override}").data.ignore) == names


def test_parse_labels_as_mapping_keys():
    weights = parse_run("learner.class_weight={xấu:5, >50K:1.5}", "learner.class_weight.1.10=2").learner["class_weight"]
    assert weights == {"xấu": 5, ">50K": 1.5, "1.10": 2}
    assert parse_run("learner.class_weight=balanced").learner["class_weight"] == "balanced"


def test_parse_reason_codes():
    learner = parse_run(
        "learner.reason_codes={age: {code: A1, text: Too young}}",
        "learner.reason_codes.card usage={code: 007, text: 'High, of late'}",
        "learner.reason_codes.income.code=12",
    ).learner
    assert learner["reason_codes"] == {
        "age": {"code": "A1", "text": "Too young"},
        "card usage": {"code": "007", "text": "High, of late"},
        "income": {"code": "12"},
    }
    build_estimator(learner).check_settings()


def test_parse_nested_values():
    learner = parse_run(
        "learner.costs={xấu:{tốt:5}}", "learner.costs.tốt.xấu=1", "learner.pinned=[{if:[[nợ (€),is,high]],then:xấu}]"
    ).learner
    assert learner["costs"] == {"xấu": {"tốt": 5}, "tốt": {"xấu": 1}}
    assert learner["pinned"] == [{"if": [["nợ (€)", "is", "high"]], "then": "xấu"}]
    assert parse_run("learner.costs=[[0,5],[1,0]]").learner["costs"] == [[0, 5], [1, 0]]


def test_parse_hydra_syntax(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    parsed = parse_run("data.target='a, b'", "seed=3", "output=out/${seed}", "data.path=~/x.csv", "data.weight=null")
    assert (parsed.data.target, parsed.output, parsed.data.weight) == ("a, b", "out/3", None)
    assert (parsed.data.path, parsed.learner["random_state"]) == ("/home/ann/x.csv", 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.tagret=x", "Did you mean 'data.target'?"),
        ("+data.tagret=x", "Did you mean 'data.target'?"),
        ("learner.max_rule=3", "Did you mean 'learner.max_rules'?"),
        ("max_rules=3", "Did you mean 'learner.max_rules'?"),
        ("learner=hegde", "Did you mean 'hedge'?"),
        ("validation=non", "Did you mean 'none'?"),
        ("data=loans.csv", "data.path=loans.csv"),
        ("learner.max_rules=0", "max_rules=0"),
        ("engine.shards=two", "engine.shards=two is not valid"),
        ("folds=1", ">= 2"),
        ("seed=0,1", "add -m"),
        ("learner=hedge,ifrg", "add -m"),
        ("loans.csv", "key=value"),
        ("--seed", "key=value"),
        ("output=${nothing}", "nothing"),
        ("data.target=a${", "broken"),
        ("learner._target_=os.system", "not a hedgerules estimator"),
    ],
)
def test_parse_invalid_override(override, message):
    with pytest.raises(InputError) as raised:
        parse_run(override)
    assert message in str(raised.value)


@pytest.mark.integration
def test_sweep_cartesian_product():
    jobs = parse_jobs(RunSettings, ["learner=glob(hedg*)", "-m", "seed=range(2)", "data.ignore=[a,b],[c]"])
    tried = [(job.settings.seed, list(job.settings.data.ignore)) for job in jobs]
    assert tried == [(0, ["a", "b"]), (0, ["c"]), (1, ["a", "b"]), (1, ["c"])]
    assert jobs[1].swept_overrides == {"seed": "0", "data.ignore": "[c]"}


def test_sweep_comma_in_name(tmp_path):
    (path := tmp_path / "a,b.csv").touch()
    (job,) = parse_jobs(RunSettings, ["-m", f"data.path={path}", "data.target=income, net", "data.delimiter=,"])
    assert (job.settings.data.path, job.settings.data.target) == (str(path), "income, net")


@dataclass(kw_only=True, repr=False, eq=False)
class NinthClassifier(fuzzy_core.HedgeRuleClassifier):
    depth: int = 9


def test_config_dir_adds_learner_and_experiment(tmp_path):
    directory = tmp_path / "my conf, é"
    for name, text in {
        "learner/ninth.yaml": f"_target_: {__name__}.NinthClassifier",
        "experiment/mine.yaml": "# @package _global_\ndefaults: [override /learner: ninth]\nseed: 4\nfolds: 3",
        "experiment/typo.yaml": "# @package _global_\nlearner: {max_rulez: 2}",
    }.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    parsed = parse_run("--config-dir", str(directory), "experiment=mine", "folds=7")
    assert (parsed.learner["depth"], parsed.seed, parsed.folds) == (9, 4, 7)
    with pytest.raises(InputError, match="max_rules"):
        parse_run("--config-dir", str(directory), "experiment=typo")
