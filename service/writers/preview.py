"""A picture of a scene as the model saw it, with the boxes and a legend."""

from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from skewbox.model.structures.boxes import corners
from skewbox.service.core.errors import OptionError
from skewbox.service.io.sources import Source
from skewbox.service.raster.reader import SceneReader, open_scene

if TYPE_CHECKING:
    from skewbox.service.inference.results import SceneResult

MAX_SIDE = 4096
_KINDS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".webp": "WEBP"}
_ROWS_AT_A_TIME = 128
_BOXES_AT_A_TIME = 4096
# Bright, to stand out from land and water. In DOTA's order of classes, those that are found
# together, such as ships and harbours or the two sizes of vehicle, are far apart.
COLOURS = (
    *("#ff3838", "#ffb3d9", "#b6ff00", "#c69cff", "#00f0ff", "#ff8c00", "#ffee00", "#00ff6a"),
    *("#ff7a7a", "#4d94ff", "#ffd9a0", "#ffffff", "#ff3df2", "#9dffd8", "#a64dff"),
)


def check_preview(source: Source, path: Path) -> None:
    """Refuses a name that `draw_preview` would, before any search."""
    if path.suffix.lower() not in _KINDS:
        raise OptionError(f"preview: {path} must end in one of {', '.join(_KINDS)}")
    if path.exists() and Path(source.path).exists() and path.samefile(source.path):
        raise OptionError(f"preview: {path} is the image itself; choose another name")


def draw_preview(source: Source, result: "SceneResult", path: Path) -> bytes:
    """Draws an image with its boxes and a legend, in the format of the suffix of `path`."""
    check_preview(source, path)
    metadata = result.metadata
    with open_scene(source, bands=metadata.bands, rescale=metadata.rescale) as scene:
        picture = _reduced(scene)
    _draw_boxes(picture, result)
    legend = _legend(result, picture.size)
    page = Image.new("RGB", (legend.width, picture.height + legend.height))
    page.paste(picture)
    page.paste(legend, (0, picture.height))
    file = BytesIO()
    # Halving the colours' resolution would wash out thin lines.
    page.save(file, _KINDS[path.suffix.lower()], quality=90, subsampling=0)
    return file.getvalue()


def _reduced(scene: SceneReader) -> Image.Image:
    scale = min(1, MAX_SIDE / max(scene.width, scene.height))
    width, height = (max(1, round(side * scale)) for side in (scene.width, scene.height))
    picture = Image.new("RGB", (width, height))
    for first in range(0, height, _ROWS_AT_A_TIME):
        last = min(first + _ROWS_AT_A_TIME, height)
        top, bottom = first * scene.height / height, last * scene.height / height
        strip = scene.read(0, top, scene.width, bottom - top, (last - first, width))
        picture.paste(Image.fromarray(strip), (0, first))
    return picture


def _draw_boxes(picture: Image.Image, result: "SceneResult") -> None:
    scale = np.divide(picture.size, (result.metadata.width, result.metadata.height))
    draw, found = ImageDraw.Draw(picture), result.detections
    thickest = 2 if max(picture.size) < MAX_SIDE / 2 else 3
    # Best last, so that it lies on top.
    for first in reversed(range(0, len(found), _BOXES_AT_A_TIME)):
        part = found[first : first + _BOXES_AT_A_TIME][::-1]
        rings = (corners(part.boxes) * scale)[:, [0, 1, 2, 3, 0]].reshape(-1, 10)
        # A thick line would hide a small object.
        widths = np.clip(part.boxes[:, 3] * scale.min() // 5, 1, thickest).astype(int)
        for ring, label, width in zip(rings.tolist(), part.labels, widths.tolist(), strict=True):
            draw.line(ring, COLOURS[label % len(COLOURS)], width)


def _legend(result: "SceneResult", picture_size: tuple[int, int]) -> Image.Image:
    """A band to go below the picture, where it hides nothing."""
    size = max(14, max(picture_size) // 60)
    font, gap, line = ImageFont.load_default(size), size // 2, size * 3 // 2
    counts = np.bincount(result.detections.labels, minlength=len(result.classes))
    entries = [
        (f"{' '.join(name.split())}: {count:,}", COLOURS[label % len(COLOURS)])
        for label, (name, count) in enumerate(zip(result.classes, counts, strict=True))
        if count
    ] or [("Nothing found", "grey")]
    cell = line + max(round(font.getlength(text)) for text, _ in entries) + size
    width = max(picture_size[0], min(gap + cell, MAX_SIDE))
    columns = max(1, (width - gap) // cell)
    legend = Image.new("RGB", (width, -(-len(entries) // columns) * line + 2 * gap))
    draw = ImageDraw.Draw(legend)
    for index, (text, colour) in enumerate(entries):
        left, middle = gap + index % columns * cell, gap + index // columns * line + line // 2
        draw.rectangle((left, middle - gap, left + size, middle + gap), colour)
        draw.text((left + line, middle), text, "white", font, anchor="lm")
    return legend
