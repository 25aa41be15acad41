"""Multi-object tracking that counts each berry of a video once. docs/reference/counting.md has the method and limits.

Start at `PassCounter.update`. From a frame's `measurements`, `motion_estimation` finds the camera pose (`localization`)
and each berry's track (`association`). `berry_map` updates the `tracks`, `confirmation` selects those that count, and
`odometry` measures the row length covered.
"""

from berryscope.count.counter import PassCounter
from berryscope.count.depth import locate_berries
from berryscope.count.features import FrameFeatures
from berryscope.count.results import CountedBerries, TrackedFrame
from berryscope.count.snapshot import matches_snapshot

__all__ = ["CountedBerries", "FrameFeatures", "PassCounter", "TrackedFrame", "locate_berries", "matches_snapshot"]
