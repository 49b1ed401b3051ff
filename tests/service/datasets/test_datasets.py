"""Each label format, in its own folder layout."""

import json
import shutil

import numpy as np
import pytest
import shapely

from harness.geometry import iou, polygon
from skewbox.model.data.options import DatasetOptions
from skewbox.model.errors import DataError
from skewbox.service.datasets.dataset import SCORING_SPLITS, Dataset
from skewbox.service.datasets.splits import describe_dataset, describe_split
from support.labelled import dota_lines, picture, read, ring, write

# Each split's image has its ship in another place.
SHIPS = {
    "train": (60, 50, 50, 14, 0.5),
    "val": (100, 40, 40, 12, -1.1),
    "test": (150, 60, 30, 9, 0),
}
SHIP = SHIPS["train"]


def dior_xml(box, difficult=0):
    corners = ("left_top", "right_top", "right_bottom", "left_bottom")
    points = "".join(
        f"<x_{corner}>{x}</x_{corner}><y_{corner}>{y}</y_{corner}>"
        for corner, (x, y) in zip(corners, ring(box), strict=True)
    )
    return (
        "<annotation>\n<size><width>200</width><height>100</height></size>\n<object><name>ship"
        f"</name><difficult>{difficult}</difficult><robndbox>{points}</robndbox></object></annotation>"
    )


def hrsc_xml(box):
    names = ("cx", "cy", "w", "h", "ang")
    values = "".join(f"<mbox_{n}>{v}</mbox_{n}>" for n, v in zip(names, box, strict=True))
    ship = f"<HRSC_Object>{values}</HRSC_Object>"
    return f"<HRSC_Image><HRSC_Objects>\n{ship}</HRSC_Objects></HRSC_Image>"


def yolo_line(box):
    return f"1 {' '.join(map(str, (ring(box) / [200, 100]).ravel()))}\n"


def coco_json(name, box, **annotation):
    outline = shapely.get_coordinates(shapely.segmentize(polygon(box), 5)).ravel().tolist()
    own = {"id": 1, "image_id": 7, "category_id": 3, "segmentation": [outline]} | annotation
    return {
        "images": [{"id": 7, "file_name": name, "width": 200, "height": 100}],
        "categories": [{"id": 1, "name": "plane"}, {"id": 3, "name": "ship"}],
        "annotations": [own],
    }


def dota(root, split, box):
    picture(root / split / "images" / "part1" / f"{split}.png")
    write(root / split / "labelTxt-v1.0" / "labelTxt" / f"{split}.txt", dota_lines([box]))
    upright = dota_lines([(*box[:4], 0.0)])
    write(root / split / "labelTxt-v1.0" / "Task2_gt" / f"{split}.txt", upright)


def mmrotate(root, split, box):
    picture(root / split / "images" / "same.png")
    write(root / split / "annfiles" / "same.txt", dota_lines([box]))


def dior(root, split, box):
    number = list(SHIPS).index(split)
    picture(root / f"JPEGImages-{'test' if split == 'test' else 'trainval'}" / f"{number}.jpg")
    write(root / "Annotations" / "Oriented Bounding Boxes" / f"{number}.xml", dior_xml(box))
    write(root / "Annotations" / "Horizontal Bounding Boxes" / f"{number}.xml", "<annotation/>")
    write(root / "ImageSets" / "Main" / f"{split}.txt", f"{number}\r\n")


def hrsc(root, split, box):
    number = list(SHIPS).index(split)
    for copy in ("FullDataSet", "Test" if split == "test" else "Train"):
        picture(root / copy / "AllImages" / f"{number}.bmp")
        picture(root / copy / "Segmentations" / f"{number}.png")
        write(root / copy / "Annotations" / f"{number}.xml", hrsc_xml(box))
    write(root / "FullDataSet" / "sysdata.xml", "<HRSC_Database/>")
    write(root / "ImageSets" / f"{split}.txt", f"{number}\n")


def ultralytics(root, split, box):
    picture(root / "images" / split / "a.jpg")
    write(root / "labels" / split / "a.txt", yolo_line(box))
    write(root / "test.txt", "./images/test/a.jpg\n")
    splits = "train: images/train\nval: [images/val]\ntest: test.txt"
    write(root / "boats.yaml", f"path: ../elsewhere\n{splits}\nnames:\n  0: no\n  1: ship\n")


