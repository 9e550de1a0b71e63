"""Training on Ray, and scoring through MLflow's server."""

import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import requests

from benchmarks.interfaces.bench import Bench, ResultRows, Timing, time_best
from benchmarks.loopback import run_loopback_cluster, run_server

NODE_COUNT = 2
REQUEST_ROWS = (1, 100, 10_000)
SERVE = (sys.executable, "-m", "mlflow", "models", "serve", "--env-manager=local")


def time_ray_training(bench: Bench) -> ResultRows:
    """`train` on two shards, beside the same command with `engine=local`. The cluster's two nodes share this machine.
    A job's time includes the upload, and compiling the kernels of the uploaded code."""
    (name,), shards = bench.select_tables("long"), f"engine.shards={NODE_COUNT}"
    local = bench.time_training(name, "engine=local")

    def make_row(mode: str, ours: float) -> tuple[dict[str, str], dict[str, Timing]]:
        return {"Table": name, "Through": mode}, {"Train": Timing(ours, local)}

    yield make_row("embedded Ray", bench.time_training(name, "engine=ray", shards))
    with run_loopback_cluster(NODE_COUNT, {}) as cluster:
        yield make_row("a running cluster", bench.time_training(name, f"engine.address={cluster.address}", shards))
        submit = ["submit", f"address={cluster.dashboard_url}", "train"]
        yield make_row("a submitted job", bench.time_training(name, shards, command=submit))


def time_serving(bench: Bench) -> ResultRows:
    """One JSON request to `mlflow models serve`, beside the same request to a served model that computes nothing."""
    (name,) = bench.select_tables("categorical")
    store = f"sqlite:///{bench.directory}/mlflow.db"
    bench.time_training(name, "tracking=mlflow", f"tracking.uri={store}", "tracking.register=timed")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"MLFLOW_TRACKING_URI": store, "PATH": path}
    server = partial(run_server, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    noop_model = _save_noop_model(bench.directory / "idle")
    with (
        server(lambda port: [*SERVE, "--model-uri=models:/timed/1", f"--port={port}"]) as ours,
        server(lambda port: [*SERVE, f"--model-uri={noop_model}", f"--port={port}"]) as theirs,
    ):
        for rows in REQUEST_ROWS:
            frame = bench.tables[name].drop_columns("class")[:rows].to_pandas()
            body = f'{{"dataframe_split": {frame.to_json(orient="split", index=False)}}}'
            timing = Timing(*(_time_request(url, body) for url in (ours, theirs)))
            yield {"Table": name, "Rows": f"{len(frame):,}"}, {"Request": timing}


def _time_request(url: str, body: str) -> float:
    def post_request() -> None:
        headers = {"Content-Type": "application/json"}
        requests.post(f"{url}/invocations", body, headers=headers, timeout=120).raise_for_status()

    post_request()  # The first request loads the kernels.
    return time_best(post_request)


def _save_noop_model(directory: Path) -> Path:
    """Save a model that returns the request's first four columns, as many as a binary classifier returns."""
    import mlflow.pyfunc

    script = directory.with_suffix(".py")
    script.write_text("import mlflow\nmlflow.models.set_model(lambda model_input: model_input.iloc[:, :4])\n")
    with warnings.catch_warnings(action="ignore"):  # It asks for type hints, whose checks would be timed.
        mlflow.pyfunc.save_model(str(directory), python_model=str(script), pip_requirements=[])
    return directory
