"""The geometry of leaves on shoots and of berries in clusters."""

from collections import defaultdict
from itertools import product

import numpy as np

from berryscope.simulator.canvas import BerrySpec, Canvas

_DIAMETER_BY_MATURITY = (0.84, 0.97, 1.1)
_MIN_SPACING = 0.84  # between neighbors' centers, in diameters: they overlap slightly
_MAX_ATTEMPTS = 12


def make_arc(start: complex, end: complex, bend: float, point_count: int = 12) -> np.ndarray:
    fractions = np.linspace(0, 1, point_count)
    return start + (end - start) * (fractions + 4j * bend * fractions * (1 - fractions))


def draw_shoot(canvas: Canvas, base: complex, span: complex, leaf_length: float, brightness: float) -> None:
    """Draw a twig from `base` to `base + span`, with alternate leaves."""
    rng = canvas.rng
    path = make_arc(base, base + span, rng.normal(0, 0.08), max(3, round(2.6 * abs(span) / leaf_length)))
    canvas.add_stem(path, leaf_length * rng.uniform(0.035, 0.06), brightness)
    for node, stalk in enumerate(path[1:], start=1):
        angle = np.angle(span) + rng.normal(0.9 * (-1) ** node * (node < len(path) - 1), 0.3)
        leaf = leaf_length * rng.uniform(0.65, 1.15) * np.exp(1j * angle)
        canvas.add_leaf(stalk, leaf, brightness * rng.uniform(0.85, 1.12))


def draw_cluster(canvas: Canvas, berries: list[BerrySpec], brightness: float) -> None:
    rng = canvas.rng
    diameter = berries[0].diameter
    top = berries[0].center + diameter * complex(rng.normal(0, 0.5), -1.5)
    canvas.add_stem(make_arc(top + diameter * complex(rng.normal(0, 1), -1), top, 0.1), 0.11 * diameter, brightness)
    for berry in berries:
        canvas.add_stem(make_arc(top, berry.center, rng.normal(0, 0.1)), 0.06 * diameter, brightness)
    for berry in reversed(berries):
        canvas.add_berry(berry, brightness * rng.uniform(0.9, 1.08))


class ClusterPlanner:
    """Places clusters in a rectangle by rejection sampling, so that no berry is hidden by another."""

    def __init__(self, rng: np.random.Generator, top_left: complex, bottom_right: complex, diameter: float) -> None:
        self._rng = rng
        self._top_left, self._bottom_right = top_left, bottom_right
        self._diameter = diameter
        self._cells: dict[tuple[int, int], list[BerrySpec]] = defaultdict(list)

    def place_clusters(self, berry_count: int) -> list[list[BerrySpec]]:
        """Return clusters with `berry_count` berries in total, or fewer if the rectangle is full."""
        clusters: list[list[BerrySpec]] = []
        failures = 0
        while berry_count and failures < 20 * _MAX_ATTEMPTS:
            cluster = self._place_cluster(min(berry_count, int(self._rng.integers(2, 9))))
            failures = 0 if cluster else failures + 1
            berry_count -= len(cluster)
            if cluster:
                clusters.append(cluster)
        return clusters

    def _place_cluster(self, size: int) -> list[BerrySpec]:
        rng, extent = self._rng, self._bottom_right - self._top_left
        class_probabilities = rng.dirichlet((2.0, 1.0, 2.2))
        cluster: list[BerrySpec] = []
        for _ in range(size * _MAX_ATTEMPTS):
            maturity = int(np.searchsorted(class_probabilities[:-1].cumsum(), rng.random()))
            diameter = self._diameter * _DIAMETER_BY_MATURITY[maturity] * rng.uniform(0.92, 1.08)
            if cluster:
                neighbor = cluster[rng.integers(min(3, len(cluster)))]
                step = (diameter + neighbor.diameter) / 2 * rng.uniform(_MIN_SPACING, 1.05)
                center = neighbor.center + step * np.exp(2j * np.pi * rng.random())
            else:
                center = self._top_left + complex(extent.real * rng.random(), extent.imag * rng.random())
            if self._try_place_berry(berry := BerrySpec(center, diameter, maturity)):
                cluster.append(berry)
            if len(cluster) in (0, size):
                break
        return cluster

    def _try_place_berry(self, berry: BerrySpec) -> bool:
        x, y, start, end = berry.center.real, berry.center.imag, self._top_left, self._bottom_right
        if not (start.real <= x <= end.real and start.imag <= y <= end.imag):
            return False
        column, row = int(x // self._diameter), int(y // self._diameter)
        for cell in product((column - 1, column, column + 1), (row - 1, row, row + 1)):
            for placed in self._cells.get(cell, ()):
                if abs(placed.center - berry.center) < _MIN_SPACING * (placed.diameter + berry.diameter) / 2:
                    return False
        self._cells[column, row].append(berry)
        return True
