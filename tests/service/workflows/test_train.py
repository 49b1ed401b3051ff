"""Runs that are shared between processes or resumed, and the files that `eval` writes."""

import json
import shutil
import socket
import struct
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.torch
import shapely
import torch
from tensorboardX.proto.event_pb2 import Event

from harness.geometry import polygon
from harness.painted import PaintRuntime
from harness.processes import SKEWBOX, skewbox
from skewbox.model.data.options import DatasetOptions
from skewbox.model.data.samples import LabelledImage
from skewbox.model.engine import run
from skewbox.model.engine.recipe import ScheduleOptions
from skewbox.model.engine.run import CHECKPOINT_FILE, data_digest
from skewbox.model.host import usable_cores
from skewbox.model.store.card import BUNDLED_MODEL, WEIGHTS_FILE, read_card
from skewbox.service.datasets.dota import read_label_file
from skewbox.service.workflows.cards import ModelOptions
from skewbox.service.workflows.evaluate import predict, score
from skewbox.service.workflows.reports import draw_curves, write_task1
from skewbox.service.workflows.train import DataSource, NewRun, train
from support.exported import assert_onnx_matches_torch
from support.labelled import dota_lines, geojson, geotiff, on_map, picture, read, utm, write

pytestmark = pytest.mark.slow

SHIPS = [(x, y, 40, 12, x + y) for x in (35, 95) for y in (35, 95)]


class Interrupted(Exception):
    pass


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    root = tmp_path_factory.mktemp("drawn")
    for number in range(7):
        place = utm(500 * number)
        geotiff(root / f"{number}.tif", 128, 128, SHIPS, transform=place)
        geojson(root / f"{number}.geojson", [on_map(polygon(box), place) for box in SHIPS])
    return root


def trained(
    output, data, *, resume=False, stop_at=None, batch_size=2, seed=0, only=True, **changes
):
    def on_step(done, total, loss):
        if done == stop_at:
            raise Interrupted

    new = NewRun(
        model=ModelOptions(
            init=BUNDLED_MODEL, changes={"training_size": 128} | changes, only_data_classes=only
        ),
        schedule=ScheduleOptions(steps=4, batch_size=batch_size),
        reading=DatasetOptions(class_name="kayak" if any(data.glob("*.geojson")) else None),
        seed=seed,
    )
    return train(
        output, [DataSource(data)], None, None if resume else new, lambda line: None, on_step
    )


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_stride=False)


def curve(folder, tag):
    """Reads TensorFlow's records: a length, a checksum, the event and another checksum."""
    points = []
    for path in sorted((folder / "tensorboard").iterdir()):
        content = path.read_bytes()
        while content:
            (length,) = struct.unpack("<Q", content[:8])
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            points += [(event.step, v.simple_value) for v in event.summary.value if v.tag == tag]
    return points


