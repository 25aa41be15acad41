from contextlib import closing

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from berryscope.inference.cuda.pipeline import CudaPipeline
from berryscope.preprocess.settings import EnhanceSettings
from berryscope.preprocess.tiling import PADDING_GRAY, downscale_image
from berryscope.recipe import InferenceConfig
from berryscope.simulator import still
from tests.support.msrcr import compute_reference_msrcr
from tests.support.networks import SPEC, HostNetworkAdapter, RandomPredictions


def make_noise_image(width, height):
    return np.random.default_rng([width, height]).integers(0, 256, (height, width, 3), np.uint8)


def assert_inputs_match_reference(config, bgr):
    """Assert that the network inputs are within 0.52 of the reference; rounding alone contributes 0.5."""
    network = HostNetworkAdapter(RandomPredictions(positive_fraction=0))
    with closing(CudaPipeline(network, config)) as pipeline:
        pipeline.submit(bgr)()
    for tile, image in zip(config.get_tiles(*bgr.shape[1::-1]), network.images, strict=True):
        pixels = downscale_image(bgr, tile.factor)[tile.y : tile.y + tile.height, tile.x : tile.x + tile.width]
        pixels = config.white_balance_lut[pixels, np.arange(3)]
        expected = np.full((tile.input_height, tile.input_width, 3), float(PADDING_GRAY))
        enhance = config.spec.enhance
        expected[: tile.height, : tile.width] = compute_reference_msrcr(pixels, enhance) if enhance else pixels
        assert np.abs(image - expected).max() <= 0.52


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors])
@given(width=st.integers(1, 140), height=st.integers(1, 70))
def test_any_small_size_matches_the_reference(gpu, width, height):
    assert_inputs_match_reference(InferenceConfig(SPEC, 0.25), make_noise_image(width, height))


@pytest.mark.parametrize("size", [(2613, 45), (37, 1403)])
def test_tiles_and_downscaled_levels_match_the_reference(gpu, size):
    assert_inputs_match_reference(InferenceConfig(SPEC, 0.25), make_noise_image(*size))


def test_black_white_and_berries_match_the_reference(gpu):
    bgr = still(333, 201, berries=5).picture.copy()
    bgr[:40, :60], bgr[:40, 60:120], bgr[20, 20], bgr[20, 90] = 0, 255, 255, 0
    assert_inputs_match_reference(InferenceConfig(SPEC, 0.25), bgr)


def test_white_balance_precedes_enhancement(gpu):
    assert_inputs_match_reference(InferenceConfig(SPEC, 0.25, gains=(1.4, 1.0, 0.7)), make_noise_image(97, 65))


@pytest.mark.parametrize(
    "enhance", [None, EnhanceSettings(scales=(0.2, 10, 4, 1), weights=(0.2, 0.3, 0.5), alpha=30, beta=20)]
)
def test_other_settings_match_the_reference(gpu, enhance):
    assert_inputs_match_reference(
        InferenceConfig(SPEC.model_copy(update={"enhance": enhance}), 0.25, (1.1, 1, 0.9)), make_noise_image(131, 77)
    )


def test_a_full_hd_frame_matches_the_reference(real_gpu):
    assert_inputs_match_reference(InferenceConfig(SPEC, 0.25), make_noise_image(1921, 1081))


def test_multithreaded_upload_is_complete(gpu, monkeypatch):
    monkeypatch.setattr("berryscope.inference.cuda.pipeline._UPLOAD_CHUNK_BYTES", 1001)
    monkeypatch.setattr("berryscope.inference.cuda.pipeline._PARALLEL_COPY_BYTES", 0)
    assert_inputs_match_reference(InferenceConfig(SPEC, 0.25), make_noise_image(97, 65))
