"""A real scheduler and workers on loopback, over mutual TLS."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from harness import jobs
from harness.jobs import busy_scene, finished, located, objects, reaches, results, submit
from harness.processes import serving, skewbox
from skewbox.model.errors import ModelError
from skewbox.model.store.card import BUNDLED_MODEL, read_card
from skewbox.service.jobs.dask import client
from skewbox.service.jobs.dask.client import Member
from skewbox.service.jobs.dask.worker import own_gpu
from skewbox.service.jobs.records import State
from support.paths import ROOT

pytestmark = pytest.mark.slow

LOW = {"min_score": 0.05}


def certificates(folder):
    """Made by the commands in the manual."""
    if shutil.which("openssl") is None:
        pytest.skip("needs openssl")
    manual = (ROOT / "docs" / "jobs.md").read_text()
    (commands,) = re.findall(r"```sh\n(openssl.*?)```", manual, re.DOTALL)
    folder.mkdir()
    subprocess.run(["sh", "-ec", commands], cwd=folder, check=True, capture_output=True)
    names = {"CA_FILE": "ca.pem", "CERT": "node.pem", "KEY": "node.key"}
    return {f"SKEWBOX_TLS_{setting}": str(folder / name) for setting, name in names.items()}


def test_a_job_outlives_a_worker_and_the_scheduler(tmp_path):
    tls, port = certificates(tmp_path / "tls"), jobs.free_port()
    address, shared = f"tls://127.0.0.1:{port}", tmp_path / "shared"
    flags = [f"--{name[8:].lower().replace('_', '-')}={path}" for name, path in tls.items()]
    shared.mkdir()
    image = busy_scene(shared / "a.tif", 380, 150_000, **located())
    private = busy_scene(tmp_path / "private.tif", 380, 380)
    settings = {"SKEWBOX_SCHEDULER": address, "SKEWBOX_INPUT_ROOTS": str(tmp_path)}
    with serving(tmp_path, **settings, **tls) as server, ExitStack() as stack:
        client = server.client
        job = submit(client, image, **LOW)
        reaches(client, job, lambda job: "scheduler" in (job["message"] or ""))
        assert finished(client, jobs.upload(client, private).headers["location"])["message"] is None

        def start_worker(name):
            roots = {"SKEWBOX_INPUT_ROOTS": str(shared)}
            return stack.enter_context(jobs.worker(tmp_path / name, address, **roots, **tls))

        with jobs.scheduler(tmp_path, port, *flags) as scheduler:
            reaches(client, job, lambda job: "no workers" in (job["message"] or ""))
            stranger = skewbox("worker", address, **certificates(tmp_path / "other"))
            assert "one authority" in stranger.stderr.splitlines()[-1]
            first = start_worker("first.log")
            reaches(client, job, lambda job: job["progress"] > 10)
            first.kill()
            assert reaches(client, job, lambda job: job["message"])["progress"] < 90
            scheduler.kill()
        stack.enter_context(jobs.scheduler(tmp_path, port, *flags))
        start_worker("second.log")
        assert finished(client, job)["status"] == "successful"
        assert objects(results(client, job)) == objects(server.detect(image, **LOW)) != []

        error = finished(client, submit(client, private))["inputs"][0]["error"]
        assert re.match(r"worker tls://\S+ cannot see \S+private.tif", error)


def test_only_workers_with_the_jobs_model_and_precision_are_used():
    other, half, full = (
        Member(f"tcp://{digest}", 3, digest, precision, "cuda", "nano")
        for digest, precision in (("other", "fp32"), ("own", "fp16"), ("own", "fp32"))
    )
    cluster = SimpleNamespace(members=[other])
    state = State(model="nano", precision=None)
    executor = client.DaskExecutor(cluster, read_card(BUNDLED_MODEL), "own", state, patience=-1)
    with pytest.raises(ModelError, match="worker tcp://other has another model"):
        executor.blocked_reason()
    cluster.members = [other, half]
    assert executor.blocked_reason() is None
    assert "tcp://other has another model" in executor.warnings()[0]
    cluster.members = [full]
    assert "than the job's nano (own, fp16)" in executor.blocked_reason()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("tcp://127.0.0.1:1 --host 0.0.0.0", "use tls://"), ("tls://127.0.0.1:1", "TLS_CA_FILE")],
)
def test_a_worker_refuses_to_start_unprotected(arguments, cause):
    result = skewbox("worker", *arguments.split())
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert cause in line


def test_workers_on_one_host_take_its_gpus_in_turn(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    taken = []
    with ExitStack() as workers:
        for _ in range(3):
            workers.enter_context(own_gpu(tmp_path))
            taken.append(os.environ.pop("CUDA_VISIBLE_DEVICES"))
    assert taken == ["GPU-a", "GPU-b", "GPU-a"]
