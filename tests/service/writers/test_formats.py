import csv
import io
import json
import sqlite3
import subprocess
import sys
import weakref
import zipfile
from contextlib import closing
from typing import get_args

import geopandas
import numpy as np
import pyarrow.parquet
import pyogrio
import pytest
import shapely

from harness.geometry import polygon
from harness.results import PLACES, made_up
from skewbox.service.core.errors import OptionError
from skewbox.service.datasets.dota import read_label_file
from skewbox.service.inference.options import FormatName
from skewbox.service.writers import FORMATS, check_format, format_of, write_result, write_results

TABLES = [name for name in FORMATS if name != "dota"]
RECORDING = ["geojson", "gpkg", "parquet"]
CASES = [(n, crs) for n in TABLES for crs in PLACES if n in RECORDING or crs != "EPSG:32631"]


@pytest.fixture
def read(tmp_path):
    """Through GDAL, or through GeoPandas for Parquet, which pyogrio's GDAL lacks."""

    def read(pieces, name):
        path = tmp_path / f"out{FORMATS[name].suffix}"
        path.write_bytes(b"".join(pieces))
        if name == "parquet":
            return geopandas.read_parquet(path)
        options = {"AUTODETECT_TYPE": "YES"} if name == "csv" else {}
        return pyogrio.read_dataframe(path, **options)

    return read


def job(answers, name, crs="EPSG:4326", **more):
    return write_results(answers, name, crs=crs, metadata={"job": "a"}, **more)


def distances(first, second):
    return shapely.hausdorff_distance(np.asarray(first), np.asarray(second))


@pytest.mark.parametrize(("name", "crs"), CASES)
def test_every_value_reads_back(name, crs, read):
    answer = made_up(4200, crs)
    found = answer.detections
    frame = read(write_result(answer, name), name)

    assert frame["class"].tolist() == ["ship", "plane"] * 2100
    assert "image" not in frame
    expected = {
        "score": (found.scores, 4),
        "x_px": (found.boxes[:, 0], 2),
        "y_px": (found.boxes[:, 1], 2),
        "length_px": (found.boxes[:, 2], 2),
        "width_px": (found.boxes[:, 3], 2),
        "angle_deg": (np.degrees(found.boxes[:, 4]), 2),
        "length_m": (found.columns["length_m"], 3),
        "width_m": (found.columns["width_m"], 3),
        "azimuth_deg": (found.columns["azimuth"], 2),
    }
    for column, (values, digits) in expected.items():
        written = frame[column].replace("", None).astype(float)
        np.testing.assert_array_equal(written, values.round(digits), column)
    shapes = frame.geometry
    assert set(shapes.geom_type) == {"Polygon"}
    assert shapes.exterior.is_ccw.all()
    tolerance = 1e-9 if crs == "EPSG:4326" else 1e-4
    assert distances(shapes, shapely.polygons(found.columns["outline"])).max() < tolerance
    if crs != "pixel" and name != "csv":
        assert frame.crs == crs


@pytest.mark.parametrize(("name", "crs"), CASES)
def test_an_empty_answer_or_job_opens(name, crs, read):
    for pieces in (write_result(made_up(0, crs), name), job([], name, crs)):
        frame = read(pieces, name)
        assert len(frame) == 0
        if crs != "pixel" and name != "csv":
            assert frame.crs == crs


def test_pixels_are_not_labelled_as_degrees(read, tmp_path):
    answer = made_up(3, "pixel")
    assert read(write_result(answer, "parquet"), "parquet").crs is None
    read(write_result(answer, "gpkg"), "gpkg")
    with closing(sqlite3.connect(tmp_path / "out.gpkg")) as database:
        query = "SELECT srs_id, geometry_type_name FROM gpkg_geometry_columns"
        assert database.execute(query).fetchall() == [(-1, "POLYGON")]
        query = "SELECT count(*) FROM detections WHERE length_m IS NULL"
        assert database.execute(query).fetchone() == (3,)


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("wrapped", [False, True])
def test_boxes_are_split_at_the_antimeridian(name, wrapped, read):
    answer = made_up(300, place=([1e-5, -1e-5], [179.995, -17]))
    outlines = answer.detections.columns["outline"]
    whole = shapely.polygons(outlines)
    crossing = (outlines[..., 0].min(axis=1) < 180) & (outlines[..., 0].max(axis=1) > 180)
    if wrapped:
        outlines[..., 0] = (outlines[..., 0] + 180) % 360 - 180
    shapes = np.asarray(read(write_result(answer, name), name).geometry)

    assert 0 < crossing.sum() < 300
    assert (shapely.get_num_geometries(shapes) == 1 + crossing).all()
    assert np.abs(shapely.get_coordinates(shapes)[:, 0]).max() == 180
    assert shapely.is_ccw(shapely.get_exterior_ring(shapely.get_parts(shapes))).all()
    np.testing.assert_allclose(shapely.area(shapes), shapely.area(whole), rtol=1e-4)


