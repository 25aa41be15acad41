"""Camera trajectories along a row, and their ground-truth counts."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count, islice

import numpy as np

from berryscope.detections import count_by_maturity
from berryscope.simulator.canvas import Scene
from berryscope.simulator.row import Row

_MIN_VISIBLE_FRAMES = 3


def generate_positions(frames: int | None = None, speed: float = 24) -> Iterator[float]:
    """Yield `frames` positions at a constant `speed` in pixels per frame; endless if `frames` is None."""
    return islice(count(0.0, speed), frames)


def hesitate(length: float, speed: float = 24, back_up: float = 600, pause: int = 15) -> list[float]:
    """Return positions in pixels up to `length`, with a stop of `pause` frames and a reversal by `back_up` at 2/3."""
    reverse_at = 2 * length / 3
    resume_at = max(0, reverse_at - back_up)
    forward, backward = np.arange(0, reverse_at, speed), np.arange(reverse_at, resume_at, -speed)
    return np.concatenate([forward, [reverse_at] * pause, backward, np.arange(resume_at, length, speed)]).tolist()


def film(row: Row, positions: Iterable[float], fps: float = 15, depth: bool = False) -> Iterator[Scene]:
    return (row.view(position, number / fps, depth) for number, position in enumerate(positions))


def true_counts(scenes: Iterable[Scene]) -> dict[str, int]:
    """Count by maturity the foreground berries visible in at least 3 `scenes`, or in all if there are fewer."""
    hit_counts: Counter[tuple[int, int]] = Counter()
    frame_count = 0
    for scene in scenes:
        foreground = slice(None) if scene.behind is None else ~scene.behind
        hit_counts.update(zip(scene.ids[foreground].tolist(), scene.berries.classes[foreground].tolist(), strict=True))
        frame_count += 1
    min_hits = min(frame_count, _MIN_VISIBLE_FRAMES)
    return count_by_maturity(np.array([label for (_, label), hits in hit_counts.items() if hits >= min_hits], int))
