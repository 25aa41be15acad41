"""Photos and videos with capture tags and QR labels, as on a camera's card."""

import av
import cv2
import numpy as np
import segno
from PIL import ExifTags, Image

POSITION = {"lat": 42.4, "lon": -86.2}


def make_noise_image(seed):
    """Return a small BGR image that is unique to `seed`."""
    return cv2.resize(np.random.default_rng(seed).integers(0, 255, (6, 10, 3), np.uint8), (320, 192))


def draw_qr_labels(bgr, *texts):
    bgr = bgr.copy()
    for index, text in enumerate(texts):
        code = np.kron(
            255 - 255 * np.array(list(segno.make_qr(text).matrix_iter()), np.uint8), np.ones((4, 4), np.uint8)
        )
        bgr[10 : 10 + len(code), 160 * index : 160 * index + len(code)] = code[..., None]
    return bgr


def write_photo(path, bgr, taken=None, offset="-04:00"):
    """`taken` is an EXIF date-time. With it, the photo is also tagged with `POSITION`."""
    exif, tag = Image.Exif(), ExifTags.Base
    if taken:
        exif[ExifTags.IFD.Exif] = {tag.DateTimeOriginal: taken, tag.OffsetTimeOriginal: offset}
        exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (42.0, 24.0, 0.0), 3: "W", 4: (86.0, 12.0, 0.0)}
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(bgr[..., ::-1]).save(path, "JPEG", quality=95, exif=exif)
    return path


def write_clip(path, images, taken=None, fps=15, position="+42.4000-086.2000/", tags=None):
    """`taken` is an ISO date-time. With it, the video is also tagged with `POSITION`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format="mp4", options={"movflags": "use_metadata_tags"} if tags else {}) as container:
        container.metadata.update(tags or {})
        if taken:
            container.metadata.update(creation_time=taken, **({"location": position} if position else {}))
        video = container.add_stream("libx264", fps, {"preset": "ultrafast", "crf": "16"})
        video.codec_context.height, video.codec_context.width = images[0].shape[:2]
        for image in images:
            container.mux(video.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(video.encode())
    return path
