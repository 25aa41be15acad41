"""An endless 3D row of bushes, rendered by a pinhole camera that moves along it."""

from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from berryscope.detections import Detections
from berryscope.simulator.backdrops import draw_foliage, render_landscape
from berryscope.simulator.bushes import (
    BERRY_DIAMETER_M,
    BUSH_SPACING_M,
    IDS_PER_BUSH,
    LEAF_LENGTH,
    Billboard,
    RowLayout,
)
from berryscope.simulator.canvas import OPAQUE_ALPHA, Canvas, Scene, composite_over, make_similarity_matrix
from berryscope.simulator.depth_camera import simulate_depth_sensor

_FOCAL_LENGTH = 0.74  # relative to max(width, height): a field of view of 68 degrees
_BUSH_RADIUS_M = 11 * BERRY_DIAMETER_M  # from its center to its farthest leaf
_MAX_VIEW_ANGLE = np.radians(72)  # from the row's normal; bushes beyond it are culled
_BACKGROUND_OFFSET_M = 1.0  # from the last bush to the sky and soil
_NEAR_PLANE_M = 0.05
_WIND_DIRECTION = np.array([1, 0.3, 0])
_INNER_SAMPLES = 36  # of a berry's sample points: the others can be beyond its oblate contour
_MIN_VISIBLE_FRACTION = 0.4  # of a berry, for it to be in the ground truth


class _Projection(NamedTuple):
    """A billboard in one view. Its point p projects to `center + p * scale`; the complex `scale` includes the roll."""

    billboard: Billboard
    center: complex
    scale: complex
    depth_m: float
    is_background_row: bool


