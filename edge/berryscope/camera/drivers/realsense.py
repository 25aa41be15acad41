"""RealSense depth cameras, through pyrealsense2."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyrealsense2 as rs

from berryscope.camera.drivers.raw import FrameLayout, RawFrame
from berryscope.camera.frames import CameraSettings
from berryscope.errors import BerryscopeError

_UNIX_CLOCKS = (rs.timestamp_domain.global_time, rs.timestamp_domain.system_time)
_NO_TIMEOUT_MS = 3_600_000  # the parent process enforces the timeout


def capture_frames(serial: str, settings: CameraSettings) -> Iterator[RawFrame]:
    """Start the sensors individually, which unlike `rs.pipeline` also works with the tests' software device."""
    context = rs.context()
    sensors = _find_device(context, serial).query_sensors()
    supported = [_list_usable_profiles(sensor) for sensor in sensors]
    chosen = _select_profiles([profile for profiles in supported for profile in profiles], settings)
    syncer, align = rs.syncer(), rs.align(rs.stream.color)
    with ExitStack() as stack:
        for sensor, profiles in zip(sensors, supported, strict=True):
            if selected := [profile for profile in profiles if any(profile is candidate for candidate in chosen)]:
                sensor.open(selected)  # a D405 has both on one sensor
                stack.callback(sensor.close)
                sensor.start(syncer)
                stack.callback(sensor.stop)
        while True:
            frameset = syncer.wait_for_frames(_NO_TIMEOUT_MS)
            if frameset.get_color_frame() and frameset.get_depth_frame():
                frameset = align.process(frameset)
                yield _to_raw_frame(frameset.get_color_frame(), frameset.get_depth_frame())


def _find_device(context: Any, serial: str) -> Any:
    devices = {device.get_info(rs.camera_info.serial_number): device for device in context.query_devices()}
    if serial in devices or (not serial and len(devices) == 1):
        return devices[serial or next(iter(devices))]
    if not devices:
        raise BerryscopeError("no RealSense is attached; check its cable, and install librealsense's udev rules")
    cause = "no RealSense has that serial number" if serial else "several are attached"
    raise BerryscopeError(f"{cause}; use one of {', '.join(f'realsense:{number}' for number in devices)}")


def _list_usable_profiles(sensor: Any) -> list[Any]:
    formats = (rs.stream.color, rs.format.bgr8), (rs.stream.depth, rs.format.z16)
    profiles = sensor.get_stream_profiles()
    usable = [profile for profile in profiles if (profile.stream_type(), profile.format()) in formats]
    return [profile.as_video_stream_profile() for profile in usable]


def _select_profiles(supported: list[Any], settings: CameraSettings) -> tuple[Any, Any]:
    """Return the (color, depth) profiles with equal fps that are nearest to `settings`. USB 2 offers far fewer."""
    colors = [profile for profile in supported if profile.stream_type() == rs.stream.color]
    depths = [profile for profile in supported if profile.stream_type() == rs.stream.depth]
    pairs = [(color, depth) for color in colors for depth in depths if color.fps() == depth.fps()]
    if not pairs:
        raise BerryscopeError("it has no colour stream to pair with depth; use a model with a colour camera, on USB 3")

    def measure_mismatch(pair: tuple[Any, Any]) -> tuple[float, ...]:
        color, depth = (abs(mode.width() - settings.width) + abs(mode.height() - settings.height) for mode in pair)
        return color, abs(pair[0].fps() - settings.fps), depth

    return min(pairs, key=measure_mismatch)


def _to_raw_frame(color: Any, depth: Any) -> RawFrame:
    intrinsics = color.get_profile().as_video_stream_profile().get_intrinsics()
    layout = FrameLayout(
        "bgr24",
        intrinsics.width,
        intrinsics.height,
        captured_at=color.get_timestamp() / 1000 if color.get_frame_timestamp_domain() in _UNIX_CLOCKS else None,
        intrinsics=(intrinsics.fx, intrinsics.fy, intrinsics.ppx, intrinsics.ppy),
        depth_unit_m=depth.get_units(),
    )
    return RawFrame(layout, [np.asarray(color.get_data()), np.asarray(depth.get_data())])
