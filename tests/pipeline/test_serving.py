import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import requests
from mlflow import MlflowClient

from fuzzy_core.errors import InputError
from fuzzy_core.model.serialization import write_model
from pipeline.serving import _load_pyfunc
from tests.by_hand import make_classification_model


def test_registered_model_serves_raw_columns(hedgerules, quick, credit, mlflow_server, serving):
    uri = mlflow_server.replace("://", "://ann:hunter2@")
    tracking = ["tracking=mlflow", f"tracking.uri={uri}", "tracking.experiment=serving", "tracking.register=served"]
    result = hedgerules("train", *quick, *tracking)
    run = MlflowClient(mlflow_server).get_run(result.out.split("/runs/")[-1].strip())
    assert f"MLflow run: {mlflow_server}/#/experiments/" in result.out
    assert "hunter2" not in f"{result}{run.to_dictionary()}"

    rows = credit[credit.columns[::-1]][:30].copy()
    rows.loc[0, "debt"] = rows.loc[1, "purpose"] = rows.loc[3, "opened"] = None
    rows.loc[2, "purpose"] = "BOAT"
    rows = rows.astype({"debt": object})
    rows.loc[4, "debt"] = "?"
    rows.to_csv("new.csv", index=False)
    hedgerules("predict", "model=models:/served/1", "data.path=new.csv", "output=scored.csv", f"tracking.uri={uri}")
    expected = pd.read_csv("scored.csv")

    command = [sys.executable, "-m", "mlflow", "models", "serve", "--model-uri=models:/served/1", "--env-manager=local"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"MLFLOW_TRACKING_URI": mlflow_server, "PATH": path}
    with serving(lambda port: [*command, f"--port={port}"], env=environment) as url:

        def post_request(**body):
            return requests.post(f"{url}/invocations", timeout=120, **body)

        records = json.loads(rows.to_json(orient="records"))
        for response in (
            post_request(json={"dataframe_records": records}),
            post_request(json={"dataframe_split": json.loads(rows.to_json(orient="split"))}),
            post_request(data=rows.to_csv(index=False), headers={"Content-Type": "text/csv"}),
        ):
            assert response.ok, response.text
            pd.testing.assert_frame_equal(pd.DataFrame(response.json()["predictions"]), expected)
        integer_response = post_request(
            json={"dataframe_records": [records[5] | {"debt": 99, "purpose": "boat", "opened": "2022-09-01"}]}
        )
        assert integer_response.json()["predictions"][0]["prediction"] == "bad"
        error_response = post_request(json={"dataframe_records": [{"income": 50}]})
        assert error_response.status_code == 400 and "debt" in error_response.text


@pytest.mark.parametrize(("column", "cell"), [("debt", "lots"), ("opened", "03/04/2021"), ("opened", 2021)])
def test_serving_rejects_ambiguous_cells(hedgerules, quick, credit, column, cell):
    hedgerules("train", *quick)
    with pytest.raises(InputError, match=column):
        _load_pyfunc("out/model.json").predict(credit[:1].assign(**{column: cell}))


SCRIPT_WITH_PIPELINE_MODULE = """
import sys, mlflow, pandas, pipeline
print(len(mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.read_csv("credit.csv"))), pipeline.OWNER)
"""


def test_logged_model_loads_beside_user_pipeline_module(hedgerules, quick, store):
    hedgerules("train", *quick, "tracking=mlflow")
    (logged,) = store.search_logged_models([experiment.experiment_id for experiment in store.search_experiments()])
    Path("pipeline.py").write_text("OWNER = 'user'")
    command = [sys.executable, "-c", SCRIPT_WITH_PIPELINE_MODULE, logged.artifact_location]
    assert subprocess.check_output(command, text=True).split() == ["240", "user"]


def test_serving_applies_default_missing_markers(tmp_path):
    write_model(make_classification_model(([["purpose", "is missing"]], 0, 9)), tmp_path / "model.json")
    rows = pd.DataFrame({"purpose": [None, " NA", "?", "car", "boat"]})
    missing, *markers, known, unseen = _load_pyfunc(str(tmp_path / "model.json")).predict(rows).p_default
    assert markers == [missing, missing] and missing > known == unseen
