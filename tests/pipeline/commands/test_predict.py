import itertools
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fuzzy_core import load
from fuzzy_core.errors import InputError
from fuzzy_core.model.serialization import write_model
from pipeline import Predictor, train
from pipeline.scoring import score_batch
from pipeline.serving import _load_pyfunc
from tests.by_hand import make_classification_model
from tests.fuzzy_core.model.scorecards import EXPECTED_COVERED, EXPECTED_POINTS, ROWS, make_scorecard

PREDICT = ["predict", "model=out/model.json", "data.path=new.csv", "output=scored.csv"]


@pytest.fixture(scope="module")
def model_directory(credit, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    credit.to_csv(directory / "credit.csv", index=False)
    settings = {"tracking": "none", "validation": "none", "engine": "local", "report": False}
    learner = {"generations": 3, "population": 6}
    return train(directory / "credit.csv", output=directory / "out", learner=learner, **settings).output


@pytest.fixture(autouse=True)
def input_files(hedgerules, model_directory, credit):
    shutil.copytree(model_directory, "out")
    credit.to_csv("new.csv", index=False)


@pytest.mark.parametrize(("output", "read"), [("scored.csv", pd.read_csv), ("scored.parquet", pd.read_parquet)])
def test_predict_matches_estimator(hedgerules, credit, output, read):
    credit[credit.columns[::-1]].assign(extra=1).to_csv("new.csv", index=False)
    hedgerules(*PREDICT, f"output={output}", "keep=[id]")
    scored, model = read(output), load("out/model.json")
    inputs = credit.drop(columns="status").astype({"opened": "datetime64[s]"})
    assert list(scored) == ["id", "prediction", "p_bad", "p_good", "covered"]
    assert list(scored.id) == list(credit.id) and list(scored.prediction) == list(model.predict(inputs))
    np.testing.assert_allclose(scored[["p_bad", "p_good"]], model.predict_proba(inputs))


@pytest.mark.integration
def test_predict_grades_and_conformal_sets(hedgerules, quick, credit):
    settings = [setting for setting in quick if not setting.startswith("learner.")]
    hedgerules("train", *settings, "learner=pythagorean_tree", "learner.conformal_level=0.9")
    hedgerules(*PREDICT)
    scored = pd.read_csv("scored.csv")
    grades = scored[["membership", "non_membership", "hesitation"]]
    np.testing.assert_allclose((grades**2).sum(axis=1), 1, atol=1e-3)
    assert np.where(credit.status == "bad", scored.in_set_bad, scored.in_set_good).mean() > 0.8
    assert not (scored.in_set_bad & scored.in_set_good).all()


def test_predict_counts_anomalies(hedgerules, credit):
    odd = credit.copy()
    odd.loc[:2, "purpose"], odd.loc[:1, "debt"] = "yacht", 1000
    odd.to_csv("new.csv", index=False)
    stderr = hedgerules(*PREDICT).err
    assert "never seen in training: 3 in 'purpose'" in stderr and "outside the training range: 2 in 'debt'" in stderr


@pytest.mark.integration
def test_predict_counts_uncovered_rows(hedgerules, quick):
    hedgerules(
        "train",
        *(setting for setting in quick if not setting.startswith("learner.")),
        "learner=ifrg",
        "learner.generations=0",
    )
    Path("new.csv").write_text("id,debt,income,opened,purpose\nC1,,,,\nC2,99,50,2022-09-01,boat\n")
    assert "Not covered by any rule: 1 of 2 rows" in hedgerules(*PREDICT).err
    assert list(pd.read_csv("scored.csv").covered) == [False, True]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("output=new.csv", "input"),
        ("output=./out/../new.csv", "input"),
        ("output=link.csv", "input"),
        ("output=out/model.json", ".csv"),
        ("output=out/", "which predict did not write"),
        ("output=new.csv/", "input"),
        ("model=absent.json", "absent.json"),
        ("model=cut.json", "damaged"),
        ("data.path=null", "data.path"),
        ("data.path=narrow.csv", "'debt'"),
        ("keep=[idd]", "'id'"),
        ("model=runs:/0/model", "no MLflow store"),
        ("learner=ifrg", "no setting 'learner'"),
    ],
)
def test_predict_error_preserves_files(hedgerules, credit, override, message):
    Path("cut.json").write_bytes(Path("out/model.json").read_bytes()[:500])
    Path("link.csv").symlink_to("new.csv")
    credit.drop(columns="debt").to_csv("narrow.csv", index=False)
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    assert message in hedgerules(*PREDICT, override, status=2).err
    assert {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()} == before


