"""monitor and evaluate model= on actors."""

from pathlib import Path

from pyarrow import csv

from benchmarks.tables import make_loans
from tests.samples import make_fast_estimator


def test_monitor_and_evaluate_on_ray_match_local(hedgerules, cluster, on_cluster):
    table = make_loans(3000).sort_by("class")
    csv.write_csv(table, "loans.csv")
    make_fast_estimator("rough_tree").fit(table.select(["amount", "income", "housing"]), table["class"]).save(
        "old.json"
    )
    for name, engine in {
        "local": ["engine=local"],
        "ray": [f"engine.address={cluster.address}", "engine.shards=2"],
    }.items():
        overrides = "data.path=loans.csv", "tracking=none", *engine
        hedgerules("monitor", "model=old.json", "reference=loans.csv", *overrides, f"output={name}")
        hedgerules("evaluate", "model=old.json", "by=[region,age]", *overrides, f"output={name}")
    assert len(files := list(Path("local").iterdir())) == 5
    assert all(file.read_bytes() == Path("ray", file.name).read_bytes() for file in files)
