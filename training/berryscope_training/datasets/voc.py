"""Pascal VOC: one XML file per image, as LabelImg, CVAT, Label Studio, Roboflow and X-AnyLabeling write it."""

from collections.abc import Mapping
from pathlib import Path
from xml.etree.ElementTree import Element

from berryscope.errors import BerryscopeError
from berryscope.pictures import read_picture
from berryscope_training.datasets import shapes
from berryscope_training.datasets.class_names import resolve_class_name
from berryscope_training.datasets.directory import MASK_DIRECTORIES, DatasetDirectory
from berryscope_training.datasets.sample import RawAnnotation, translate_parse_errors
from berryscope_training.datasets.shapes import Shape
from berryscope_training.datasets.split import parse_split_name

_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(path: Path, root: Element, directory: DatasetDirectory, splits: Mapping[Path, str]) -> RawAnnotation:
    objects = [item for item in root.findall("object") if (item.findtext("deleted") or "").strip() != "1"]
    width, height = (int(float(root.findtext(f"size/{tag}") or 0)) for tag in ("width", "height"))
    # The file's own name first: <filename> goes stale when images are renamed.
    image_path = directory.find_image(path, path.name, (root.findtext("filename") or path.name).strip())
    if not objects:
        _require_empty_masks(path)
    part_count = sum(len(item.findall("part")) for item in objects)
    directory.warnings.add("<part> {box is|boxes are} not counted beside the whole berry", path, part_count)
    split = splits.get(path.with_suffix("")) or directory.infer_split(path)
    return RawAnnotation(image_path, path, [_parse_object(item) for item in objects], split, (width, height))


def read_split_lists(directory: DatasetDirectory) -> dict[Path, str]:
    """Map label paths without extension to the split of their `ImageSets/Main` list, which CVAT names by subset."""
    splits: dict[Path, str] = {}
    for path in directory.list_files([".txt"]):
        if path.parent.name != "Main" or not (split := parse_split_name([path.stem])):
            continue
        with translate_parse_errors(path, "list of images"):
            # The lists for single classes have a 1 or -1 after each name, and so match no file.
            names = list(filter(None, map(str.strip, path.read_text(encoding="utf-8-sig").splitlines())))
        for labels in {"Annotations", "annotations"}:
            splits |= dict.fromkeys((path.parents[2] / labels / name for name in names), split)
    return splits


def _parse_object(item: Element) -> Shape:
    attributes = {child.findtext("name"): child.findtext("value") for child in item.findall("attributes/attribute")}
    name = resolve_class_name(_get_required_text(item, "name"), attributes.values())
    polygon = _parse_polygon(item)
    if (box := item.find("bndbox")) is None:
        if polygon is None:
            return shapes.from_unsupported(name, "no box or polygon")
        # CVAT's "LabelMe 3.0" writes a box as a polygon of its corners.
        return polygon._replace(name=name, parts=() if item.findtext("type") == "bounding_box" else polygon.parts)
    coordinates = [float(_get_required_text(box, tag)) for tag in _BOX_TAGS]
    if polygon:
        return Shape(name, coordinates, polygon.parts)
    return shapes.from_rectangle(name, coordinates, float(attributes.get("rotation") or 0))


def _parse_polygon(item: Element) -> Shape | None:
    """Parse <x1><y1><x2>... or <pt><x><y>."""
    polygon = item.find("polygon")
    numbers = [] if polygon is None else [float(child.text or "") for child in polygon.iter() if child.tag[0] in "xy"]
    return shapes.from_polygon("", numbers) if numbers else None


def _get_required_text(item: Element, name: str) -> str:
    if not (text := (item.findtext(name) or "").strip()):
        raise KeyError(name)
    return text


def _require_empty_masks(path: Path) -> None:
    """Raise if a file without objects has a non-empty mask: CVAT exports polygons and masks only as mask images."""
    for masks in MASK_DIRECTORIES:
        if (mask := path.parent.parent / masks / f"{path.stem}.png").is_file() and read_picture(mask).any():
            raise BerryscopeError(f"{path}: has its berries only in {mask}, which is not read; export as COCO instead")
