"""What users stored with 0.4.0, and the names that its manual shows.

The archive was written by that release. Its model's weights repeat a short pattern, so that it
packs small. It holds that model, a run's checkpoint and data, two jobs, and one job's results.
"""

import json
import tarfile
from pathlib import Path

import pytest

from harness.geometry import feature_boxes, matched_share
from harness.jobs import finished, objects, results
from harness.processes import serving
from skewbox.service.workflows.train import DataSource, train
from support.paths import FIXTURES


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(FIXTURES / "release-0.4.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.slow
def test_a_finished_job_opens_and_an_unfinished_one_ends_on_its_own_model(stored):
    expected = json.loads((stored / "results.geojson").read_text())
    done, waiting = sorted(f"/jobs/{path.name}" for path in (stored / "server/jobs").iterdir())
    with serving(stored / "server", "--model", stored / "model") as server:
        before = results(server.client, done)
        assert (objects(before), before["metadata"]) == (objects(expected), expected["metadata"])
        assert finished(server.client, waiting)["status"] == "successful"
        after = results(server.client, waiting)
    assert len(after["features"]) > 0.8 * len(expected["features"])
    assert matched_share(feature_boxes(after), feature_boxes(expected), 0.99) == 1


@pytest.mark.slow
def test_a_checkpoint_resumes_on_the_same_crops(stored):
    """That release did not read the labels' `gsd:` lines, by which these would be enlarged."""
    steps = []
    data = [DataSource(stored / "data")]
    trained = train(stored / "run", data, None, None, print, lambda done, *_: steps.append(done))
    assert (steps, trained.card.classes) == ([1, 2], ("ship",))


def test_the_names_in_its_manual_still_work():
    from skewbox import Detector, Result
    from skewbox.model.config import PRESETS, DetectorConfig, Selection
    from skewbox.model.errors import SkewboxError

    assert isinstance(PRESETS["nano"], DetectorConfig)
    assert Selection(share_power=0.5).share_power == 0.5
    assert hasattr(Result, "to_geopandas")
    with pytest.raises(SkewboxError, match=r"card\.json"):
        Detector(Path(__file__).parent)
