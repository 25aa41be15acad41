import cv2
import numpy as np
import pytest

from berryscope.camera.freeze import FreezeDetector
from berryscope.errors import BerryscopeError
from berryscope.pictures.quality import assess_quality, require_usable
from berryscope.simulator import still


def add_noise(image, sigma, seed=0):
    noise = sigma * np.random.default_rng(seed).standard_normal(image.shape, np.float32)
    return (image + noise).clip(0, 255).astype(np.uint8)


def encode_s_log3(light):
    return ((420 + 261.5 * np.log10((light.clip(0, 1) + 0.01) / 0.19)) / 4).astype(np.uint8)


@pytest.fixture(scope="module")
def image():
    return still(1280, 720, berries=60).picture


@pytest.mark.parametrize(
    ("degrade", "flaws"),
    [
        (lambda image: image, ()),
        (lambda image: image // 2, ()),
        (lambda image: cv2.resize(image, None, fx=4, fy=4), ()),
        (lambda image: cv2.GaussianBlur(image, (0, 0), 5), ("blurred",)),
        (lambda image: cv2.blur(image, (31, 1)), ("blurred",)),
        (lambda image: cv2.blur(image, (1, 31)), ("blurred",)),
        (lambda image: image // 8, ("dark",)),
        (lambda image: cv2.convertScaleAbs(image, alpha=4), ("blown_out",)),
        (lambda image: encode_s_log3(2 * (image / 255) ** 2.2), ("flat",)),
        (lambda image: (255 * np.log1p(399 * (0.2 + image / 320) ** 2.2) / np.log(400)).astype(np.uint8), ("flat",)),
        (lambda image: image[..., [1, 1, 1]], ("grey",)),
        (lambda image: (image[..., [1]] * [1, 0.8, 0.95]).astype(np.uint8), ("grey",)),
        (lambda image: cv2.addWeighted(image, 0.3, image[..., [1, 1, 1]], 0.7, 0), ()),
        (lambda image: add_noise(0 * image + 8, 5), ("covered", "dark")),
        (
            lambda image: cv2.putText(0 * image, "2026-06-14 10:00", (20, 40), 0, 1, (255,) * 3, 2),
            ("covered", "dark"),
        ),
        (lambda image: add_noise(np.linspace([[20, 30, 90]] * 1280, [[60, 70, 200]] * 1280, 720), 3), ("covered",)),
        (lambda image: cv2.circle(0 * image + 220, (600, 300), 25, (120, 70, 60), -1), ()),
    ],
)
def test_assess_quality_flags_each_degradation(image, degrade, flaws):
    assert assess_quality(degrade(image)) == flaws


def test_assess_quality_accepts_single_pixel():
    assert assess_quality(np.full((1, 1, 3), 128, np.uint8)) == ("covered",)


@pytest.mark.parametrize(
    ("offsets", "is_frozen"),
    [
        ([0], False),
        ([0] * 30 + [20] * 30 + [40] * 30 + [60], False),
        (np.cumsum(np.arange(8, 0, -0.5) ** 2 / 8), False),
        (range(0, 80, 8), True),
    ],
    ids=["motionless", "separate changes", "deceleration", "abrupt stop"],
)
def test_noise_free_repeats_are_frozen_only_after_abrupt_stop(image, offsets, is_frozen):
    detector, small = FreezeDetector(), image[::2, ::2]
    frames = [cv2.warpAffine(small, np.array([[1.0, 0, -offset], [0, 1, 0]]), (480, 360)) for offset in offsets]
    frozen = [detector.is_frozen(frame, number / 15) for number, frame in enumerate(frames + frames[-1:] * 40)]
    assert any(frozen) == frozen[-1] == is_frozen


def test_static_scene_with_sensor_noise_is_not_frozen(image):
    detector, small = FreezeDetector(), image[::8, ::8]
    frames = (
        [add_noise(small, 0.7, seed) for seed in range(60)]
        + [small] * 60
        + [add_noise(small, 0.7, n) for n in range(60)]
    )
    frozen = [detector.is_frozen(frame, number / 15) for number, frame in enumerate(frames)]
    assert not any(frozen[:70]) and all(frozen[110:120]) and not any(frozen[150:])


def test_only_covered_and_gray_images_are_unusable():
    assert require_usable(("dark", "blurred")) == ("dark", "blurred")
    for flaws, cause in [(("covered", "dark"), "lens is covered"), (("grey",), "no colour")]:
        with pytest.raises(BerryscopeError, match=cause):
            require_usable(flaws)
