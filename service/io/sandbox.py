"""The GDAL sandbox, which shows GDAL only what has been checked.

A list of drivers does not confine GDAL: it opens sidecars and a VRT's members with any driver. So
it is given a private folder, with links to the checked files and cleaned copies of the XML ones.
"""

import re
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from skewbox.service.core.addresses import Address, is_url, printable, shown
from skewbox.service.core.errors import UnusableImageError
from skewbox.service.io.files import AUX, MASK, OVERVIEWS, RPB, RPC_TEXT, VENDOR, Files
from skewbox.service.io.gdal import DRIVERS, names_another_file, open_checked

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

_MAX_NESTING = 4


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


class Sandbox:
    def __init__(self, files: Files, stack: ExitStack) -> None:
        self._files, self._source, self._stack = files, files.source, stack
        self._members: dict[Address, str] = {}

    def new_folder(self) -> Path:
        temporary = tempfile.TemporaryDirectory(dir=self._source.scratch, prefix="skewbox-")
        return Path(self._stack.enter_context(temporary)).absolute()

    def add(self, address: Address, name: str, depth: int = 0) -> tuple[str, tuple[str, ...]]:
        """The path for GDAL to open, and the drivers that it may use."""
        # GDAL cannot be given a name that is not UTF-8.
        if (
            self._source.kind == "operator"
            and isinstance(address, Path)
            and str(address).isprintable()
        ):
            return str(address), (*DRIVERS, "VRT")
        mosaic = self._source.kind != "upload" and is_vrt(self._files.head(address, 1024))
        if isinstance(address, str) and not mosaic:
            return self._files.remote.publish(address), DRIVERS
        path = self.new_folder() / "image"
        if isinstance(address, Path) and not mosaic and not depth and self._source.kind != "upload":
            path = self._add_airbus_metadata(address, path)
        if mosaic:
            path.write_bytes(self._clean_mosaic(address, name, depth))
        else:
            path.symlink_to(address)
        if isinstance(address, Path):
            self._add_sidecars(address, path)
        return str(path), ("VRT",) if mosaic else DRIVERS

    def _add_sidecars(self, image: Path, linked: Path) -> None:
        for kind, (address, name) in self._files.sidecars(image).items():
            stem = linked if kind in (AUX, OVERVIEWS, MASK) else linked.with_suffix("")
            path = Path(f"{stem}{kind}")
            if kind == AUX:
                path.write_bytes(clean_aux(self._files.text(address, name), name))
            elif kind in (OVERVIEWS, MASK):
                path.symlink_to(address)
                open_checked(str(path), replace(self._source, name=name), ("GTiff",)).close()
            elif kind in (RPB, RPC_TEXT, VENDOR):
                path.symlink_to(address)

    def _add_airbus_metadata(self, image: Path, linked: Path) -> Path:
        """Links an Airbus product's metadata.

        GDAL finds a Pléiades or SPOT product's RPCs, bands and tile by the image's whole name.
        """
        match = re.fullmatch(r"IMG_([\w-]+)\.\w+", image.name, re.ASCII)
        if match is None:
            return linked
        # The product's name may be followed by the tile's bands, and by its row and column.
        products = {match[1].rsplit("_", count)[0] for count in range(3)}
        for kind, stem, suffix in product(("DIM", "RPC"), products, ("XML", "xml")):
            path = image.with_name(name := f"{kind}_{stem}.{suffix}")
            if (path.is_symlink() or path.exists()) and not linked.with_name(name).exists():
                linked.with_name(name).symlink_to(self._files.admit(path, name))
        return linked.with_name(image.name)

    def _clean_mosaic(self, address: Address, name: str, depth: int) -> bytes:
        if depth >= _MAX_NESTING:
            raise UnusableImageError(
                f"{self._source.name} includes itself, or nests over {_MAX_NESTING} VRTs deep"
            )
        root = parse_mosaic(self._files.text(address, name), name)
        for element in root.iter("SourceFilename"):
            text = element.text or ""
            member = member_address(text, address, name)
            is_relative = not (is_url(text) or text.startswith("/") or Path(text).is_absolute())
            if is_relative and element.get("relativeToVRT", element.get("relativetoVRT")) == "0":
                raise UnusableImageError(
                    f"{name} names {shown(text)[:200]} from the folder that it was made in, which "
                    "it does not record; build it again with absolute paths"
                )
            if member not in self._members:
                member_name = f"{shown(text)}, a member of {self._source.name},"
                self._members[member] = self._add_member(member, member_name, depth + 1)
            element.text, element.attrib = self._members[member], {}
        return serialise(root)

    def _add_member(self, address: Address, name: str, depth: int) -> str:
        self._files.supervisor.proceed()
        path, drivers = self.add(self._files.admit(address, name), name, depth)
        with open_checked(path, replace(self._source, name=name), drivers) as dataset:
            driver = dataset.driver
        # Only a TIFF's first bytes rule out its being read as some other format as well.
        return path if driver in ("GTiff", "VRT") else f"vrt://{path}?if={driver}"
