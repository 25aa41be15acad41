"""Bootstrap confidence intervals, resampled by source photo."""

from collections.abc import Sequence

import numpy as np

MIN_PHOTOS = 3
"""For a confidence interval."""
_RESAMPLE_COUNT = 1000


def draw_bootstrap_weights(photos: Sequence[str]) -> np.ndarray:
    """Return each image's multiplicity, shape (resamples, images). Row 0 is the original set.

    Images of one source photo are drawn together, since their errors are correlated.
    """
    names, photo_indices = np.unique(photos, return_inverse=True)
    draws = np.random.default_rng(0).multinomial(len(names), np.full(len(names), 1 / len(names)), _RESAMPLE_COUNT)
    draws[0] = 1
    return draws.astype(np.float32)[:, photo_indices]


def compute_confidence_margin(values: np.ndarray, photos: Sequence[str]) -> float | None:
    """Return the half-width of a metric's 95% interval from its value per resample; None for too few photos."""
    if (count := len(set(photos))) < MIN_PHOTOS:
        return None
    t_quantile = 1.96 + 2.4 / (count - 1) + 4.6 / (count - 1) ** 2.3  # Student's t, to within 5%
    return float(t_quantile * values[1:].std() * np.sqrt(count / (count - 1)))
