"""What the command says before it does any work."""

import re
import shlex
import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from skewbox.service.cli import app

COMMANDS = get_command(app).commands


def run_after(preparation, *arguments):
    script = f"import sys\n{preparation}\nfrom skewbox.service.cli import main\nmain()"
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )


def without(*modules):
    return f"sys.modules.update(dict.fromkeys({modules}))"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_examples_that_it_accepts(name):
    text = CliRunner().invoke(app, [name, "--help"]).output
    examples = re.findall(rf"^ +(?:\w+=\S+ )?skewbox {name}(.*)", text, re.MULTILINE)
    assert len(examples) >= 2
    for example in examples:
        COMMANDS[name].make_context(name, shlex.split(example, comments=True))


def test_help_imports_no_heavy_library():
    heavy = without("numpy", "rasterio", "numba", "onnxruntime", "fastapi", "torch")
    assert "Commands:" in run_after(heavy, "--help").stdout


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("torch", "train --data d -o m", "train"),
        ("tensorboardX", "train --data d -o m", "train"),
        ("dask", "worker tcp://127.0.0.1:1", "cluster"),
    ],
)
def test_a_missing_extra_is_named_before_any_work(module, arguments, extra):
    result = run_after(without(module), *arguments.split())
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert f"needs {module}" in line
    assert line.endswith(f"{shlex.quote(sys.executable)} -m pip install '.[{extra}]'")
