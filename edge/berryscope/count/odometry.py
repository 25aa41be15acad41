"""Row odometry: the row length that a pass has covered, and the distance at which the background row starts."""

from dataclasses import dataclass, field

import numpy as np

from berryscope.count.pose import Pose

_ROW_DEPTH_M = 1.0  # rows are 2 to 3 m apart, and berries deeper than this in a bush are rarely visible
_BOUNDARY_FACTORS = 1.15 ** np.arange(8)
_FRONT_QUANTILE, _MIN_FRONT_BERRIES, _HISTORY_LENGTH = 0.1, 6, 300
_MIN_BASELINE = 0.5  # in view widths, to estimate the row's direction


@dataclass(eq=False)
class RowOdometer:
    """Integrates the camera's look-at point, which does not move when the camera only approaches the row.

    Steps are summed in the camera frame, so that rotational drift of the map cannot bend the row.
    """

    depth_m: float = 0.5  # moving average of the median berry depth
    view_size_m: np.ndarray = field(default_factory=lambda: np.zeros(2))  # width and height of the view at `depth_m`
    look_at_point_m: np.ndarray = field(default_factory=lambda: np.zeros(3))
    endpoints_m: np.ndarray = field(default_factory=lambda: np.zeros((2, 3)))
    """The two look-at points that are farthest apart."""
    endpoint_view_sizes_m: np.ndarray = field(default_factory=lambda: np.zeros((2, 2)))
    distances_m: np.ndarray = field(default_factory=lambda: np.empty(0))
    """Of the latest berries from the camera trajectory."""
    row_boundary_m: float = np.inf  # berries farther than this from the trajectory belong to the background row
    follows_plot: bool = False  # whether the first view's berries were counted for the previous plot

    @property
    def length_m(self) -> float:
        """The distance between the endpoints, plus half a view beyond each."""
        margin_m = 0 if self.follows_plot else self._project_onto_row(self.endpoint_view_sizes_m.mean(axis=0))
        return float(np.linalg.norm(self.endpoints_m[1] - self.endpoints_m[0])) + margin_m

    def update(self, previous: Pose, current: Pose, image_extent: np.ndarray, depths_m: np.ndarray) -> np.ndarray:
        """Advance to a frame with berries at `depths_m`. Return the look-at point's (3,) step in view widths."""
        step_m = current.rotation @ (current.position_m - previous.position_m - previous.rotation[2] * self.depth_m)
        step_m[2] += self.depth_m
        depth_change_m = 0.0
        if berry_count := len(depths_m):
            median_m = float(np.sort(depths_m)[berry_count // 2])
            if self.view_size_m.any():
                depth_change_m = (median_m - self.depth_m) * 0.3 * berry_count / (berry_count + 10)
                self.depth_m += depth_change_m
            else:
                self.depth_m, self.endpoint_view_sizes_m[:] = median_m, image_extent * median_m
            self.view_size_m = image_extent * self.depth_m
        self._move_look_at_point(step_m + np.array([0, 0, depth_change_m]))
        return step_m / (image_extent.max() * self.depth_m)

    def _move_look_at_point(self, step_m: np.ndarray) -> None:
        self.look_at_point_m = self.look_at_point_m + step_m
        squared_distances = ((self.endpoints_m - self.look_at_point_m) ** 2).sum(axis=1)
        if squared_distances.max() > ((self.endpoints_m[1] - self.endpoints_m[0]) ** 2).sum():
            nearest = squared_distances.argmin()
            self.endpoints_m[nearest], self.endpoint_view_sizes_m[nearest] = self.look_at_point_m, self.view_size_m

    def advance_half_view(self) -> None:
        """Apply the step that is assumed between two frames when tracking is lost."""
        direction = self._estimate_row_direction()
        sign = 1 if direction @ (self.look_at_point_m - self.endpoints_m.mean(axis=0)) >= 0 else -1
        self._move_look_at_point(direction * sign * self._project_onto_row(self.view_size_m) / 2)

    def start_plot(self) -> None:
        """Reset the length for the next plot, which starts where the current view ends."""
        self.endpoints_m = np.array([self.look_at_point_m, self.look_at_point_m])
        self.follows_plot = bool(self.view_size_m.any())

    def classify_background(self, xyz_m: np.ndarray, relative_depth_std: np.ndarray, is_new: np.ndarray) -> np.ndarray:
        """Update `row_boundary_m`, and return a mask of the (3, N) camera-frame `xyz_m` in the background row.

        `is_new` is true once per berry, when its depth has converged.
        """
        along = self._estimate_row_direction() @ xyz_m
        distances = np.sqrt(np.maximum((xyz_m * xyz_m).sum(axis=0) - along**2, 0))
        if not len(self.distances_m) and not is_new.any():  # no depth has converged yet, so use this frame's
            self.row_boundary_m = _estimate_row_boundary(np.sort(distances))
        elif is_new.any():
            self.distances_m = np.concatenate([self.distances_m, distances[is_new]])[-_HISTORY_LENGTH:]
            self.row_boundary_m = _estimate_row_boundary(np.sort(self.distances_m))
        return distances * (1 - relative_depth_std) > self.row_boundary_m

    def _project_onto_row(self, view_size_m: np.ndarray) -> float:
        return float(np.abs(self._estimate_row_direction()[:2]) @ view_size_m)

    def _estimate_row_direction(self) -> np.ndarray:
        baseline = self.endpoints_m[1] - self.endpoints_m[0]
        length = np.sqrt(baseline @ baseline)
        return baseline / length if length > _MIN_BASELINE * self.view_size_m[0] else np.array([1.0, 0, 0])


def _estimate_row_boundary(distances_m: np.ndarray) -> float:
    """Return the row's far boundary from the latest berries' sorted `distances_m`, which a gap does not change.

    The front is a quantile, so that a few near false positives cannot make the whole row background. The boundary is
    where the density drops, so that a very deep bush keeps its far berries. It is infinite if there is no drop.
    """
    if len(distances_m) < 2 * _MIN_FRONT_BERRIES:
        return np.inf
    front_m = distances_m[max(_MIN_FRONT_BERRIES, int(_FRONT_QUANTILE * len(distances_m)))]
    candidates_m = (front_m + max(_ROW_DEPTH_M, front_m)) * _BOUNDARY_FACTORS
    outer_counts, inner_counts = distances_m.searchsorted([candidates_m, 0.75 * candidates_m])
    is_sparse = inner_counts >= 0.9 * outer_counts
    return float(candidates_m[is_sparse.argmax()]) if is_sparse.any() else np.inf
