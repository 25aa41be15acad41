"""Tiling, dense scenes and mask placement, with a fake network that detects discs exactly."""

import cv2
import numpy as np
import pytest

from berryscope.bundles.manifest import ModelSpec
from berryscope.segment import Mask, Segmenter
from berryscope.segment.masks import compute_mask_boxes

SPEC = ModelSpec(name="discs", task="segment", architecture="none", classes=("mature", "immature"), enhance=None)


class FakeDiscSegmenter:
    backend, precision = "discs", "fp32"

    def __init__(self, proposals=256):
        self.proposals, self.tile_count = proposals, 0

    def infer(self, inputs):
        if "image" not in inputs:
            crops = [inputs["features"][y0:y1, x0:x1] for x0, y0, x1, y1 in inputs["regions"][0].astype(int)]
            return {"masks": np.array([[cv2.resize(crop.astype(np.float32), (28, 28)) for crop in crops]])}
        self.tile_count += 1
        white = (inputs["image"][0, ..., 0] > 180).view(np.uint8)
        stats = cv2.connectedComponentsWithStats(white)[2][1 : self.proposals + 1]
        boxes, scores = np.zeros((1, self.proposals, 4), np.float32), np.zeros((1, self.proposals), np.float32)
        boxes[0, : len(stats)] = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]])
        scores[0, : len(stats)] = stats[:, 2:4].min(1) / stats[:, 2:4].max(1)  # a truncated disc scores lower
        probabilities = np.stack([scores, 0 * scores], -1)
        return {"boxes": boxes, "probabilities": probabilities, "objectness": scores, "features": white}

    def close(self):
        pass


def segment_discs(width, height, centers, radius, network=None):
    image = np.zeros((height, width, 3), np.uint8)
    for center in centers:
        cv2.circle(image, center, radius, (255, 255, 255), cv2.FILLED)
    network = network or FakeDiscSegmenter()
    return Segmenter.from_runners(SPEC, {"boxes": network, "masks": network}).segment(image)


def make_grid(width, height, step):
    return [
        (x, y) for x in range(step // 2, width - step // 2, step) for y in range(step // 2, height - step // 2, step)
    ]


@pytest.mark.parametrize(
    ("width", "height", "radius"), [(333, 201, 15), (2500, 1300, 19), (3000, 2000, 80), (6000, 4000, 450)]
)
def test_each_berry_counts_once_with_aligned_mask(width, height, radius):
    centers = make_grid(width, height, round(2.7 * radius))
    result = segment_discs(width, height, centers, radius)
    assert result.berries.counts == {"immature": 0, "semi_mature": 0, "mature": len(centers)}
    extents = compute_mask_boxes(result.masks)
    center_errors = np.abs((extents[:, None, :2] + extents[:, None, 2:]) / 2 - centers).max(2).min(0)
    assert center_errors.max() <= max(1, radius / 4)
    assert np.median([mask.pixels.sum() for mask in result.masks]) == pytest.approx(np.pi * radius**2, rel=0.05)


def test_close_up_skips_empty_full_resolution_tiles():
    network, cluster = FakeDiscSegmenter(), [(3000 + x, 2000 + y) for x, y in make_grid(800, 800, 150)]
    assert len(segment_discs(6000, 4000, cluster, 60, network).berries) == len(cluster)
    assert network.tile_count < 20


def test_tile_is_split_when_berries_exceed_proposals():
    centers = make_grid(640, 640, 14)
    result = segment_discs(640, 640, centers, 5)
    assert len(result.berries) == len(centers) > 2000
    assert not result.berries.capped


def test_capped_is_set_when_splitting_is_insufficient():
    assert segment_discs(200, 200, make_grid(200, 200, 14), 5, FakeDiscSegmenter(proposals=10)).berries.capped


def test_empty_image_has_no_masks():
    result = segment_discs(700, 10, [], 5)
    assert (len(result.berries), result.masks) == (0, [])


@pytest.mark.parametrize("bgr", [(140, 70, 50), (170, 130, 230)], ids=["blue", "pink"])
def test_shipped_model_detects_nothing_on_tarpaulin(bgr):
    noise = np.random.default_rng(0).integers(-5, 6, (300, 400, 1))
    with Segmenter() as segmenter:
        assert not segmenter.segment((bgr + noise).astype(np.uint8)).masks


def test_mask_position_is_pixel_accurate():
    right_half = np.tile(np.arange(28) >= 14, (28, 1)).astype(np.float32)
    assert compute_mask_boxes([Mask.from_probabilities(right_half, np.array([10.2, 20.7, 50.2, 60.7]))]).tolist() == [
        [30, 21, 50, 61]
    ]