def roboflow(root, split, box):
    folder = root / split.replace("val", "valid")
    picture(folder / "images" / "a.jpg")
    write(folder / "labels" / "a.txt", yolo_line(box))
    splits = "train: ../train/images\nval: ../valid/images\ntest: ../test/images"
    write(root / "data.yaml", f"{splits}\nnc: 2\nnames: ['plane', 'ship']")


def coco(root, split, box):
    picture(root / f"{split}2017" / "a.jpg")
    write(root / "annotations" / f"instances_{split}2017.json", coco_json("a.jpg", box))
    write(root / "annotations" / f"captions_{split}2017.json", {"images": [], "annotations": []})


def cvat_yolo(root, split, box):
    subsets = {"train": "Train", "val": "Validation", "test": "Test"}
    picture(root / "images" / subsets[split] / "a.jpg")
    write(root / "labels" / subsets[split] / "a.txt", yolo_line(box))
    write(root / f"{subsets[split]}.txt", f"data/images/{subsets[split]}/a.jpg\n")
    lists = "".join(f"{name}: {name}.txt\n" for name in subsets.values())
    write(root / "data.yaml", f"{lists}path: .\nnames:\n  0: plane\n  1: ship\n")


def label_studio(root, split, box):
    picture(root / "images" / split / "dépôt.png")
    outline = shapely.get_coordinates(shapely.segmentize(polygon(box), 9)) / [200, 100]
    write(root / "labels" / split / "d%C3%A9p%C3%B4t.txt", f"1 {' '.join(map(str, outline.flat))}")
    write(root / "classes.txt", "plane\nship\n")
    write(root / "notes.json", {"categories": [], "info": {}})


def voc(root, split, **tags):
    def xml(tags):
        return "".join(
            f"<{tag}>{xml(own) if isinstance(own, dict) else own}</{tag}>"
            for tag, own in tags.items()
        )

    picture(root / split / "a.png")
    write(root / split / "a.xml", xml({"annotation": {"object": {"name": "ship", **tags}}}))


def rolabelimg(root, split, box):
    values = dict(zip(("cx", "cy", "w", "h", "angle"), (*box[:4], box[4] % np.pi), strict=True))
    voc(root, split, type="robndbox", robndbox=values)


def cvat_voc(root, split, box):
    x, y, w, h, angle = box
    upright = {"xmin": x - w / 2, "ymin": y - h / 2, "xmax": x + w / 2, "ymax": y + h / 2}
    rotation = {"name": "rotation", "value": np.degrees(angle) % 360}
    voc(root, split, bndbox=upright, attributes={"attribute": rotation})


def anylabeling(root, split, box):
    picture(root / split / "a.png")
    shapes = [
        {"label": "ship", "points": ring(box).tolist(), "shape_type": "rotation"},
        {"label": "ship", "points": [[1, 2], [30, 40]], "shape_type": "line"},
    ]
    size = {"imageWidth": 200, "imageHeight": 100}
    write(root / split / "a.json", {"shapes": shapes, "imagePath": "a.png", **size})


def detectron2(root, split, box):
    picture(root / split / "a.jpg")
    turned = {"segmentation": [], "bbox": [*box[:4], -np.degrees(box[4])]}
    write(root / f"{split}.json", coco_json("a.jpg", box, **turned))


EXPORTS = [cvat_yolo, cvat_voc, label_studio, rolabelimg, anylabeling, detectron2]


@pytest.mark.parametrize(
    "make", [dota, mmrotate, dior, hrsc, ultralytics, roboflow, coco, *EXPORTS]
)
def test_native_layouts_keep_their_splits(make, tmp_path):
    for split, box in SHIPS.items():
        make(tmp_path, split, box)
    picture(tmp_path / "model" / "predictions.jpg")
    write(tmp_path / "model" / "card.json", {})
    assert Dataset(tmp_path, DatasetOptions()).layout.splits.keys() == SHIPS.keys()
    assert read(tmp_path, "trainval").counts() == {"ship": 2}
    for split, box in SHIPS.items():
        (sample,) = read(tmp_path, split)
        assert sample.labels.names == ["ship"]
        assert iou(sample.labels.boxes[0], box) > 0.999


