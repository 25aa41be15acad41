"""Which flawed frames make a whole pass partial. The flags are the codes of `berryscope.reasons`."""

from collections import Counter

from berryscope.camera import Frame
from berryscope.detections import Detections
from berryscope.reasons import sort_reasons

_UNUSABLE_FLAWS = ("frozen", "covered", "grey")
_MAX_OCCLUSION_S = 0.5  # a leaf or a hand that covers the lens more briefly hides no berry for all of its time in view
_MAX_UNUSABLE_FRACTION = 0.25
_MAX_FLAWED_FRACTION = 0.5


def get_unusable_reason(frame: Frame) -> str | None:
    """Return the flaw for which no berry in `frame` can be counted and graded, if it has one."""
    return next((flaw for flaw in frame.flaws if flaw in _UNUSABLE_FLAWS), None)


def get_frame_flags(frame: Frame, detections: Detections, is_tracking: bool = True) -> tuple[str, ...]:
    """Return the reason codes for which one frame's count is unreliable."""
    flags = {"too_small": detections.too_small, "capped": detections.capped, "lost_tracking": not is_tracking}
    return sort_reasons([*frame.flaws, *(reason for reason, is_set in flags.items() if is_set)])


class QualityFlags:
    """A pass's flags: `permanent` ones, and those that apply while too large a fraction of its frames has a flaw."""

    def __init__(self) -> None:
        self.permanent: set[str] = set()
        self._frame_count = self._nonempty_frame_count = 0
        self._flaw_counts: Counter[str] = Counter()
        self._unusable_since_s: float | None = None
        self._is_frozen = False

    def add_frame(self, frame: Frame, detections: Detections, is_continuous: bool) -> None:
        """`is_continuous` says whether the view is still near that of the previous usable frame."""
        if self._is_frozen and not is_continuous:  # otherwise the camera only paused, and no berry was missed
            self.permanent.add("frozen")
        self._unusable_since_s, self._is_frozen = None, False
        self._frame_count += 1
        self._nonempty_frame_count += len(detections) > 0
        self._flaw_counts.update(frame.flaws)
        self._flaw_counts["too_small"] += detections.too_small
        if detections.capped:
            self.permanent.add("capped")

    def add_unusable_frame(self, frame: Frame, flaw: str) -> None:
        if flaw == "frozen":
            self._is_frozen = True
            return
        self._frame_count += 1
        self._flaw_counts[flaw] += 1
        if self._unusable_since_s is None:
            self._unusable_since_s = frame.seconds
        if frame.seconds - self._unusable_since_s >= _MAX_OCCLUSION_S:
            self.permanent.add(flaw)

    @property
    def active(self) -> set[str]:
        flaws = {flaw for flaw, count in self._flaw_counts.items() if count > self._get_limit(flaw)}
        return self.permanent | flaws | ({"frozen"} if self._is_frozen else set())

    def _get_limit(self, flaw: str) -> float:
        """Return the number of frames with `flaw` that the pass tolerates."""
        if flaw == "too_small":
            return _MAX_FLAWED_FRACTION * self._nonempty_frame_count
        return self._frame_count * (_MAX_UNUSABLE_FRACTION if flaw in _UNUSABLE_FLAWS else _MAX_FLAWED_FRACTION)
