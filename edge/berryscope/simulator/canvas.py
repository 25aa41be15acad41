"""A canvas that is drawn back to front and keeps an instance map of its berries."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from berryscope.detections import Detections
from berryscope.simulator.sprites import SPRITE_SPAN, VARIANT_COUNT, render_berry_sprite, render_leaf_sprite

OPAQUE_ALPHA = 190
"""Alpha above this occludes; shadows stay below it."""
_MAX_SPRITE_SIZE = 512
_BARK_COLORS = ((70, 92, 128), (66, 78, 140), (92, 140, 150), (105, 120, 140))


@dataclass(frozen=True, eq=False)
class Scene:
    picture: np.ndarray
    berries: Detections
    """The visible berries. Each box bounds the visible part."""
    ids: np.ndarray
    outlines: list[np.ndarray] | None = None
    """For each berry, a (K, 2) polygon around its visible part."""
    intrinsics: tuple[float, float, float, float] | None = None
    """fx, fy, cx and cy in pixels. Only `Row.view` sets this field and those below."""
    xyz_m: np.ndarray | None = None
    """(N, 3) true berry centers in the camera's optical frame."""
    behind: np.ndarray | None = None
    """(N,) whether the berry is in the background row."""
    depth: np.ndarray | None = None
    """If requested, (H, W) float32 metres as from a depth camera: noisy, with 0 in holes."""
    visible_fractions: np.ndarray | None = None


@dataclass(frozen=True)
class BerrySpec:
    center: complex
    diameter: float
    maturity: int


def make_similarity_matrix(factor: complex, shift: complex) -> np.ndarray:
    """Return the 2 x 3 OpenCV matrix that maps the complex point p to `p * factor + shift`."""
    return np.array([[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]])


def composite_over(background: np.ndarray, foreground: np.ndarray) -> None:
    """Alpha-composite premultiplied BGRA `foreground` onto `background`, in place."""
    transparency = cv2.bitwise_not(cv2.extractChannel(foreground, 3))
    cv2.add(cv2.multiply(background, cv2.merge([transparency] * 4), scale=1 / 255), foreground, dst=background)


class Canvas:
    """Points are complex numbers x + iy, so that rotation and scaling are one multiplication."""

    def __init__(self, pixels: np.ndarray, rng: np.random.Generator) -> None:
        self.pixels = pixels
        self.rng = rng
        self.berries: list[BerrySpec] = []
        self.removed_indices: set[int] = set()
        self._instance_map: np.ndarray = np.zeros(pixels.shape[:2], np.uint16)  # 1 + index of the topmost berry

    def add_berry(self, berry: BerrySpec, brightness: float) -> None:
        """A berry in `removed_indices` leaves no trace, but draws its random numbers so that the rest is unchanged."""
        is_removed = len(self.berries) in self.removed_indices
        self.berries.append(replace(berry, diameter=0) if is_removed else berry)
        variant = int(self.rng.integers(VARIANT_COUNT))
        sprite = render_berry_sprite(berry.maturity, variant, _get_sprite_size(berry.diameter))
        span = berry.diameter * np.exp(1j * self.rng.normal(0, 0.3))
        self._paste_sprite(0 * sprite if is_removed else sprite, berry.center, span, brightness, len(self.berries))

    def add_leaf(self, stalk: complex, span: complex, brightness: float) -> None:
        sprite = render_leaf_sprite(int(self.rng.integers(VARIANT_COUNT)), _get_sprite_size(abs(span)))
        self._paste_sprite(sprite, stalk + span / 2, span, brightness, 0)

    def add_stem(self, path: np.ndarray, thickness: float, brightness: float) -> None:
        """Stems are too thin to count as occluding a berry."""
        bark = np.array(_BARK_COLORS[self.rng.integers(len(_BARK_COLORS))]) * brightness
        for width_fraction, shade, shift in ((1.0, 0.6, 0), (0.6, 1.0, 0.12), (0.2, 1.3, 0.22)):  # highlights
            points = _to_int_points(path - shift * thickness * (1 + 1j))
            color = (*(bark * shade).tolist(), 255)
            cv2.polylines(self.pixels, [points], False, color, max(1, round(width_fraction * thickness)), cv2.LINE_AA)

    def get_visible_mask(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the uint8 mask of the visible pixels of berry `index`, and the x, y of the mask's top left corner."""
        berry = self.berries[index]
        window = self._get_slices(berry.center, berry.diameter / 2 + 2)
        return (self._instance_map[window] == index + 1).astype(np.uint8), np.array([window[1].start, window[0].start])

    def is_berry_visible_at(self, points: np.ndarray) -> np.ndarray:
        """For complex `points` of shape (berries, samples), return whether berry i is topmost at each of row i."""
        height, width = self._instance_map.shape
        rows, columns = points.imag.astype(int), points.real.astype(int)
        instance_ids = self._instance_map[rows.clip(0, height - 1), columns.clip(0, width - 1)]
        return (instance_ids == 1 + np.arange(len(points))[:, None]) & (rows >= 0) & (rows < height)

    def _get_slices(self, center: complex, radius: float) -> tuple[slice, slice]:
        height, width = self._instance_map.shape
        return (
            slice(min(height, max(0, int(center.imag - radius))), min(height, max(0, int(center.imag + radius) + 1))),
            slice(min(width, max(0, int(center.real - radius))), min(width, max(0, int(center.real + radius) + 1))),
        )

    def _paste_sprite(self, sprite: np.ndarray, center: complex, span: complex, brightness: float, label: int) -> None:
        window = self._get_slices(center, abs(span) * SPRITE_SPAN / 2)
        background = self.pixels[window]
        if not background.size:
            return
        scale_rotation = span * SPRITE_SPAN / len(sprite)
        shift = center - complex(window[1].start, window[0].start) - scale_rotation * (len(sprite) - 1) / 2 * (1 + 1j)
        shaded = cv2.transform(sprite, np.diag([*(brightness * self.rng.normal(1, 0.025, 3)), 1]))
        foreground = cv2.warpAffine(shaded, make_similarity_matrix(scale_rotation, shift), background.shape[1::-1])
        composite_over(background, foreground)
        if self.berries:
            self._instance_map[window][foreground[..., 3] > OPAQUE_ALPHA] = label


def _get_sprite_size(span: float) -> int:
    return int(min(_MAX_SPRITE_SIZE, 2 ** np.ceil(np.log2(max(16, span * SPRITE_SPAN * 0.8)))))


def _to_int_points(path: np.ndarray) -> np.ndarray:
    return np.column_stack([path.real, path.imag]).round().astype(np.int32)
