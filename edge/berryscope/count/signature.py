"""A compact signature of a pass's berries, and the comparison that finds the berries that two passes share.

Positions are complex numbers (x + iy) in berry diameters, on a 2D mosaic of the frames. Parallax moves a berry on the
mosaic, so its first and last positions are both kept: at a cut, one segment's last equal the next one's first.
"""

import base64
from typing import NamedTuple

import numpy as np

from berryscope.count.measurements import DESCRIPTOR_LENGTH, Measurements
from berryscope.count.results import CountedBerries

_HEADER = np.dtype([("path_end", "<c8"), ("view_width", "<f4")])
_BERRY = np.dtype([("center", "<c8"), ("drift", "i1", 2), ("hash", "u1", 8), ("maturity", "u1"), ("is_early", "?")])
_DRIFT_UNIT = 0.25
_MIN_END_BERRIES, _MAX_END_BERRIES = 128, 1000  # kept at each end of a long pass
_SLOT_COUNT = 8192  # tracks are stored at their id modulo this
_SIZE_ALPHA = 0.2
_TRUNCATED_WEIGHT = 0.01
_WARMUP_VIEWS = 0.15  # within this distance of its start, a pass counts berries on less evidence
_INNER_VIEW = 0.42  # in view widths from the center: a berry beyond it has only just entered

_REPEAT_FRACTION = 0.8  # matching this many of the berries ends the search
_NEIGHBOR_RADIUS, _MIN_SUPPORT, _MIN_MATCHES = 12.0, 3, 5
_POSITION_TOLERANCE, _SCALE_TOLERANCE = 0.5, 0.15
_MIN_SEED_SIMILARITY, _MIN_SIMILARITY = 0.55, 0.3

_Match = tuple[np.ndarray, np.ndarray, complex]
"""The shared berries' indices in each signature, and the second's origin on the first's mosaic."""