class Row:
    """`berry_pixels` is the diameter of the nearest berries, and `sway` their wind amplitude, both in pixels.

    `parallax` is how much slower the deepest berries move than the nearest: at 0.5 they are twice as far. `turn` is the
    camera's yaw and `shake` its jitter, in degrees. `next_row_m` adds a row that far behind this row's front.
    """

    def __init__(
        self,
        seed: int = 0,
        width: int = 1280,
        height: int = 720,
        berry_pixels: float = 46,
        parallax: float = 0.5,
        sway: float = 4.0,
        density: float = 1.0,
        turn: float = 0.0,
        shake: float = 0.0,
        next_row_m: float | None = None,
    ) -> None:
        self.seed, self.width, self.height = seed, width, height
        self.berry_pixels, self.parallax, self.sway, self.density = berry_pixels, parallax, sway, density
        self.turn, self.shake = turn, shake
        self._focal = _FOCAL_LENGTH * max(width, height)
        self.intrinsics = (self._focal, self._focal, width / 2, height / 2)
        self.metres_per_pixel = BERRY_DIAMETER_M / berry_pixels  # the unit of `position` in `view`
        front_m = self._focal * self.metres_per_pixel
        thickness_m = front_m / (1 - parallax) - front_m
        fronts = [front_m] if next_row_m is None else [front_m, front_m + next_row_m]
        self._layouts = [
            RowLayout((seed, 4 + number), near, near + thickness_m, self._focal, height * front_m / near, density)
            for number, near in enumerate(fronts)
        ]
        cache_size = sum(len(self._find_bushes_in_view(layout, 0, -front_m)) + 2 for layout in self._layouts)
        self._get_bush = lru_cache(maxsize=cache_size)(RowLayout.generate_bush)
        self._removed_ids: dict[tuple[RowLayout, int], frozenset[int]] = {}
        self._background = self._render_background()
        self._background_m = self._layouts[-1].back_m + _BACKGROUND_OFFSET_M

    def view(self, position: float, seconds: float = 0.0, depth: bool = False, closer_m: float = 0.0) -> Scene:
        """Render the camera's view at time `seconds`, `position` pixels to the right and `closer_m` towards the row."""
        camera_m = np.array([position * self.metres_per_pixel, 0, closer_m])
        pitch, yaw, roll = np.radians(self.shake) * np.sin(np.array([5.1, 2.3, 3.7]) * seconds)
        projections = self._project_billboards(camera_m, (pitch, yaw + np.radians(self.turn), roll), seconds)
        pixels = self._crop_background(camera_m[0], pitch, yaw, roll)
        instance_map = np.full((self.height, self.width), len(projections), np.uint16)  # topmost billboard
        for index, projection in enumerate(projections):
            self._draw_billboard(projection, pixels, instance_map, index)
        depth_m = None
        if depth:
            rng = np.random.default_rng([self.seed, 2, round(1000 * (position + 997 * seconds)) % 2**32])
            depth_m = simulate_depth_sensor(self._render_depth(projections, instance_map), rng)
        return self._build_scene(cv2.cvtColor(pixels, cv2.COLOR_BGRA2BGR), projections, instance_map, depth_m)

    def remove_berry(self, berry_id: int) -> None:
        """Remove a berry, by its value in `Scene.ids`, from all later views."""
        id_in_row, layout_index = divmod(int(berry_id), 2)
        bush = self._layouts[layout_index], id_in_row // IDS_PER_BUSH
        self._removed_ids[bush] = self._removed_ids.get(bush, frozenset()) | {id_in_row}

    def _find_bushes_in_view(self, layout: RowLayout, along_m: float, closer_m: float) -> range:
        half_view = np.arctan(self.width / 2 / self._focal) + np.radians(2 * self.shake)
        angles = (np.radians(self.turn) + np.array([-half_view, half_view])).clip(-_MAX_VIEW_ANGLE, _MAX_VIEW_ANGLE)
        edges = along_m + np.outer(np.tan(angles), np.array([layout.front_m, layout.back_m]) - closer_m)
        first, last = (edges.min() - _BUSH_RADIUS_M) / BUSH_SPACING_M, (edges.max() + _BUSH_RADIUS_M) / BUSH_SPACING_M
        return range(int(np.ceil(first)), int(np.floor(last)) + 1)

    def _project_billboards(
        self, camera_m: np.ndarray, angles: tuple[float, float, float], seconds: float
    ) -> list[_Projection]:
        """Project the billboards in front of the camera, farthest first. `angles` is pitch, yaw and roll in radians."""
        pitch, yaw, roll = angles
        rotation = cv2.Rodrigues(np.array([pitch, 0, roll]))[0] @ cv2.Rodrigues(np.array([0, -yaw, 0.0]))[0]
        principal_point, roll_factor, projections = complex(self.width, self.height) / 2, np.exp(1j * roll), []
        for layout in self._layouts:
            for index in self._find_bushes_in_view(layout, camera_m[0], camera_m[2]):
                for billboard in self._get_bush(layout, index, self._removed_ids.get((layout, index), frozenset())):
                    phase = billboard.sway_phase + billboard.sway_rate * seconds
                    sway_m = self.sway * self.metres_per_pixel * np.sin(phase)
                    x, y, z = rotation @ (billboard.position_m + sway_m * _WIND_DIRECTION - camera_m)
                    if z > _NEAR_PLANE_M:
                        center = principal_point + complex(x, y) * self._focal / z
                        scale = roll_factor * billboard.pixel_size_m * self._focal / z
                        projections.append(_Projection(billboard, center, scale, z, layout is not self._layouts[0]))
        return sorted(projections, key=lambda projection: (-round(projection.depth_m, 6), -projection.billboard.layer))

    def _draw_billboard(self, projection: _Projection, image: np.ndarray, instance_map: np.ndarray, index: int) -> None:
        billboard, center, scale, _, _ = projection
        half_height, half_width = len(billboard.pixels) / 2, billboard.pixels.shape[1] / 2
        extent_x = abs(scale.real) * half_width + abs(scale.imag) * half_height
        extent_y = abs(scale.real) * half_height + abs(scale.imag) * half_width
        x0, x1 = max(0, int(center.real - extent_x)), min(self.width, int(center.real + extent_x) + 1)
        y0, y1 = max(0, int(center.imag - extent_y)), min(self.height, int(center.imag + extent_y) + 1)
        if x0 < x1 and y0 < y1:
            shift = center - scale * complex(half_width, half_height) - complex(x0, y0)
            warped = cv2.warpAffine(billboard.pixels, make_similarity_matrix(scale, shift), (x1 - x0, y1 - y0))
            composite_over(image[y0:y1, x0:x1], warped)
            np.copyto(instance_map[y0:y1, x0:x1], np.uint16(index), where=cv2.extractChannel(warped, 3) > OPAQUE_ALPHA)

    def _render_depth(self, projections: list[_Projection], instance_map: np.ndarray) -> np.ndarray:
        """Return exact (H, W) depth in metres: a billboard is a plane, with its berries as spheres centered on it."""
        plane_depths = np.array([*(projection.depth_m for projection in projections), self._background_m], np.float32)
        depth = plane_depths[instance_map]
        for index, (billboard, center, scale, depth_m, _) in enumerate(projections):
            radii = billboard.diameters * abs(scale) / 2
            for point, radius in zip(center + billboard.centers * scale, radii, strict=True):
                x = np.arange(max(0, int(point.real - radius)), min(self.width, int(point.real + radius) + 1))
                y = np.arange(max(0, int(point.imag - radius)), min(self.height, int(point.imag + radius) + 1))
                window = np.ix_(y, x)
                height = np.sqrt((radius**2 - (x - point.real) ** 2 - (y[:, None] - point.imag) ** 2).clip(0))
                surface = np.minimum(depth[window], depth_m * (1 - height / self._focal))
                depth[window] = np.where(instance_map[window] == index, surface, depth[window])
        return depth

    def _build_scene(
        self, image: np.ndarray, projections: list[_Projection], instance_map: np.ndarray, depth: np.ndarray | None
    ) -> Scene:
        indices = [index for index, projection in enumerate(projections) if len(projection.billboard.ids)]
        if not indices:
            ids = np.empty(0, np.intp)
            return Scene(image, Detections.empty(), ids, None, self.intrinsics, np.empty((0, 3)), ids > 0, depth)
        billboards, *columns = zip(*(projections[index] for index in indices), strict=True)
        berry_counts = [len(billboard.ids) for billboard in billboards]
        labels, origins, scales, depths, behind = (np.repeat(column, berry_counts) for column in (indices, *columns))
        ids, classes, centers, diameters, points, is_unoccluded = (
            np.concatenate([getattr(billboard, name) for billboard in billboards])
            for name in ("ids", "classes", "centers", "diameters", "sample_points", "is_unoccluded")
        )
        points = origins[:, None] + points * scales[:, None]
        x, y = points.real.clip(0, self.width - 1), points.imag.clip(0, self.height - 1)
        is_topmost = instance_map[y.astype(int), x.astype(int)] == labels[:, None]
        is_shown = is_unoccluded & (x + 1j * y == points) & is_topmost
        is_visible = is_shown.mean(axis=1) >= _MIN_VISIBLE_FRACTION

        visible_points = np.where(is_shown[..., None], np.dstack([x, y]), np.nan)[is_visible]
        margin = 0.065 * (diameters * np.abs(scales))[is_visible, None]  # beyond the outermost samples
        boxes = np.hstack([np.nanmin(visible_points, axis=1) - margin, np.nanmax(visible_points, axis=1) + margin])
        boxes = boxes.clip(0, [self.width, self.height] * 2).astype(np.float32)
        rays = (origins + centers * scales - complex(self.width, self.height) / 2) / self._focal
        xyz_m = np.column_stack([rays.real * depths, rays.imag * depths, depths])
        detections = Detections(boxes, np.ones(len(boxes), np.float32), classes[is_visible])
        ids = (2 * ids + behind)[is_visible]  # each row numbers its own berries
        xyz_m, behind, fractions = (
            xyz_m[is_visible],
            behind[is_visible],
            is_shown[is_visible, :_INNER_SAMPLES].mean(axis=1),
        )
        return Scene(image, detections, ids, None, self.intrinsics, xyz_m, behind, depth, fractions)

    def _crop_background(self, along_m: float, pitch: float, yaw: float, roll: float) -> np.ndarray:
        center, roll_factor = complex(self.width, self.height) / 2, np.exp(1j * roll)
        offset = self._focal * complex(along_m / self._background_m + yaw, pitch)
        start = complex(offset.real % (4 * self.width), offset.imag)  # the strip and its mirror image repeat
        matrix = make_similarity_matrix(roll_factor, center - roll_factor * (center + start))
        size = (self.width, self.height)
        return cv2.warpAffine(self._background, matrix, size, flags=cv2.INTER_NEAREST, borderMode=cv2.BORDER_REFLECT)

    def _render_background(self) -> np.ndarray:
        """Render blurred sky, soil and distant bushes as a periodic strip, so that any window can be cropped."""
        rng = np.random.default_rng([self.seed, 3])
        size = (self.width, self.height // 2 + 1)
        canvas = Canvas(render_landscape(rng, *size, horizon=0.4), rng)
        leaf_length = max(0.35 * LEAF_LENGTH * self.berry_pixels, self.height / 30)
        draw_foliage(canvas, leaf_length, coverage=2.2, brightness=0.42, top=0.22, bottom=0.74)
        draw_foliage(canvas, leaf_length, coverage=0.8, brightness=0.62, top=0.14, bottom=0.7)
        strip = cv2.resize(cv2.GaussianBlur(canvas.pixels, (0, 0), 1.3), (2 * self.width, self.height))
        return np.hstack([strip, strip[:, ::-1], strip[:, : self.width]])
