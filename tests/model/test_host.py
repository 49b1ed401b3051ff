"""How many cores a process takes for its own."""

import os

import pytest

from skewbox.model.errors import SkewboxError
from skewbox.model.host import usable_cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 32),
        ({"cpu.max": "max 100000"}, 32),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 32),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores


def test_the_setting_decides(monkeypatch):
    monkeypatch.setenv("SKEWBOX_CORES", "3")
    assert usable_cores() == 3
    monkeypatch.setenv("SKEWBOX_CORES", "all")
    with pytest.raises(SkewboxError, match="SKEWBOX_CORES"):
        usable_cores()
