"""An image's location from the files beside it. GDAL alone reads some, for some formats."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
from pyproj.exceptions import ProjError
from rasterio import Affine
from rasterio.crs import CRS
from rasterio.io import DatasetReader, DatasetWriter

from skewbox.service.core.addresses import Address
from skewbox.service.core.errors import UnusableImageError
from skewbox.service.io.files import AUX, PRJ, RPB, RPC_TEXT, WORLD, Files, split_sidecar
from skewbox.service.io.gdal import GDAL_ERRORS
from skewbox.service.io.sandbox import Sandbox, clean_aux


def georeferencing_from_sidecars(
    dataset: DatasetReader, image: Address, files: Files, sandbox: Sandbox
) -> dict[str, Any]:
    """Reads those of `crs`, `transform`, `gcps` and `rpcs` that only the sidecars give.

    An uploaded sidecar was sent on purpose, so it is refused if it contradicts the image.
    """
    strict, found = files.source.kind == "upload", {}
    crs, transform = dataset.crs, dataset.transform
    # GDAL's own reading of a world file stops at a space inside a number.
    if files.source.kind == "operator" and isinstance(image, Path):
        kinds = (split_sidecar(name) for name in dataset.files)
        transform = Affine.identity() if any(k and k[1] == WORLD for k in kinds) else transform
    located = (
        (crs and not transform.is_identity) or _rpcs(dataset, files.source.name) or dataset.gcps[1]
    )
    if located and not strict:
        return {}
    sidecars = files.sidecars(image)
    for kind in (AUX, RPB, RPC_TEXT, WORLD, PRJ):
        # GDAL has already read a local .aux.xml.
        if kind not in sidecars or (kind == AUX and isinstance(image, Path)):
            continue
        address, name = sidecars[kind]
        text = files.text(address, name)
        disagrees = UnusableImageError(
            f"{name} disagrees with the location in {files.source.name}; send only one of them"
        )
        if kind == WORLD:
            world = _parse_world(text, name)
            if transform.is_identity:
                found["transform"] = transform = world
            elif strict and not _same_grid(transform, world, dataset.shape):
                raise disagrees
        elif kind == PRJ:
            points = found.get("gcps", dataset.gcps)[0]
            if transform.is_identity and not points:
                if strict and not (located or found):
                    raise UnusableImageError(f"{name} needs a world file too; send both")
            elif transform.is_identity:
                found["gcps"] = points, dataset.gcps[1] or _parse_prj(text, name)
            elif not crs:
                found["crs"] = _parse_prj(text, name)
            elif strict and not _agree(crs, _parse_prj(text, name), transform):
                raise disagrees
        else:
            found |= _read_with_gdal(kind, text, name, sandbox)
            crs, transform = found.get("crs", crs), found.get("transform", transform)
    return found


def _parse_world(text: bytes, name: str) -> Affine:
    numbers = text.decode(errors="replace")
    if len(numbers.strip().splitlines()) >= 6:
        # Some locales write 500 000,13.
        numbers = re.sub(r"(?<=\d)[ \xa0\u202f'](?=\d{3}\b)", "", numbers)
    try:
        a, d, b, e, c, f = map(float, numbers.replace(",", ".").split()[:6])
    except ValueError:
        a = b = c = d = e = f = math.nan
    if not (math.isfinite(a + b + c + d + e + f) and a * e != b * d):
        raise UnusableImageError(f"{name} is not a world file: it needs six numbers, one a line")
    # A world file gives the centre of the first pixel.
    return Affine(a, b, c - (a + b) / 2, d, e, f - (d + e) / 2)


def _parse_prj(text: bytes, name: str) -> CRS:
    try:
        return CRS.from_wkt(text.decode(errors="replace").strip())
    except GDAL_ERRORS:
        raise UnusableImageError(f"{name} does not hold a coordinate system as WKT") from None


def _pixel_side(transform: Affine) -> float:
    return math.sqrt(abs(transform.determinant))


def _same_grid(first: Affine, second: Affine, shape: tuple[int, int]) -> bool:
    """Whether no corner of the image moves by a pixel."""
    height, width = shape
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    moves = np.subtract(first[:6], second[:6]).reshape(2, 3) @ corners
    return bool(np.abs(moves).max() < _pixel_side(first))


def _agree(first: CRS, second: CRS, transform: Affine) -> bool:
    """Compares two systems by their effect, since ESRI spells the same one differently."""
    try:
        between = pyproj.Transformer.from_crs(first.to_wkt(), second.to_wkt(), always_xy=True)
    except ProjError:
        return first == second
    origin = transform.c, transform.f
    return math.dist(origin, between.transform(*origin)) < 10 * _pixel_side(transform)


def _rpcs(dataset: DatasetReader, name: str) -> Any:
    try:
        return dataset.rpcs
    except (KeyError, IndexError, ValueError):
        raise _partial_rpcs(name) from None


def _partial_rpcs(name: str) -> UnusableImageError:
    return UnusableImageError(f"{name} does not hold a full set of RPCs")


def _read_with_gdal(kind: str, text: bytes, name: str, sandbox: Sandbox) -> dict[str, Any]:
    """Lays the sidecar beside a one-pixel TIFF, the format for which GDAL reads them all."""
    path = sandbox.new_folder() / "pixel"
    DatasetWriter(path, "w", driver="GTiff", width=1, height=1, count=1, dtype="uint8").close()
    Path(f"{path}{kind}").write_bytes(clean_aux(text, name) if kind == AUX else text)
    with DatasetReader(path, driver=["GTiff"]) as pixel:
        found = {
            "crs": pixel.crs,
            "transform": None if pixel.transform.is_identity else pixel.transform,
            "gcps": pixel.gcps if pixel.gcps[0] else None,
            "rpcs": _rpcs(pixel, name),
        }
    if kind != AUX and not found["rpcs"]:
        raise _partial_rpcs(name)
    return {key: value for key, value in found.items() if value}
