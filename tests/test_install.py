"""The committed project, installed outside the checkout with no extras."""

import os
import subprocess
import sys

import pytest

from harness.geometry import random_boxes
from harness.painted import paint, write_raster
from harness.processes import serving
from support.paths import ROOT

SOURCE_URL = f"git+{ROOT.as_uri()}"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not os.environ.get("SKEWBOX_TEST_INSTALL"),
        reason="downloads every dependency: set SKEWBOX_TEST_INSTALL=1",
    ),
]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder / "bin"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_plain_install_serves_without_torch(programs, origin, server, tmp_path):
    def run(program, *arguments):
        command = [programs / program, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    run("pip", "uninstall", "--yes", "skewbox").check_returncode()
    if origin == "wheel":
        run("pip", "wheel", "--no-deps", SOURCE_URL).check_returncode()
    installed = run(
        "pip", "install", *(tmp_path.glob("*.whl") if origin == "wheel" else [SOURCE_URL])
    )
    assert installed.returncode == 0, installed.stderr
    for module in ("torch", "model", "service"):
        assert f"No module named '{module}'" in run("python", "-c", f"import {module}").stderr

    image = write_raster(tmp_path / "a.tif", paint(500, 500, random_boxes(0, 40, 500)))
    with serving(tmp_path, command=programs / "skewbox", HOME=str(tmp_path)) as plain:
        answer = plain.detect(image, min_score=0.05)
    assert (
        answer["metadata"]["counts"]
        == server.detect(image, min_score=0.05)["metadata"]["counts"]
        != {}
    )

    refused = run("skewbox", "detect", image, "--backend", "torch")
    assert refused.returncode == 1
    assert refused.stderr.count("\n") == 1
    assert "train extra" in refused.stderr
