"""Tiling, decoding and merging, with an exact fake network."""

import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from berryscope import Detector
from berryscope.bundles.manifest import ModelSpec
from berryscope.errors import BerryscopeError
from berryscope.inference.cpu import pipeline as cpu_pipeline
from berryscope.inference.cpu.pipeline import CpuPipeline
from berryscope.preprocess.tiling import (
    LEVEL_OVERLAP_PIXELS,
    MAX_TILE_SIZE,
    TILE_ALIGNMENT,
    TILE_OVERLAP,
    downscale_image,
)
from berryscope.recipe import InferenceConfig

SPEC = ModelSpec(
    name="discs", task="detect", architecture="blbe-n", classes=("mature", "immature", "semi_mature"), enhance=None
)
CONFIG = InferenceConfig(SPEC, 0.5)
BLUE, GREEN, RED = (255, 0, 0), (0, 255, 0), (0, 0, 255)


class FakeDiscDetector:
    """Predicts a box for each pure blue, green or red region, even if truncated, at its four central anchors."""

    backend, precision = "discs", "fp32"

    def infer(self, inputs):
        image = inputs["image"][0]
        rows, columns = image.shape[0] // 8, image.shape[1] // 8
        predictions = np.full((rows * columns * 21 // 16, 7), -20, np.float32)
        for color, plane in enumerate(cv2.split(image)):
            for x, y, width, height, _ in cv2.connectedComponentsWithStats((plane > 127).view(np.uint8))[2][1:]:
                column, row = int((x + width / 2) / 8 - 0.5), int((y + height / 2) / 8 - 0.5)
                for grid_x, grid_y in np.minimum(
                    np.indices((2, 2)).reshape(2, 4).T + np.array([column, row]), (columns - 1, rows - 1)
                ):
                    prediction, anchor = predictions[grid_y * columns + grid_x], np.array([grid_x, grid_y]) + 0.5
                    prediction[:4] = *(anchor - np.array([x, y]) / 8), *(np.array([x + width, y + height]) / 8 - anchor)
                    prediction[4 + color] = 3
        return {"predictions": predictions[None]}

    def close(self):
        pass


def create_detector(config=CONFIG):
    return Detector.from_pipeline(CpuPipeline(FakeDiscDetector(), config), "discs")


def draw_discs(width, height, discs):
    bgr = np.zeros((height, width, 3), np.uint8)
    for x, y, diameter, color in discs:
        cv2.circle(bgr, (x, y), diameter // 2, color, cv2.FILLED)
    return bgr


@given(st.integers(1, 9000), st.integers(1, 9000))
def test_valid_regions_partition_each_level(width, height):
    tiles = CONFIG.get_tiles(width, height)
    for factor in {tile.factor for tile in tiles}:
        level = [tile for tile in tiles if tile.factor == factor]
        coverage = np.zeros((-(-(height // factor) // TILE_ALIGNMENT), -(-(width // factor) // TILE_ALIGNMENT)), int)
        for tile in level:
            left, top, right, bottom = np.add(tile.valid_region, (tile.x, tile.y) * 2) // TILE_ALIGNMENT
            coverage[top:bottom, left:right] += 1
            assert 0 < tile.width <= min(tile.input_width, width // factor - tile.x)
            assert 0 < tile.height <= min(tile.input_height, height // factor - tile.y)
            assert (
                tile.x % TILE_ALIGNMENT
                == tile.y % TILE_ALIGNMENT
                == tile.input_width % TILE_ALIGNMENT
                == tile.input_height % TILE_ALIGNMENT
                == 0
            )
        assert (coverage == 1).all()
        assert len({(tile.input_width, tile.input_height) for tile in level}) == 1
        assert max(level[0].input_width, level[0].input_height) <= MAX_TILE_SIZE


def test_training_size_image_is_one_tile():
    assert len(CONFIG.get_tiles(640, 640)) == 1


def test_downscale_rounds_each_halving():
    bgr = np.random.default_rng(0).integers(0, 256, (103, 211, 3), np.uint8)
    expected = bgr.astype(int)
    for height, width in ((51, 105), (25, 52)):
        expected = (expected[: 2 * height, : 2 * width].reshape(height, 2, width, 2, 3).sum(axis=(1, 3)) + 2) // 4
    assert (downscale_image(bgr, 4) == expected).all()


def test_classes_map_by_name_and_boxes_are_in_image_pixels():
    detections = create_detector().detect(draw_discs(333, 201, [(50, 60, 40, BLUE), (320, 190, 40, RED)]))
    assert detections.maturity == ["mature", "semi_mature"]
    assert np.allclose(detections.boxes, [[30, 40, 71, 81], [300, 170, 333, 201]])
    assert np.allclose(detections.scores, 1 / (1 + np.exp(-3)))


@given(st.integers(-120, 120), st.integers(-120, 120), st.integers(16, 700))
@example(0, 0, 186)
@example(0, 0, 256)
def test_berry_on_tile_seam_counts_once(dx, dy, diameter):
    last = [tile for tile in CONFIG.get_tiles(1500, 1400) if tile.factor == 1][-1]
    x, y = last.x + TILE_OVERLAP // 2 + dx, last.y + TILE_OVERLAP // 2 + dy
    detections = create_detector().detect(draw_discs(1500, 1400, [(x, y, diameter, GREEN)]))
    assert len(detections) == 1
    assert np.allclose(
        detections.boxes[0], np.array([x, y, x, y]) + np.array([-1, -1, 1, 1]) * diameter / 2, atol=0.2 * diameter
    )


@pytest.mark.parametrize("diameter", [40, *LEVEL_OVERLAP_PIXELS, 400])
def test_occluded_pair_on_tile_seam_counts_two(diameter):
    seam = CONFIG.get_tiles(1500, 600)[1].x + TILE_OVERLAP // 2
    discs = [(seam, 300, diameter, GREEN), (seam - diameter * 2 // 5, 300, diameter, BLUE)]
    assert create_detector().detect(draw_discs(1500, 600, discs)).counts == {
        "immature": 1,
        "semi_mature": 0,
        "mature": 1,
    }


def test_all_berry_sizes_are_detected_in_one_image():
    diameters = [20, 60, 110, 150, 250, 420, 600, 1500]
    centers = np.cumsum([diameter + 50 for diameter in diameters]) - np.array(diameters) // 2
    discs = [(int(x), 1000, diameter, BLUE) for x, diameter in zip(centers, diameters, strict=True)]
    boxes = create_detector().detect(draw_discs(4000, 2000, discs)).boxes
    assert np.allclose(sorted(boxes[:, 2] - boxes[:, 0]), diameters, rtol=0.1)


@pytest.mark.parametrize("size", [(320, 240), (1280, 720), (3000, 2000)])
def test_image_spanning_box_is_dropped_and_suppresses_nothing(size):
    bgr = np.full((size[1], size[0], 3), BLUE, np.uint8)
    assert len(create_detector().detect(bgr)) == 0
    cv2.circle(bgr, (size[0] // 3, size[1] // 2), 20, GREEN, cv2.FILLED)
    assert create_detector().detect(bgr).maturity == ["immature"]


def test_tight_crop_of_one_berry_counts_one():
    assert len(create_detector().detect(draw_discs(100, 100, [(50, 50, 96, BLUE)]))) == 1


def draw_2000_discs():
    return draw_discs(2600, 2100, [(x, y, 30, BLUE) for x in range(50, 2550, 50) for y in range(50, 2050, 50)])


def test_2000_berries_are_counted_without_capping():
    detections = create_detector().detect(draw_2000_discs())
    assert (len(detections), detections.capped) == (2000, False)


def test_max_candidates_sets_capped(monkeypatch):
    monkeypatch.setattr(cpu_pipeline, "MAX_CANDIDATES", 4000)
    detections = create_detector().detect(draw_2000_discs())
    assert len(detections) < 2000 and detections.capped and detections.to_json()["capped"]


def test_output_shape_mismatch_raises():
    with pytest.raises(BerryscopeError, match="strides and classes"):
        create_detector(InferenceConfig(SPEC.model_copy(update={"classes": ("mature",)}), 0.5)).detect(
            draw_discs(64, 64, [])
        )


def test_detect_all_yields_results_in_order_before_error():
    def iter_frames():
        for count in range(4):
            yield draw_discs(320, 64, [(40 + 60 * index, 30, 30, RED) for index in range(count)])

    assert [len(detections) for detections in create_detector().detect_all(iter_frames())] == [0, 1, 2, 3]
    counts = []
    with pytest.raises(BerryscopeError, match="NoneType"):
        for detections in create_detector().detect_all([*iter_frames(), None]):
            counts.append(len(detections))
    assert counts == [0, 1, 2, 3]
