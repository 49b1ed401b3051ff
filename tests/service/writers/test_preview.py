import numpy as np
import pytest
import shapely
from PIL import ExifTags, Image, ImageColor

from harness.geometry import polygon
from harness.painted import paint, write_raster
from skewbox.service.core.errors import OptionError
from skewbox.service.inference.options import DetectOptions
from skewbox.service.inference.pipeline import detect
from skewbox.service.io.sources import Source
from skewbox.service.writers import preview

SHIP, PLANE = (200, 150, 120, 40, 0.5), (600, 400, 90, 70, -0.3)
PIXELS = paint(900, 600, [SHIP], [PLANE])


def drawn(painted, path, name="preview.png", **options):
    source = Source(path, path.name)
    answer = detect(source, painted, DetectOptions.parse(**options))
    path.with_name(name).write_bytes(preview.draw_preview(source, answer, path.with_name(name)))
    with Image.open(path.with_name(name)) as picture:
        return np.asarray(picture)


def in_colour(picture, label):
    return (picture == ImageColor.getrgb(preview.COLOURS[label])).all(axis=2)


@pytest.mark.parametrize("side", [900, 300])
def test_each_box_is_outlined_in_the_colour_of_its_legend(painted, tmp_path, monkeypatch, side):
    monkeypatch.setattr(preview, "MAX_SIDE", side)
    picture = drawn(painted, write_raster(tmp_path / "a.tif", PIXELS))
    scale, height = side / 900, side * 2 // 3
    assert picture.shape[1] == side
    for label, box in enumerate((SHIP, PLANE)):
        rows, columns = np.nonzero(in_colour(picture[:height], label))
        outline = shapely.transform(polygon(box).exterior, lambda points: points * scale)
        assert shapely.distance(outline, shapely.points(columns + 0.5, rows + 0.5)).max() < 3
        assert len(rows) > outline.length * 0.8
        assert picture[round(box[1] * scale), round(box[0] * scale), 2 * label] == 240
        assert in_colour(picture[height:], label).any()


def test_the_picture_has_the_bands_and_stretch_of_the_search(painted, tmp_path):
    path = write_raster(tmp_path / "a.tif", PIXELS[..., [2, 1, 0, 1]].astype("u2") * 16)
    picture = drawn(painted, path, bands="3,2,1", rescale="0,4080")[:600]
    plain = ~(in_colour(picture, 0) | in_colour(picture, 1))
    np.testing.assert_array_equal(picture[plain], PIXELS[plain])


def test_a_turned_photograph_is_shown_upright(painted, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "a.png", exif=exif)
    picture = drawn(painted, tmp_path / "a.png")
    assert (picture[:600] == PIXELS).all(axis=2).mean() > 0.99


@pytest.mark.parametrize("name", ["a.JPG", "a.webp"])
def test_a_tiny_empty_image_still_has_room_for_its_legend(painted, tmp_path, name):
    picture = drawn(painted, write_raster(tmp_path / "a.tif", paint(1, 1)), name)
    assert picture.shape[1] > 100
    assert picture.max() > 200


def test_an_unknown_suffix_and_the_image_itself_are_refused(painted, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    original = (tmp_path / "a.png").read_bytes()
    for name, message in (("a.gif", "must end in"), ("a.png", "is the image itself")):
        with pytest.raises(OptionError, match=message):
            drawn(painted, tmp_path / "a.png", name)
    assert (tmp_path / "a.png").read_bytes() == original
