"""The capture thread shared by all drivers: queueing, dropping, skipping, gaps and reconnection."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from berryscope.camera.buffered import BufferedShot
from berryscope.camera.frames import CameraSettings, Frame, Gap, PendingShot, Shot, ShotGenerator
from berryscope.camera.freeze import FreezeDetector, is_blank
from berryscope.errors import BerryscopeError

Driver = Callable[[threading.Event], ShotGenerator]
"""Connects, and yields shots until the event is set. Raises BerryscopeError or OSError when the camera is lost."""

_READ_AHEAD, _MAX_READ_AHEAD = 3, 10
_MAX_UNREAD = 256
_FIRST_RETRY_S, _MAX_RETRY_S = 0.2, 5.0
_CLOSE_TIMEOUT_S = 0.5
_BAD_FRAME_LIMIT = 3  # consecutive; a USB camera occasionally corrupts a single frame


class Camera:
    """A frame source. A `live` one never ends, and keeps only its newest frame unless it yields unrelated `stills`.

    `files` are its input files, and `channel` identifies the camera in files that contain several. `close_timeout_s` is
    the time that `driver` may need to close.
    """

    def __init__(
        self,
        name: str,
        driver: Driver,
        *,
        live: bool,
        stills: bool = False,
        frame_count: int | None = None,
        fps: float = 30,
        settings: CameraSettings | None = None,
        files: Sequence[Path] = (),
        channel: str = "",
        close_timeout_s: float | None = None,
    ) -> None:
        self.name, self.live, self.stills, self.frame_count = name, live, stills, frame_count
        self.fps, self.files, self.channel, self.settings = fps, tuple(files), channel, settings or CameraSettings()
        self._driver, self._close_timeout_s = driver, _CLOSE_TIMEOUT_S + (close_timeout_s or 0)
        self._newest_only = live and not stills
        self._unread: deque[BufferedShot | Gap] = deque(maxlen=_MAX_UNREAD)
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._capturing = True
        self._error: Exception | None = None
        self._number = -1
        self._in_gap = False
        self._last_frame_time = time.monotonic()
        self._skip = self._bad_frame_count = 0
        self._freeze_detector = FreezeDetector()
        self._thread = threading.Thread(target=self._run_capture, name="camera", daemon=True)
        self._thread.start()

    @property
    def label(self) -> str | None:
        """The camera's user-assigned name."""
        return self.settings.name

    @property
    def ended(self) -> bool:
        with self._changed:
            return self._closed.is_set() or not (self._capturing or self._unread or self._error)

    def read(self, timeout: float | None = None, skip: int = 0) -> Frame | Gap | None:
        """Return the next item, or None after `timeout` seconds or at the end. A corrupt file raises at its end.

        `skip` discards that many frames of a file without converting them, but never the last one.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        while isinstance(item := self._dequeue_item(deadline, 0 if self.live else skip), BufferedShot):
            try:
                return self._build_frame(item)
            except BerryscopeError as error:
                if not self.live:
                    raise BerryscopeError(f"{self.name}: {error}") from error
                self._bad_frame_count += 1
                if self._bad_frame_count == _BAD_FRAME_LIMIT:
                    return Gap(f"{self.name}: {error}", item.arrived_at)
        return item

    def __iter__(self) -> Iterator[Frame | Gap]:
        return iter(self.read, None)

    def close(self) -> None:
        """Stop capturing. Thread-safe and bounded: a hung driver is abandoned."""
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        self._thread.join(self._close_timeout_s)

    def __enter__(self) -> "Camera":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _dequeue_item(self, deadline: float | None, skip: int) -> BufferedShot | Gap | None:
        with self._changed:
            self._skip = skip
            is_ready = self._changed.wait_for(self._is_ready, deadline and max(0, deadline - time.monotonic()))
            if self._closed.is_set() or not is_ready:
                return None
            if self._unread:
                self._changed.notify_all()
                return self._unread.popleft()
            error, self._error = self._error, None
        if error:
            raise error
        return None

    def _is_ready(self) -> bool:
        """Discard the frames to be skipped, and return whether `read` can stop waiting."""
        while self._unread and isinstance(first := self._unread[0], BufferedShot) and first.skipped < self._skip:
            if len(self._unread) == 1:  # it may be the last
                return not self._capturing or self._closed.is_set()
            if not isinstance(second := self._unread[1], BufferedShot):
                break
            second.skipped = first.skipped + 1
            self._unread.popleft()
            self._changed.notify_all()
        return bool(self._unread) or not self._capturing or self._closed.is_set()

    def _build_frame(self, buffered: BufferedShot) -> Frame:
        buffered.after_gap |= self._bad_frame_count >= _BAD_FRAME_LIMIT
        frame = buffered.to_frame(self._newest_only, self.settings.fov_deg)
        self._bad_frame_count = 0
        if self.stills or "covered" in frame.flaws or not self._freeze_detector.is_frozen(frame.picture, frame.seconds):
            return frame
        return replace(frame, flaws=("frozen", *frame.flaws))

    def _run_capture(self) -> None:
        error = None
        try:
            if self.live:
                self._run_with_reconnect()
            else:
                self._run_driver()
        except Exception as raised:  # read() raises it on the reader's thread
            error = raised
        with self._changed:
            self._capturing, self._error = False, error
            self._changed.notify_all()

    def _run_with_reconnect(self) -> None:
        delay_s = _FIRST_RETRY_S
        while not self._closed.is_set():
            number = self._number
            try:
                self._run_driver()
                self._report_gap("the stream ended")
            except (BerryscopeError, OSError) as error:
                self._report_gap(str(error))
            delay_s = _FIRST_RETRY_S if self._number > number else min(2 * delay_s, _MAX_RETRY_S)
            self._closed.wait(delay_s)

    def _run_driver(self) -> None:
        with closing(self._driver(self._closed)) as shots:
            for shot in shots:
                if self._closed.is_set():
                    return
                if isinstance(shot, str):
                    self._report_gap(shot, allow_repeat=self.stills)
                elif self._newest_only and _is_black(shot):
                    self._report_gap("it sends only black frames; check the camera, its cable and its lens cap")
                else:
                    self._enqueue_item(self._buffer_shot(shot))

    def _buffer_shot(self, shot: Shot | PendingShot) -> BufferedShot:
        now = time.monotonic()
        missed_count = (now - self._last_frame_time) * self.fps if self._in_gap and self._newest_only else 0
        self._number += max(1, round(missed_count))
        buffered = BufferedShot(shot, self._number, after_gap=self._in_gap)
        self._in_gap, self._last_frame_time = False, now
        if not self._newest_only and not self._skip:  # it will be read, so convert it on the capture thread
            with suppress(BerryscopeError):  # read() raises it again, after the preceding frames
                buffered.convert_and_assess()
        return buffered

    def _report_gap(self, reason: str, allow_repeat: bool = False) -> None:
        if allow_repeat or not self._in_gap:
            self._in_gap = True
            outage_s = 0 if self.stills else time.monotonic() - self._last_frame_time
            self._enqueue_item(Gap(f"{self.name}: {reason}", time.time() - outage_s))

    def _enqueue_item(self, item: BufferedShot | Gap) -> None:
        with self._changed:
            if not self._newest_only:
                self._changed.wait_for(lambda: len(self._unread) < self._get_queue_capacity() or self._closed.is_set())
            elif isinstance(item, BufferedShot):
                for stale in [unread for unread in self._unread if isinstance(unread, BufferedShot)]:
                    self._unread.remove(stale)
                    item.dropped, item.after_gap = stale.dropped + 1, item.after_gap or stale.after_gap
            self._unread.append(item)
            self._changed.notify_all()

    def _get_queue_capacity(self) -> int:
        """Queue one still (up to 100 MB), or enough video frames to cover the next reads."""
        return 1 if self.stills and not self._skip else min(_READ_AHEAD + 2 * self._skip, _MAX_READ_AHEAD)


def _is_black(shot: Shot | PendingShot) -> bool:
    pixels = shot.luma if isinstance(shot, PendingShot) else shot.picture
    return pixels is not None and pixels.ndim >= 2 and pixels.size > 0 and is_blank(pixels)
