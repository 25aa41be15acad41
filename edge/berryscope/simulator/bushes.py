"""A bush as billboards at different depths: a cane, leafy shoots and berry clusters."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from berryscope.simulator.canvas import BerrySpec, Canvas
from berryscope.simulator.plants import ClusterPlanner, draw_cluster, draw_shoot, make_arc

BERRY_DIAMETER_M = 0.014
LEAF_LENGTH = 2.5  # in berry diameters, like _BUSH_SPACING
_BUSH_SPACING = 7
BUSH_SPACING_M = _BUSH_SPACING * BERRY_DIAMETER_M
IDS_PER_BUSH = 4096
_SPIRAL = np.arange(48) + 0.5
_SAMPLE_OFFSETS = np.sqrt(_SPIRAL / len(_SPIRAL)) * np.exp(2.39996j * _SPIRAL) / 2  # uniform over a disc of diameter 1


@dataclass(frozen=True, eq=False)
class Billboard:
    """A BGRA image that always faces the camera. Its points are complex numbers, in pixels from its center."""

    pixels: np.ndarray
    pixel_size_m: float
    position_m: np.ndarray  # of its center: along the row, down, and away from the camera path
    layer: float
    """From 0 at the front of the bush to 1 at its back. It sets the draw order at equal depth."""
    sway_phase: float
    sway_rate: float
    ids: np.ndarray
    classes: np.ndarray
    centers: np.ndarray
    diameters: np.ndarray
    sample_points: np.ndarray  # (berries, samples) points spread over each berry, to test its visibility
    is_unoccluded: np.ndarray
    """(berries, samples) whether the billboard's own leaves and berries leave that point visible."""


@dataclass(frozen=True)
class RowLayout:
    """Parameters common to the bushes of one row, which are laid out in the pixels of a camera facing its front."""

    seed: tuple[int, ...]
    front_m: float
    back_m: float
    focal_length: float
    height_pixels: float
    density: float

    def generate_bush(self, index: int, removed_ids: frozenset[int]) -> list[Billboard]:
        rng = np.random.default_rng([*self.seed, index % 2**32])
        diameter = self.focal_length * BERRY_DIAMETER_M / self.front_m
        height, spread = self.height_pixels, 0.62 * _BUSH_SPACING * diameter
        bush = _BushBuilder(self, index, rng, rng.uniform(0, 2 * np.pi), rng.uniform(2, 5), [], removed_ids)

        bush.add_cane(complex(rng.uniform(-spread, spread), rng.uniform(-0.3, -0.1) * height))
        for coverage, front, back in (0.5, 0.6, 1.0), (0.12, 0.0, 0.6):
            for _ in range(rng.poisson(coverage * height / diameter * _BUSH_SPACING / (2.2 * LEAF_LENGTH**2))):
                position = complex(rng.uniform(-spread, spread), rng.uniform(-0.33, 0.4) * height)
                bush.add_leaves(position, rng.uniform(front, back))
        planner = ClusterPlanner(rng, complex(-spread, -0.36 * height), complex(spread, 0.38 * height), diameter)
        for cluster in planner.place_clusters(round(self.density * rng.uniform(0.8, 1.2) * height / diameter * 1.1)):
            bush.add_cluster(cluster, rng.uniform(0, 0.9))
        return bush.billboards