def test_geojson_has_its_documented_members():
    answer = made_up(4100, "EPSG:32631")
    answer.detections.boxes[0, 4] = np.pi / 2 - 1e-9
    answer.detections.columns["azimuth"][0] = 179.999
    collection = json.loads(b"".join(write_result(answer, "geojson")))
    assert list(collection) == ["type", "metadata", "crs", "features"]
    assert [feature["id"] for feature in collection["features"]] == list(range(4100))
    properties = collection["features"][0]["properties"]
    assert (properties["angle_deg"], properties["azimuth_deg"]) == (-90, 0)


def test_a_sequence_holds_the_same_features():
    answer = made_up(5)
    nothing, *records = b"".join(write_result(answer, "geojsonseq")).split(b"\x1e")
    collection = json.loads(b"".join(write_result(answer, "geojson")))
    assert nothing == b""
    assert all(record.index(b"\n") == len(record) - 1 for record in records)
    assert list(map(json.loads, records)) == collection["features"]


def test_metadata_is_where_the_formats_say(tmp_path):
    assert [name for name, known in FORMATS.items() if known.holds_metadata] == RECORDING
    files = {name: b"".join(write_result(made_up(1), name)) for name in RECORDING}
    (tmp_path / "a.gpkg").write_bytes(files["gpkg"])
    stored = [
        json.loads(files["geojson"])["metadata"],
        json.loads(pyogrio.read_info(tmp_path / "a.gpkg")["layer_metadata"]["skewbox"]),
        json.loads(pyarrow.parquet.read_schema(io.BytesIO(files["parquet"])).metadata[b"skewbox"]),
    ]
    assert [metadata["warnings"] for metadata in stored] == [["Positions are approximate."]] * 3


@pytest.mark.parametrize("name", TABLES)
def test_a_job_names_each_image_and_never_mixes_pixels_with_degrees(name, read):
    located, unlocated = made_up(3), made_up(2, "pixel")
    answers = [("none.tif", made_up(0)), ("a.tif", located), ("b.png", unlocated)]
    frame = read(job(answers, name, None), name)
    assert frame["image"].tolist() == ["a.tif"] * 3 + ["b.png"] * 2
    assert frame.geometry.isna().tolist() == [False] * 3 + [True] * 2
    assert frame["x_px"].notna().all()
    if name.startswith("geojson"):
        assert b'"id":4,' in b"".join(job(answers, name))
    else:
        assert frame["id"].tolist() == list(range(5))

    in_pixels = read(job(answers, name, "pixel"), name).geometry
    boxes = [*located.detections.boxes, *unlocated.detections.boxes]
    assert distances(in_pixels, list(map(polygon, boxes))).max() < 1e-4


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("crs", [None, "EPSG:4326"])
def test_a_job_holds_one_answer_at_a_time(name, crs):
    earlier = []

    def load(index):
        assert all(answer() is None for answer in earlier)
        answer = made_up(3)
        earlier.append(weakref.ref(answer))
        return f"{index}.tif", answer

    pieces = job(map(load, range(4)), name, crs)
    assert len(earlier) == (crs is None)
    assert b"".join(pieces)
    assert len(earlier) == 4


@pytest.mark.parametrize("name", FORMATS)
def test_temporary_files_go_after_an_error_or_a_reader_that_leaves(name, tmp_path):
    def failing():
        yield "a.tif", made_up(3)
        raise OSError("the disk has gone")

    with pytest.raises(OSError, match="the disk has gone"):
        b"".join(job(failing(), name, scratch=tmp_path))
    with closing(job([("a.tif", made_up(3))], name, scratch=tmp_path)) as pieces:
        next(pieces)
        assert any(tmp_path.iterdir()) == (name in ("gpkg", "parquet", "dota"))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", TABLES)
