"""Orthogonal range search: the points inside each box, without testing all pairs."""

import numpy as np

_BAND_HEIGHT = 32
_MAX_X = 2.0**17
_BAND_STRIDE = 4 * _MAX_X  # So that one sorted key orders points by band and then by x.
_MAX_BRUTE_FORCE_PAIRS = 40_000


def find_points_in_boxes(points: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (box indices, point indices) of all containing pairs. `points` is (2, N); corners `low`, `high` (2, M)."""
    if points.shape[1] * low.shape[1] <= _MAX_BRUTE_FORCE_PAIRS:
        inside = (points[:, None] >= low[..., None]) & (points[:, None] <= high[..., None])
        return np.divmod(np.flatnonzero(inside[0] & inside[1]), points.shape[1])

    bands = _to_band(points[1])
    keys = bands * _BAND_STRIDE + points[0]
    order = keys.argsort()
    keys = keys[order]
    first, last = bands[order[0]], bands[order[-1]]
    box, band = _expand_ranges(_to_band(low[1]).clip(first, last), _to_band(high[1]).clip(first, last) + 1)
    band_keys = band * _BAND_STRIDE
    strip, position = _expand_ranges(
        keys.searchsorted(band_keys + low[0, box].clip(-_MAX_X)),
        keys.searchsorted(band_keys + high[0, box].clip(None, _MAX_X), "right"),
    )
    box, point = box[strip], order[position]
    y = points[1].take(point)
    hits = np.flatnonzero((y >= low[1].take(box)) & (y <= high[1].take(box)))
    return box[hits], point[hits]


def _to_band(y: np.ndarray) -> np.ndarray:
    return (y / _BAND_HEIGHT).astype(np.intp)


def _expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate `range(start, stop)` for all pairs. Returns each element's range index, and the elements."""
    lengths = stops - starts
    range_index = np.repeat(np.arange(len(starts)), lengths)
    return range_index, np.arange(len(range_index)) + (stops - lengths.cumsum())[range_index]
