"""Opens a source as a GDAL dataset whose reads are supervised, and whose rows are decoded once."""

import math
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader, DatasetWriter
from rasterio.windows import Window

from skewbox.service.core.addresses import Address
from skewbox.service.core.limits import check_free, naming_a_full_disk
from skewbox.service.io.files import MAX_TEXT_BYTES, Files
from skewbox.service.io.gdal import (
    GDAL_ERRORS,
    SEQUENTIAL,
    check_single_image,
    check_stored,
    decoded_bytes,
    environment,
    open_checked,
)
from skewbox.service.io.sandbox import Sandbox
from skewbox.service.io.sidecar_georeferencing import georeferencing_from_sidecars
from skewbox.service.io.sources import Source

_TILE_WIDTH = 256
_BYTES_A_STEP = 32 << 20

# About how many rows a search reads at once.
_WINDOW_ROWS = 1024
# A picture with more before its EXIF tags is taken to have none.
_MOST_CHUNKS = 10_000


class TiledCopy:
    """A temporary tiled copy of a file that is stored in whole rows, filled as it is read."""

    def __init__(self, original: DatasetReader, folder: Path, files: Files) -> None:
        self._original, self._path = original, folder / "tiled.tif"
        self._supervisor, self._most_bytes = files.supervisor, files.source.limits.strip_copy_bytes
        self._sequential = original.driver in SEQUENTIAL
        row_bytes = decoded_bytes(original, (1, original.width))
        # A TIFF's tiles are a multiple of 16 rows high.
        self._rows = int(np.clip(_BYTES_A_STEP // row_bytes // 16 * 16, 16, 256))
        flags = original.mask_flag_enums[0]
        self._masked = MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags
        self._step_bytes = self._rows * row_bytes
        self._filled: set[int] = set()
        self._copy = self._create()

    def holding(self, window: Window | None, shape: tuple[int, ...] | None) -> Any:
        """The dataset to read this window from, at `shape`."""
        height, width = self._original.shape
        window = window or Window(0, 0, width, height)
        shrink = window.height / shape[-2] if shape else 1
        if not self._sequential and shrink >= 2 and self._original.overviews(1):
            return None
        # Resampling looks past the window's edge.
        margin = 0 if shrink == 1 else 4 * max(shrink, 1)
        first = 0 if self._sequential else max(int(window.row_off - margin), 0) // self._rows
        last = math.ceil(min(window.row_off + window.height + margin, height) / self._rows)
        steps = set(range(first, last))
        if not self._sequential:
            if len(steps) * self._step_bytes > self._most_bytes:
                return None
            if len(steps | self._filled) * self._step_bytes > self._most_bytes:
                self.close()
                self._copy = self._create()
        for step in sorted(steps - self._filled):
            self._fill(step)
        return self._copy

    def close(self) -> None:
        self._copy.close()
        self._path.unlink(missing_ok=True)
        self._supervisor.reserve(-len(self._filled) * self._step_bytes)
        self._filled.clear()

    def _create(self) -> DatasetWriter:
        original = self._original
        copy = DatasetWriter(
            self._path,
            "w+",
            driver="GTiff",
            width=original.width,
            height=original.height,
            count=original.count,
            dtype=original.dtypes[0],
            nodata=None if self._masked else original.nodata,
            photometric="MINISBLACK",
            interleave="band",
            tiled=True,
            blockxsize=_TILE_WIDTH,
            blockysize=self._rows,
            sparse_ok=True,
            bigtiff="YES",
        )
        # Alpha weighs in resampling. The other tags are read from the original.
        if original.colorinterp[-1] == ColorInterp.alpha and original.count > 1:
            copy.colorinterp = [*copy.colorinterp[:-1], ColorInterp.alpha]
        return copy

    def _fill(self, step: int) -> None:
        original, top = self._original, step * self._rows
        window = Window(0, top, original.width, min(self._rows, original.height - top))
        self._supervisor.proceed(window.width * window.height)
        check_free(self._path.parent, self._step_bytes)
        self._supervisor.reserve(self._step_bytes)
        try:
            self._copy.write(DatasetReader.read(original, window=window), window=window)
            if self._masked:
                mask = DatasetReader.read_masks(original, 1, window=window)
                self._copy.write_mask(mask, window=window)
        except BaseException:
            self._supervisor.reserve(-self._step_bytes)
            raise
        self._filled.add(step)


def _or_from_sidecars(name: str) -> property:
    own = getattr(DatasetReader, name)
    return property(lambda raster: raster.placed.get(name) or own.__get__(raster))


class SupervisedDataset(DatasetReader):
    """A dataset whose location includes its sidecars', and whose reads are supervised."""

    address: Address
    inputs: Files
    placed: dict[str, Any] = {}  # noqa: RUF012 - replaced, never changed.
    tiled_copy: TiledCopy | None = None

    crs = _or_from_sidecars("crs")
    transform = _or_from_sidecars("transform")
    gcps = _or_from_sidecars("gcps")
    rpcs = _or_from_sidecars("rpcs")

    def read(self, indexes: Any = None, **options: Any) -> Any:
        return self._supervise("read", indexes, options)

    def read_masks(self, indexes: Any = None, **options: Any) -> Any:
        return self._supervise("read_masks", indexes, options)

    def get_tag_item(self, *arguments: Any, **options: Any) -> str | None:
        item = super().get_tag_item(*arguments, **options)
        # After a failed request, a block would seem to be absent.
        if hasattr(self, "inputs"):
            self.inputs.raise_fault()
        return item

    def _supervise(self, method: str, indexes: Any, options: dict[str, Any]) -> Any:
        window, out = options.get("window"), options.get("out")
        area = window.width * window.height if window else self.width * self.height
        self.inputs.supervisor.proceed(int(area))
        try:
            if (
                self.driver == "GTiff"
                and self.compression is None
                and isinstance(self.address, Path)
            ):
                check_stored(self, window or Window(0, 0, self.width, self.height), self.address)
            shape = options.get("out_shape") if out is None else out.shape
            copy = self.tiled_copy and self.tiled_copy.holding(window, shape)
            return getattr(super() if copy is None else copy, method)(indexes, **options)
        finally:
            # GDAL takes a failed request for a damaged file, or passes over it.
            self.inputs.raise_fault()


@contextmanager
def open_dataset(source: Source) -> Iterator[SupervisedDataset]:
    """Opens a source. GDAL's settings are local to a thread, so read in the one that opened."""
    files = Files(source)
    with ExitStack() as stack:
        stack.enter_context(environment())
        stack.callback(files.remote.close)
        try:
            with naming_a_full_disk():
                dataset = _open(files, stack)
            files.raise_fault()
            yield dataset
        except Exception:
            files.raise_fault()
            files.check_unchanged()
            raise
        files.raise_fault()
        files.check_unchanged()


def _open(files: Files, stack: ExitStack) -> SupervisedDataset:
    source, sandbox = files.source, Sandbox(files, stack)
    address = files.admit(source.path, source.name)
    try:
        path, drivers = sandbox.add(address, source.name)
        # Reading a TIFF past the block cache halves its cost. GDAL keeps this with the file.
        with environment(GTIFF_DIRECT_IO=isinstance(address, Path)):
            dataset: SupervisedDataset = stack.enter_context(
                open_checked(path, source, drivers, SupervisedDataset)
            )
        dataset.address, dataset.inputs = address, files
        check_single_image(dataset, source)
        dataset.placed = georeferencing_from_sidecars(dataset, address, files, sandbox)
    except GDAL_ERRORS as error:
        raise source.damaged(error) from None
    return dataset


def with_random_access(
    dataset: SupervisedDataset, source: Source, stack: ExitStack
) -> SupervisedDataset:
    """Decodes each row once, where the rows that windows share would not stay in GDAL's cache."""
    rows = dataset.height if dataset.driver in SEQUENTIAL else min(dataset.height, _WINDOW_ROWS)
    in_rows = dataset.block_shapes[0][1] == dataset.width and dataset.driver not in ("VRT", "MEM")
    if in_rows and decoded_bytes(dataset, (rows, dataset.width)) > source.limits.cached_rows_bytes:
        with naming_a_full_disk():
            folder = tempfile.TemporaryDirectory(dir=source.scratch, prefix="skewbox-")
        path = Path(stack.enter_context(folder)).absolute()
        dataset.tiled_copy = TiledCopy(dataset, path, dataset.inputs)
        stack.callback(dataset.tiled_copy.close)
    return dataset


def exif_orientation(dataset: SupervisedDataset) -> int:
    """Reads the orientation tag, which GDAL ignores: from 1, stored as displayed, to 8."""
    if dataset.driver not in ("GTiff", "JPEG", "PNG", "WEBP"):
        return 1
    exif = Image.Exif()
    # Only the tags are parsed, since Pillow refuses to open a very large picture.
    with (
        suppress(OSError, SyntaxError, ValueError, struct.error),
        dataset.inputs.open(dataset.address) as file,
    ):
        if dataset.driver == "GTiff":
            # A BigTIFF's header is twice as long as the one that `Exif` reads.
            header = file.read(16)
            tags = ImageFileDirectory_v2(header if 43 in header[2:4] else header[:8])
            file.seek(tags.next)
            tags.load(file)
            exif[ExifTags.Base.Orientation] = tags.get(ExifTags.Base.Orientation, 1)
        else:
            exif.load(_exif_block(file, dataset.driver))
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in range(1, 9) else 1


def _exif_block(file: IO[bytes], driver: str) -> bytes:
    """Walks a picture's segments or chunks to the one of EXIF tags, and returns it or nothing."""
    file.seek({"JPEG": 2, "PNG": 8, "WEBP": 12}[driver])
    for _ in range(_MOST_CHUNKS):
        if driver == "JPEG":
            kind, size = struct.unpack(">2sH", file.read(4))
            size, trailer = max(size - 2, 0), 0
        elif driver == "PNG":
            (size, kind), trailer = struct.unpack(">I4s", file.read(8)), 4
        else:
            kind, size = struct.unpack("<4sI", file.read(8))
            trailer = size % 2
        end = file.tell() + size + trailer
        if kind in (b"\xff\xda", b"IDAT"):
            break
        if kind in (b"\xff\xe1", b"eXIf", b"EXIF"):
            block = file.read(min(size, MAX_TEXT_BYTES))
            if driver != "JPEG" or block.startswith(b"Exif"):
                return block
        file.seek(end)
    return b""
