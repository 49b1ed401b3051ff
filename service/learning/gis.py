"""Located images with labels that were drawn in a GIS, in a file for each image or for all."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from skewbox.model.data.labels import Dropped, LabelFile, Shape, Size
from skewbox.model.data.layout import UNSPLIT, Folder, Layout, Reader, by_key
from skewbox.model.errors import DataError
from skewbox.model.nms import rotated_nms
from skewbox.service.learning.drawings import Drawing, choose_class_field, read_drawing
from skewbox.service.learning.ground import Frame, open_ground, touching
from skewbox.service.learning.layers import Layer, read_layers

DEFAULT_CLASS = "object"
_LABEL_WORD = r"(?:labels?|annotations?)"
_SAME_OBJECT_IOU = 0.9

# Some of a drawing's shapes, by their places in it.
Selection = tuple[Drawing, Sequence[int]]


def gis_layout(
    folder: Folder,
    files: Sequence[Path],
    frame_of: Callable[[Path], Frame],
    *,
    class_field: str | None,
    class_name: str | None,
) -> Layout:
    images = folder.images()
    footprints = {image: _footprint(image, frame_of(image)) for image in images}
    owners = _owners(folder, files, images)
    layers = [layer for path in files for layer in read_layers(path)]
    class_field = choose_class_field(layers, class_field, required=class_name is None)
    chosen: dict[Path, list[Selection]] = defaultdict(list)
    areas: dict[Path, list[shapely.Geometry]] = defaultdict(list)
    dropped = []
    for layer in layers:
        default = class_name or _layer_class(layer, layer.path in owners)
        drawing = read_drawing(layer, class_field, default, forced=class_name is not None)
        split = folder.split_of(layer.path)
        served = owners.get(layer.path) or [
            image for image in images if split in (UNSPLIT, folder.split_of(image))
        ]
        tree, used = shapely.STRtree(drawing.shapes), np.zeros(len(drawing.shapes), bool)
        area_tree = shapely.STRtree(drawing.areas)
        for image in served:
            places = touching(tree, footprints[image])
            used[places] = True
            if drawing.areas:
                near = area_tree.geometries[touching(area_tree, footprints[image])]
                areas[image] += near.tolist() or [shapely.Polygon()]
            if len(places) or layer.path in owners:
                chosen[image].append((drawing, places.tolist()))
        if len(used) and not used.any():
            raise DataError(
                f"no label of {layer.path} lies on {served[0] if len(served) == 1 else 'an image'}"
                "; check its coordinate system, or move it away"
            )
        off = [Dropped(drawing.places[i], "that lie on no image") for i in np.flatnonzero(~used)]
        dropped += drawing.dropped + off

    # Where images have files of their own, one that has none may have been forgotten.
    splits: dict[str, dict[Path, Reader | None]] = defaultdict(dict)
    served_splits = {folder.split_of(path) for path in files}
    for image in images:
        split = folder.split_of(image)
        is_covered = not owners and {UNSPLIT, split} & served_splits
        splits[split][image] = (
            partial(_labels, image, frame_of(image), chosen[image], areas[image])
            if chosen[image] or areas[image] or is_covered
            else None
        )
    kind = (
        f"GIS layers, classes from {class_field}"
        if class_field and not class_name
        else "GIS layers"
    )
    return Layout(
        kind, dict(splits), "add {stem}.geojson, with no features if it shows none", dropped
    )


def _footprint(image: Path, frame: Frame) -> shapely.Geometry:
    if frame.footprint is None:
        raise DataError(
            f"{image} has no location, so GIS labels cannot be placed on it; georeference it, "
            "or move it away"
        )
    return frame.footprint


def _owners(
    folder: Folder, files: Sequence[Path], images: Sequence[Path]
) -> dict[Path, list[Path]]:
    """The images of each file that is named after one, as `a.geojson` or `a_labels.gpkg` is."""

    def stem(path: Path) -> str:
        name = path.stem if path.stem.count(".") == 0 else re.sub(r"\.tiff?$", "", path.stem)
        return re.sub(rf"^{_LABEL_WORD}[ _.-]|[ _.-]{_LABEL_WORD}$", "", name.lower())

    named, owners = by_key(images, lambda image: image.stem.lower()), {}
    for path in files:
        if image := folder.nearest(path, named.get(stem(path), []), folder.split_of(path)):
            owners[path] = [image]
    return owners


def _layer_class(layer: Layer, is_owned: bool) -> str:
    """`boats.geojson` names a class, but `labels.geojson` and `tile_17.geojson` do not."""
    is_named_for_image = is_owned and layer.name == layer.path.stem
    is_generic = re.search(rf"\d|^{_LABEL_WORD}$", layer.name.lower())
    return DEFAULT_CLASS if is_named_for_image or is_generic else layer.name


def _labels(
    image: Path,
    frame: Frame,
    chosen: Sequence[Selection],
    areas: Sequence[shapely.Geometry],
    size: Size,
) -> LabelFile:
    rows = [(drawing, i) for drawing, places in chosen for i in places]
    points, owners = shapely.get_coordinates([d.shapes[i] for d, i in rows], return_index=True)
    with open_ground(image) as ground:
        outlines = np.split(ground.to_pixels(points), np.flatnonzero(np.diff(owners)) + 1)
        area = ground.part_in(shapely.union_all(areas)) if areas else None
    shapes = [
        Shape(d.places[i], d.names[i], outline, d.difficult[i])
        for (d, i), outline in zip(rows, outlines, strict=False)
    ]
    # An image shows only a part of what its edge cuts.
    labels = _without_repeats(LabelFile.of(shapes, frame.aspect)).within(frame.outline)
    return replace(labels, area=area)


def _without_repeats(labels: LabelFile) -> LabelFile:
    """Files of overlapping images, or two copies of a layer, give an object twice."""
    groups = np.unique(labels.names, return_inverse=True)[1]
    repeated = np.ones(len(groups), bool)
    repeated[rotated_nms(labels.boxes, np.ones(len(groups)), groups, max_iou=_SAME_OBJECT_IOU)] = (
        False
    )
    return labels.without(repeated, "that repeat another")
