"""The simulated row as a depth camera. A frame is rendered only when read."""

import threading
import time
from collections.abc import Iterable, Iterator
from functools import partial

from berryscope.camera.frames import CameraSettings, PendingShot, Shot, ShotGenerator
from berryscope.simulator import Row, Scene, film, generate_positions, hesitate

DEMO_POSITIONS = hesitate(2400, speed=32, back_up=400, pause=10)
_WALKING_SPEED = 0.3  # image widths per second


def simulate_pass(settings: CameraSettings, frames: int | None = None) -> Iterator[Scene]:
    """Yield the scenes of the sources `simulator` and `simulator:FRAMES`, with ground truth."""
    return film(_build_row(settings), _compute_positions(settings, frames), settings.fps)


def iter_shots(settings: CameraSettings, frames: int | None, stop: threading.Event) -> ShotGenerator:
    row = _build_row(settings)
    for number, position in enumerate(_compute_positions(settings, frames)):
        yield PendingShot(partial(_render_shot, row, position, number / settings.fps, is_live=False))


def iter_live_shots(settings: CameraSettings, stop: threading.Event) -> ShotGenerator:
    row, started = _build_row(settings), time.monotonic()
    while not stop.wait((started - time.monotonic()) % (1 / settings.fps)):
        seconds = time.monotonic() - started
        yield PendingShot(partial(_render_shot, row, seconds * _WALKING_SPEED * settings.width, seconds, is_live=True))


def _render_shot(row: Row, position: float, seconds: float, is_live: bool) -> Shot:
    scene = row.view(position, seconds, depth=True)
    return Shot(scene.picture, None if is_live else seconds, depth=scene.depth, intrinsics=row.intrinsics)


def _compute_positions(settings: CameraSettings, frames: int | None) -> Iterable[float]:
    positions = DEMO_POSITIONS if frames is None else generate_positions(frames)
    return (settings.width / 1280 * position for position in positions)


def _build_row(settings: CameraSettings) -> Row:
    return Row(width=settings.width, height=settings.height)
