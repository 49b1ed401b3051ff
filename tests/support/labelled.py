"""Writes labelled data sets as the tools that make them do. Shapes are shapely's, in pixels."""

import json

import numpy as np
import pyproj
import shapely
from affine import Affine
from PIL import Image

from harness.geometry import polygon
from harness.painted import paint, write_raster
from skewbox.model.data.options import DatasetOptions
from skewbox.service.datasets.dataset import Dataset

UTM = "EPSG:32631"


def utm(left=0, top=0):
    """Half a metre a pixel, with the corner at that pixel of one large grid."""
    return Affine(0.5, 0, 500_000, 0, -0.5, 5_700_000) @ Affine.translation(left, top)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8")
    return path


def picture(path, width=200, height=100, ships=()):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(paint(width, height, ships)).save(path)
    return path


def geotiff(path, width=200, height=100, ships=(), crs=UTM, transform=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_raster(path, paint(width, height, ships), crs=crs, transform=transform or utm())


def ring(box):
    return np.array(polygon(box).exterior.coords[:4])


def dota_lines(boxes, name="ship"):
    return "".join(f"{' '.join(map(str, ring(box).ravel()))} {name} 0\n" for box in boxes)


def on_map(shape, transform=None, crs=UTM, target="EPSG:4326"):
    project = pyproj.Transformer.from_crs(crs, target, always_xy=True).transform
    return shapely.transform(
        shape, lambda x, y: project(*((transform or utm()) @ (x, y))), interleaved=False
    )


def geojson(path, shapes, properties=None, crs=None):
    """`properties` is one dictionary for all of the shapes, or one for each."""
    each = properties if isinstance(properties, list) else [properties] * len(shapes)
    features = [
        {"type": "Feature", "properties": own, "geometry": shape and shape.__geo_interface__}
        for shape, own in zip(shapes, each, strict=True)
    ]
    legacy = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    return write(path, {"type": "FeatureCollection", **legacy, "features": features})


def read(path, split="", **reading):
    return Dataset(path, DatasetOptions(**reading)).read(split)
