"""Which bands of a file are red, green and blue."""

import re

from rasterio.enums import ColorInterp
from rasterio.io import DatasetReader

from skewbox.service.scene.errors import OptionError

_COLOURS = ("red", "green", "blue")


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
    for labels in (names, [tag.name for tag in dataset.colorinterp]):
        if all(labels.count(colour) == 1 for colour in _COLOURS):
            return tuple(labels.index(colour) + 1 for colour in _COLOURS)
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
    """'Red' and 'B4 (red)' give red; 'red edge' and 'coastal blue' do not."""
    words = re.findall("[a-z]+", description.lower())
    return " ".join(word for word in words if word not in ("b", "band", "nm"))