def read_files(directory):
    return {file.name: file.read_bytes() for file in Path(directory).iterdir()}


def test_predict_directory_has_ordered_parts_and_replaces_previous(hedgerules, monkeypatch):
    hedgerules(*PREDICT, "keep=[id]", "output=scored.parquet")
    (stale_staging := Path(".scored_staging-0123456789ab")).mkdir()
    for part_rows, part_count in [(20, 12), (100, 3)]:
        monkeypatch.setattr("pipeline.commands.predict.PREDICT_PART_ROWS", part_rows)
        assert (
            "Scored 240 rows into scored/" in hedgerules(*PREDICT, "keep=[id]", "engine.shards=2", "output=scored/").out
        )
        assert sorted(read_files("scored")) == ["_SUCCESS", *(f"scored-{i:06}.parquet" for i in range(part_count))]
        pd.testing.assert_frame_equal(pd.read_parquet("scored"), pd.read_parquet("scored.parquet"))
    assert not list(stale_staging.parent.glob(".scored*"))
    assert "is the input" in hedgerules(*PREDICT, "data.path=scored", "output=scored", status=2).err


def test_predict_failure_preserves_previous_directory(hedgerules, monkeypatch):
    monkeypatch.setattr("pipeline.commands.predict.PREDICT_PART_ROWS", 100)
    hedgerules(*PREDICT, "output=scored")
    previous, batch_counter = read_files("scored"), itertools.count()

    def fail_on_last_part(*args):
        if next(batch_counter) == 2:
            raise InputError("The third part failed.")
        return score_batch(*args)

    monkeypatch.setattr("pipeline.commands.predict.score_batch", fail_on_last_part)
    assert "third part" in hedgerules(*PREDICT, "keep=[id]", "output=scored", status=2).err
    assert read_files("scored") == previous and not list(Path().glob(".scored*"))


def test_predict_missing_setting(hedgerules):
    assert "needs model=" in hedgerules("predict", "data.path=new.csv", "output=scored.csv", status=2).err


@pytest.mark.parametrize("output", ["scored.csv", "scored.parquet"])
def test_predict_warns_of_empty_rows(hedgerules, output):
    write_model(make_classification_model(([["purpose", "is", "car"], ["grade", "is", "A"]], 0, 9)), "model.json")
    Path("new.csv").write_text("purpose,grade\ncar,A\n,\nstudy,\n,\n")
    result = hedgerules("predict", "model=model.json", "data.path=new.csv", f"output={output}")
    assert "Scored 2 rows" in result.out and "Skipped 2 row(s) in which every cell is empty" in result.err


def test_predict_points_and_unknown_values(hedgerules):
    write_model(make_scorecard(), "model.json")
    ROWS.to_pandas().to_csv("new.csv", index=False)
    result = hedgerules(*PREDICT, "model=model.json", "points=true", "reasons=1")
    assert "3 of 9 rows have a blank or a category of a kind that training never saw" in result.err
    served = _load_pyfunc("model.json").predict(ROWS.to_pandas(), {"points": True, "reasons": 1})
    mapped = Predictor("model.json", reasons=1, points=True)(ROWS).to_pandas()
    for scored in (pd.read_csv("scored.csv"), served, mapped):
        assert list(scored)[3:6] == ["covered", "points", "reason_1"]
        assert list(scored.points) == EXPECTED_POINTS and list(scored.covered) == EXPECTED_COVERED
