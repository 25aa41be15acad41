import io
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps

from berryscope.errors import BerryscopeError
from berryscope.pictures import encode_jpeg, find_pictures, read_picture, read_upright_size, write_picture
from berryscope.simulator import still

BGR = still(150, 100, berries=3).picture
IMAGE = Image.fromarray(BGR[..., ::-1].copy())
PRESS_PROFILE = Path("/usr/share/color/icc/ghostscript/default_cmyk.icc")


def encode_image(image, file_format, **options):
    image.save(content := io.BytesIO(), file_format, **options)
    return content.getvalue()


def read_error_message(path):
    with pytest.raises(BerryscopeError) as raised:
        read_picture(path)
    message = str(raised.value)
    assert message.startswith(str(path)) and "\n" not in message
    return message


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_all_exif_orientations_are_applied(tmp_path, orientation, suffix):
    exif, path = Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation if suffix != "tif" else min(max(orientation, 1), 8)
    IMAGE.save(path, exif=exif)
    with path.open("rb") as file:
        upright = ImageOps.exif_transpose(Image.open(file))
    assert (
        read_upright_size(path)
        == upright.size
        == ((100, 150) if exif[ExifTags.Base.Orientation] in (5, 6, 7, 8) else (150, 100))
    )
    assert np.abs(read_picture(path) - np.asarray(upright, int)[..., ::-1]).max() <= 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("alpha.png", lambda: cv2.imencode(".png", np.dstack([BGR, BGR[..., 0] | 128]))[1].tobytes()),
        ("deep.png", lambda: cv2.imencode(".png", BGR.astype(np.uint16) * 257)[1].tobytes()),
        ("deep.tiff", lambda: cv2.imencode(".tiff", BGR.astype(np.uint16) * 257)[1].tobytes()),
        ("unused-alpha.png", lambda: cv2.imencode(".png", np.dstack([BGR, 0 * BGR[..., 0]]))[1].tobytes()),
        ("12-bit.tif", lambda: cv2.imencode(".tif", BGR.astype(np.uint16) << 4)[1].tobytes()),
        ("14-bit.tif", lambda: cv2.imencode(".tif", BGR.astype(np.uint16) << 6)[1].tobytes()),
        ("10-bit.png", lambda: cv2.imencode(".png", BGR.astype(np.uint16) << 2)[1].tobytes()),
        ("inks.tif", lambda: encode_image(IMAGE.convert("CMYK"), "TIFF")),
        ("LOUD.BMP", lambda: encode_image(IMAGE, "BMP")),
        ("misnamed.jpg", lambda: encode_image(IMAGE, "PNG")),
        ("mustikka ä 蓝莓.webp", lambda: encode_image(IMAGE, "WEBP", lossless=True)),
    ],
)
def test_lossless_formats_decode_identically(tmp_path, name, content):
    (tmp_path / name).write_bytes(content())
    assert [(read_picture(path) == BGR).all() for path in find_pictures([tmp_path])] == [True]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(lambda: encode_image(IMAGE.convert("CMYK"), "JPEG", quality=95), id="CMYK"),
        pytest.param(lambda: encode_image(IMAGE, "JPEG", quality=95, progressive=True), id="progressive"),
        pytest.param(lambda: encode_jpeg(BGR) + bytes(5000), id="with a phone's video after it"),
        pytest.param(
            lambda: encode_image(IMAGE, "MPO", save_all=True, append_images=[IMAGE.reduce(4)]), id="with a preview"
        ),
        pytest.param(lambda: encode_image(IMAGE.quantize(), "PNG", transparency=0), id="palette"),
    ],
)
def test_lossy_formats_preserve_colors(tmp_path, content):
    (tmp_path / "a.jpg").write_bytes(content())
    assert np.abs(read_picture(tmp_path / "a.jpg") - BGR.astype(int)).mean() < 5


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_transparent_pixels_are_replaced_by_gray(tmp_path, suffix):
    alpha = np.tile(np.where(np.arange(IMAGE.width) < 50, 255, 0).astype(np.uint8), (IMAGE.height, 1))
    Image.fromarray(np.dstack([BGR[..., ::-1], alpha])).save(tmp_path / f"a.{suffix}", lossless=True, exact=True)
    bgr = read_picture(tmp_path / f"a.{suffix}")
    assert np.array_equal(bgr[:, :50], BGR[:, :50]) and (bgr[:, 50:] == 114).all()


