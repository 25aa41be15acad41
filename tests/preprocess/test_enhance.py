from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berryscope.bundles.manifest import ModelSpec
from berryscope.errors import BerryscopeError
from berryscope.pictures import read_picture, write_picture
from berryscope.preprocess.enhance import Enhancer
from berryscope.preprocess.jit.compiler import NativeFunction
from berryscope.preprocess.settings import MAX_SCALE, EnhanceSettings
from berryscope.recipe import InferenceConfig
from berryscope.simulator import still
from berryscope.system import paths
from tests.support.command import run_berryscope
from tests.support.msrcr import compute_reference_msrcr

PATTERNS = {
    "noise": lambda random, shape: random.integers(0, 256, shape),
    "dark": lambda random, shape: random.integers(0, 4, shape),
    "around the knee of L*": lambda random, shape: random.integers(8, 32, shape),
    "saturated": lambda random, shape: random.integers(0, 2, shape) * 255,
    "sparks": lambda random, shape: (random.random(shape) < 0.01) * 255,
}
any_settings = st.builds(
    EnhanceSettings,
    scales=st.lists(st.floats(0.1, MAX_SCALE), min_size=1, max_size=4).map(tuple),
    weights=st.tuples(*[st.floats(0.05, 1)] * 3),
    alpha=st.floats(0.5, 1000),
    beta=st.floats(0.5, 500),
)


def make_image(pattern, height, width):
    return PATTERNS[pattern](np.random.default_rng(0), (height, width, 3)).astype(np.uint8)


def assert_matches_reference(enhanced, bgr, settings=None):
    assert enhanced.dtype == np.uint8
    assert np.abs(enhanced - compute_reference_msrcr(bgr, settings)).max() < 0.6


@given(any_settings, st.sampled_from(list(PATTERNS)), st.integers(1, 150), st.integers(1, 70))
def test_any_settings_match_the_reference(settings, pattern, height, width):
    bgr = make_image(pattern, height, width)
    assert_matches_reference(Enhancer(settings)(bgr), bgr, settings)


@pytest.mark.parametrize("size", [(1, 1), (4, 1), (1, 4), (3, 1), (2, 2), (130, 1), (641, 479), (67, 2701)])
@pytest.mark.parametrize("pattern", ["noise", "dark"])
def test_odd_sizes_match_the_reference_across_block_borders(size, pattern):
    bgr = make_image(pattern, *size)
    assert_matches_reference(Enhancer(EnhanceSettings())(bgr), bgr)


def test_reference_only_scales_channels_of_uniform_image():
    assert np.allclose(compute_reference_msrcr(np.full((9, 9, 3), 100, np.uint8)), [105, 90, 105])


def test_input_and_output_can_be_array_views():
    original, canvas = make_image("noise", 200, 90), np.full((256, 96, 3), 114, np.uint8)
    before = original.copy()
    Enhancer(EnhanceSettings())(original[5:155, 7:58], canvas[:150, :51])
    assert_matches_reference(canvas[:150, :51], original[5:155, 7:58])
    assert (canvas[150:] == 114).all() and (canvas[:, 51:] == 114).all() and (original == before).all()


def test_white_balance_precedes_enhancement():
    spec = ModelSpec(name="test", task="detect", architecture="blbe-n", classes=("mature",))
    bgr, gains = make_image("noise", 140, 33), (1.3, 1.0, 0.7)
    balanced = np.rint(bgr * np.array(gains)).clip(0, 255).astype(np.uint8)
    table = InferenceConfig(spec, 0.5, gains).white_balance_lut
    assert (Enhancer(None, table)(bgr) == balanced).all()
    assert_matches_reference(Enhancer(spec.enhance, table)(bgr), balanced)


def test_enhancer_is_thread_safe():
    enhancer, images = Enhancer(EnhanceSettings()), [make_image(pattern, 300, 200) for pattern in PATTERNS] * 4
    with ThreadPoolExecutor(4) as pool:
        for bgr, enhanced in zip(images, list(pool.map(enhancer, images)), strict=True):
            assert (enhanced == enhancer(bgr)).all()


def test_float_input_is_rejected():
    with pytest.raises(BerryscopeError, match="uint8"):
        Enhancer(EnhanceSettings())(np.zeros((8, 8, 3)))


def test_enhance_command_writes_copies_and_preserves_originals(tmp_path):
    bgr = still(201, 151, berries=3).picture
    write_picture(tmp_path / "bush.png", bgr)
    (tmp_path / "cut.png").write_bytes(b"")
    for _ in range(2):
        process = run_berryscope("enhance", tmp_path, "--output", tmp_path, check=False)
        assert process.returncode == 1 and "cut.png" in process.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bush.enhanced.png", "bush.png", "cut.png"]
    assert_matches_reference(cv2.imread(str(tmp_path / "bush.enhanced.png")), bgr)
    assert (read_picture(tmp_path / "bush.png") == bgr).all()


def test_result_is_independent_of_memory_layout_and_aliasing():
    enhance, bgr = Enhancer(EnhanceSettings()), make_image("noise", 140, 70)
    layouts = (bgr[::-1].copy()[::-1], bgr[..., ::-1].copy()[..., ::-1], np.asfortranarray(bgr))
    for result in (
        *map(enhance, layouts),
        enhance(in_place := bgr.copy(), in_place),
        enhance(bgr, np.asfortranarray(bgr)),
    ):
        assert (result == enhance(bgr)).all()
    with pytest.raises(ValueError, match="shape"):
        enhance(bgr, np.empty((70, 70, 3), np.uint8))


def test_machine_code_is_cached_and_recompiled_if_corrupt():
    def compile_kernel():
        NativeFunction("berryscope.inference.decode.nms_kernel", (3, 0.5), 5)
        [path] = paths.get_cache_directory().rglob("*.o")
        return path

    path = compile_kernel()
    original, first = path.read_bytes(), path.stat()
    assert compile_kernel().stat().st_ino == first.st_ino
    path.write_bytes(original[:-9])
    assert compile_kernel().read_bytes() == original
