"""A ring buffer of the last seconds of unannotated frames, for reviewing what a robot saw."""

import io
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import av

from berryscope.camera import Frame
from berryscope.errors import BerryscopeError
from berryscope.pipeline.encoding import TIME_BASE, H264Encoder
from berryscope.pipeline.events import format_timestamp

_MAX_BYTES = 56 << 20  # a field log accepts clips of up to 64 MiB
_CRF = 17  # nearly lossless, so that a replay reproduces the detections
_GOP_SIZE = 15
_MAX_PENDING_FRAMES = 4


class _Packet(NamedTuple):
    content: bytes
    pts: int
    captured_at: float


class Clip(NamedTuple):
    mp4: bytes
    seconds: float


class ClipBuffer:
    """Encodes on a thread of its own. Frames that it can't keep up with are dropped from the clip."""

    def __init__(self, seconds: float, blocking: bool) -> None:
        """With `blocking`, which suits a file, `add_frame` waits for the encoder and drops nothing."""
        self._duration_ticks, self._blocking = seconds / TIME_BASE, blocking
        self._executor = ThreadPoolExecutor(1, "clip")
        self._free_slots = threading.Semaphore(_MAX_PENDING_FRAMES)
        self._shape: tuple[int, ...] | None = None
        self._gops: deque[list[_Packet]] = deque()
        """Groups of pictures: each starts with a key frame, so a clip can start at any of them."""
        self._byte_count = 0
        self._error: BaseException | None = None

    def add_frame(self, frame: Frame) -> None:
        if self._free_slots.acquire(blocking=self._blocking):
            self._executor.submit(self._encode_frame, frame).add_done_callback(self._on_frame_encoded)

    def build_clip(self) -> Clip:
        packets = self._executor.submit(lambda: [packet for gop in self._gops for packet in gop]).result()
        if not packets:
            cause = f"frames can't be encoded ({self._error})" if self._error else "the camera has delivered no frame"
            raise BerryscopeError(f"no clip was saved: {cause}; check `berryscope status`")
        return Clip(_mux_mp4(packets), float((packets[-1].pts - packets[0].pts) * TIME_BASE))

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _on_frame_encoded(self, encoded: Future[None]) -> None:
        self._free_slots.release()
        if not encoded.cancelled():
            self._error = encoded.exception()

    def _encode_frame(self, frame: Frame) -> None:
        if frame.picture.shape != self._shape:  # the first frame, or the camera reconnected with another size
            self._shape, self._byte_count = frame.picture.shape, 0
            self._gops.clear()
            self._codec = av.CodecContext.create("libx264", "w")
            options = {"tune": "zerolatency", "g": str(_GOP_SIZE), "threads": "1"}
            self._encoder = H264Encoder(self._codec, frame.picture, _CRF, **options)
        video_frame = self._encoder.convert_image(frame.picture, frame.seconds)
        for packet in self._codec.encode(video_frame):
            if packet.is_keyframe:
                self._gops.append([])
            self._gops[-1].append(_Packet(bytes(packet), packet.pts or 0, frame.captured_at))
            self._byte_count += packet.size
        start_pts = self._gops[-1][-1].pts - self._duration_ticks
        while len(self._gops) > 1 and (self._byte_count > _MAX_BYTES or self._gops[1][0].pts <= start_pts):
            self._byte_count -= sum(len(packet.content) for packet in self._gops.popleft())


def _mux_mp4(packets: list[_Packet]) -> bytes:
    """Put H.264 `packets` into an MP4 container, without re-encoding."""
    raw_h264, mp4 = io.BytesIO(b"".join(packet.content for packet in packets)), io.BytesIO()
    with av.open(raw_h264, "r", format="h264") as source, av.open(mp4, "w", format="mp4") as target:
        target.metadata["creation_time"] = format_timestamp(packets[0].captured_at)
        stream = target.add_stream_from_template(source.streams.video[0])
        for buffered, packet in zip(packets, source.demux(video=0), strict=False):
            packet.time_base, packet.stream = TIME_BASE, stream
            packet.pts = packet.dts = buffered.pts - packets[0].pts
            packet.duration = max(1, (packets[-1].pts - packets[0].pts) // len(packets))
            target.mux(packet)
    return mp4.getvalue()
