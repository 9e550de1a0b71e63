"""cluster.yaml, checked offline."""

import tomllib
from pathlib import Path

import pytest
import ray
import yaml
from packaging.requirements import Requirement
from packaging.version import Version
from ray.autoscaler._private.util import prepare_config, validate_config

ROOT = Path(__file__).parents[3]
SOURCE = (ROOT / "cluster.yaml").read_text()
CONFIG = prepare_config(yaml.safe_load(SOURCE))  # With Ray's defaults filled in.


@pytest.mark.skipif(Version(ray.__version__) < Version("2.61"), reason="The file is for the Ray that it installs.")
def test_cluster_file_is_valid_and_scales_from_zero():
    validate_config(CONFIG)
    worker = CONFIG["available_node_types"]["worker"]
    assert worker["min_workers"] == 0 < worker["max_workers"]


def test_cluster_file_overrides_ray_defaults():
    """Ray's defaults are an Ubuntu 18.04 image, a nightly Ray and a dashboard on all interfaces."""
    explicit = yaml.safe_load(SOURCE)
    for key in ("setup_commands", "head_start_ray_commands", "worker_start_ray_commands"):
        assert CONFIG[key] == explicit[key]
    assert all(node["node_config"]["ImageId"].startswith("ami-") for node in CONFIG["available_node_types"].values())


def test_cluster_file_is_not_publicly_reachable():
    assert CONFIG["auth_mode"] == "token"
    assert CONFIG["provider"]["use_internal_ips"]
    assert all(node["node_config"]["SecurityGroupIds"] for node in CONFIG["available_node_types"].values())
    assert "0.0.0.0" not in str(CONFIG)


def test_cluster_file_pins_compatible_dependencies():
    (command,) = CONFIG["setup_commands"]
    pins = {pin.name: str(pin.specifier) for pin in map(Requirement, command.replace('"', "").split()[2:])}
    for requirement in map(
        Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ):
        assert pins[requirement.name].startswith("==")
        assert pins[requirement.name].removeprefix("==") in requirement.specifier
    assert f":{pins['ray'].removeprefix('==')}-" in CONFIG["docker"]["image"]
    assert "latest" not in str(CONFIG)
