"""Checks an answer's geometry, metres and azimuths against pyproj."""

import numpy as np
import pyproj
import shapely
from affine import Affine

from harness.geometry import feature_boxes, polygon

GEOD = pyproj.Geod(ellps="WGS84")

# Each has pixels of about 0.3 m on the ground.
PLACES = {
    "utm": ("EPSG:32631", Affine(0.3, 0, 700_000, 0, -0.3, 5_750_000)),
    "web mercator at 60 north": ("EPSG:3857", Affine(0.6, 0, 1_190_000, 0, -0.6, 8_399_738)),
    "us feet": ("EPSG:2263", Affine(1, 0, 1_000_000, 0, -1, 200_000)),
    "rotated": ("EPSG:32755", Affine(0.3, 0, 320_000, 0, -0.3, 5_810_000) @ Affine.rotation(33)),
    "south up": ("EPSG:32631", Affine(0.3, 0, 400_000, 0, 0.3, 5_750_000)),
    "degrees": ("EPSG:4326", Affine(2.7e-6, 0, 103.8, 0, -2.7e-6, 1.26)),
    "northing first": ("EPSG:3035", Affine(0.3, 0, 5_100_000, 0, -0.3, 4_200_000)),
}


def assert_agrees_with_pyproj(answer, crs, transform):
    to_degrees = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform

    def on_earth(x, y):
        return to_degrees(*(transform @ (x, y)))

    assert answer["features"]
    for feature, box in zip(answer["features"], feature_boxes(answer), strict=True):
        (ring,) = feature["geometry"]["coordinates"]
        assert len(ring) == 5
        assert ring[0] == ring[-1]
        assert shapely.LinearRing(ring).is_ccw
        for corner in polygon(box).exterior.coords:
            assert min(GEOD.inv(*on_earth(*corner), *point)[2] for point in ring) < 0.01

        centre, heading = complex(*box[:2]), np.exp(1j * box[4])
        measured = []
        for reach in (heading * box[2] / 2, heading * 1j * box[3] / 2):
            start, end = centre - reach, centre + reach
            azimuth, _, metres = GEOD.inv(
                *on_earth(start.real, start.imag), *on_earth(end.real, end.imag)
            )
            measured.append((metres, azimuth))
        (length, azimuth), (width, _) = sorted(measured, reverse=True)
        properties = feature["properties"]
        assert abs(properties["length_m"] - length) < 0.005
        assert abs(properties["width_m"] - width) < 0.005
        assert 0 <= properties["azimuth_deg"] < 180
        assert abs((properties["azimuth_deg"] - azimuth + 90) % 180 - 90) < 0.02