@pytest.mark.parametrize(
    ("make", "part", "split"),
    [
        (dota, "val", ""),
        (ultralytics, "boats.yaml", "val"),
        (roboflow, "valid", ""),
        (coco, "annotations/instances_val2017.json", "val"),
    ],
)
def test_data_may_name_one_split_or_one_file(make, part, split, tmp_path):
    for name, box in SHIPS.items():
        make(tmp_path, name, box)
    (sample,) = read(tmp_path / part, split)
    assert iou(sample.labels.boxes[0], SHIPS["val"]) > 0.999


def test_the_published_samples(real_data, tmp_path):
    formats = real_data / "label_formats"
    shutil.copy(formats / "hrsc" / "100000006.xml", tmp_path)
    picture(tmp_path / "100000006.bmp", 1172, 816)
    # Each file also states its object's upright box, roughly so for HRSC2016.
    for folder, name, upright, least in [
        (formats / "dior_r", "golffield", (133, 237, 684, 672), 0.999),
        (formats / "coco", "airplane", (563, 485, 629, 571), 0.5),
        (tmp_path, "ship", (119, 75, 587, 789), 0.8),
    ]:
        (sample,) = read(folder)
        hull, stated = polygon(sample.labels.boxes[0]).envelope, shapely.box(*upright)
        assert sample.labels.names == [name]
        assert (hull & stated).area / (hull | stated).area > least
    # Its bow is at (143, 776), which only the right sign of the angle reaches.
    assert polygon(sample.labels.boxes[0]).distance(shapely.Point(143, 776)) < 10
    assert read(formats / "yolo_obb", "val").counts() == {
        "basketball court": 3,
        "soccer ball field": 1,
    }
    assert read(real_data / "scenes").counts()["ship"] == 525


def test_nwpu_images_of_nothing_are_background_despite_their_names(tmp_path):
    picture(tmp_path / "negative image set" / "001.jpg")
    picture(tmp_path / "positive image set" / "001.jpg")
    write(tmp_path / "annotations.json", coco_json("001.jpg", SHIP))
    found = {sample.path.parent.name[:3]: sample.labels.names for sample in read(tmp_path)}
    assert found == {"pos": ["ship"], "neg": []}


@pytest.mark.parametrize(
    ("annotation", "box", "difficult"),
    [
        ({"segmentation": {"counts": [1]}, "iscrowd": 1}, (60, 50, 50, 14, 0), True),
        ({"segmentation": [], "attributes": {"rotation": np.degrees(0.5)}}, SHIP, False),
    ],
)
def test_coco_crowds_and_rotated_boxes(annotation, box, difficult, tmp_path):
    picture(tmp_path / "a.jpg")
    write(tmp_path / "a.json", coco_json("a.jpg", SHIP, bbox=[35, 43, 50, 14], **annotation))
    (sample,) = read(tmp_path)
    assert iou(sample.labels.boxes[0], box) > 0.999
    assert sample.labels.difficult.tolist() == [difficult]


def test_yolo_keeps_an_overhanging_corner_and_an_image_with_no_file(tmp_path):
    ultralytics(tmp_path, "train", SHIP)
    picture(tmp_path / "images" / "train" / "b.jpg")
    write(
        tmp_path / "labels" / "train" / "a.txt", "\ufeff0 0.8 0.1 1.0371 0.1 1.0371 0.2 0.8 0.2\r\n"
    )
    first, second = read(tmp_path, "train")
    np.testing.assert_allclose(first.labels.boxes, [(183.71, 15, 47.42, 10, 0)], atol=1e-6)
    assert (first.labels.clear_names, second.labels.names) == (["no"], [])


def test_a_yolo_val_that_repeats_train_is_no_split(tmp_path):
    ultralytics(tmp_path, "train", SHIP)
    write(tmp_path / "boats.yaml", "train: images/train\nval: images/train\nnames: [plane, ship]")
    assert list(Dataset(tmp_path, DatasetOptions()).layout.splits) == ["train"]


