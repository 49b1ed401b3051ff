"""Labels drawn in a GIS, the pixels that training reads for them, and splits by ground."""

from dataclasses import replace

import numpy as np
import pyogrio
import pytest
import shapely
from affine import Affine
from rasterio.control import GroundControlPoint

from harness.geometry import matched_share, polygon
from harness.ground import PLACES
from harness.painted import PaintRuntime, paint, write_raster
from skewbox.model.data.options import DatasetOptions
from skewbox.model.errors import DataError
from skewbox.service.datasets import images
from skewbox.service.datasets.dataset import Dataset
from skewbox.service.datasets.images import PixelStore, served_size, training_images
from skewbox.service.datasets.splits import hold_out, shared_ground
from skewbox.service.workflows.cards import ModelOptions, new_card
from skewbox.service.workflows.evaluate import predict, score
from support.labelled import UTM, dota_lines, geojson, geotiff, on_map, picture, read, utm, write

SHIPS = [(60, 50, 50, 14, 0.5), (150, 40, 40, 12, -1.1)]
SHAPES = [on_map(polygon(box)) for box in SHIPS]
SHIP = {"class": "ship"}
ACROSS_THE_DATE_LINE = "EPSG:32660", Affine(0.5, 0, 833_930, 0, -0.5, 100_000)
SQUASHED = "EPSG:4326", Affine(6e-6, 0, 10, 0, -6e-6, 60)


def fleet(width, height):
    return [(x, y, 40, 12, x + y) for x in range(40, width, 80) for y in range(40, height, 80)]


def geopackage(path, layer, shapes, crs, **columns):
    values = [np.array(column, dtype=object) for column in columns.values()]
    geometry = shapely.to_wkb(shapes)
    pyogrio.raw.write(
        path, geometry, values, list(columns), layer=layer, crs=crs, geometry_type="Unknown"
    )


def parts_of(sample, card, store):
    return list(training_images(sample, served_size(sample, card), card.classes, store))


def boxes_seen(item):
    tile = np.zeros((1024, 1024, 3), np.uint8)
    width, height = item.image.width, item.image.height
    tile[:height, :width] = item.image.read(0, 0, width, height)
    return PaintRuntime().detect(tile[None])[0].detections.boxes


def scores_of(split):
    runtime = PaintRuntime()
    return score(runtime, split, predict(runtime, split, lambda done, total: None))


@pytest.mark.parametrize("place", [*PLACES.values(), ACROSS_THE_DATE_LINE])
@pytest.mark.parametrize("saved_as", ["rfc 7946", "legacy crs", "geopackage"])
def test_polygons_land_on_their_pixels_from_any_system(place, saved_as, tmp_path):
    crs, transform = place
    geotiff(tmp_path / "a.tif", crs=crs, transform=transform)
    target = {"rfc 7946": "EPSG:4326", "legacy crs": "EPSG:3857", "geopackage": crs}[saved_as]
    outlines = [polygon(SHIPS[0]), shapely.segmentize(polygon(SHIPS[1]), 3)]
    shapes = [on_map(outline, transform, crs, target) for outline in outlines]
    if saved_as == "geopackage":
        multiple = [shapely.force_3d(shapely.MultiPolygon([shape])) for shape in shapes]
        geopackage(tmp_path / "all.gpkg", "drawn", multiple, target, Class=["ship", "ship "])
    else:
        legacy = "urn:ogc:def:crs:EPSG::3857" if saved_as == "legacy crs" else None
        geojson(tmp_path / "a.geojson", shapes, SHIP, legacy)
    (sample,) = read(tmp_path)
    assert sample.labels.clear_names == ["ship", "ship"]
    assert matched_share(SHIPS, sample.labels.boxes, 0.98) == 1


def test_an_image_that_is_located_by_control_points(tmp_path):
    corners = [(0, 0), (200, 0), (0, 100), (200, 100)]
    points = [GroundControlPoint(y, x, *(utm() @ (x, y))) for x, y in corners]
    write_raster(tmp_path / "a.tif", paint(200, 100), crs=UTM, gcps=points)
    geojson(tmp_path / "a.geojson", SHAPES, SHIP)
    assert matched_share(SHIPS, read(tmp_path).samples[0].labels.boxes, 0.999) == 1


def test_one_file_for_all_images(tmp_path):
    for name, left in (("a", 0), ("b", 200), ("c", 400)):
        geotiff(tmp_path / "scenes" / f"{name}.tif", transform=utm(left))
    boxes = [SHIPS[0], (208, 50, 40, 10, 0), (9000, 50, 40, 10, 0), SHIPS[0]]
    shapes = [*(on_map(polygon(box)) for box in boxes), on_map(shapely.Point(9, 9)), None]
    path = geojson(tmp_path / "all.geojson", shapes, SHIP)
    dataset = Dataset(path, DatasetOptions())
    split = dataset.read("")
    # The ship on the seam is mostly in the second image.
    assert [s.labels.difficult.tolist() for s in split] == [[False, True], [False], []]
    assert {place[-1]: why for place, why in dataset.layout.dropped + split.dropped} == {
        "3": "that lie on no image",
        "4": "that repeat another",
        "5": "with no polygon",
        "6": "with no polygon",
    }


