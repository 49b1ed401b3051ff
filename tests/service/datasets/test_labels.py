import numpy as np
import pytest

from skewbox.model.data.samples import class_order
from skewbox.model.errors import DataError
from skewbox.service.datasets.dota import read_label_file

CLEAN = "10 10 50 10 50 20 10 20 ship 0\n0 0 0 30 8 30 8 0 plane 1\n"


def read(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "labels.txt"
    path.write_bytes(text.encode(encoding))
    return read_label_file(path)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "imagesource:GoogleEarth\ngsd:0.25\n" + CLEAN,
        "\ufeffimagesource:GF\r\ngsd:null\r\n" + CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN.replace(" ", "\t").replace("\n", "  \n\n"),
        CLEAN.replace("ship 0", "ship").replace("plane 1", "plane 2").strip(),
        CLEAN.replace("50 20 10 20", "10.0 20.0 5e1 2e1"),
    ],
    ids=["clean", "headers", "windows", "tabs", "difficulty", "crossed corners"],
)
def test_label_files_as_people_save_them(tmp_path, text):
    labels = read(tmp_path, text)
    expected = [(30, 15, 40, 10, 0), (4, 15, 30, 8, -np.pi / 2)]
    np.testing.assert_allclose(labels.boxes, expected, atol=1e-9)
    assert labels.names == ["ship", "plane"]
    assert labels.difficult.tolist() == [False, True]


def test_an_empty_file_is_background(tmp_path):
    assert len(read(tmp_path, "").objects(["ship"])) == 0


def test_a_box_of_no_width_is_dropped_and_named(tmp_path):
    labels = read(tmp_path, "5 5 9 9 9 9 5 5 ship 0\n" + CLEAN)
    assert labels.names == ["ship", "plane"]
    assert labels.dropped == [(f"{tmp_path / 'labels.txt'}:1", "with no area")]


@pytest.mark.parametrize(
    "line",
    [
        "1 2 3 4 ship 0",
        "1,5 2 3 4 5 6 7 8 ship 0",
        "nan 2 3 4 5 6 7 8 ship 0",
        "1 2 3 4 5 6 7 8 storage tank",
        "0 0.1 0.1 0.5 0.1 0.5 0.2 0.1 0.2",
    ],
)
def test_a_bad_line_is_named(tmp_path, line):
    with pytest.raises(DataError, match=r"labels\.txt:3: expected"):
        read(tmp_path, CLEAN + line)


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(DataError, match="UTF-8"):
        read(tmp_path, CLEAN, "utf-16")


def test_classes_match_however_their_words_are_joined(tmp_path):
    labels = read(tmp_path, CLEAN.replace("ship", "Storage_Tank"))
    assert labels.objects(["storage tank", "plane"]).labels.tolist() == [0, 1]
    assert labels.objects(["Storage_Tank", "storage-tank"]).labels.tolist() == [0]


def test_classes_keep_dotas_order():
    assert class_order({"yak", "ship", "ant", "plane"}) == ("plane", "ship", "ant", "yak")
