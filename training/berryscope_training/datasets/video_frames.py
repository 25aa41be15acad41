"""Recognition of images that are frames of one video. Neighboring frames show the same berries."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from berryscope.errors import BerryscopeError
from berryscope.pictures.opening import open_image
from berryscope_training.datasets.sample import Sample

# `label draft` puts a rank before the name, and a hash after it.
_NUMBERED_NAME = re.compile(r"(\d{4,}-(?=.*-h[0-9a-f]{7}$))?(?P<series>.*?)(?P<number>\d+)(-h[0-9a-f]{7})?")
_VIDEO_SERIES = re.compile(r"(frame|[_.](mp4|mov|avi|mkv|mts|m4v|webm))[ _-]?$", re.IGNORECASE)
_MIN_SERIES_LENGTH, _PROBED_PAIR_COUNT = 4, 5
_THUMBNAIL_SIZE = 128
_MIN_OVERLAP_RESPONSE = 0.15  # unrelated photos of bushes have a median of about 0.05


class VideoFrame(NamedTuple):
    video: str
    number: int


def find_video_frames(samples: Iterable[Sample]) -> dict[Path, VideoFrame]:
    """Return the frames among `samples`: numbered series with a video's name, or whose neighbors overlap."""
    by_series: dict[str, dict[Path, int]] = defaultdict(dict)
    for sample in samples:
        if match := _NUMBERED_NAME.fullmatch(sample.source_photo):
            by_series[match["series"]][sample.path] = int(match["number"])
    frames: dict[Path, VideoFrame] = {}
    for series, numbers in by_series.items():
        # CVAT names the frames of every video alike, so repeated names mean one video per directory.
        has_repeats = len({path.name for path in numbers}) < len(numbers)
        videos: dict[str, dict[Path, int]] = defaultdict(dict)
        for path, number in numbers.items():
            videos[f"{path.parent if has_repeats else ''}/{series}"][path] = number
        for video, members in videos.items():
            path_by_number = sorted({number: path for path, number in sorted(members.items())}.items())
            if _VIDEO_SERIES.search(series) or _do_neighbors_overlap([path for _, path in path_by_number]):
                frames |= {path: VideoFrame(video, number) for path, number in members.items()}
    return frames


def _do_neighbors_overlap(paths: Sequence[Path]) -> bool:
    """Return whether most of a few consecutive pairs of `paths` are shifted views of one scene."""
    if len(paths) >= _MIN_SERIES_LENGTH:
        pairs = list(pairwise(paths))[:: max(1, len(paths) // _PROBED_PAIR_COUNT)]
        window = cv2.createHanningWindow((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), cv2.CV_32F)
        with suppress(BerryscopeError, OSError):  # an unreadable image is reported when it is loaded
            responses = [cv2.phaseCorrelate(_read_detail(a), _read_detail(b), window)[1] for a, b in pairs]
            return bool(np.median(responses) > _MIN_OVERLAP_RESPONSE)
    return False


def _read_detail(path: Path) -> np.ndarray:
    """Return a zero-mean grayscale thumbnail, so that uniform images do not correlate."""
    with open_image(path) as image:
        image.draft("L", (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        gray = np.asarray(image.convert("L").resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)), np.float32)
    return gray - gray.mean()
