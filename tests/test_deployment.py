"""The container files, as far as they can be checked without a Docker engine."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.processes import serving, skewbox
from skewbox.service.core.settings import Settings
from support.paths import ROOT

pytestmark = pytest.mark.slow


def services(*options, **variables):
    if shutil.which("docker-compose") is None:
        pytest.skip("needs docker-compose")
    command = ["docker-compose", "--env-file", os.devnull, *options, "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"]} | variables
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, check=True)
    found = json.loads(result.stdout)["services"]
    for service in found.values():
        # Null stands for a variable that is not set.
        variables = service.get("environment", {})
        service["environment"] = {k: v for k, v in variables.items() if v is not None}
    return found


def test_plain_compose_reserves_a_gpu_and_publishes_on_loopback():
    (service,) = services().values()
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
    mounts = {volume["target"]: volume.get("read_only", False) for volume in service["volumes"]}
    assert mounts == {"/data": False, "/imagery": True}


def test_the_cpu_service_starts_with_composes_environment_and_is_healthy(tmp_path):
    service = services("--profile", "cpu")["skewbox-cpu"]
    assert "deploy" not in service
    check = [sys.executable, "-m", "skewbox.service.api.healthcheck"]
    with serving(tmp_path, **service["environment"]) as server:
        environment = os.environ | {"SKEWBOX_PORT": str(server.port)}
        assert subprocess.run(check, env=environment).returncode == 0
    assert subprocess.run(check, env=environment, capture_output=True).returncode == 1


@pytest.mark.parametrize(
    ("profile", "name"), [("cluster", "worker"), ("cpu-cluster", "worker-cpu")]
)
def test_the_cluster_is_private_and_its_workers_can_be_scaled(profile, name):
    found = services("--profile", profile, SKEWBOX_API_KEY="secret", SKEWBOX_INPUT_ROOTS="/imagery")
    scheduler, worker = found["scheduler"], found[name]
    assert list(scheduler["networks"]) == ["cluster"]
    assert "cluster" in worker["networks"].keys() & found["skewbox"]["networks"].keys()
    assert not {"ports", "container_name"} & (scheduler.keys() | worker.keys())
    assert worker["environment"]["SKEWBOX_INPUT_ROOTS"] == "/imagery"
    assert "secret" not in json.dumps([scheduler, worker])


@pytest.mark.parametrize(("key", "sent"), [("", "none"), ("it's $ecret", "it's $$ecret")])
def test_monitoring_is_on_loopback_and_prometheus_can_reach_either_server(key, sent):
    found = services(
        "--profile",
        "monitoring",
        "--profile",
        "cpu",
        SKEWBOX_API_KEY=key,
        SKEWBOX_PUBLISHED_ON="0.0.0.0",
    )
    prometheus, grafana = found["prometheus"], found["grafana"]
    for service in (prometheus, grafana):
        assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert all(Path(v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")
    assert grafana["environment"]["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"
    (scrape,) = yaml.safe_load(Path(prometheus["volumes"][0]["source"]).read_text())[
        "scrape_configs"
    ]
    assert scrape["authorization"]["credentials_file"] in prometheus["command"][0]
    # Compose prints a dollar sign doubled.
    assert prometheus["environment"]["KEY"] == sent
    for name in ("skewbox", "skewbox-cpu"):
        (alias,) = found[name]["networks"]["default"]["aliases"]
        assert scrape["static_configs"] == [{"targets": [f"{alias}:8000"]}]


def test_compose_passes_every_setting_through():
    fixed = {"host", "port", "data_dir", "allow_anonymous", "allow_plain_tcp"}
    names = {f"SKEWBOX_{name.upper()}" for name in Settings.model_fields.keys() - fixed}
    assert names <= services()["skewbox"]["environment"].keys()


def test_publishing_beyond_loopback_needs_a_key():
    service = services(SKEWBOX_PUBLISHED_ON="0.0.0.0")["skewbox"]
    assert service["ports"][0]["host_ip"] == "0.0.0.0"
    assert "SKEWBOX_API_KEY" in skewbox("serve", **service["environment"]).stderr


@pytest.mark.parametrize(
    ("image", "extras"), [("cpu", ["cluster"]), ("gpu", ["cluster", "train", "tensorrt"])]
)
def test_each_images_pins_satisfy_the_project(image, extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + [
        r for e in extras for r in project["optional-dependencies"][e]
    ]
    pins = dict(
        line.split("==") for line in (ROOT / f"docker/requirements-{image}.txt").read_text().split()
    )
    for requirement in map(Requirement, wanted):
        name = canonicalize_name(requirement.name).removesuffix("-gpu")
        assert name == "skewbox" or pins[name] in requirement.specifier, "run docker/lock"


def test_the_gpu_benchmark_passes_its_rehearsal():
    pytest.importorskip("triton")
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "--rehearse", "--presets", "nano"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "passed  nano" in result.stdout
