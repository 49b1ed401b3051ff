"""The runner in this process, with a runtime that finds painted boxes."""

import json
import os
import shutil
import sqlite3
import tempfile
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from harness.jobs import located, objects
from harness.painted import PaintRuntime, paint, search, write_raster
from harness.processes import wait_until
from harness.remote import http_site
from skewbox.model.store.card import BUNDLED_MODEL, model_digest
from skewbox.service.api.jobs import JobQuery, NamedInputs, job_json, submit
from skewbox.service.core.errors import ConflictError, OptionError
from skewbox.service.core.settings import Settings
from skewbox.service.inference.batcher import Batcher
from skewbox.service.jobs.recovery import FINISHING, WAITING, WORKING, InFlightLog
from skewbox.service.jobs.results import JobResults, ResultFilter
from skewbox.service.jobs.scheduler import Models, Scheduler, Served
from skewbox.service.jobs.store import JobStore


class Rationed(PaintRuntime):
    """Counts its tiles, and holds up those past its ration."""

    batch_size = 1

    def __init__(self, ration=10**9):
        super().__init__()
        self.ration, self.tiles, self.more = ration, 0, threading.Event()

    def detect(self, tiles):
        self.tiles += 1
        if self.tiles > self.ration:
            self.more.wait(60)
        return super().detect(tiles)


class Site:
    """A data folder, and the servers that come and go on it."""

    def __init__(self, folder, roots=(), **settings):
        self.folder, settings = folder, {"job_retry_seconds": [0, 0, 0]} | settings
        self.store = JobStore(
            Settings(data_dir=folder, input_roots=[str(folder), *roots], **settings)
        )

    @contextmanager
    def serving(self, runtime=None, digest="paint", alone=True, folder=None):
        runtime = runtime or Rationed()
        with Batcher(runtime) as batcher:
            served = Served(folder or self.folder, digest, batcher)
            models = Models(self.store.settings, {"paint": served})
            with Scheduler(self.store, models, self.folder, alone=alone) as runner:
                yield runtime
                for run, _ in list(runner._runs.values()):
                    run.stop()
                runtime.more.set()

    def submit(self, *inputs, served=None, **query):
        served = served or Served(self.folder, "paint", Batcher(PaintRuntime()))
        body, folder = NamedInputs(inputs=map(str, inputs)), tempfile.mkdtemp(dir=self.folder)
        return submit(self.store, Path(folder), served, JobQuery(**query), body, None)

    def shown(self, job):
        with self.store.open(job) as database:
            return json.loads(job_json(database, job, self.store.blocked_reasons.get(job)))

    def finished(self, job):
        wait_until(lambda: self.shown(job)["finished"])
        return self.shown(job)

    def objects(self, job):
        with self.store.open(job) as database:
            return objects(json.loads(b"".join(JobResults(database, job, None, None).write(None))))

    def crash(self, job, doing, index):
        """Leaves what a killed server does, and lets the next one take note of it."""
        path = self.store.root / job / "in-flight"
        with closing(InFlightLog(path.parent)) as recorder, recorder.recording(0, doing, index):
            left = path.read_bytes()
        path.write_bytes(left)
        with self.store.open(job) as database, closing(InFlightLog(path.parent)) as recorder:
            database.save_strikes(recorder.judge(database.strikes()))


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def harbour(path, height=400, shift=0):
    ships = [(200 + shift, y, 60, 16, y / 300) for y in range(100, height, 270)]
    return write_raster(path, paint(400, height, ships), tiled=True, **located())


def interrupted(site, image):
    job = site.submit(image)
    with site.serving(Rationed(12)):
        wait_until(lambda: site.shown(job)["progress"] > 30)
    assert site.shown(job)["status"] == "running"
    return job


def test_a_restart_redoes_only_unfinished_blocks_and_is_no_strike(site, tmp_path, painted):
    image = harbour(tmp_path / "a.tif", 20_000)
    job, expected = interrupted(site, image), search(painted, image)
    with site.store.open(job) as database:
        assert database.strikes() == {}
    with site.serving() as runtime:
        assert site.finished(job)["status"] == "successful"
    assert runtime.tiles <= expected["metadata"]["tiles"] - 8
    assert site.objects(job) == objects(expected)
    source, answer = site.store.finished_input(job, 0)
    assert (source.path, answer.metadata.counts) == (image, expected["metadata"]["counts"])
    assert site.store.count_by_status() == {
        "accepted": 0,
        "running": 0,
        "successful": 1,
        "failed": 0,
    }


def test_an_input_that_changed_starts_over(site, tmp_path, painted):
    job = interrupted(site, harbour(tmp_path / "a.tif", 20_000))
    image = harbour(tmp_path / "a.tif", 20_000, shift=50)
    with site.serving():
        site.finished(job)
    assert site.objects(job) == objects(search(painted, image))


def test_a_job_whose_model_has_gone_fails_by_name_unless_another_server_may_have_it(site, tmp_path):
    job = site.submit(harbour(tmp_path / "a.tif"))
    with site.serving(digest="retrained", alone=False):
        served = Served(tmp_path, "retrained", Batcher(PaintRuntime()))
        site.finished(site.submit("a.tif", served=served))
        assert site.shown(job)["status"] == "accepted"
    with site.serving(digest="retrained"):
        assert "the model paint has changed" in site.finished(job)["inputs"][0]["error"]


def test_a_job_loads_the_model_and_precision_that_it_began_with(site, tmp_path):
    began = Served(BUNDLED_MODEL, model_digest(BUNDLED_MODEL), Batcher(PaintRuntime()))
    job, runtime = site.submit(harbour(tmp_path / "a.tif"), served=began), Rationed()
    runtime.precision = "int8"
    with site.serving(runtime):
        assert site.finished(job)["status"] == "successful"
    metadata = site.store.finished_input(job, 0)[1].metadata
    assert (metadata.model, metadata.precision, runtime.tiles) == ("nano", "fp32", 0)


