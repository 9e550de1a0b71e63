"""End-to-end tests from input files to models and predictions."""

from pathlib import Path

import pandas as pd
import pytest

from fuzzy_core import ESTIMATORS
from fuzzy_core.model.serialization import read_model

COMMON_ARGUMENTS = ["tracking=none", "validation=none", "engine=local", "report=false"]


@pytest.mark.integration
def test_train_same_model_from_any_format(hedgerules, credit):
    table = credit.assign(opened=pd.to_datetime(credit.opened), status=credit.status.map({"bad": 7, "good": 2}))
    table.to_csv("a.csv", index=False)
    table.to_csv("b.csv", sep=";", decimal=",", na_rep="?", date_format="%d.%m.%Y", encoding="utf-16")
    table.to_excel("c.xlsx", index=False, startrow=2, startcol=1)
    Path("parts").mkdir()
    table[:100].to_parquet("parts/1.parquet")
    table[100:].iloc[:, ::-1].to_feather("parts/2.feather")
    models = []
    for number, path in enumerate(["a.csv", "b.csv", "c.xlsx", "parts"]):
        hedgerules("train", f"data.path={path}", "learner=chi", f"output=out{number}", *COMMON_ARGUMENTS)
        models.append(read_model(f"out{number}/model.json"))
    reference, european, *others = models
    assert others == [reference, reference]
    assert european.predictor == reference.predictor


@pytest.mark.integration
@pytest.mark.parametrize("learner", ESTIMATORS)
def test_predict_messy_file_matches_clean(hedgerules, credit, learner):
    table = credit.rename(columns={"debt": "x (m)", "status": "class"}).replace({"boat": "own, mortgaged"})
    table.to_csv("clean.csv", index=False)
    messy = table.assign(purpose=table.purpose.str.title(), extra="?!").iloc[:, ::-1]
    messy.to_csv("messy.csv", sep=";", decimal=",", na_rep="NA", encoding="utf-8-sig", index=False)
    table.drop(columns=["x (m)"]).to_csv("narrow.csv", index=False)
    search = ["learner.generations=2", "learner.population=6"] if learner in ("hedge", "ifrg", "opha_sgerd") else []
    hedgerules("train", "data.path=clean.csv", f"learner={learner}", "output=out", *search, *COMMON_ARGUMENTS)

    def predict(name, status=0):
        files = [f"data.path={name}.csv", f"output={name}-scored.csv"]
        return hedgerules("predict", "model=out/model.json", "keep=[id]", *files, status=status)

    predict("clean")
    predict("messy")
    assert Path("messy-scored.csv").read_text() == Path("clean-scored.csv").read_text()
    assert set(pd.read_csv("clean-scored.csv").prediction) == {"bad", "good"}
    assert "no column 'x (m)'" in predict("narrow", status=2).err
