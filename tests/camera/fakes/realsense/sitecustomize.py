"""Replaces attached RealSense devices with librealsense software devices that show a box in front of a blue wall.

The depth camera is 20 mm left of the color camera with a wider view, so only aligned depth locates the box correctly.
"""

import os
import threading
import time
from types import SimpleNamespace

import numpy as np
import pyrealsense2 as rs

WALL_M, BOX_M, UNIT_M, BASELINE_M = 0.8, 0.4, 0.0005, 0.02
_devices = []


def _add_stream(sensor, kind, pixel_format, pixel_bytes, focal, uid):
    intrinsics, stream = rs.intrinsics(), rs.video_stream()
    intrinsics.width, intrinsics.height, intrinsics.fx, intrinsics.fy, intrinsics.ppx, intrinsics.ppy = (
        320,
        240,
        focal,
        focal,
        160,
        120,
    )
    stream.type, stream.fmt, stream.bpp, stream.intrinsics = kind, pixel_format, pixel_bytes, intrinsics
    stream.width, stream.height, stream.fps, stream.index, stream.uid = 320, 240, 15, 0, uid
    return sensor.add_video_stream(stream, True)


def _stream_frames(streams):
    for number in range(1, 10**6):
        time.sleep(1 / 15)
        timestamp_ms = 1000 * time.time() - 40
        for sensor, profile, pixels in streams:
            frame = rs.software_video_frame()
            frame.bpp, frame.stride, frame.pixels = pixels[0, 0].nbytes, pixels[0].nbytes, pixels
            frame.timestamp, frame.domain, frame.frame_number = timestamp_ms, rs.timestamp_domain.global_time, number
            frame.profile, frame.depth_units = profile.as_video_stream_profile(), UNIT_M
            sensor.on_video_frame(frame)


def _attach_device(serial):
    device = rs.software_device()
    device.register_info(rs.camera_info.serial_number, serial)
    depth_sensor, color_sensor = device.add_sensor("Depth"), device.add_sensor("Color")
    depth_sensor.add_read_only_option(rs.option.depth_units, UNIT_M)
    depth_profile = _add_stream(depth_sensor, rs.stream.depth, rs.format.z16, 2, 200, 2 * len(_devices))
    color_profile = _add_stream(color_sensor, rs.stream.color, rs.format.bgr8, 3, 300, 2 * len(_devices) + 1)
    extrinsics = rs.extrinsics()
    extrinsics.rotation, extrinsics.translation = [1, 0, 0, 0, 1, 0, 0, 0, 1], [-BASELINE_M, 0, 0]
    depth_profile.register_extrinsics_to(color_profile, extrinsics)
    device.create_matcher(rs.matchers.dlr_c)
    _devices.append(device)

    # The box covers columns 190 to 250 and rows 90 to 150 of the color image.
    depth = np.full((240, 320), WALL_M / UNIT_M, np.uint16)
    depth[100:140, 190:230] = BOX_M / UNIT_M
    color = np.tile(np.uint8([220, 60, 30]), (240, 320, 1))
    streams = [(depth_sensor, depth_profile, depth), (color_sensor, color_profile, color)]
    threading.Thread(target=_stream_frames, args=[streams], daemon=True).start()


def _create_context():
    """A real context forgets a software device as soon as `add_to` returns."""
    for serial in os.environ["REALSENSE_SERIALS"].split():
        _attach_device(serial)
    return SimpleNamespace(query_devices=lambda: _devices)


rs.context = _create_context
