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
from skewbox.service.scene.sources.files import Files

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
    files: Files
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
        window = self._as_stored(left, top, width, height)
        if transposed:
            pixels = self.colours.read(window, (columns, rows)).swapaxes(0, 1)
        else:
            pixels = self.colours.read(window, (rows, columns))
        return pixels[:: -1 if mirror_rows else 1, :: -1 if mirror_columns else 1]

    def stores(self, left: float, top: float, width: float, height: float) -> bool:
        """False where a sparse file has no pixels, which are then not worth reading."""
        return self.colours.stores(self._as_stored(left, top, width, height))

    def _as_stored(self, left: float, top: float, width: float, height: float) -> Window:
        transposed, mirror_columns, mirror_rows = _ORIENTATIONS[self.orientation]
        left = max(self.width - left - width, 0) if mirror_columns else left
        top = max(self.height - top - height, 0) if mirror_rows else top
        return Window(top, left, height, width) if transposed else Window(left, top, width, height)


@contextmanager
def open_scene(
    source: Source,
    *,
    bands: tuple[int, ...] | None = None,
    rescale: tuple[float, ...] | None = None,
    height: float | None = None,
) -> Iterator[Scene]:
    """`height` is that of the ground, for RPCs."""
    with ExitStack() as stack:
        try:
            dataset = stack.enter_context(open_raster(source))
            location, warnings = find_location(dataset, source.name, height, stack)
            # A location refers to the pixels as they are stored.
            orientation = 1 if location else exif_orientation(dataset, source)
            rows, columns = dataset.shape[:: -1 if _ORIENTATIONS[orientation][0] else 1]
            bands = choose_bands(dataset, bands, source.name)
            colours = ColourReader(
                with_random_access(dataset, source, stack), bands=bands, rescale=rescale
            )
            yield Scene(
                source, dataset.inputs, columns, rows, colours, orientation, location, warnings
            )
        except GDAL_ERRORS as error:
            raise source.damaged(error) from None