class SignatureBuilder:
    """Accumulates one pass, in constant time per frame."""

    def __init__(self) -> None:
        self._ids, self._last_frames = np.full(_SLOT_COUNT, -1), np.zeros(_SLOT_COUNT, int)
        self._first, self._last = np.zeros(_SLOT_COUNT, complex), np.zeros(_SLOT_COUNT, complex)
        self._points = np.zeros(_SLOT_COUNT, complex)
        self._descriptors = np.zeros((_SLOT_COUNT, DESCRIPTOR_LENGTH), np.float32)
        self._camera = self._step = self._path_end = 0j
        self._berry_size = self._view_width = 0.0
        self.frame_count = self._warmup_frame_count = self._max_visible_count = 0
        self._berries = bytearray()

    def add_frame(self, measurements: Measurements, track_ids: np.ndarray) -> None:
        self.frame_count += 1
        slots, points = track_ids % _SLOT_COUNT, measurements.points[0] + 1j * measurements.points[1]
        is_new = self._ids[slots] != track_ids
        if count := len(slots):
            size = float(np.sort(measurements.sizes)[count // 2])
            self._berry_size += (size - self._berry_size) * (_SIZE_ALPHA if self._berry_size else 1)
            self._view_width = float(measurements.image_extent.max()) / self._berry_size
            self._max_visible_count = max(self._max_visible_count, count)
        shifts = (self._points[slots] - points)[~is_new & (self._last_frames[slots] == self.frame_count - 1)]
        if len(shifts):  # Otherwise the camera is assumed to keep its velocity.
            self._step = complex(shifts.sum()) / len(shifts) / self._berry_size
        self._camera += self._step
        self._path_end = max(self._path_end, self._camera, key=abs)
        if abs(self._path_end) <= _WARMUP_VIEWS * self._view_width:
            self._warmup_frame_count = self.frame_count
        positions = self._camera + points / (self._berry_size or 1)
        self._first[slots[is_new]], self._descriptors[slots[is_new]] = positions[is_new], 0
        self._ids[slots], self._last_frames[slots] = track_ids, self.frame_count
        self._last[slots], self._points[slots] = positions, points
        weights = np.where(measurements.is_truncated, _TRUNCATED_WEIGHT, 1)
        self._descriptors[slots] += weights[:, None] * measurements.descriptors

    def add_berries(self, counted: CountedBerries) -> None:
        is_known = self._ids[counted.track_ids % _SLOT_COUNT] == counted.track_ids
        slots = counted.track_ids[is_known] % _SLOT_COUNT
        first, last, berries = self._first[slots], self._last[slots], np.zeros(len(slots), _BERRY)
        berries["center"], berries["maturity"] = (first + last) / 2, counted.classes[is_known]
        berries["drift"] = ((last - first) / 2 / _DRIFT_UNIT).view(float).reshape(-1, 2).round().clip(-127, 127)
        berries["hash"] = _hash_descriptors(self._descriptors[slots])
        berries["is_early"] = self._last_frames[slots] <= self._warmup_frame_count
        self._berries += berries.tobytes()

    def to_text(self) -> str:
        """Return the signature in Base64. Of a long pass, only the berries near its two ends are kept."""
        end_bytes = _BERRY.itemsize * min(max(2 * self._max_visible_count, _MIN_END_BERRIES), _MAX_END_BERRIES)
        header = np.array((self._path_end, self._view_width), _HEADER)
        berries = self._berries[:end_bytes] + self._berries[end_bytes:][-end_bytes:]
        return base64.b64encode(header.tobytes() + berries).decode()


def _hash_descriptors(descriptors: np.ndarray) -> np.ndarray:
    """Return (N, 8) bytes: whether each shading and hue sample is above the berry's mean."""
    sample_count = DESCRIPTOR_LENGTH // 3
    hues = descriptors[:, sample_count:-1].reshape(-1, sample_count, 2)
    hues = (hues - hues.mean(axis=1, keepdims=True)).reshape(-1, 2 * sample_count)
    return np.packbits(np.hstack([descriptors[:, :sample_count], hues]) > 0, axis=1)


class Overlap(NamedTuple):
    """How two passes relate. Lengths are in view widths."""

    duplicates: tuple[list[tuple[int, int]], ...]
    """For each pass, (index, maturity) of the berries that the other accounts for. Shared ones are in the second."""
    path_views: tuple[float, float]
    retraced_views: float
    """The length of camera path that both cover. It is about 0 at a cut."""

    @property
    def shared_fraction(self) -> float:
        """The fraction of the second pass's stretch of row that the first covers too."""
        return min(max(self.retraced_views + 1, 0) / (self.path_views[1] + 1), 1)


class _Signature(NamedTuple):
    path_end: complex
    """The camera position that is farthest from its first, which is 0."""
    view_width: float
    berries: np.ndarray

    @classmethod
    def from_text(cls, text: str) -> "_Signature":
        content = base64.b64decode(text)
        path_end, view_width = np.frombuffer(content, _HEADER, 1).item()
        return cls(path_end, max(1.0, view_width), np.frombuffer(content, _BERRY, offset=_HEADER.itemsize))

    def get_positions(self, phase: int) -> np.ndarray:
        """Return each berry's first (`phase` -1), central (0) or last (1) position."""
        return self.berries["center"] + phase * _DRIFT_UNIT * (self.berries["drift"] @ np.array([1, 1j], "c8"))

    def unpack_hashes(self) -> np.ndarray:
        """Return (N, 64) unit vectors."""
        return np.unpackbits(self.berries["hash"], axis=1) / np.float32(4) - 0.125


def find_overlap(first_text: str, second_text: str, is_adjoining: bool) -> Overlap | None:
    """Compare two signatures, or return None if they have nothing in common or one is malformed.

    If `is_adjoining`, the second began as the first ended, which locates it even without a recognizable berry.
    """
    try:
        first, second = _Signature.from_text(first_text), _Signature.from_text(second_text)
    except ValueError:
        return None
    similarity = first.unpack_hashes() @ second.unpack_hashes().T
    if not (match := _match_signatures(first, second, similarity)):
        if not is_adjoining:
            return None
        predicted, distances = first.get_positions(1) - first.path_end, np.full(len(similarity), _NEIGHBOR_RADIUS)
        match = *_match_nearby(predicted, second.get_positions(-1), distances, similarity), first.path_end
    return _measure_overlap(first, second, match)


def _measure_overlap(first: _Signature, second: _Signature, match: _Match) -> Overlap:
    first_indices, second_indices, offset = match
    # Multiplying a position by `axis` gives, as the real part, its distance along the row in view widths.
    axis = np.exp(-1j * np.angle(max(first.path_end, second.path_end, key=abs))) / first.view_width
    spans = np.sort((axis * np.array([[0, first.path_end], [offset, offset + second.path_end]])).real)

    def list_duplicates(signature: _Signature, origin: complex, matched: np.ndarray) -> list[tuple[int, int]]:
        # A berry of the warm-up that the other pass saw for longer, and did not count, is a false positive.
        (low, high), along = spans[int(signature is first)], (axis * (signature.get_positions(1) + origin)).real
        is_duplicate = signature.berries["is_early"] & (low - _INNER_VIEW < along) & (along < high + _INNER_VIEW)
        is_duplicate &= high - low > _WARMUP_VIEWS
        is_duplicate[matched] = signature is second
        indices = np.flatnonzero(is_duplicate)
        return list(zip(indices.tolist(), signature.berries["maturity"][indices].tolist(), strict=True))

    duplicates = list_duplicates(first, 0, first_indices), list_duplicates(second, offset, second_indices)
    first_views, second_views = np.ptp(spans, axis=1).tolist()
    return Overlap(duplicates, (first_views, second_views), float(spans[:, 1].min() - spans[:, 0].max()))


def _match_signatures(first: _Signature, second: _Signature, similarity: np.ndarray) -> _Match | None:
    """Hashes propose matches and their neighbors verify them: as repeats, then as segments in either order."""
    if min(similarity.shape) < _MIN_MATCHES:
        return None
    best_rows, best_columns = similarity.argmax(axis=0), similarity.argmax(axis=1)
    is_mutual = best_rows[best_columns] == np.arange(len(similarity))
    rows = np.flatnonzero(is_mutual & (similarity.max(axis=1) >= _MIN_SEED_SIMILARITY))
    columns = best_columns[rows]
    matches = []
    for phase in (0, 1, -1):
        positions = first.get_positions(phase), second.get_positions(-phase)
        if match := _align_positions(*positions, rows, columns, similarity):
            matches.append(match)
            if len(match[0]) > _REPEAT_FRACTION * max(similarity.shape):
                break
    return max(matches, key=lambda match: len(match[0]), default=None)


def _align_positions(
    first: np.ndarray, second: np.ndarray, rows: np.ndarray, columns: np.ndarray, similarity: np.ndarray
) -> _Match | None:
    """Keep the candidates (`rows`, `columns`) that agree with their neighbors, then match the berries around them."""
    shifts, distances = first[rows] - second[columns], np.abs(first[rows, None] - first[rows])
    agrees = np.abs(shifts[:, None] - shifts) < _POSITION_TOLERANCE + _SCALE_TOLERANCE * distances
    agrees &= (distances < _NEIGHBOR_RADIUS) & (rows[:, None] != rows)
    is_inlier = agrees[:, agrees.sum(axis=1) >= _MIN_SUPPORT].sum(axis=1) >= _MIN_SUPPORT
    if is_inlier.sum() < _MIN_MATCHES:
        return None
    shifts, distances = shifts[is_inlier], np.abs(first[:, None] - first[rows[is_inlier]])
    predicted = first - shifts[distances.argmin(axis=1)]
    offset = complex(np.median(shifts.real), np.median(shifts.imag))
    return *_match_nearby(predicted, second, distances.min(axis=1), similarity), offset


def _match_nearby(
    predicted: np.ndarray, second: np.ndarray, distances: np.ndarray, similarity: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of mutual best matches. The gate grows with the `distances` from a verified match."""
    rows, columns = np.nonzero(similarity > _MIN_SIMILARITY)
    gates = 2 * _POSITION_TOLERANCE + _SCALE_TOLERANCE * np.minimum(distances[rows], _NEIGHBOR_RADIUS)
    errors = np.abs(predicted[rows] - second[columns]) / gates
    order = np.flatnonzero(errors < 1)
    order = order[np.argsort(errors[order] - 2 * similarity[rows[order], columns[order]], kind="stable")]
    best = np.intersect1d(*(order[np.unique(indices[order], return_index=True)[1]] for indices in (rows, columns)))
    return rows[best], columns[best]
