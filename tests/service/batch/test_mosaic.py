"""Files cut from one painted scene must give the objects of the whole."""

import numpy as np
import pytest
import shapely
from rasterio import Affine

from harness.painted import paint, write_raster
from skewbox.service.batch.mosaic import plan_mosaic
from skewbox.service.geo.geometry import overlapping, unwrap_rings
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.pipeline import detect
from skewbox.service.io.sources import Source
from skewbox.service.jobs.database import pack, unpack

PLACES = {
    "utm": ("EPSG:32631", Affine(0.5, 0, 500_000, 0, -0.5, 5_700_000)),
    "turned": ("EPSG:32631", Affine(0.4, 0.3, 500_000, 0.3, -0.4, 7_700_000)),
    "antimeridian": ("EPSG:32660", Affine(0.5, 0, 833_778, 0, -0.5, 1000)),
}
SHIPS = [
    *[(400, 60, 120, 20, 0.1), (420, 160, 200, 24, -0.5), (100, 405, 90, 18, 1.2)],
    # On the corner of four files, and side by side across a seam.
    *[(400, 400, 110, 50, 0.3), (400, 600, 60, 12, 0), (400, 618, 60, 12, 0)],
    # Near a seam but apart, and far from any.
    *[(360, 700, 50, 14, 0), (440, 700, 50, 14, 0), (700, 700, 50, 14, 1)],
]


def pieces_of(folder, batcher, pixels, windows, place, **options):
    crs, transform = PLACES[place]
    for left, top, right, bottom in windows:
        path = write_raster(
            folder / f"{left}-{top}-{right}.tif",
            pixels[top:bottom, left:right],
            crs=crs,
            transform=transform @ Affine.translation(left, top),
        )
        yield detect(Source(path, path.name), batcher, DetectOptions(**options), mosaic=True)


def quarters(overlap):
    spans = (0, 400 + overlap // 2), (400 - overlap // 2, 800)
    return [(left, top, right, bottom) for left, right in spans for top, bottom in spans]


@pytest.mark.parametrize("overlap", [0, 20, 300])
@pytest.mark.parametrize(
    ("place", "crs"), [("utm", "EPSG:32631"), ("turned", None), ("antimeridian", None)]
)
def test_each_object_is_whole_and_counted_once(tmp_path, painted, overlap, place, crs):
    pixels = paint(800, 800, SHIPS)
    whole, *parts = pieces_of(
        tmp_path, painted, pixels, [(0, 0, 800, 800), *quarters(overlap)], place, crs=crs
    )
    footprints = {index: part.footprint for index, part in enumerate(parts)}
    assert overlapping(footprints) == ([0, 1, 2, 3] if overlap else [])
    pieces = [unpack(pack(part)) for part in parts]
    for index, edit in plan_mosaic(footprints, pieces.__getitem__).items():
        pieces[index] = edit.apply(pieces[index])

    assert sum(piece.metadata.counts.get("ship", 0) for piece in pieces) == len(SHIPS)
    truth = whole.detections.columns
    outlines = np.concatenate(
        [truth["outline"], *(p.detections.columns["outline"] for p in pieces)]
    )
    expected, found = np.split(
        shapely.polygons(outlines if crs else unwrap_rings(outlines, 180)), 2
    )
    ious = shapely.area(shapely.intersection(expected[:, None], found)) / shapely.area(
        shapely.union(expected[:, None], found)
    )
    # A box round an oblique quarter is loose, and so then is one round all four.
    on_the_corner, *others = np.sort(ious.max(axis=1))
    assert on_the_corner > 0.5
    assert min(others) > 0.95
    lengths = np.concatenate([piece.detections.columns["length_m"] for piece in pieces])
    assert lengths[ious.argmax(axis=1)] == pytest.approx(truth["length_m"], rel=0.15)


def test_a_stored_answer_of_the_first_format_still_opens():
    head = (
        b'{"version": 1, "columns": 18, "classes": ["ship", "plane"], "metadata": {"crs": "pixel", '
        b'"model": "m", "backend": "b", "precision": "fp32", "width": 9, "height": 9, '
        b'"bands": [1], "rescale": null, "scale": 1, "gsd_m": null, "min_score": 0.5, "tiles": 1, '
        b'"counts": {"plane": 1}, "seconds": 1, "warnings": []}}\n'
    )
    row = np.array([4, 4, 6, 2, 0, 0.9, 1, 1, 3, 7, 3, 7, 5, 1, 5, 3, 1, 90], "<f8")
    found = unpack(head + row.tobytes()).detections
    assert found.labels.tolist() == [1]
    assert {name: values.tolist() for name, values in found.columns.items()} == {
        "outline": [[[1, 3], [7, 3], [7, 5], [1, 5]]],
        "length_m": [3],
        "width_m": [1],
        "azimuth": [90],
    }
