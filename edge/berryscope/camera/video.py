"""Video files: yields every decodable frame, then raises if any were lost."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import av
from av.container import InputContainer

from berryscope.camera.chapters import find_missing_chapter
from berryscope.camera.conversion import FrameConverter
from berryscope.camera.frames import DamagedFile, PendingShot, Shot, ShotGenerator
from berryscope.errors import BerryscopeError
from berryscope.pictures import read_tags, validate_image_size
from berryscope.pictures.containers import open_container, to_fraction
from berryscope.pictures.corruption import is_packet_corrupt

_DEFAULT_FPS = 30
_TRANSPORT_PACKET_BYTES = (188, 192, 204)
_MAX_FRAME_INTERVAL_S = 60  # a longer interval between frames is a timestamp discontinuity


class VideoReader:
    """Reads one video, or the chapters of one recording, on a continuous timeline."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._chapters = [_VideoFile(paths[0])]
        self._errors = [DamagedFile(missing)] if (missing := find_missing_chapter(paths)) else []
        for path in paths[1:]:
            try:
                self._chapters.append(_VideoFile(path))
            except BerryscopeError as error:  # as when the battery ran out in the last chapter
                self._errors.append(DamagedFile(str(error)))
        self.fps = self._chapters[0].fps
        self.frame_count = sum(file.frame_count for file in self._chapters) or None
        taken = read_tags(paths[0]).taken
        self._started_at = taken.timestamp() if taken else None

    def iter_shots(self, stop: threading.Event) -> ShotGenerator:
        seconds, errors = -1 / self.fps, list(self._errors)
        for file in self._chapters:
            convert = previous_pts = None
            try:
                for frame in file.decode_frames():
                    convert = convert or FrameConverter(frame, file.pixel_aspect)
                    ticks = 0 if previous_pts is None or frame.pts is None else frame.pts - previous_pts
                    step_s = float(ticks * file.time_base)
                    seconds += step_s if 0 < step_s < _MAX_FRAME_INTERVAL_S else 1 / file.fps
                    previous_pts = frame.pts
                    yield PendingShot(partial(self._convert_frame, convert, frame, seconds))
            except DamagedFile as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _convert_frame(self, convert: FrameConverter, frame: av.VideoFrame, seconds: float) -> Shot:
        return Shot(convert(frame), seconds, captured_at=self._started_at and self._started_at + seconds)


@dataclass
class _DecodeStats:
    packet_count: int = 0
    frame_count: int = 0
    end_s: float = 0.0
    """The latest end time in any stream, since a container's duration may be that of its audio."""
    is_corrupt: bool = False


class _VideoFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open_container() as container:
            stream = self._select_video_stream(container)
            validate_image_size(path, stream.codec_context.width, stream.codec_context.height)
            self.fps = float(to_fraction(stream.average_rate or stream.guessed_rate) or _DEFAULT_FPS)
            self.pixel_aspect, self.time_base = to_fraction(stream.sample_aspect_ratio), to_fraction(stream.time_base)
            self._listed_frames, self._is_avi = stream.frames, container.format.name == "avi"
            self._duration_s = (container.duration or 0) / av.time_base
            self.frame_count = stream.frames or round(self._duration_s * self.fps)

    def decode_frames(self) -> Iterator[av.VideoFrame]:
        stats = _DecodeStats()
        with self._open_container() as container:
            stream = self._select_video_stream(container)
            stream.codec_context.thread_type = "AUTO"
            # A stream joined midway starts with packets that reference earlier ones, which is not corruption.
            has_keyframe = bool(self._listed_frames)
            for packet in _iter_packets(container, stream, stats):
                has_keyframe = has_keyframe or (packet is not None and packet.is_keyframe)
                stats.is_corrupt |= has_keyframe and packet is not None and is_packet_corrupt(packet)
                try:
                    decoded = stream.decode(packet) if has_keyframe else []
                except av.FFmpegError:
                    decoded, stats.is_corrupt = [], True
                for frame in decoded:
                    stats.is_corrupt |= frame.is_corrupt
                    if not frame.is_corrupt:
                        stats.frame_count += 1
                        yield frame
            is_transport_stream = container.format.name == "mpegts"
        self._check_complete(stats, is_transport_stream)

    def _check_complete(self, stats: _DecodeStats, is_transport_stream: bool) -> None:
        if self._is_shorter_than_stated(stats):
            cause = f"is truncated: only {stats.frame_count} of its {self.frame_count} frames could be read"
        # A transport stream states no length, but is made of packets of one size.
        elif is_transport_stream and all(self._path.stat().st_size % size for size in _TRANSPORT_PACKET_BYTES):
            cause = f"is truncated: it ends after {stats.frame_count} frames"
        elif stats.is_corrupt or not stats.frame_count:
            cause = f"is corrupt: {stats.frame_count} of its frames could be read"
        else:
            return
        raise DamagedFile(f"{self._path} {cause}; copy it again")

    def _is_shorter_than_stated(self, stats: _DecodeStats) -> bool:
        """Compare with a tolerance, since trimming and variable rates make intact files miss their stated length."""
        listed_count, tolerance_s = self._listed_frames, max(2 / self.fps, min(1, 0.05 * self._duration_s))
        if stats.packet_count >= listed_count > 0:
            return False
        # A truncated AVI reports the remaining duration, but still lists all of its frames.
        stated_s = listed_count / self.fps if self._is_avi else self._duration_s
        return stats.end_s < stated_s - tolerance_s

    def _open_container(self) -> InputContainer:
        try:
            return open_container(str(self._path.absolute()))
        except OSError as error:
            raise BerryscopeError(f"{self._path}: {error.strerror}; check the path and its permissions") from error
        except av.FFmpegError as error:
            raise self._make_not_video_error() from error

    def _select_video_stream(self, container: InputContainer) -> av.VideoStream:
        stream = container.streams.best("video")
        # FFmpeg renders a text file as video, and exposes an audio file's cover art as a video stream.
        if not isinstance(stream, av.VideoStream) or container.format.name == "tty" or not stream.codec_context:
            raise self._make_not_video_error()
        if stream.disposition & av.stream.Disposition.attached_pic:
            raise self._make_not_video_error()
        return stream

    def _make_not_video_error(self) -> BerryscopeError:
        return BerryscopeError(
            f"{self._path} is not a video, or its recording was cut off before it was closed; check the file"
        )


def _iter_packets(container: InputContainer, video: av.VideoStream, stats: _DecodeStats) -> Iterator[av.Packet | None]:
    """Yield the readable packets of `video` and update `stats`; then yield None, which flushes the decoder."""
    start_s = (container.start_time or 0) / av.time_base
    try:
        for packet in container.demux():
            if packet.size and (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end_s = float((timestamp + (packet.duration or 0)) * to_fraction(packet.time_base))
                stats.end_s = max(stats.end_s, end_s - start_s)
            if packet.size and packet.stream is video:
                stats.packet_count += 1
                yield packet
    except (av.FFmpegError, IndexError):  # PyAV raises the latter when corrupt data appears as a new stream
        stats.is_corrupt = True
    yield None