@pytest.mark.parametrize(
    ("name", "properties", "options", "expected"),
    [
        ("a", [{"Label": "ship", "name": "Ada"}, {"Label": "tug"}], {}, ["ship", "tug"]),
        ("a", [{"class": 1}, {"class": 2.0}], {}, ["1", "2"]),
        ("a", {"art": "ship", "id": 4}, {}, ["ship", "ship"]),
        ("a", [{"code": 3}, {"code": 4}], {"class_field": "Code"}, ["3", "4"]),
        ("a", [{"name": "Ada"}, {"name": "Bo"}], {"class_name": "ship"}, ["ship", "ship"]),
        ("a_labels", {"id": None}, {}, ["object", "object"]),
        ("tile_7", None, {}, ["object", "object"]),
        ("kayaks", {"fid": 1}, {}, ["kayaks", "kayaks"]),
    ],
)
def test_where_the_class_comes_from(name, properties, options, expected, tmp_path):
    geotiff(tmp_path / "a.tif")
    geojson(tmp_path / f"{name}.geojson", SHAPES, properties)
    assert read(tmp_path, **options).samples[0].labels.names == expected


@pytest.mark.parametrize(
    ("shapes", "properties", "cause"),
    [
        (SHAPES, [{"name": "Ada"}, {"name": "Bo"}], "--class-field"),
        (SHAPES, [SHIP, {"class": None}], "feature 2 has no class"),
        (SHAPES, SHIP | {"difficult": "very"}, "feature 1: .*difficult"),
        ([on_map(polygon(SHIPS[0]), target=UTM)], SHIP, "do not fit its coordinate system"),
        ([shapely.transform(SHAPES[0], lambda points: points[:, ::-1])], SHIP, "no label of"),
    ],
)
def test_layers_that_could_be_misread_are_refused_by_name(shapes, properties, cause, tmp_path):
    geotiff(tmp_path / "a.tif")
    geojson(tmp_path / "a.geojson", shapes, properties)
    with pytest.raises(DataError, match=cause):
        read(tmp_path)


@pytest.mark.parametrize(
    ("add", "cause"),
    [
        (lambda root: geotiff(root / "b.tif"), r"b\.tif has no labels: add b\.geojson"),
        (lambda root: picture(root / "b.png"), r"b\.png has no location"),
        (lambda root: write(root / "b.gpkg", "text"), r"b\.gpkg is damaged"),
    ],
)
def test_a_stray_file_is_named(add, cause, tmp_path):
    geotiff(tmp_path / "a.tif")
    geojson(tmp_path / "a.geojson", SHAPES, SHIP)
    add(tmp_path)
    with pytest.raises(DataError, match=cause):
        read(tmp_path)


@pytest.mark.parametrize("marked_by", ["class", "layer", "dota"])
def test_what_was_not_labelled_is_neither_taught_nor_scored(marked_by, tmp_path):
    ships, area = fleet(800, 400), shapely.Polygon([(80, 0), (480, 0), (400, 320), (80, 320)])
    geotiff(tmp_path / "a.tif", 800, 400, ships)
    drawn = [box for box in ships if polygon(box).intersects(area)]
    shapes = [on_map(polygon(box)) for box in drawn]
    if marked_by == "dota":
        write(tmp_path / "a.txt", dota_lines(drawn) + "80 0 480 0 400 320 80 320 labelled-area")
    elif marked_by == "class":
        classes = [{"class": "Labelled area"}, *[SHIP] * len(drawn)]
        geojson(tmp_path / "a.geojson", [on_map(area), *shapes], classes)
    else:
        geotiff(tmp_path / "untouched.tif", ships=SHIPS, transform=utm(5000))
        geopackage(tmp_path / "work.gpkg", "ship", shapes, "EPSG:4326")
        geopackage(tmp_path / "work.gpkg", "labelled_area", [on_map(area)], "EPSG:4326")
    split = read(tmp_path)
    (item,) = parts_of(*split, PaintRuntime().card, PixelStore(tmp_path / "store"))
    assert (item.image.width, item.image.height) == (400, 320)
    seen, clear = boxes_seen(item), item.objects.boxes[~item.objects.difficult]
    assert matched_share(seen, item.objects.boxes, 1e-3) == matched_share(clear, seen, 0.6) == 1
    assert not item.image.read(380, 200, 20, 120).any()
    (ranking,) = scores_of(split).rankings.values()
    assert ranking.judge()[1].tolist() == [True] * len(clear)
    assert len(clear) == sum((polygon(box) & area).area > 0.7 * 480 for box in ships)


