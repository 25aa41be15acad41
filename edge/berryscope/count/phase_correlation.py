"""Global image shift by phase correlation of thumbnails: the motion estimate for frames with too few berries."""

import cv2
import numpy as np

_WIDTH, _HEIGHT = 128, 80
_WINDOW = np.sqrt(cv2.createHanningWindow((_WIDTH, _HEIGHT), cv2.CV_32F))
_MIN_PEAK = 7  # in standard deviations of the correlation; the highest random peak is about 4
_MAX_PEAKS = 3
_NEIGHBOR_OFFSETS = np.array([-1, 0, 1])
BLANK_THUMBNAIL = np.zeros((_HEIGHT, _WIDTH), np.uint8)


def make_thumbnail(image: np.ndarray) -> np.ndarray:
    """Reduce a BGR `image` to 128 x 80 grayscale. It subsamples before averaging, so its cost is constant."""
    if image.shape == BLANK_THUMBNAIL.shape:  # already a thumbnail
        return image
    rows = image[:: max(1, len(image) // (2 * _HEIGHT))]
    sparse = cv2.resize(rows, (2 * _WIDTH, 2 * _HEIGHT), interpolation=cv2.INTER_NEAREST)
    return cv2.resize(cv2.cvtColor(sparse, cv2.COLOR_BGR2GRAY), (_WIDTH, _HEIGHT), interpolation=cv2.INTER_AREA)


def estimate_image_shift(previous: np.ndarray, current: np.ndarray) -> np.ndarray | None:
    """Return the (x, y) shift between two thumbnails as fractions of width and height, or None if uncorrelated.

    Bushes, background and a robot's arm each produce a peak. The largest shift is that of the bushes.
    """
    product = cv2.mulSpectrums(_compute_phase_spectrum(current), _compute_phase_spectrum(previous), 0, conjB=True)
    correlation = cv2.idft(product, flags=cv2.DFT_REAL_OUTPUT)
    threshold, shifts = _MIN_PEAK * cv2.norm(correlation) / np.sqrt(correlation.size), []
    for _ in range(_MAX_PEAKS):
        _, peak, _, (x, y) = cv2.minMaxLoc(correlation)
        if peak <= threshold:
            break
        neighborhood = ((y + _NEIGHBOR_OFFSETS) % _HEIGHT)[:, None], (x + _NEIGHBOR_OFFSETS) % _WIDTH
        weights = np.maximum(correlation[neighborhood], 0)
        correlation[neighborhood] = 0
        subpixel_offset = np.array([weights.sum(axis=0), weights.sum(axis=1)]) @ _NEIGHBOR_OFFSETS / weights.sum()
        shift = (subpixel_offset + np.array([x, y])) / (_WIDTH, _HEIGHT)
        shifts.append(shift - shift.round())
    return max(shifts, key=np.linalg.norm, default=None)


def _compute_phase_spectrum(thumbnail: np.ndarray) -> np.ndarray:
    windowed = (thumbnail - np.float32(cv2.mean(thumbnail)[0])) * _WINDOW
    spectrum = cv2.dft(windowed, flags=cv2.DFT_COMPLEX_OUTPUT)
    coefficients = spectrum.view(np.complex64)
    coefficients *= 1 / (np.abs(coefficients) + 100)  # down-weights frequencies as weak as quantization noise
    return spectrum
