"""The command line, each command in a process of its own."""

from collections.abc import Iterator

from benchmarks.interfaces.bench import Bench, ResultRows, Timing
from benchmarks.startup import HEDGERULES

FOLDS = 3
MODEL = "model=model.json"


def time_commands(bench: Bench) -> ResultRows:
    """The start-up floor is a Python that imports scikit-learn, numba and pyarrow, and reads the file. `train` is
    without scoring, report or tracking unless it says so."""
    for name in bench.tables:
        for command, floor, timing in _time_commands_on_table(bench, name):
            yield {"Table": name, "Command": command, "Floor": floor}, {"Command": timing}


def _time_commands_on_table(bench: Bench, name: str) -> Iterator[tuple[str, str, Timing]]:
    (estimator, fit), floor = bench.fit_learner(bench.learner, name), bench.time_startup(name)
    table = f"data.path={bench.write_csv(name)}"
    estimator.save(bench.directory / "model.json")
    yield (
        "`predict`",
        "start-up",
        Timing(bench.run_command(HEDGERULES, "predict", MODEL, table, "output=scored.csv"), floor),
    )
    yield "`explain`", "start-up", Timing(bench.run_command(HEDGERULES, "explain", MODEL, table, "row=17"), floor)
    if name in bench.select_tables("tiny", "long", "wide"):
        reported = bench.time_training(name, "report=true")
        yield "`train report=true`", "start-up and the fit in Python", Timing(reported, floor + fit)
    if name in bench.select_tables("tiny"):
        yield "`train`", "start-up and the fit in Python", Timing(bench.time_training(name), floor + fit)
        folds = bench.time_training(name, "validation=cross", f"folds={FOLDS}", command=["evaluate"])
        yield f"`evaluate folds={FOLDS}`", f"start-up and {FOLDS} such fits", Timing(folds, floor + FOLDS * fit)
        exported = bench.run_command(HEDGERULES, "rules", MODEL, "format=sql", "table=cases")
        yield "`rules format=sql`", "start-up", Timing(exported, floor)