@pytest.mark.parametrize(
    ("place", "gsd_range", "scale"),
    [
        ((UTM, utm()), None, (1, 1)),
        ((UTM, utm()), (0.1, 0.25), (2, 2)),
        (SQUASHED, None, (0.707, 1.414)),
    ],
)
def test_training_sees_the_ground_as_serving_does(place, gsd_range, scale, tmp_path):
    # These are rectangles on the ground, so in squashed pixels they are not.
    ships, (crs, transform) = fleet(240, 240), place
    stretch = np.divide(scale, np.sqrt(np.prod(scale)))
    width, height = np.round(240 / stretch).astype(int)
    rows, columns = (((np.arange(n) + 0.5) * 240 / n).astype(int) for n in (height, width))
    pixels = paint(240, 240, ships)[rows][:, columns].astype(np.uint16) * 16
    write_raster(tmp_path / "a.tif", pixels, crs=crs, transform=transform)
    shapes = [on_map(polygon(box), transform @ Affine.scale(*1 / stretch), crs) for box in ships]
    geojson(tmp_path / "a.geojson", [shapely.segmentize(shape, 2e-5) for shape in shapes], SHIP)
    split = read(tmp_path)
    card = new_card("m", [split], ModelOptions(gsd_range=gsd_range))
    gsd = 0.473 if place is SQUASHED else 0.5
    assert card.gsd_range_m == (gsd_range or (gsd, gsd))
    assert card.class_lengths_m == {"ship": pytest.approx(40 * gsd, abs=0.1)}
    (item,) = parts_of(*split, card, PixelStore(tmp_path / "store"))
    size = item.image.width, item.image.height
    assert size == pytest.approx(np.multiply((width, height), scale), abs=1)
    assert matched_share(item.objects.boxes, boxes_seen(item), 0.8) == 1
    assert scores_of(split).rankings["ship"].average_precision(0.75) == 1


def test_a_large_png_is_decoded_once_even_when_memory_is_full(tmp_path, monkeypatch):
    picture(tmp_path / "a.png", 1100, 1000, SHIPS)
    write(tmp_path / "a.txt", dota_lines(SHIPS))
    (item,) = parts_of(*read(tmp_path), PaintRuntime().card, PixelStore(tmp_path / ".store", 0))
    opened, open_scene = [], images.open_scene
    monkeypatch.setattr(images, "open_scene", lambda s: opened.append(s) or open_scene(s))
    expected = paint(1100, 1000, SHIPS)
    for left, top in [(0, 0), (700, 400), (30, 600)]:
        window = item.image.read(left, top, 400, 400)
        assert np.array_equal(window, expected[top : top + 400, left : left + 400])
    assert len(opened) == 1


def ground_of(split, corners):
    return shapely.union_all(
        [shapely.affinity.translate(sample.area, *corners[sample.path.stem]) for sample in split]
    )


@pytest.mark.parametrize(
    ("corners", "side", "is_cut"),
    [
        ([(400 * (i // 2) + 80 * (i % 2), 0) for i in range(24)], 160, False),
        ([(160 * (i // 4), 160 * (i % 4)) for i in range(16)], 160, False),
        ([(80 * (i // 5), 80 * (i % 5)) for i in range(25)], 160, True),
        ([(0, 0)], 800, True),
    ],
    ids=["overlapping pairs", "tiles that touch", "a mosaic with overlap", "one scene"],
)
def test_no_ground_is_on_both_sides_of_a_split(corners, side, is_cut, tmp_path):
    corners = {str(number): corner for number, corner in enumerate(corners)}
    ships = set()
    for name, (left, top) in corners.items():
        geotiff(tmp_path / f"{name}.tif", side, side, transform=utm(left, top))
        ships |= {(x + left, y + top, 40, 12, 0.3) for x, y, *_ in fleet(side, side)}
    geojson(tmp_path / "all.geojson", [on_map(polygon(box)) for box in ships], SHIP)
    data, held = read(tmp_path), []
    for seed in (0, 0, 1, 2):
        training, validation = hold_out(data, 0.2, seed)
        first, second = ground_of(training, corners), ground_of(validation, corners)
        assert (first & second).area < 1
        assert (first | second).area == pytest.approx(ground_of(data, corners).area, abs=1)
        assert 0.08 < validation.counts().total() / data.counts().total() < 0.35
        assert any(sample.labels.area for sample in validation) == is_cut
        assert bool(shared_ground(training, validation)) == is_cut
        held.append(second.wkt)
    assert held[0] == held[1]
    assert len(set(held)) > 1


def test_splits_of_images_with_no_location(tmp_path):
    ships = fleet(400, 240)
    for name in [f"P{scene}__1024__{left}___0" for scene in range(6) for left in (0, 824)]:
        picture(tmp_path / f"{name}.png", 400, 240)
        write(
            tmp_path / f"{name}.txt",
            dota_lines(ships) + dota_lines(SHIPS[:1], name[:2] * (name < "P1") or "ship"),
        )
    data = read(tmp_path)
    for seed in range(8):
        training, validation = hold_out(data, 0.15, seed)
        # Both tiles of one scene, and never the only scene that has the class P0.
        assert len(validation.samples) == 2
        assert not {s.path.name[:2] for s in validation} & {s.path.name[:2] for s in training}
        assert "P0" in training.counts()
    training, validation = hold_out(replace(data, samples=data.samples[-1:]), 0.2, 0)
    assert (training.samples[0].area & validation.samples[0].area).area == 0
    assert training.counts().total() > validation.counts().total() > 0
    assert hold_out(data, 0, 0) == (data, None)
