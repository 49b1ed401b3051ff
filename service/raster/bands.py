"""Which bands of a file are red, green and blue."""

import re

from rasterio.enums import ColorInterp
from rasterio.io import DatasetReader

from skewbox.service.core.errors import OptionError

_COLOURS = ("red", "green", "blue")
_NANOMETRES = {"red": (625, 690), "green": (540, 585), "blue": (455, 515)}
_MAXAR_BANDS = {4: (3, 2, 1), 8: (5, 3, 2)}


def choose_bands(
    dataset: DatasetReader, asked: tuple[int, ...] | None, name: str
) -> tuple[int, ...]:
    """One or three band numbers, from 1."""
    if asked is not None:
        if max(asked) > dataset.count:
            raise OptionError(f"bands: {name} has no band {max(asked)}; it has {dataset.count}")
        return asked
    # Names come first, since writers tag any three bytes as RGB without being asked.
    names = [_colour_named(description or "") for description in dataset.descriptions]
    wavelengths = [_colour_of_wavelength(dataset, band) for band in dataset.indexes]
    for labels in (names, wavelengths, [tag.name for tag in dataset.colorinterp]):
        if all(labels.count(colour) == 1 for colour in _COLOURS):
            return tuple(labels.index(colour) + 1 for colour in _COLOURS)
    if dataset.count in _MAXAR_BANDS and _is_from_maxar(dataset):
        return _MAXAR_BANDS[dataset.count]
    if dataset.count == 1 or dataset.colorinterp[1:] == (ColorInterp.alpha,):
        return (1,)
    if dataset.count == 3 or dataset.colorinterp[3:] == (ColorInterp.alpha,):
        return (1, 2, 3)
    raise OptionError(
        f"{name} has {dataset.count} bands and does not say which are red, green and blue; set "
        "bands, such as 1,2,3 for red first, 3,2,1 for blue first, 5,3,2 for eight-band WorldView "
        "or 6,4,2 for eight-band Planet"
    )


def _colour_named(description: str) -> str:
    """Finds a band's colour: 'Red' and 'B4 (red)' give red, and 'red edge' does not."""
    words = re.findall("[a-z]+", description.lower())
    return " ".join(word for word in words if word not in ("b", "band", "nm"))


def _colour_of_wavelength(dataset: DatasetReader, band: int) -> str:
    """Finds a band's colour by GDAL's wavelength, or ENVI's or NITF's, in µm or nm."""
    items = ("CENTRAL_WAVELENGTH_UM", "IMAGERY"), ("wavelength", None), ("NITF_ISUBCAT", None)
    text = next(filter(None, (dataset.get_tag_item(*item, band) for item in items)), "").strip()
    if not re.fullmatch(r"\d+\.?\d*", text):
        return ""
    nanometres = float(text) * (1000 if float(text) < 20 else 1)
    return next((name for name, (low, high) in _NANOMETRES.items() if low <= nanometres < high), "")


def _is_from_maxar(dataset: DatasetReader) -> bool:
    """Recognises Maxar, whose bands are stored untagged from the shortest wavelength up."""
    satellite = dataset.get_tag_item("SATELLITEID", "IMAGERY") or ""
    owner = dataset.get_tag_item("TIFFTAG_COPYRIGHT") or ""
    return bool(re.match(r"WV0|GE0|QB0|LG0", satellite) or re.search("DigitalGlobe|Maxar", owner))
