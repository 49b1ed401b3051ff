"""`skewbox detect`, called in this process since starting one is slow."""

import json
import logging
import os
import sys

import geopandas
import pytest
import shapely
from PIL import Image

from harness.jobs import located
from harness.painted import PaintRuntime, paint, write_raster
from harness.remote import http_site
from skewbox.service import cli
from skewbox.service.batch.inputs import expand
from skewbox.service.io.sources import operator_source


@pytest.fixture
def detect(tmp_path, monkeypatch, capfd):
    """Gives the exit status or failure, then standard output and error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SKEWBOX_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setattr("skewbox.service.cli.detect.chosen_runtime", lambda *_: PaintRuntime())

    def run(*arguments):
        monkeypatch.setattr(logging.getLogger("skewbox"), "handlers", [])
        monkeypatch.setattr(sys, "argv", ["skewbox", "detect", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capfd.readouterr()

    return run


def scene(path, ships=1, **place):
    path.parent.mkdir(parents=True, exist_ok=True)
    boxes = [(60 + 80 * i, 100, 50, 14, 0.3) for i in range(ships)]
    return write_raster(path, paint(300, 200, boxes), **place)


def counts_in(folder):
    return {
        path.relative_to(folder).as_posix(): len(json.loads(path.read_bytes())["features"])
        for path in folder.rglob("*")
        if path.is_file()
    }


def test_a_folder_is_mirrored_and_only_what_changed_is_redone(detect, tmp_path):
    for ships, name in enumerate(["x.tif", "x.tiff", "may/x.tif", "june/x.tif"]):
        scene(tmp_path / "in" / name, ships)
    expected = {"x.tif.geojson": 0, "x.tiff.geojson": 1, "may/x.geojson": 2, "june/x.geojson": 3}
    status, _, said = detect("in", "-o", "out")
    assert (status, counts_in(tmp_path / "out")) == (0, expected)
    assert said.split()[-5:] == ["ship", "6", "Images:", "4", "searched"]
    assert detect("in", "-o", "out")[2].endswith(" 6 \nImages: 4 skipped as done\n")

    scene(tmp_path / "in" / "may" / "x.tif", 1)
    (tmp_path / "out" / "june" / "x.geojson").write_text("{")
    (tmp_path / "out" / "x.tiff.geojson").unlink()
    assert "3 searched" in detect("in", "-o", "out", "--overwrite")[2]
    assert counts_in(tmp_path / "out") == expected | {"may/x.geojson": 1}
    assert "4 searched" in detect("in", "-o", "out", "--classes", "plane")[2]


@pytest.mark.parametrize("output", [("-o", "in"), ("-o", "in/x.geojson"), ("--preview", "x.png")])
def test_only_an_unedited_file_of_ours_is_replaced(detect, tmp_path, output):
    image = scene(tmp_path / "in/x.tif")
    target = tmp_path / ("x.png" if "--preview" in output else "in/x.geojson")
    for _ in ("drawn by the user", "edited since"):
        target.write_text("the user's")
        assert "add --overwrite" in detect(image, *output)[2]
        assert target.read_text() == "the user's"
        assert detect(image, *output, "--overwrite")[0] == 0
        ours = target.read_bytes()
        assert detect(image, *output, "--classes", "plane")[0] == 0
        assert b"user" not in ours != target.read_bytes()


def test_a_geopackage_keeps_its_other_layers(detect, tmp_path):
    drawn = geopandas.GeoDataFrame({"name": ["quay"]}, geometry=[shapely.Point(1, 2)], crs=4326)
    drawn.to_file("project.gpkg", layer="drawn")
    for ships in (2, 1):
        image = scene(tmp_path / "x.tif", ships, **located())
        assert detect(image, "-o", "project.gpkg")[0] == detect(image, "-o", "alone.gpkg")[0] == 0
        found = geopandas.read_file("project.gpkg", layer="detections")
        assert len(found) == ships
        assert found.equals(geopandas.read_file("alone.gpkg"))
    found.assign(score=1.0).to_file("project.gpkg", layer="detections")
    assert "add --overwrite" in detect(image, "-o", "project.gpkg")[2]
    assert detect(image, "-o", "project.gpkg", "--overwrite")[0] == 0
    assert geopandas.read_file("project.gpkg", layer="drawn").equals(drawn)


def test_a_skipped_image_still_gives_its_warnings(detect, tmp_path):
    scene(tmp_path / "in/x.tif", **located())
    for outcome in ("Nothing found", "skipped as done"):
        said = detect("in", "-o", "out", "--bbox", "100,10,101,11")[2]
        assert "outside the image" in said
        assert outcome in said


def test_named_files_of_one_stem_keep_the_folders_that_differ(detect, tmp_path):
    paths = [scene(tmp_path / "in" / name) for name in ("a/x.tif", "b/X.tif", "b/y.tif")]
    assert detect(*paths, paths[0], "-o", "out")[0] == 0
    assert set(counts_in(tmp_path / "out")) == {"a/x.geojson", "b/X.geojson", "y.geojson"}


def test_a_url_with_an_area_a_format_and_a_preview(detect, tmp_path):
    scene(tmp_path / "a.tif", 3)
    ring = [[0, 0], [180, 0], [180, 200], [0, 200], [0, 0]]
    (tmp_path / "aoi.json").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    with http_site(tmp_path) as site:
        arguments = f"{site.url}/a.tif?token=hush", "--aoi", "aoi.json", "--preview", "p.jpg"
        status, _, said = detect(*arguments, "-o", "ships.gpkg")
    assert (status, len(geopandas.read_file("ships.gpkg"))) == (0, 2)
    assert Image.open("p.jpg").width == 300
    assert "hush" not in said
    assert len(detect("a.tif", "--bbox", "0,0,100,200", "--format", "dota")[1].splitlines()) == 1


def test_several_images_join_in_one_file_and_a_mosaic_counts_once(detect, tmp_path):
    for name in "ab":
        scene(tmp_path / f"{name}.tif", 2, **located())
    assert "overlap on the ground" in detect("*.tif", "-o", "all.parquet")[2]
    assert list(geopandas.read_parquet("all.parquet").image) == ["./a.tif"] * 2 + ["./b.tif"] * 2
    assert len(json.loads(detect("*.tif", "--mosaic")[1])["features"]) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a.tif -o x.gpkg --format csv", "but --format is csv"),
        ("a.tif --format shapefile", "is not one of"),
        ("a.tif --format gpkg", "add -o FILE"),
        ("a.tif b.tif -o all.txt", "a folder or a .zip"),
        ("a.tif b.tif -o out --preview p.jpg", "draws one image"),
        ("a.tif --aoi absent.json", "absent.json"),
        ("*.tif -o out", "holds no images"),
    ],
)
def test_a_failure_names_its_cause(detect, monkeypatch, arguments, cause):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    status, printed, said = detect(*arguments.split())
    assert status and not printed
    assert cause in said


def test_a_missing_extra_is_named(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "dask", None)
    monkeypatch.delitem(sys.modules, "skewbox.service.jobs.dask.worker", raising=False)
    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["skewbox", "worker", "tcp://127.0.0.1:1"])
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    assert "[cluster]" in caplog.text


DELIVERY = {
    "a.TIF": None,
    "odd[1].png": None,
    "damask.tif": None,
    os.fsdecode(b"caf\xe9.jpg"): None,
    "deep/er/b.jp2": None,
    "a.tfw": "a sidecar",
    "a.TIF.ovr": "a sidecar",
    "._a.TIF": "hidden",
    "a_udm2_clip.tif": "a mask",
    "deep/PREVIEW_b.JPG": "a preview",
    "a-BROWSE.JPG": "a preview",
    "all.vrt": "a VRT, which may repeat other inputs",
    "readme.txt": "not an image",
}


@pytest.mark.parametrize(
    ("texts", "taken"),
    [
        (["."], [name for name, skipped in DELIVERY.items() if not skipped]),
        (["*.tif"], ["damask.tif"]),
        (["**/*.jp2", "deep"], ["deep/er/b.jp2"]),
        (["*_udm2_clip.tif", "*.vrt"], ["a_udm2_clip.tif", "all.vrt"]),
        (["odd[1].png", "a-BROWSE.JPG"], ["odd[1].png", "a-BROWSE.JPG"]),
    ],
)
def test_folders_and_globs_expand_by_the_rule(tmp_path, monkeypatch, texts, taken):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deep" / "er").mkdir(parents=True)
    for name in DELIVERY:
        (tmp_path / name).touch()
    found = expand(texts, operator_source, None)
    assert sorted(str(image.source.path) for image in found.images) == sorted(taken)
    if texts == ["."]:
        skipped = {file.name.removeprefix("./"): file.reason for file in found.skipped}
        assert skipped == {name: reason for name, reason in DELIVERY.items() if reason}
