"""Runs of `monitor` and `evaluate model=`: their names, dates, outputs and history."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from fuzzy_core.errors import InputError
from pipeline.commands._checks import find_path_date, format_table_label, parse_date

EXPECTED_CHECKS = (("2026-04/data", ""), ("2026-04/data", " (2)"), ("2026-05/data", ""))  # In order of date.


@pytest.mark.parametrize(
    ("path", "label", "date"),
    [
        ("june.csv", "june", None),
        ("./2026-04/data.csv", "2026-04/data", "2026-04"),
        ("/exports/april/data.csv.gz", "april/data", None),
        ("/exports/2026/04/loans/data.parquet", "2026/04/loans/data", "2026-04"),
        ("exports/loans.2026-04-30.csv", "loans.2026-04-30", "2026-04-30"),
        ("2026-04/loans_20260502.csv", "loans_20260502", "2026-05-02"),
        ("s3://lake/loans/year=2026/month=4/", "year=2026/month=4", "2026-04"),
        ("https://host/dt=2026-04-30/part.csv?signature=202501", "dt=2026-04-30/part", "2026-04-30"),
        ("/home/2025-11-project/june.csv", "2025-11-project/june", None),
        ("loans_2007-2011.csv", "loans_2007-2011", None),
        ("part-a201904f.csv", "part-a201904f", None),
        ("2026-02-30.csv", "2026-02-30", None),
    ],
)
def test_table_label_and_date_from_path(path, label, date):
    assert format_table_label(path) == label
    assert getattr(find_path_date(path), "text", None) == date


@pytest.mark.parametrize("text", ["april", "2026-13", "2026-02-30"])
def test_parse_date_rejects_invalid_date(text):
    with pytest.raises(InputError, match="date must be"):
        parse_date(text)


def test_checks_accumulate_by_resolved_version(hedgerules, quick, store, credit):
    training = [setting for setting in quick if "learner" not in setting]
    hedgerules("train", *training, "learner=chi", "tracking=mlflow", "tracking.register=credit's")
    store.create_model_version("credit's", store.get_model_version("credit's", "1").source)
    for index, month in enumerate(("04", "05")):
        Path(f"2026-{month}").mkdir()
        credit.assign(debt=credit["debt"] / (1 + index)).to_csv(f"2026-{month}/data.csv", index=False)
    model = "model=models:/credit's@champion"
    store.set_registered_model_alias("credit's", "champion", "1")
    hedgerules("monitor", model, "data.path=2026-05/data.csv")
    hedgerules("monitor", model, "data.path=2026-04/data.csv")
    credit[:100].to_csv("2026-04/data.csv", index=False)
    hedgerules("monitor", model, "data.path=2026-04/data.csv", "date=2026-04-30")
    store.set_registered_model_alias("credit's", "champion", "2")
    hedgerules("monitor", model, "data.path=2026-05/data.csv", "reference=credit.csv")

    assert len({file.read_bytes() for file in Path("outputs").glob("monitor-2026-0?_data-*/drift.json")}) >= 3
    assert len(list(Path("outputs").iterdir())) == 4
    runs = store.search_runs([store.get_experiment_by_name("hedgerules").experiment_id], "tags.`model.name` != ''")
    by_name = {run.info.run_name: run for run in runs}
    checks = [f"{table}: monitor credit's v1{suffix}" for table, suffix in EXPECTED_CHECKS]
    assert {name: run.data.params.get("model_version") for name, run in by_name.items()} == {
        **dict.fromkeys(checks, "1"),
        "2026-05/data: monitor credit's v2": "2",
        "credit's v1 over time": None,
        "credit's v2 over time": None,
    }
    assert {run.info.status for run in runs} == {"FINISHED"}
    history = store.get_metric_history(by_name["credit's v1 over time"].info.run_id, "monitor/max_psi")
    points = sorted((f"{datetime.fromtimestamp(point.timestamp / 1000, UTC):%m-%d}", point.value) for point in history)
    expected_values = [by_name[name].data.metrics["max_psi"] for name in checks]
    assert points == list(zip(("04-15", "04-30", "05-15"), expected_values, strict=True))
    assert all(key.startswith("monitor with reference/") for key in by_name["credit's v2 over time"].data.metrics)
