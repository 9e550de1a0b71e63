"""rayjob.yaml, checked offline."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from pipeline.distributed.jobs.bundle import Submission

ROOT = Path(__file__).parents[3]
JOB = yaml.safe_load((ROOT / "rayjob.yaml").read_text())["spec"]
CLUSTER = JOB["rayClusterSpec"]
GIB = 2**30


@pytest.fixture(scope="module")
def start_options():
    """Ray's help leaves out --memory, which the test of separate hosts uses."""
    help_text = subprocess.check_output([Path(sys.executable).with_name("ray"), "start", "--help"], text=True)
    return {"--memory", *re.findall(r"--[\w-]+", help_text)}


def test_rayjob_entrypoint_is_valid_and_persists_results():
    program, *arguments = shlex.split(JOB["entrypoint"])
    submission = Submission.from_arguments(arguments)
    assert program == "hedgerules" and submission.tracking_server and submission.cluster_output


def test_rayjob_requires_token_and_matches_ray_version():
    assert CLUSTER["authOptions"] == {"mode": "token"}
    assert f"rayproject/ray:{CLUSTER['rayVersion']}-" in (ROOT / "cluster.yaml").read_text()


@pytest.mark.integration
@pytest.mark.parametrize("group", [CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]])
def test_rayjob_pods_are_valid_with_memory_headroom(group, start_options):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]}
    kubernetes_validate.validate(pod, kubernetes_validate.latest_version(), strict=True)
    start_params = group["rayStartParams"]
    assert {f"--{name}" for name in start_params} <= start_options
    assert all(isinstance(value, str) for value in start_params.values())
    (container,) = pod["spec"]["containers"]
    limit = int(container["resources"]["limits"]["memory"].removesuffix("Gi")) * GIB
    assert limit - int(start_params["memory"]) - int(start_params["object-store-memory"]) >= 2 * GIB
