"""A simulated arm clears a simulated bush, guided by a fixed camera and a wrist camera.

Run `python examples/picking_loop.py`. `SimulatedCamera` and `SimulatedArm` stand in for hardware, and `clear_bush` is
the loop that a robot runs. Over MQTT and ROS 2, the same commands and fields are JSON messages.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count
from typing import Any

import cv2
import numpy as np

import berryscope
from berryscope.camera import CameraSettings, PushedCamera, Shot
from berryscope.detections import MATURE
from berryscope.pipeline import FrameResult, PickingSettings, TransformBuffer, send_command
from berryscope.simulator import Row

# The robot's frame has x towards the bush, y to the left and z up. The simulator's is a level camera's optical frame.
ROBOT_FROM_SIMULATOR = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])
LEVEL_CAMERA_XYZW = (-0.5, 0.5, -0.5, 0.5)
CAMERA_HEIGHT_M, WRIST_OFFSET_M, WRIST_YAW_DEG = 0.5, 0.04, -5
WORKSPACE = {"workspace_min_m": (0.1, -0.16, 0.4), "workspace_max_m": (0.4, 0.16, 0.6)}
SETTINGS = {
    "mast": PickingSettings(
        robot_frame="base_link",
        camera_translation_m=(0, 0, CAMERA_HEIGHT_M),
        camera_quaternion_xyzw=LEVEL_CAMERA_XYZW,
        **WORKSPACE,
    ),
    "wrist": PickingSettings(
        robot_frame="base_link",
        mount_frame="tool0",
        camera_translation_m=(0, 0, WRIST_OFFSET_M),
        camera_quaternion_xyzw=LEVEL_CAMERA_XYZW,
        **WORKSPACE,
    ),
}
GRIP_RADIUS_M = 0.01
MAX_IDLE_STEPS = 12
STEP_S = 0.1

Pick = dict[str, Any]


class SimulatedCamera(PushedCamera):
    def __init__(self, name: str, seed: int, yaw_deg: float) -> None:
        super().__init__(name, CameraSettings(name=name, timeout_s=600))
        self.row = Row(seed, 640, 480, berry_pixels=30, parallax=0.4, sway=3, density=1.3, turn=yaw_deg)
        self.true_berries: dict[int, np.ndarray] = {}
        """The ripe berries in the last image: their positions in the robot's frame, by simulator ID."""

    def capture_image(self, x_m: float, y_m: float, seconds: float, captured_at: float) -> None:
        scene = self.row.view(-y_m / self.row.metres_per_pixel, seconds, depth=True, closer_m=x_m)
        rotation = ROBOT_FROM_SIMULATOR @ cv2.Rodrigues(np.radians([0, self.row.turn, 0]))[0]
        positions_m = scene.xyz_m @ rotation.T + (x_m, y_m, CAMERA_HEIGHT_M)
        is_ripe = scene.berries.classes == MATURE
        self.true_berries = dict(zip(scene.ids[is_ripe].tolist(), positions_m[is_ripe], strict=True))
        self.push(Shot(scene.picture, seconds, depth=scene.depth, intrinsics=scene.intrinsics, captured_at=captured_at))

    def identify_berry(self, pick: Pick) -> int | None:
        """Return the simulator ID of the ripe berry that a gripper at the pick's position would hold."""
        distances_m = {key: math.dist(xyz_m, pick["robot_xyz_m"]) for key, xyz_m in self.true_berries.items()}
        return min((key for key in distances_m if distances_m[key] < GRIP_RADIUS_M), key=distances_m.get, default=None)