def test_dark_8_bit_image_is_not_rescaled(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), BGR // 8)
    assert np.array_equal(read_picture(tmp_path / "a.png"), BGR // 8)


@pytest.mark.skipif(not PRESS_PROFILE.exists(), reason="needs the CMYK profile of Debian's libgs-common")
def test_cmyk_uses_icc_profile(tmp_path):
    cmyk = ImageCms.profileToProfile(IMAGE, ImageCms.createProfile("sRGB"), str(PRESS_PROFILE), outputMode="CMYK")
    cmyk.save(tmp_path / "with.tif", icc_profile=PRESS_PROFILE.read_bytes())
    cmyk.save(tmp_path / "without.tif", icc_profile=None)
    errors = [np.abs(read_picture(tmp_path / name) - BGR.astype(int)).mean() for name in ("with.tif", "without.tif")]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".bmp"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.95])
def test_truncated_file_raises_without_native_output(tmp_path, capfd, suffix, fraction):
    write_picture(path := tmp_path / f"cut{suffix}", BGR)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    assert "truncated" in read_error_message(path)
    assert capfd.readouterr() == ("", "")


def test_thumbnail_end_marker_does_not_hide_truncation(tmp_path):
    content = encode_image(IMAGE, "JPEG", comment=encode_image(IMAGE.reduce(8), "JPEG"))
    (tmp_path / "cut.jpg").write_bytes(content[:-300])
    assert "truncated" in read_error_message(tmp_path / "cut.jpg")


@given(st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF", "BMP"]), st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_corrupt_header_decodes_or_raises_one_line_error(tmp_path_factory, file_format, offset, noise):
    content, path = bytearray(encode_image(IMAGE, file_format)), tmp_path_factory.mktemp("damaged") / "a.jpg"
    content[offset : offset + len(noise)] = noise
    path.write_bytes(content)
    try:
        assert read_picture(path).shape[2] == 3
    except BerryscopeError:
        read_error_message(path)


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [("L", "JPEG"), ("LA", "PNG"), ("I;16", "PNG"), ("1", "PNG"), ("P", "PNG"), ("RGB", "JPEG")],
)
def test_grayscale_is_rejected_in_every_mode(tmp_path, mode, file_format):
    (tmp_path / "a.png").write_bytes(encode_image(IMAGE.convert("L").convert(mode), file_format))
    assert "greyscale" in read_error_message(tmp_path / "a.png")


def test_uniform_color_image_is_accepted(tmp_path):
    write_picture(tmp_path / "cap.jpg", np.zeros_like(BGR))
    assert not read_picture(tmp_path / "cap.jpg").any()


@pytest.mark.parametrize("size", [(13_000, 13_000), (60_000, 60_000), (70_000, 10)])
def test_oversized_image_is_rejected_from_header(tmp_path, size):
    content = bytearray(encode_image(IMAGE, "PNG"))
    content[16:24] = struct.pack(">II", *size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    assert "too large" in read_error_message(tmp_path / "huge.png")


def test_missing_file_error_names_path(tmp_path):
    assert "No such file" in read_error_message(tmp_path / "gone.jpg")


def test_find_pictures_returns_each_image_once(tmp_path):
    photos = ["B.JPG", "a.jpeg", "phone.HEIC", "row 2/a.png"]
    for name in [*photos, "notes.txt", "._a.jpeg", ".thumbnails/a.png", "__MACOSX/a.jpg", "a.overlay.jpg"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "row 2" / "loop").symlink_to(tmp_path)
    assert find_pictures([tmp_path, tmp_path / "a.jpeg"]) == [tmp_path / name for name in photos]
