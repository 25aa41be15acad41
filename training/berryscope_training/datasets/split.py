"""Train/validation splits that keep all tiles and copies of one source photo, and the frames of one video, together."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from berryscope.errors import BerryscopeError
from berryscope_training.datasets.sample import Sample
from berryscope_training.datasets.video_frames import find_video_frames

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
UPLOAD_PREFIX = re.compile(r"^((?=\d*[a-f])[0-9a-f]{8}(-|__))+")
"""Label Studio puts eight hexadecimal digits before a name. With no letter among them, they are more likely a date."""
_COPY_SUFFIX = re.compile(
    r"""(
        (_(jpe?g|png|webp|bmp|tiff?))?\.rf\.[0-9a-z]+           # Roboflow
      | [_-](aug(mented)?|[hv]?flip(ped)?|rot(ated?)?|tile|crop|patch|slice)([_-]?\d+){0,2}
      | [ _-]+copy(\ \(?\d+\)?)?
    )+$""",
    re.VERBOSE | re.IGNORECASE,
)
_TILE_SUFFIX = re.compile(r"((_\d{1,5}){4}|([_-]\d{1,2}){2}|_r\d+_?c\d+|_x\d+_?y\d+)$", re.IGNORECASE)
_MAX_WHOLE_VIDEO_FRACTION = 0.75
_NEIGHBOR_FRAMES = 100
"""At walking speed, a berry stays in view for about this many frames."""


def infer_source_photo(image_path: Path) -> str:
    """Return the stem without the suffixes that tiling and augmentation tools add. Over-merging is the safe error."""
    stem = UPLOAD_PREFIX.sub("", image_path.stem)
    return _COPY_SUFFIX.sub("", _TILE_SUFFIX.sub("", _COPY_SUFFIX.sub("", stem))) or image_path.stem


def parse_split_name(names: Iterable[str]) -> str | None:
    """Return `train`, `val` or `test` from the last name that has a split word, such as `instances_val2017`."""
    words = [word for name in names for word in re.findall(r"[a-z]+", name.casefold())]
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), None)


def split_by_source_photo(
    samples: Sequence[Sample], val_fraction: float = 0.15, seed: int = 0
) -> tuple[list[Sample], list[Sample]]:
    """Return (train, val), both non-empty. `val` has whole photos and videos, and about `val_fraction` of the samples.

    A video with most of the samples is cut in time instead, and some frames before the cut are in neither split.
    """
    frames = find_video_frames(samples)
    sources = [frames[sample.path].video if sample.path in frames else sample.source_photo for sample in samples]
    sizes = Counter(sources)
    for source, size in sizes.most_common(1):
        numbers = {path: frame.number for path, frame in frames.items() if frame.video == source}
        if size > _MAX_WHOLE_VIDEO_FRACTION * len(samples) and len(set(numbers.values())) > 1:
            return _split_video_in_time(samples, numbers, val_fraction)
    if len(sizes) < 2:
        raise BerryscopeError(
            f"judging by their names, all {len(samples)} images come from one photo ({', '.join(sizes)}), so none "
            "can be held out; label more photos, or give different photos different names"
        )
    # Ordered by hash, so that adding photos later moves few of the others across.
    order = sorted(sizes, key=lambda photo: hashlib.sha256(f"{seed}/{photo}".encode()).digest())
    order.insert(0, order.pop(next(index for index, photo in enumerate(order) if 2 * sizes[photo] <= len(samples))))
    val_photos, remaining = {order[0]}, val_fraction * len(samples) - sizes[order[0]]
    for photo in order[1:-1]:
        if remaining >= sizes[photo] / 2:
            val_photos.add(photo)
            remaining -= sizes[photo]
    train = [sample for sample, source in zip(samples, sources, strict=True) if source not in val_photos]
    return train, [sample for sample, source in zip(samples, sources, strict=True) if source in val_photos]


def _split_video_in_time(
    samples: Sequence[Sample], numbers: Mapping[Path, int], val_fraction: float
) -> tuple[list[Sample], list[Sample]]:
    """Hold out the last frames in `numbers`, and drop their neighbors: at most as many again."""
    order = sorted(set(numbers.values()))
    val_count = min(max(1, round(val_fraction * len(order))), len(order) - 1)
    first_val = order[-val_count]
    last_train = max(first_val - _NEIGHBOR_FRAMES - 1, order[max(0, len(order) - 2 * val_count - 1)])
    train = [sample for sample in samples if numbers.get(sample.path, -1) <= last_train]
    return train, [sample for sample in samples if numbers.get(sample.path, -1) >= first_val]


def find_leaked_samples(train: Sequence[Sample], val: Sequence[Sample]) -> dict[Path, str]:
    """Map the samples of each photo that is in both splits, or video with neighbors in both, to that source.

    A shared plain name (train/1.jpg, val/1.jpg) is not a leak.
    """
    samples, train_paths = (*train, *val), {sample.path for sample in train}
    copied = {sample.source_photo for sample in samples if sample.source_photo != sample.path.stem}
    copied |= {sample.source_photo for sample in val if sample.path in train_paths}
    photos = copied & {sample.source_photo for sample in train} & {sample.source_photo for sample in val}
    frames = find_video_frames(samples)
    train_frames = {frames[path] for path in train_paths & frames.keys()}
    videos = {
        video
        for video, number in {frames[sample.path] for sample in val if sample.path in frames}
        if any((video, number + offset) in train_frames for offset in range(-_NEIGHBOR_FRAMES, _NEIGHBOR_FRAMES + 1))
    }
    leaked = {sample.path: sample.source_photo for sample in samples if sample.source_photo in photos}
    return leaked | {path: frame.video for path, frame in frames.items() if frame.video in videos}
