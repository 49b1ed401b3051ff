"""An image as the model should see it: 8-bit RGB, the right way up, with its place on the Earth."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from rasterio.windows import Window

from skewbox.model.boxes import Pixels
from skewbox.service.scene.bands import choose_bands
from skewbox.service.scene.colours import ColourReader
from skewbox.service.scene.location import Location, find_location
from skewbox.service.scene.raster import (
    GDAL_ERRORS,
    Source,
    exif_orientation,
    open_raster,
    with_random_access,
)

# To display an EXIF orientation: whether to transpose, then mirror columns, then mirror rows.
_ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


@dataclass(frozen=True)
class Scene:
    source: Source
    width: int
    height: int
    colours: ColourReader
    orientation: int
    location: Location | None
    warnings: list[str]

    def read(
        self,
        left: float,
        top: float,
        width: float,
        height: float,
        shape: tuple[int, int] | None = None,
    ) -> Pixels:
        """A window of the image as displayed, resampled to `shape` (rows, columns) if given."""
        rows, columns = shape or (int(height), int(width))
        transposed, mirror_columns, mirror_rows = _ORIENTATIONS[self.orientation]
        left = max(self.width - left - width, 0) if mirror_columns else left
        top = max(self.height - top - height, 0) if mirror_rows else top
        if transposed:
            pixels = self.colours.read(Window(top, left, height, width), (columns, rows)).swapaxes(
                0, 1
            )
        else:
            pixels = self.colours.read(Window(left, top, width, height), (rows, columns))
        return pixels[:: -1 if mirror_rows else 1, :: -1 if mirror_columns else 1]


@contextmanager
def open_scene(
    source: Source,
    *,
    bands: tuple[int, ...] | None = None,
    rescale: tuple[float, ...] | None = None,
) -> Iterator[Scene]:
    with ExitStack() as stack:
        try:
            dataset = stack.enter_context(open_raster(source))
            location, warnings = find_location(dataset, source.name, stack)
            # A location refers to the pixels as they are stored.
            orientation = 1 if location else exif_orientation(dataset, source)
            height, width = dataset.shape[:: -1 if _ORIENTATIONS[orientation][0] else 1]
            bands = choose_bands(dataset, bands, source.name)
            colours = ColourReader(
                with_random_access(dataset, source, stack), bands=bands, rescale=rescale
            )
            yield Scene(source, width, height, colours, orientation, location, warnings)
        except GDAL_ERRORS as error:
            raise source.damaged(error) from None