def test_names_stay_text(name, read):
    names = ('a "b", c', "100%b %s", "null", "två\nrader\\", "船'); DROP TABLE x")
    answer = made_up(5, classes=names)
    frame = read(job([(image, answer) for image in (*names, "bad\udcff.tif")], name), name)
    assert tuple(frame["class"][:5]) == names
    assert tuple(frame["image"][::5]) == (*names, "bad?.tif")


@pytest.mark.parametrize(
    ("text", "written"),
    [
        *[(text, f"'{text}") for text in ("=1+1", "+1", "-1", "@SUM(A1)", " =1", "＝1")],
        ("\t=1", "'\t'=1"),
        ("a;=1+1;", "a;'=1+1;"),
        ("small-vehicle", "small-vehicle"),
    ],
)
def test_a_spreadsheet_finds_no_formula(text, written):
    file = b"".join(job([(text, made_up(1, classes=(text,)))], "csv")).decode()
    (row,) = csv.DictReader(io.StringIO(file, newline=""))
    assert row["class"] == row["image"] == written


@pytest.mark.parametrize("count", [0, 4200])
def test_dota_labels_of_a_located_image_read_back_in_pixels(count, tmp_path):
    answer = made_up(count, "EPSG:32631", classes=("oil tank", "ship"))
    (tmp_path / "a.txt").write_bytes(b"".join(write_result(answer, "dota")))
    labels = read_label_file(tmp_path / "a.txt")
    assert labels.names == ["oil-tank", "ship"] * (count // 2)
    assert not labels.difficult.any()
    np.testing.assert_allclose(labels.boxes, answer.detections.boxes, atol=0.03)


def test_dota_for_a_job_is_an_archive_of_labels_and_scored_results():
    answer = made_up(3, classes=("oil tank", "ship", "../x", "unseen"))
    images = ["one/a b%.tif", "two/A b%.png", "a-b%-2.tif", "..\\..\\c.tif", ""]
    answers = [*((image, answer) for image in images), ("sea.tif", made_up(0, classes=("ship",)))]
    archive = zipfile.ZipFile(io.BytesIO(b"".join(job(answers, "dota"))))

    stems = ["a-b%", "A-b%-2", "a-b%-2-2", "c", "unnamed"]
    assert archive.namelist() == [
        *(f"labelTxt/{stem}.txt" for stem in (*stems, "sea")),
        *(f"Task1/Task1_{name}.txt" for name in ("oil-tank", "ship", "x", "unseen")),
        "images.json",
    ]
    assert json.loads(archive.read("images.json"))["A-b%-2"] == images[1]
    labels = b"".join(write_result(answer, "dota"))
    assert archive.read("labelTxt/c.txt") == labels
    score = f"{answer.detections.scores[1]:.4f}".rstrip("0")
    points = labels.decode().splitlines()[1].split()[:8]
    lines = archive.read("Task1/Task1_ship.txt").decode().splitlines()
    assert [line.split() for line in lines] == [[stem, score, *points] for stem in stems]


def test_a_system_that_a_format_cannot_record_is_refused():
    refused = set()
    for name in FORMATS:
        for crs in (None, *PLACES):
            try:
                check_format(name, crs)
            except OptionError as error:
                assert f"{name} cannot record {crs}" in str(error)
                refused.add((name, crs))
    projected = {(name, "EPSG:32631") for name in ("geojsonseq", "csv", "dota")}
    assert refused == {*projected, ("dota", "EPSG:4326")}
    with pytest.raises(OptionError, match="csv cannot record"):
        write_result(made_up(1, "EPSG:32631"), "csv")
    with pytest.raises(OptionError, match="is not one of"):
        check_format("table", None)


def test_suffixes_name_formats():
    assert tuple(FORMATS) == get_args(FormatName)
    assert [format_of(f"a.b{known.suffix}") for known in FORMATS.values()] == list(FORMATS)
    assert [format_of(name) for name in ("A.JSON", "a.shp", "csv")] == ["geojson", None, None]


def test_importing_is_light():
    program = """
import sys, skewbox.service.writers
assert not {"numpy", "pyarrow", "pyogrio", "rasterio"} & set(sys.modules)
from skewbox.service.writers import dota, text
assert not {"pyarrow", "pyogrio", "skewbox.service.inference.pipeline"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
