"""`stream()`: opens the source, the log and the detector, and starts the pipeline."""

import datetime
from collections.abc import Callable
from contextlib import ExitStack, closing
from os.path import expanduser, isfile
from pathlib import Path

from berryscope.camera import Camera, CameraSettings, chapters_of
from berryscope.camera.sources import Source, is_watched_directory, load_camera_profile, open_camera
from berryscope.camera.transforms import TransformBuffer
from berryscope.errors import BerryscopeError
from berryscope.inference.detector import Detector
from berryscope.pipeline.counting import StreamConfig
from berryscope.pipeline.picks import PickPlanner
from berryscope.pipeline.plot_side import PlotSide
from berryscope.pipeline.settings import PassSettings, PickingSettings
from berryscope.pipeline.stages import Stream
from berryscope.storage.log import FieldLog, Origin, Position
from berryscope.storage.log.file_origins import get_date_warning, read_origin


def stream(
    source: Source | Camera,
    *,
    plot: str | None = None,
    side: str | None = None,
    cultivar: str | None = None,
    log: str | Path | FieldLog | None = None,
    detector: Detector | None = None,
    camera: CameraSettings | None = None,
    passes: PassSettings | None = None,
    locate: Callable[[], Position | None] | None = None,
    date: datetime.date | None = None,
    origin: Origin | None = None,
    every_frame: bool = True,
    clip_seconds: float = 0,
    picking: PickingSettings | None = None,
    transforms: TransformBuffer | None = None,
) -> Stream:
    """Detect, track and count the berries that a camera, a video or the simulator shows.

    Nothing is stored unless `log` names a field log. `locate` returns `{"lat": ..., "lon": ...}`, or None. `date`
    applies to a file without a date tag, and `origin` overrides all file metadata. Without `every_frame`, video frames
    that show little new are skipped. `transforms` has the poses that `picking` needs for a moving camera. A
    `log` or `detector` object is left open.
    """
    plot_side = PlotSide.from_names(plot, side, cultivar)
    if isinstance(source, Camera) and camera:  # an open camera still accepts a name and a field of view
        source.settings = source.settings.model_copy(update=camera.model_dump(exclude_defaults=True))
    camera_name = source.label if isinstance(source, Camera) else camera.name if camera else None
    with ExitStack() as resources:
        if log is not None and not isinstance(log, FieldLog):
            log = resources.enter_context(FieldLog(log, exclusive=True, camera=camera_name))
        profile = None if detector else load_camera_profile(source, camera)
        if not isinstance(source, Camera):
            source = _open_source(source, camera, log)
        resources.callback(source.close)
        if date and not (source.files or source.stills):
            raise BerryscopeError(f"{source.name}: is dated by the device's clock; omit --date, which is for files")
        detector = detector or resources.enter_context(Detector(profile=profile))
        origin = origin or (read_origin(source.files, date, source.channel) if source.files else None)
        clip_buffer = None
        if clip_seconds:
            from berryscope.pipeline.clips import ClipBuffer

            clip_buffer = resources.enter_context(closing(ClipBuffer(clip_seconds, blocking=not source.live)))
        planner = PickPlanner(picking or PickingSettings(), source, transforms or TransformBuffer())
        passes = passes or PassSettings()
        config = StreamConfig(source, log, plot_side, passes, locate, origin, date, clip_buffer, planner)
        event_stream = Stream(config, detector, every_frame)
        event_stream.resources.push(resources.pop_all())
    if len(source.files) > 1:
        file_names = ", ".join(file.name for file in source.files)
        event_stream.warnings.append(f"{file_names}: are chapters, and count as one pass")
    if log and origin and source.files and (warning := get_date_warning(source.files[0], origin, date)):
        event_stream.warnings.append(warning)
    return event_stream


def _open_source(source: Source, settings: CameraSettings | None, log: FieldLog | None) -> Camera:
    if not isinstance(source, str | int | Path):
        return open_camera(list(source), settings)
    if is_watched_directory(source):
        return open_camera(source, settings, skip=log.reader.list_fingerprints() if log else ())
    return open_camera(_expand_chapters(source), settings)


def _expand_chapters(source: str | int | Path) -> Source:
    """Return all chapters of the recording that `source` belongs to, or `source` if it is not split."""
    path = expanduser(str(source).strip())  # noqa: PTH111 - pathlib raises on some URLs
    chapters = chapters_of(Path(path)) if isfile(path) else []  # noqa: PTH113
    return chapters if len(chapters) > 1 else source