class SimulatedArm:
    """Moves the wrist camera, streams its pose, picks berries, and scores the picks against the ground truth."""

    def __init__(self, seed: int) -> None:
        self.cameras = {
            "mast": SimulatedCamera("mast", seed, 0),
            "wrist": SimulatedCamera("wrist", seed, WRIST_YAW_DEG),
        }
        self.transforms = TransformBuffer()
        self.reachable, self.offered, self.offered_again = set(), set(), set()
        self.outcomes: dict[int, str] = {}
        self.miss_count = 0
        self.disagreements_m: list[float] = []
        self._started_at, self._step = time.time(), 0

    def capture_images(self) -> None:
        self._step += 1
        seconds, half_yaw = STEP_S * self._step, math.radians(-WRIST_YAW_DEG) / 2
        x_m, y_m = 0.01 * math.sin(seconds), -0.03 + 0.03 * math.sin(2 * seconds)
        tool_pose = (x_m, y_m, CAMERA_HEIGHT_M - WRIST_OFFSET_M), (0, 0, math.sin(half_yaw), math.cos(half_yaw))
        captured_at = self._started_at + seconds
        self.transforms.add_pose("base_link", "tool0", captured_at, *tool_pose)
        self.cameras["mast"].capture_image(0, 0, seconds, captured_at)
        self.cameras["wrist"].capture_image(x_m, y_m, seconds, captured_at)
        # The berries leave the bush only now, so the images still show them, as frames in flight do on a robot.
        for camera in self.cameras.values():
            for berry_id in [key for key, outcome in self.outcomes.items() if outcome == "picked"]:
                camera.row.remove_berry(berry_id)

    def grip_berry(self, camera: str, pick: Pick) -> str:
        """Return "picked", or "failed" after a miss and for every seventh berry, which does not detach."""
        if (berry_id := self.cameras[camera].identify_berry(pick)) is None:
            self.miss_count += 1
            return "failed"
        return self.outcomes.setdefault(berry_id, "failed" if len(self.outcomes) % 7 == 6 else "picked")

    def score_picks(self, picks_by_camera: dict[str, list[Pick]]) -> None:
        (low_m, high_m), positions = WORKSPACE.values(), []
        for name, camera in self.cameras.items():
            berries = camera.true_berries.items()
            self.reachable |= {key for key, xyz_m in berries if (xyz_m > low_m).all() and (xyz_m < high_m).all()}
            positions.append({camera.identify_berry(pick): pick["robot_xyz_m"] for pick in picks_by_camera[name]})
            self.offered |= positions[-1].keys()
            self.offered_again |= positions[-1].keys() & self.outcomes.keys()
        mast, wrist = positions
        self.disagreements_m += [math.dist(mast[key], wrist[key]) for key in (mast.keys() & wrist.keys()) - {None}]


def clear_bush(arm: SimulatedArm, detector: berryscope.Detector) -> None:
    with ExitStack() as stack:
        streams = {
            name: stack.enter_context(
                berryscope.stream(camera, detector=detector, picking=SETTINGS[name], transforms=arm.transforms)
            )
            for name, camera in arm.cameras.items()
        }
        request_ids, idle_steps = count(1), 0

        def send_to_all(command: str, **fields: Any) -> None:
            for ack in send_command(streams.values(), command, request_id=next(request_ids), **fields):
                if not ack["ok"]:
                    raise RuntimeError(f"{ack['camera']} rejected {command}: {ack['reason']}")

        def read_picks() -> dict[str, list[Pick]]:
            arm.capture_images()
            picks_by_camera = {name: read_frame(iter(stream)).picks for name, stream in streams.items()}
            arm.score_picks(picks_by_camera)
            return picks_by_camera

        while idle_steps < MAX_IDLE_STEPS:
            best = [(name, picks[0]) for name, picks in read_picks().items() if picks]
            idle_steps = 0 if best else idle_steps + 1
            if best:
                camera, pick = max(best, key=lambda item: item[1]["priority"])
                send_to_all("pause")
                outcome = arm.grip_berry(camera, pick)  # a real arm travels along pick["robot_approach"]
                send_to_all(outcome, camera=camera, track_id=pick["track_id"], robot_xyz_m=pick["robot_xyz_m"])
                send_to_all("resume")


def read_frame(events: Iterator[Any]) -> FrameResult:
    if not isinstance(event := next(events), FrameResult):
        raise RuntimeError(f"expected a frame, got {event}; a real arm stops here")
    return event


def main() -> None:
    arm = SimulatedArm(seed=0)
    with berryscope.Detector(profile=None) as detector:
        clear_bush(arm, detector)
    outcomes = Counter(arm.outcomes.values())
    print(f"Offered {len(arm.offered & arm.reachable)} of the {len(arm.reachable)} visible ripe berries within reach")
    print(f"Picked {outcomes['picked']}, failed on {outcomes['failed']}, found no ripe berry {arm.miss_count} times")
    print(f"Offered again after picked or failed: {len(arm.offered_again)}")
    median_mm, max_mm = 1000 * np.quantile(arm.disagreements_m, [0.5, 1])
    print(f"Distance between the two cameras' positions: median {median_mm:.1f} mm, maximum {max_mm:.1f} mm")


if __name__ == "__main__":
    main()
