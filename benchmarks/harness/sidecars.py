"""A small picture, and the files that users keep beside one."""

import numpy as np
import rasterio
from rasterio.crs import CRS
from rasterio.rpc import RPC

from harness.painted import write_raster
from skewbox.service.io.dataset import open_dataset
from skewbox.service.io.gdal import GDAL_ERRORS

PIXELS = np.random.default_rng(0).integers(0, 200, (120, 160, 3), np.uint8)
UTM = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.5, 0.1, 500_000, 0.1, -0.5, 5_760_000)}


def read_all(source, **options):
    with open_dataset(source) as dataset:
        try:
            return np.moveaxis(dataset.read(**options), 0, 2)
        except GDAL_ERRORS as error:
            raise source.damaged(error) from None


def mosaic(*members):
    """A VRT of pictures the size of PIXELS, side by side."""
    height, width, _ = PIXELS.shape
    size = f'yOff="0" xSize="{width}" ySize="{height}"'
    bands = "".join(
        f'<VRTRasterBand dataType="Byte" band="{band}">'
        + "".join(
            f'<SimpleSource><SourceFilename relativeToVRT="1">{member}</SourceFilename>'
            f'<SourceBand>{band}</SourceBand><SrcRect xOff="0" {size}/>'
            f'<DstRect xOff="{index * width}" {size}/></SimpleSource>'
            for index, member in enumerate(members)
        )
        + "</VRTRasterBand>"
        for band in (1, 2, 3)
    )
    extent = f'rasterXSize="{width * len(members)}" rasterYSize="{height}"'
    return f"<VRTDataset {extent}>{bands}</VRTDataset>"


def write_sidecars(image, kind):
    """Has GDAL write a `world` file and .prj, an `aux` file or an `rpb` file. Returns the paths."""
    folder = image.parent / f"written-{kind}"
    folder.mkdir()
    if kind == "rpb":
        one, rest = [1.0] + [0.0] * 19, [0.0] * 17
        latitude, longitude, extent = (52, 0.001), (4, 0.0016), (200, 200)
        line, sample = (one, [0, 0, -1, *rest], *extent), (one, [0, 1, 0, *rest], *extent)
        rpcs = RPC(0, 500, *latitude, *line, *longitude, *sample)
        write_raster(folder / "a.tif", PIXELS, rpcs=rpcs, profile="BASELINE", rpb="YES")
        return [(folder / "a.RPB").rename(image.with_suffix(".RPB"))]
    if kind == "aux":
        write_raster(folder / "a.png", PIXELS, driver="PNG", **UTM)
        return [(folder / "a.png.aux.xml").rename(f"{image}.aux.xml")]
    write_raster(folder / "a.png", PIXELS, driver="PNG", worldfile="YES", **UTM)
    suffix = {".png": ".pgw", ".jpg": ".jgw", ".tif": ".tfw", ".TIF": ".TFW"}[image.suffix]
    image.with_suffix(".prj").write_text(CRS.from_string(UTM["crs"]).to_wkt(version="WKT1_ESRI"))
    return [(folder / "a.wld").rename(image.with_suffix(suffix)), image.with_suffix(".prj")]
