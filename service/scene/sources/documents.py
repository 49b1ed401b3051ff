"""VRT and .aux.xml files, which can make GDAL open anything. GDAL gets only a cleaned copy."""

import re
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from skewbox.service.scene.errors import UnusableImageError
from skewbox.service.scene.sources.source import Address, is_url, printable, shown

_WINDOW = "xOff yOff xSize ySize"
# What a plain mosaic is made of: each element, and its attributes. GDAL takes one for the other.
_MOSAIC = {
    "VRTDataset": "rasterXSize rasterYSize",
    "VRTRasterBand": "dataType band blockXSize blockYSize",
    "SimpleSource": "resampling name",
    "ComplexSource": "resampling name",
    "AveragedSource": "resampling",
    "SourceFilename": "relativeToVRT relativetoVRT shared",
    "SourceProperties": "RasterXSize RasterYSize DataType BlockXSize BlockYSize",
    "SrcRect": _WINDOW,
    "DstRect": _WINDOW,
    "SRS": "dataAxisToSRSAxisMapping coordinateEpoch",
    "GCPList": "Projection dataAxisToSRSAxisMapping",
    "GCP": "Id Info Pixel Line X Y Z GCPZ",
    "Metadata": "domain",
    "MDI": "key",
    "Entry": "c1 c2 c3 c4",
    "OverviewList": "resampling",
} | dict.fromkeys(
    "GeoTransform MaskBand Overview SourceBand NODATA NoDataValue HideNoDataValue UseMaskBand "  # noqa: SIM905
    "ColorInterp ColorTable ColorTableComponent Description UnitType Offset Scale ScaleOffset "
    "ScaleRatio Exponent SrcMin SrcMax DstMin DstMax LUT".split(),
    "",
)
_NOT_NEEDED = ("Histograms", "CategoryNames", "GDALRasterAttributeTable")
_AUX = ("SRS", "GeoTransform", "GCPList", "Metadata", "PAMRasterBand")
_DOMAINS = ("", "IMAGE_STRUCTURE", "RPC", "IMD", "IMAGERY", "xml:ESRI")
# Any other text might be taken for a path or a URL to load the coordinate system from.
_PLAIN_CRS = re.compile(r"\s*([A-Z_]+\s*\[.*\]|EPSG:\d+|)\s*", re.DOTALL | re.IGNORECASE)


def is_vrt(head: bytes) -> bool:
    return head.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] == b"<" and b"<VRTDataset" in head


def clean_aux(text: bytes, name: str) -> bytes:
    root = _parse(text, "PAMDataset", name)
    root[:] = [child for child in root if child.tag in _AUX]
    return serialise(root)


def parse_mosaic(text: bytes, name: str) -> Element:
    root = _parse(text, "VRTDataset", name)
    for element in root.iter():
        if element.get("subClass") == "VRTSourcedRasterBand":
            del element.attrib["subClass"]
        allowed = _MOSAIC.get(element.tag)
        extra = [f"{k}={v}" for k, v in element.items() if k not in (allowed or "").split()]
        if allowed is None or extra or (element.tag == "SourceFilename" and len(element)):
            part = printable(extra[0][:80] if allowed is not None and extra else element.tag)
            raise UnusableImageError(
                f"{name} uses {part}, and only a plain mosaic, as gdalbuildvrt writes, is read; "
                "save it as a GeoTIFF"
            )
    return root


def member_address(text: str, mosaic: Address, name: str) -> Address:
    """Where a mosaic's SourceFilename leads."""
    text = re.sub(r"^/vsis3/", "s3://", re.sub(r"^/vsicurl/(?=https?://)", "", text))
    if is_url(text) and text.startswith(("http", "s3:")):
        return text
    if not text or re.match(r"/vsi|\w{2,}:|\s*<", text):
        raise UnusableImageError(
            f"{name} has the member {shown(text)[:200]!r}, which is not a plain path or URL"
        )
    if isinstance(mosaic, Path):
        return mosaic.parent / text
    if text.startswith("/"):
        raise UnusableImageError(f"{name} is remote, but its member {shown(text)} is a local path")
    if mosaic.startswith("s3:"):
        return f"{mosaic.rpartition('/')[0]}/{text}"
    return f"{mosaic.partition('?')[0].rpartition('/')[0]}/{quote(text)}"


def serialise(root: Element) -> bytes:
    return ElementTree.tostring(root, encoding="unicode").encode()


def _parse(text: bytes, tag: str, name: str) -> Element:
    try:
        # GDAL writes names and metadata in whatever encoding it was given.
        source = text.decode(errors="replace")
        if "<!DOCTYPE" in source:
            raise ElementTree.ParseError("it has a DOCTYPE")
        root = ElementTree.fromstring(source)
        if root.tag != tag:
            raise ElementTree.ParseError(f"it is not a {tag}")
        if b"OVERVIEW_FILE" in serialise(root).upper():
            raise names_another_file(name)
    except (ElementTree.ParseError, RecursionError) as error:
        raise UnusableImageError(f"{name} is not valid: {error}") from None
    for element in root.iter():
        element[:] = [child for child in element if _is_needed(child)]
        for key, value in [(element.tag, element.text or ""), *element.items()]:
            if key.lower() in ("srs", "projection", "wkt") and not _PLAIN_CRS.fullmatch(value):
                raise UnusableImageError(f"the coordinate system in {name} is not WKT or EPSG:CODE")
    return root


def _is_needed(element: Element) -> bool:
    if element.tag.lower() == "metadata":
        return element.get("domain", "") in _DOMAINS
    return element.tag not in _NOT_NEEDED


def names_another_file(name: str) -> UnusableImageError:
    return UnusableImageError(
        f"{name} names another file in its OVERVIEW_FILE metadata; remove that item"
    )
