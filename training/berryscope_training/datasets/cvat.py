"""CVAT's own XML: "CVAT for images", and "CVAT for video" with its frames saved as images."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from berryscope.pictures import validate_image_size
from berryscope_training.datasets import shapes
from berryscope_training.datasets.class_names import resolve_class_name
from berryscope_training.datasets.directory import DatasetDirectory
from berryscope_training.datasets.sample import RawAnnotation
from berryscope_training.datasets.shapes import Shape
from berryscope_training.datasets.split import parse_split_name

_GroupedShape = tuple[str | None, Shape]


def read_cvat(path: Path, root: Element, directory: DatasetDirectory) -> Iterator[RawAnnotation]:
    default_subset = root.findtext("meta/task/subset") or root.findtext("meta/job/subset")

    def build_annotation(
        name: str, subset: str | None, grouped_shapes: list[_GroupedShape], size: tuple[int, int] = (0, 0)
    ) -> RawAnnotation:
        image_path = directory.find_image(path, name, subset=subset)
        split = parse_split_name([subset or ""]) or directory.infer_split(image_path) or directory.infer_split(path)
        return RawAnnotation(image_path, path, shapes.merge_groups(grouped_shapes), split, size)

    tag_count = len(root.findall("tag")) + len(root.findall("image/tag"))
    directory.warnings.add("{tag|tags} of whole images {is|are} left out", path, tag_count)
    for image in root.findall("image"):
        grouped_shapes = [_parse_grouped_shape(element, element) for element in image if element.tag != "tag"]
        size = int(image.get("width") or 0), int(image.get("height") or 0)
        yield build_annotation(image.attrib["name"], image.get("subset", default_subset), grouped_shapes, size)

    frames: dict[tuple[str | None, int], list[_GroupedShape]] = defaultdict(list)
    for track in root.findall("track"):
        for element in track:
            if element.get("outside") != "1":  # which marks the frame after the berry's last
                key = track.get("subset", default_subset), int(element.attrib["frame"])
                frames[key].append(_parse_grouped_shape(element, track))
    for (subset, frame), grouped_shapes in frames.items():
        yield build_annotation(f"frame_{frame:06d}.png", subset, grouped_shapes)


def _parse_grouped_shape(element: Element, label_element: Element) -> _GroupedShape:
    """Return (group ID, shape). In a video, `label_element` is the track, which has the label and the group."""
    name = resolve_class_name(label_element.attrib["label"], (child.text for child in element.findall("attribute")))
    group = label_element.get("group_id")
    return None if group == "0" else group, _parse_shape(name, element)


def _parse_shape(name: str, element: Element) -> Shape:
    def get_floats(*keys: str) -> list[float]:
        return [float(element.attrib[key]) for key in keys]

    degrees = float(element.get("rotation") or 0)
    if element.tag == "box":
        return shapes.from_rectangle(name, get_floats("xtl", "ytl", "xbr", "ybr"), degrees)
    if element.tag == "ellipse":
        return shapes.from_ellipse(name, get_floats("cx", "cy"), get_floats("rx", "ry"), degrees)
    if element.tag == "polygon":
        return shapes.from_polygon(name, list(map(float, element.attrib["points"].replace(";", ",").split(","))))
    if element.tag == "mask":
        width, height = map(int, get_floats("width", "height"))
        validate_image_size("a mask", width, height)
        # Alternating runs of background and foreground, row-major within the mask's box.
        runs = [int(run) for run in element.attrib["rle"].split(",")]
        if sum(runs) != width * height:
            raise ValueError("a mask's run lengths do not sum to its box area")
        pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
        return shapes.from_mask(name, pixels, get_floats("left", "top"))
    return shapes.from_unsupported(name, element.tag)
