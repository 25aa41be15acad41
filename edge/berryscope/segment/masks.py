"""Instance masks, each stored as a crop around its berry."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from berryscope.detections import Detections


class Mask(NamedTuple):
    x: int
    y: int
    """The crop's top left corner in the upright original image."""
    pixels: np.ndarray
    """bool (H, W)."""

    @classmethod
    def from_probabilities(cls, probabilities: np.ndarray, box: np.ndarray) -> Mask:
        """Resize the mask head's `probabilities` (M, M) to `box` (x0, y0, x1, y1), and threshold them."""
        low, high = np.floor(box[:2]).astype(int), np.ceil(box[2:]).astype(int)
        step = (box[2:] - box[:2]) / probabilities.shape[::-1]
        matrix = np.column_stack([np.diag(step), box[:2] - low + (step - 1) / 2])
        resized = cv2.warpAffine(probabilities, matrix, (high - low).tolist(), borderMode=cv2.BORDER_REPLICATE)
        x, y = (np.abs(np.arange(low[a], high[a]) + 0.5 - box[a::2].mean()) <= np.ptp(box[a::2]) / 2 for a in (0, 1))
        resized *= x & y[:, None]
        # Half the peak is 0.5 except for low-confidence masks, and never yields an empty mask.
        return cls.from_pixels(resized >= resized.max() / 2, *low)

    @classmethod
    def from_pixels(cls, pixels: np.ndarray, x: int = 0, y: int = 0) -> Mask:
        """Return the tightest crop of the boolean `pixels` (H, W), whose origin is at (`x`, `y`)."""
        left, top, width, height = cv2.boundingRect(pixels.view(np.uint8))
        return cls(int(x + left), int(y + top), pixels[top : top + height, left : left + width].copy())

    def find_contours(self) -> list[np.ndarray]:
        """Return the outer contour (K, 2) of each connected component, in image pixels."""
        contours, _ = cv2.findContours(
            self.pixels.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(self.x, self.y)
        )
        return [contour[:, 0] for contour in contours]


def compute_mask_boxes(masks: Sequence[Mask]) -> np.ndarray:
    """Return the integer bounding boxes (N, 4): x0, y0, x1, y1."""
    return np.array([(x, y, x + pixels.shape[1], y + pixels.shape[0]) for x, y, pixels in masks], int).reshape(-1, 4)


@dataclass(frozen=True, eq=False)
class Segmentation:
    berries: Detections
    masks: list[Mask]
    probabilities: list[np.ndarray]
    """The mask head's (M, M) output per box, which locates a small berry's contour with sub-pixel precision."""
