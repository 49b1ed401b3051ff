"""Real servers that are killed, and a real disk that fills. benchmarks/jobs.py kills more often."""

import shutil
import subprocess
from pathlib import Path

import pytest

from harness.jobs import busy_scene, finished, located, objects, reaches, results, submit, upload
from harness.processes import SKEWBOX, assert_problem, serving, wait_until

pytestmark = pytest.mark.slow

LOW = {"min_score": 0.05}


def test_an_upload_outlives_kills_and_a_stop_with_the_boxes_of_detect(tmp_path):
    large = busy_scene(tmp_path / "large.tif", 380, 24_000, **located())
    small = busy_scene(tmp_path / "small.tif", 380, 380, **located(9000))
    with serving(tmp_path) as server:
        job = upload(server.client, small, large, **LOW).headers["location"]
        server.process.kill()
    for stop, progress in (("kill", 55), ("terminate", 70)):
        with serving(tmp_path) as server:
            shown = reaches(server.client, job, lambda job, least=progress: job["progress"] > least)
            getattr(server.process, stop)()
            server.process.wait()
    with serving(tmp_path) as server:
        assert server.client.get(job).json()["progress"] >= shown["progress"]
        assert finished(server.client, job)["status"] == "successful"
        expected = [
            found for path in (small, large) for found in objects(server.detect(path, **LOW))
        ]
        assert objects(results(server.client, job)) == expected != []


@pytest.fixture
def on_a_small_disk(tmp_path):
    """A command whose data folder is a 16 MB file system that only it has mounted."""
    (tmp_path / "disk").mkdir()
    mount = f"mount -t tmpfs -o size=16m none {tmp_path}/disk"
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", *mount.split()]).returncode:
        pytest.skip("needs unshare, to mount a small file system")
    script = tmp_path / "skewbox"
    script.write_text(
        f"""#!/bin/sh\nexec unshare -rm sh -c '{mount} && exec "$@"' - {SKEWBOX} "$@"\n"""
    )
    script.chmod(0o755)
    return script


def test_a_full_disk_pauses_jobs_loses_nothing_and_lets_them_be_deleted(tmp_path, on_a_small_disk):
    large = busy_scene(tmp_path / "large.tif", 380, 16_000, **located())
    small = busy_scene(tmp_path / "small.tif", 380, 380, **located())
    settings = {"SKEWBOX_DATA_DIR": str(tmp_path / "disk"), "SKEWBOX_INPUT_ROOTS": str(tmp_path)}
    with serving(tmp_path, command=on_a_small_disk, **settings) as server:
        client, disk = server.client, Path(f"/proc/{server.process.pid}/root{tmp_path}/disk")
        old = upload(client, small, small, small, **LOW).headers["location"]
        count = sum(finished(client, old)["counts"].values())
        job = submit(client, large, **LOW)
        reaches(client, job, lambda job: job["progress"])

        def is_paused():
            with pytest.raises(OSError, match="No space"), (disk / "filler").open("ab") as filler:
                filler.write(bytes(16 << 20))
            return "Paused" in (client.get(job).json()["message"] or "")

        wait_until(is_paused)
        assert "disk is full" in client.get("/jobs").json()["jobs"][0]["message"]
        assert_problem(client.post("/jobs", json={"inputs": [str(small)]}), 503, "full")
        assert_problem(upload(client, small), 503, "full")
        assert len(results(client, old)["features"]) == count
        assert client.delete(old).is_success
        shown = finished(client, job)
        assert (shown["status"], shown["message"]) == ("successful", None)
        expected = client.post("/detect", params={"url": str(large), **LOW}).json()
        assert objects(results(client, job)) == objects(expected) != []