def test_a_job_on_a_bundled_model_that_an_upgrade_replaced_ends_on_the_new_one(
    site, tmp_path, painted
):
    earlier = Served(tmp_path / "0.4.0/bundled", "paint", Batcher(PaintRuntime()))
    small, large = harbour(tmp_path / "a.tif"), harbour(tmp_path / "b.tif", 20_000)
    job = site.submit(small, large, served=earlier)
    with site.serving(Rationed(12)):
        wait_until(lambda: site.shown(job)["inputs"][0]["status"] == "successful")
        wait_until(lambda: site.shown(job)["inputs"][1]["progress"] > 0)
    with site.serving(digest=model_digest(BUNDLED_MODEL), folder=BUNDLED_MODEL) as runtime:
        shown = site.finished(job)
    assert shown["status"] == "successful"
    assert runtime.tiles == search(painted, large)["metadata"]["tiles"]
    assert "1 of the inputs had been searched" in shown["warnings"][0]
    assert ["upgrade" in str(own["warnings"]) for own in shown["inputs"]] == [True, False]


def test_narrower_roots_apply_to_a_stored_job(site, tmp_path):
    job = site.submit(harbour(tmp_path / "a.tif"))
    site.store.settings.input_roots = []
    with site.serving():
        assert "SKEWBOX_INPUT_ROOTS" in site.finished(job)["inputs"][0]["error"]


def test_only_an_input_that_alone_explains_the_crashes_is_failed(site, tmp_path):
    job = site.submit(*[harbour(tmp_path / "a.tif")] * 3)
    for crashes in range(20):
        site.crash(job, WAITING if crashes % 5 == 0 else WORKING, 0)
    for _ in range(5):
        site.crash(job, WORKING, 1)
        site.crash(job, WORKING, FINISHING)
    with site.serving():
        shown = site.finished(job)
    assert [i["status"] for i in shown["inputs"]] == ["successful", "failed", "successful"]
    assert "crashed 5 times" in shown["inputs"][1]["error"]
    assert "could not be compared" in shown["warnings"][0]


def test_passing_faults_are_tried_again_a_bounded_number_of_times(tmp_path):
    for name in ("flaky.tif", "dead.tif"):
        harbour(tmp_path / name)
    with http_site(tmp_path) as flaky, http_site(tmp_path) as dead:
        flaky.drops, dead.drops = lambda: len(flaky.requests) < 7, lambda: True
        site = Site(tmp_path, [flaky.url, dead.url])
        job = site.submit(f"{flaky.url}/flaky.tif?signature=hush", f"{dead.url}/dead.tif")
        with site.serving():
            shown = site.finished(job)
    assert [i["count"] for i in shown["inputs"]] == [2, None]
    assert shown["inputs"][1]["error"].startswith("after 4 tries")
    # Each of the job's four tries asks three times.
    assert len(dead.requests) == 12
    assert "hush" not in json.dumps(shown)


def test_two_servers_on_one_folder_do_each_tile_once(site, tmp_path, painted):
    image = harbour(tmp_path / "a.tif", 2000)
    jobs, expected = [site.submit(image, image) for _ in range(10)], search(painted, image)
    with site.serving() as first, Site(tmp_path).serving() as second:
        for job in jobs:
            site.finished(job)
    assert first.tiles + second.tiles == 20 * expected["metadata"]["tiles"]
    assert all(site.objects(job) == objects(expected) * 2 for job in jobs)


def test_a_damaged_or_later_job_stands_in_no_others_way(site, tmp_path):
    damaged, later, half_deleted, sound = (site.submit(harbour(tmp_path / "a.tif")) for _ in "1234")
    (site.store.root / damaged / "job.sqlite").write_bytes(os.urandom(9000))
    (site.store.root / half_deleted / "job.sqlite").unlink()
    with closing(sqlite3.connect(site.store.root / later / "job.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with site.serving():
        assert site.finished(sound)["status"] == "successful"
    for job, cause in ((damaged, "is damaged"), (later, "upgrade skewbox")):
        with pytest.raises(ConflictError, match=cause):
            site.shown(job)
    assert site.store.ids() == [damaged, later, sound]


def test_a_flipped_bit_in_a_jobs_state_marks_that_job_alone(site, tmp_path):
    damaged, sound = (site.submit(harbour(tmp_path / "a.tif")) for _ in "12")
    path = site.store.root / damaged / "job.sqlite"
    path.write_bytes(path.read_bytes().replace(b'"accepted","message"', b'"acceptee","message"'))
    with site.serving():
        assert site.finished(sound)["status"] == "successful"
    with pytest.raises(ConflictError, match="is damaged"):
        site.shown(damaged)
    assert list(site.store.states()) == [sound]


def test_results_survive_a_move_and_stay_until_the_retention_period(site, tmp_path):
    job = site.submit(harbour(tmp_path / "a.tif"))
    with site.serving():
        site.finished(job)
    shutil.copytree(tmp_path / "jobs", tmp_path / "moved" / "jobs")
    for days, kept in ((None, True), (1, True), (1e-9, False)):
        moved = Site(tmp_path / "moved", job_retention_days=days)
        moved.store.sweep(moved.store.states())
        assert moved.store.ids() == [job] * kept
        assert not kept or len(moved.objects(job)) == 2


def test_results_for_a_class_that_was_not_searched_are_refused(site, tmp_path):
    job = site.submit(harbour(tmp_path / "a.tif"), classes="plane")
    with site.store.open(job) as database, pytest.raises(OptionError, match="did not search"):
        JobResults(database, job, None, None, ResultFilter(classes=("ship",)))
