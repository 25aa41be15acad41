"""Regenerates the HEIC fixtures in this directory: python -m tests.pictures.heic.make"""

from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image

from tests.support.colors import DISPLAY_P3, build_icc_profile, convert_chart

pillow_heif.register_heif_opener()
directory, profile = Path(__file__).parent, build_icc_profile(DISPLAY_P3)
chart = convert_chart(profile)

tags = Image.Exif()
tags.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "Apple", ExifTags.Base.Model: "iPhone 15"})
tags.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2026:06:28 10:00:00"
rotated = chart.transpose(Image.Transpose.ROTATE_90)
noise = np.random.default_rng(0).integers(0, 256, (256, 6, 3), np.uint8)
rotated.paste(Image.fromarray(noise))  # along one edge, so that tiles are large enough to contain a zeroed sector
rotated.save(directory / "tiled.heic", tile_size=64, quality=90, icc_profile=profile, exif=tags.tobytes())

chart.info.clear()
chart.save(directory / "nclx.heic", quality=90, color_primaries=12, transfer_characteristics=13)