def test_a_resumed_run_ends_as_the_unbroken_one_does_and_another_seed_does_not(
    drawn, tmp_path, monkeypatch
):
    straight = trained(tmp_path / "straight", drawn, seed=3)
    monkeypatch.setattr(run, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(Interrupted):
        trained(tmp_path / "broken", drawn, seed=3, stop_at=2)
    resumed = trained(tmp_path / "broken", drawn, resume=True)
    assert_same(resumed.detector.state_dict(), straight.detector.state_dict())
    assert [s.path for s in resumed.validation[0]] == [s.path for s in straight.validation[0]]
    losses = curve(tmp_path / "broken", "loss/total")
    assert [step for step, _ in losses] == [1, 2, 3, 4]
    assert losses == curve(tmp_path / "straight", "loss/total")
    trained(tmp_path / "other", drawn, seed=4)
    assert curve(tmp_path / "other", "loss/total") != losses


def test_a_version_1_checkpoint_resumes_on_all_of_its_images(tmp_path):
    data, stored = tmp_path / "data", []
    for number in range(7):
        picture(data / "images" / f"{number}.png", 128, 128, SHIPS)
        path = write(data / "labelTxt" / f"{number}.txt", dota_lines([*SHIPS, (900, 9, 9, 5, 0)]))
        stored.append(LabelledImage(f"{number}.png", None, read_label_file(path).objects(["ship"])))
    with pytest.raises(Interrupted):
        trained(tmp_path / "model", data, stop_at=1)
    path = tmp_path / "model" / CHECKPOINT_FILE
    content = torch.load(path)
    settings = json.loads(content["run"]) | {"data_digest": data_digest(stored)}
    settings = {name: settings[name] for name in ("card", "recipe", "steps", "seed", "data_digest")}
    del content["state"]["scaler"]
    torch.save(content | {"format_version": 1, "run": json.dumps(settings)}, path)
    resumed = trained(tmp_path / "model", data, resume=True)
    assert (len(resumed.training[0].samples), resumed.validation) == (7, [])
    assert torch.load(path)["state"]["step"] == 4


@pytest.mark.skipif(usable_cores() < 2 or torch.cuda.is_available(), reason="needs two CPU cores")
def test_torchrun_trains_the_same_model_as_our_own_processes(drawn, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} --no-python"
    options = "--init bundled --steps 4 --batch-size 16 --crop-size 128 --class-name kayak"
    options += " --only-data-classes"
    switches = "--dual-domain sas --eupea absolute --proposals upright"
    command = [SKEWBOX, "train", "--data", drawn, "-o", tmp_path / "shared"]
    result = subprocess.run(
        [
            SKEWBOX.with_name("torchrun"),
            *launch.split(),
            *command,
            *f"{options} {switches}".split(),
        ],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("6 images with 24 kayak") == 1
    card = read_card(tmp_path / "shared")
    assert (card.gsd_range_m, card.class_lengths_m) == ((0.5, 0.5), {"kayak": 20})
    assert (card.accuracy.images, card.network.proposal_coding) == (1, "upright")
    assert_onnx_matches_torch(tmp_path / "shared")

    changes = {"dual_domain": "sas", "eupea": "absolute", "proposal_coding": "upright"}
    own = trained(tmp_path / "own", drawn, batch_size=16, **changes).detector.state_dict()
    assert_same(safetensors.torch.load_file(tmp_path / "shared" / WEIGHTS_FILE), dict(own))


def test_task1_files_and_curves_hold_what_was_found(tmp_path):
    picture(tmp_path / "P1.png", 128, 128, SHIPS[:3])
    write(tmp_path / "P1.txt", dota_lines(SHIPS))
    runtime, split = PaintRuntime(), read(tmp_path)
    found = predict(runtime, split, lambda done, total: None)
    write_task1(split, found, ["ship", "../small plane"], tmp_path)
    assert (tmp_path / "Task1_..%2Fsmall-plane.txt").read_text() == ""
    lines = [line.split() for line in (tmp_path / "Task1_ship.txt").read_text().splitlines()]
    assert [(fields[0], 0.5 < float(fields[1]) < 1) for fields in lines] == [("P1", True)] * 3
    written = shapely.union_all(
        shapely.polygons(np.float64([f[2:] for f in lines]).reshape(3, 4, 2))
    )
    painted = shapely.union_all([polygon(box) for box in SHIPS[:3]])
    assert (written & painted).area / (written | painted).area > 0.9

    draw_curves({"<ship>": score(runtime, split, found).rankings["ship"]}, tmp_path / "a.svg")
    chart = ElementTree.parse(tmp_path / "a.svg").getroot()
    assert {"<ship>", "AP50 75.0"} < set(chart.itertext())
    # Full precision up to three quarters of the 200 px axis.
    assert "M0 0.0V0.0H150.0V200" in [part.get("d") for part in chart.iter()]


def test_task1_needs_no_labels(real_data, tmp_path):
    (tmp_path / "test" / "images").mkdir(parents=True)
    shutil.copy(real_data / "scenes" / "P1888.png", tmp_path / "test" / "images")
    result = skewbox("eval", "--data", tmp_path, "--task1", tmp_path / "out")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert len(list((tmp_path / "out").iterdir())) == 15
    assert (tmp_path / "out" / "Task1_large-vehicle.txt").read_text().count("P1888 ") > 40
