"""`run --save-video`: the frames with their boxes, track ids and the running count."""

import threading
from contextlib import ExitStack
from pathlib import Path

import av
import numpy as np

from berryscope.errors import BerryscopeError
from berryscope.overlay import draw_berries, draw_legend
from berryscope.pictures import DERIVED_MARKER, classify_file
from berryscope.pipeline.encoding import TIME_BASE, H264Encoder
from berryscope.pipeline.events import Event, FrameResult
from berryscope.reasons import describe_reasons

_MUXERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}
_CRF = 24
_MAX_IMAGE_SIZE = 1920


class AnnotatedVideoWriter:
    """Writes in fragments, so that a power cut loses only the last seconds."""

    def __init__(self, path: Path) -> None:
        if not (muxer := _MUXERS.get(path.suffix.lower())):
            raise BerryscopeError(f"{path}: a saved video's name must end in {', '.join(_MUXERS)}; rename it")
        if path.exists() and classify_file(path).kind != "other":  # DERIVED_MARKER makes an earlier output "other"
            raise BerryscopeError(f"{path}: exists, and --save-video did not make it; pass another file name")
        self._path, self._muxer = path, muxer
        self._encoder: H264Encoder | None = None
        self._resources = ExitStack()
        self._is_closed = False
        self._lock = threading.Lock()

    def write(self, event: Event) -> None:
        if not isinstance(event, FrameResult):
            return
        summary, foreground = event.so_far, ~event.behind
        berries = event.berries[foreground]
        labels = None if event.track_ids is None else event.track_ids[foreground].tolist()
        image = draw_berries(event.frame.picture, berries, labels, legend=False, max_side=_MAX_IMAGE_SIZE)
        title = ", ".join(filter(None, (summary.plot, summary.side, f"{sum(summary.counts.values())} counted")))
        warning = f"partial: {describe_reasons(summary.partial)}" if summary.partial else None
        draw_legend(image, summary.counts, title, warning)
        with self._lock:
            if not self._is_closed:
                self._encoder = self._encoder or self._open_encoder(image)
                self._container.mux(self._stream.encode(self._encoder.convert_image(image, event.frame.seconds)))

    def close(self) -> None:
        with self._lock, self._resources:
            if self._encoder and not self._is_closed:
                self._container.mux(self._stream.encode())
            self._is_closed = True

    def _open_encoder(self, first_image: np.ndarray) -> H264Encoder:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        file = self._resources.enter_context(self._path.open("wb"))
        options = {} if self._muxer == "matroska" else {"movflags": "frag_keyframe+empty_moov+default_base_moof"}
        self._container = self._resources.enter_context(av.open(file, "w", format=self._muxer, options=options))
        self._container.metadata["comment"] = DERIVED_MARKER  # so that `import` never counts it
        self._stream = self._container.add_stream("libx264")
        self._stream.time_base = TIME_BASE
        return H264Encoder(self._stream.codec_context, first_image, _CRF, g="60")