def test_the_summary_counts_classes_and_names_what_was_dropped(tmp_path):
    picture(tmp_path / "images" / "a.png")
    boxes = [SHIP, (50, 50, 20, 0, 0), (900, 50, 20, 8, 0), SHIP]
    path = write(tmp_path / "labelTxt" / "a.txt", dota_lines(boxes) + dota_lines([SHIP], "Ship"))
    orphan = write(tmp_path / "labelTxt" / "b.txt", "")
    dataset = Dataset(tmp_path, DatasetOptions())
    assert (describe_dataset(dataset) + describe_split("Training", dataset.read("")))[1:] == [
        "Dropped 1 with no image:",
        f"  {orphan}",
        f"Training ({tmp_path.name}): 1 images with 3 ship",
        "Dropped 1 with no area:",
        f"  {path}:2",
        "Dropped 1 outside the image:",
        f"  {path}:3",
    ]


LIST = {"data.yaml": "val: .\nnames: [plane, ship]"}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, r"a\.png has no labels: give images/ and labelTxt/"),
        ({"labelTxt/b.txt": ""}, r"a\.png has no labels: add a\.txt"),
        ({"labelTxt1/a.txt": "", "labelTxt2/a.txt": ""}, "could go with"),
        ({"a.txt": yolo_line(SHIP)}, r"a\.txt:1: .* need a data\.yaml"),
        ({"a.txt": "0 0.5 0.5 1 0.5 1 1 0.5 1"}, r"need a data\.yaml"),
        (LIST | {"a.txt": "1 0.5 0.5 0.1 0.1"}, r"a\.txt:1: expected"),
        (LIST | {"a.txt": "\n2" + yolo_line(SHIP)[1:]}, r"a\.txt:2: .* no class 2"),
        (LIST | {"a.txt": "1 10 10 50 10 50 20 10 20"}, "fractions"),
        (LIST, "has no labels"),
        ({"data.yaml": "val: gone\nnames: [ship]"}, "names no images"),
        ({"data.yaml": "names: [ship"}, "not valid YAML"),
        ({"a.xml": dior_xml(SHIP).replace("robndbox", "bndbox")}, r"a\.xml:3: .* no <robndbox>"),
        ({"a.xml": dior_xml(SHIP).replace("<width>200", "<width>800")}, "800×100 pixels"),
        ({"a.xml": dior_xml(SHIP, "maybe")}, r"a\.xml:3: .*<difficult>"),
        ({"a.xml": dior_xml(SHIP)[:-5]}, "not valid XML"),
        ({"a.xml": hrsc_xml((60, 50, 50, 14, 45))}, r"a\.xml:2: .*radians"),
        ({"a.xml": hrsc_xml(("60,5", 50, 50, 14, 0))}, "number in <mbox_cx>"),
        ({"a.xml": dior_xml(SHIP), "ImageSets/val.txt": "a\nb"}, "lists 'b'"),
        ({"c.json": coco_json("b.png", SHIP)}, r"lists b\.png"),
        ({"c.json": coco_json("a.png", SHIP, category_id=9)}, r"annotations\[0\]: .*category 9"),
        ({"c.json": coco_json("a.png", SHIP, segmentation={"counts": "a"})}, "run-length"),
        ({"c.json": coco_json("a.png", SHIP, segmentation=[[1, None]])}, r"\[0\]\.segmentation"),
        ({"c.json": json.dumps(coco_json("a.png", SHIP))[:-9]}, "not valid JSON"),
    ],
)
def test_labels_that_could_be_misread_are_refused_by_name(files, cause, tmp_path):
    picture(tmp_path / "a.png")
    for name, text in files.items():
        write(tmp_path / name, text)
    with pytest.raises(DataError, match=cause):
        dataset = Dataset(tmp_path, DatasetOptions())
        dataset.read(dataset.find_split(None, ("val", "")))


def test_a_split_that_yolo_names_wrongly_is_an_error_and_a_stray_label_is_listed(tmp_path):
    for split in ("train", "test"):
        ultralytics(tmp_path, split, SHIP)
    write(tmp_path / "labels/train/gone.txt", yolo_line(SHIP))
    write(
        tmp_path / "boats.yaml", "train: images/train\nval: valid/images\ntest: images/test\nnc: 2"
    )
    dataset = Dataset(tmp_path, DatasetOptions())
    assert dataset.read("train").counts() == {"class_1": 1}
    assert "gone.txt" in "".join(describe_dataset(dataset))
    with pytest.raises(DataError, match="val names valid/images"):
        dataset.find_split(None, SCORING_SPLITS)
    picture(tmp_path / "val/images/a.jpg")
    with pytest.raises(DataError, match="val names valid/images"):
        Dataset(tmp_path, DatasetOptions())
