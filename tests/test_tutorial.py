"""Run the tutorials' commands, and check the structure of their output.

A `text` block after the comment `<!-- output: N paragraphs from PATTERN -->` is an excerpt with figures, which change
with the learner. PATTERN must only start a line that the preceding commands printed. Any other `text` block must have
been printed as it is. To renew the excerpts, run:

    RENEW_TUTORIALS=1 pytest -n 0 tests/test_tutorial.py
"""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import pytest
import requests

from fuzzy_core import load
from tests.onnx_runtime import create_session, run_session

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
BLOCK_PATTERN = re.compile(
    r"(?:<!-- output: (?P<count>\d+) paragraphs? from (?P<start>[^\n]*) -->\n)?```(?P<language>\w+)\n(?P<text>.*?)```",
    re.S,
)
PORT_PATTERN = re.compile(r"(?<=port[ =])\d+")


def extract_excerpt(output, start_pattern, paragraph_count):
    match = re.search(f"^{start_pattern}", output, re.M)
    assert match, f"No line starts with {start_pattern!r} in:\n{output}"
    return "\n\n".join(output[match.start() :].split("\n\n")[:paragraph_count]).rstrip() + "\n"


@pytest.fixture
def run_tutorial(hedgerules, serving):
    """Return a function that runs a page's commands in order, and returns the number of servers that they started."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    server_urls = {}

    def run_command(line):
        if port := PORT_PATTERN.search(line):  # Start the server on a free port.
            server = serving(lambda free_port: ["sh", "-c", PORT_PATTERN.sub(str(free_port), line)], env=environment)
            server_urls[f"http://127.0.0.1:{port[0]}"] = url = servers.enter_context(server)
            assert requests.get(f"{url}/health", timeout=120).ok
            return ""
        if line.startswith("hedgerules "):
            result = hedgerules(*shlex.split(line)[1:])
            return result.err + result.out
        command = re.sub(r"http://[\d.:]+", lambda match: server_urls[match[0]], line)
        return subprocess.check_output(command, shell=True, env=environment, text=True)

    def run_page(name):
        page, output = DOCS_DIRECTORY / name, ""

        def run_block(block):
            nonlocal output
            if block["language"] == "sh":
                output = "".join(map(run_command, re.split(r"\n(?=\S)", block["text"].replace("\\\n", "").strip())))
            elif block["start"]:
                excerpt = extract_excerpt(output, block["start"], int(block["count"]))
                return f"{block.string[block.start() : block.start('text')]}{excerpt}```"
            else:
                for line in block["text"].splitlines():
                    assert " ".join(line.split()) in " ".join(output.split())
            return block[0]

        renewed_text = BLOCK_PATTERN.sub(run_block, page.read_text("utf-8"))
        if os.environ.get("RENEW_TUTORIALS"):
            page.write_text(renewed_text, "utf-8")
        return len(server_urls)

    with ExitStack() as servers:
        yield run_page


def test_loan_tutorial_runs_end_to_end(run_tutorial, store):
    assert run_tutorial("tutorial.md") == 2
    assert Path("out/report.html").exists() and Path("score.sql").exists()
    model = load("card/model.json").model_
    assert "reminders" not in model.used_columns
    assert [item.name for item in create_session(Path("card.onnx").read_bytes()).get_inputs()] == model.used_columns
    card = pd.read_csv("card.csv")
    assert set(card["column"]) == set(model.used_columns) and card["points"].dtype == np.int64
    scored = pd.read_csv("scored.csv")
    assert len(scored) == 200 and {"customer", "covered", "reason_1", "reason_2"} <= set(scored)
    assert ((scored["prediction"] == "default") == (scored["p_default"] > 1 / 6)).all()
    unrounded_points = 600 + 20 * np.log2(scored["p_repaid"] / scored["p_default"] / 50)
    np.testing.assert_allclose(scored["points"], unrounded_points, atol=len(model.used_columns) + 1)
    check_monitoring_outputs(store)


def check_monitoring_outputs(store):
    reasons = pd.read_csv("july-scored.csv").query("prediction == 'default'")["reason_1"]
    assert reasons.notna().all() and reasons.str.contains("Amount requested too high").any()
    assert json.loads(Path("drift/drift.json").read_bytes())["drifted"] == ["amount"]
    segments = pd.DataFrame(json.loads(Path("june/evaluation.json").read_bytes())["segments"]).set_index("segment")
    assert segments.loc["study", "actual"] > 3 * segments.loc["study", "predicted"]
    assert "purpose" in load("next/model.json").model_.used_columns
    champion, challenger = (json.loads(Path(run, "metrics.json").read_bytes()) for run in ("june", "next"))
    assert challenger["log_loss"] < champion["log_loss"] and len(pd.read_csv("flips.csv")) > 100
    assert int(store.get_model_version_by_alias("credit", "champion").version) == 2


def test_pricing_tutorial_runs_end_to_end(run_tutorial):
    run_tutorial("pricing-tutorial.md")
    relativities = pd.read_csv("relativities.csv")
    assert {"age", "area"} <= set(relativities["column"])
    np.testing.assert_allclose(relativities["relativity"], np.exp(relativities["effect"]))
    policies = pyarrow.csv.read_csv("next-year.csv")
    segments = json.loads(Path("frequency-check/evaluation.json").read_bytes())["segments"]
    assert len(segments) == 4 and sum(segment["rows"] for segment in segments) == len(policies)
    prices = pd.read_csv("prices.csv")["prediction"]
    assert prices.sum() == pytest.approx(policies["cost"].to_numpy().sum(), rel=0.1)
    outputs = run_session(create_session(Path("premium.onnx").read_bytes()), policies)
    np.testing.assert_allclose(outputs["prediction"], prices, rtol=0, atol=1e-6)