@dataclass
class _BushBuilder:
    layout: RowLayout
    index: int
    rng: np.random.Generator
    sway_phase: float
    sway_rate: float
    billboards: list[Billboard]
    removed_ids: frozenset[int]

    @property
    def _next_id(self) -> int:
        return self.index * IDS_PER_BUSH + sum(len(billboard.ids) for billboard in self.billboards)

    def add_cane(self, tip: complex) -> None:
        layer, height = 0.95, self.layout.height_pixels
        diameter, base = self._get_berry_pixels(layer), 0.52j * height
        canvas, center = self._create_canvas(abs(tip.real) + 4 * diameter, abs(tip - base) + diameter)
        path = make_arc(center + (base - tip) / 2, center + (tip - base) / 2, self.rng.normal(0, 0.04))
        canvas.add_stem(path, diameter * self.rng.uniform(0.18, 0.34), 0.8 * _get_brightness(layer))
        self._add_billboard(canvas, (base + tip) / 2, layer)

    def add_leaves(self, position: complex, layer: float) -> None:
        leaf_length = LEAF_LENGTH * self._get_berry_pixels(layer)
        canvas, center = self._create_canvas(5 * leaf_length, 5 * leaf_length)
        for shade in (0.75, 1.0) if layer > 0.5 else (1.0,):
            self._draw_shoot(canvas, center, leaf_length, shade * _get_brightness(layer))
        self._add_billboard(canvas, position, layer)

    def add_cluster(self, planned: list[BerrySpec], layer: float) -> None:
        diameter, position = self._get_berry_pixels(layer), planned[0].center
        scale = diameter / self._get_berry_pixels(0)
        canvas, center = self._create_canvas(13 * diameter, 13 * diameter)
        self._draw_shoot(canvas, center - 1j * diameter, LEAF_LENGTH * diameter, 0.9 * _get_brightness(layer))
        berries = [
            replace(berry, center=center + scale * (berry.center - position), diameter=scale * berry.diameter)
            for berry in planned
        ]
        canvas.removed_indices = {berry_id - self._next_id for berry_id in self.removed_ids}
        draw_cluster(canvas, berries, _get_brightness(layer))
        self._add_billboard(canvas, position, layer)

    def _draw_shoot(self, canvas: Canvas, center: complex, leaf_length: float, brightness: float) -> None:
        span = leaf_length * self.rng.uniform(1.3, 2) * np.exp(1j * self.rng.normal(-np.pi / 2, 0.9))
        draw_shoot(canvas, center - span / 2, span, leaf_length, brightness * self.rng.uniform(0.85, 1.12))

    def _get_distance_m(self, layer: float) -> float:
        return self.layout.front_m + layer * (self.layout.back_m - self.layout.front_m)

    def _get_berry_pixels(self, layer: float) -> float:
        return self.layout.focal_length * BERRY_DIAMETER_M / self._get_distance_m(layer)

    def _create_canvas(self, width: float, height: float) -> tuple[Canvas, complex]:
        pixels = np.zeros((int(height) + 1, int(width) + 1, 4), np.uint8)
        return Canvas(pixels, self.rng), complex(width, height) / 2

    def _add_billboard(self, canvas: Canvas, position: complex, layer: float) -> None:
        """Crop `canvas` to its content, and place it so that the canvas center projects to `position`."""
        layout, distance_m = self.layout, self._get_distance_m(layer)
        pixel_size_m = distance_m / layout.focal_length
        x, y, width, height = cv2.boundingRect(cv2.extractChannel(canvas.pixels, 3))
        if not width:
            return
        center = complex(x + width / 2, y + height / 2)
        shift = (center - complex(*canvas.pixels.shape[1::-1]) / 2) * pixel_size_m
        along_m = self.index * BUSH_SPACING_M + position.real * layout.front_m / layout.focal_length
        centers = np.array([berry.center for berry in canvas.berries], complex)
        diameters = np.array([berry.diameter for berry in canvas.berries])
        sample_points = centers[:, None] + diameters[:, None] * _SAMPLE_OFFSETS
        self.billboards.append(
            Billboard(
                pixels=canvas.pixels[y : y + height, x : x + width].copy(),
                pixel_size_m=pixel_size_m,
                position_m=np.array([along_m + shift.real, position.imag * pixel_size_m + shift.imag, distance_m]),
                layer=layer,
                sway_phase=self.sway_phase + self.rng.normal(0, 0.8),
                sway_rate=self.sway_rate,
                ids=self._next_id + np.arange(len(centers)),
                classes=np.array([berry.maturity for berry in canvas.berries], np.intp),
                centers=centers - center,
                diameters=diameters,
                sample_points=sample_points - center,
                is_unoccluded=canvas.is_berry_visible_at(sample_points),
            )
        )


def _get_brightness(layer: float) -> float:
    return 1.08 - 0.28 * layer
