"""A color chart, and ICC profiles for the color spaces that cameras use."""

import io
import struct

import numpy as np
from PIL import Image, ImageCms

# sRGB, red first: berries from green to blue, a leaf, soil, sky and a gray card.
PATCHES = np.array(
    [
        [150, 180, 100],
        [200, 110, 130],
        [120, 50, 90],
        [60, 75, 140],
        [50, 120, 40],
        [130, 95, 60],
        [150, 190, 225],
        [118] * 3,
    ],
    np.uint8,
)
CHART = PATCHES.reshape(2, 4, 3).repeat(64, 0).repeat(64, 1)
# The red, green and blue colorants of the published ICC profiles.
DISPLAY_P3 = ((0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407))
ADOBE_RGB = ((0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457))


def measure_chart_error(bgr):
    """Return the maximum absolute error of the patch centers in `bgr`, in 8-bit levels."""
    height, width = bgr.shape[:2]
    centers = bgr[height // 4 :: height // 2, width // 8 :: width // 4, ::-1]
    return np.abs(centers.reshape(-1, 3).astype(int) - PATCHES).max()


def build_icc_profile(colorants, gamma=None):
    """Return the sRGB profile with other `colorants` (XYZ of R, G, B) and, optionally, a pure `gamma` curve."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())

    def write_tag(tag, offset, layout, *values):
        start = struct.unpack_from(">I", profile, profile.index(tag) + 4)[0]
        struct.pack_into(layout, profile, start + offset, *values)

    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), colorants, strict=True):
        write_tag(tag, 8, ">3i", *(round(65536 * value) for value in xyz))
    if gamma:  # the three channels share one curve
        write_tag(b"rTRC", 8, ">HHi", 0, 0, round(65536 * gamma))
    return bytes(profile)


def convert_chart(profile):
    return ImageCms.profileToProfile(Image.fromarray(CHART), ImageCms.createProfile("sRGB"), io.BytesIO(profile))
