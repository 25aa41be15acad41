"""Picks from spheres at known positions: ranking, geometry, exclusions and poses, through `stream()`."""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from berryscope.camera import Shot
from berryscope.detections import MATURE, Detections
from berryscope.errors import BerryscopeError
from berryscope.pipeline import FrameResult, PickingSettings, TransformBuffer, send_command, stream
from berryscope.pipeline.picks import MAX_PICKS, PickRanker
from berryscope.profile import Profile
from berryscope.simulator import Row, backdrop, film, generate_positions
from tests.support.daemon import read_records_of_kind
from tests.support.fake_stream import FakeCamera, GroundTruthDetector

WIDTH, HEIGHT, FOCAL, DIAMETER_M = 480, 360, 600, 0.016
BACKGROUND = backdrop(WIDTH, HEIGHT)
UNRIPE = [(x, y, 0.4, 0) for x, y in [(-0.1, -0.08), (0.02, -0.09), (0.09, -0.07), (-0.07, 0.08), (0.06, 0.09)]]
TARGET, NEIGHBOR = (0, 0, 0.4, MATURE), (0.016, 0, 0.41, MATURE)
FIXED_POSE = {"robot_frame": "base", "camera_translation_m": (0, 0, 0), "camera_quaternion_xyzw": (0, 0, 0, 1)}


class SphereRig:
    """Renders berries, each (x, y, z, class) in the camera's frame, and reports their exact boxes."""

    def __init__(self, name=None):
        self.camera, self.detections = FakeCamera(name), Detections.empty()
        self.detector = SimpleNamespace(
            min_score=0.25, detect=lambda _: self.detections, provenance={"model": "spheres"}, profile=Profile()
        )
        self.stream = None

    def show_berries(self, berries, has_depth=True, edit_shot=lambda image, depth: None, scale_mm=None):
        image, depth, boxes = BACKGROUND.copy(), np.full((HEIGHT, WIDTH), 3, np.float32), []
        rows, columns = np.mgrid[:HEIGHT, :WIDTH] + 0.5
        for x, y, z, maturity in berries:
            u, v, radius = WIDTH / 2 + FOCAL * x / z, HEIGHT / 2 + FOCAL * y / z, FOCAL * DIAMETER_M / 2 / z
            squared = radius**2 - (columns - u) ** 2 - (rows - v) ** 2
            surface_m = z * (1 - np.sqrt(squared.clip(0)) / FOCAL)
            is_visible = (squared > 0) & (surface_m < depth)
            image[is_visible] = (120, 60, 50) if maturity == MATURE else (160, 190, 230)
            depth[is_visible] = surface_m[is_visible]
            boxes.append((u - radius, v - radius, u + radius, v + radius))
        edit_shot(image, depth)
        boxes, classes = np.array(boxes, np.float32).reshape(-1, 4), np.array([berry[3] for berry in berries], np.intp)
        diameters_mm = scale_mm and scale_mm * (boxes[:, 2] - boxes[:, 0])
        self.detections = Detections(boxes, np.full(len(boxes), 0.9, np.float32), classes, diameters_mm=diameters_mm)
        intrinsics = (FOCAL, FOCAL, WIDTH / 2, HEIGHT / 2)
        self.camera.push_item(Shot(image, 0, depth=depth if has_depth else None, intrinsics=intrinsics, captured_at=10))
        return next(event for event in self.stream if isinstance(event, FrameResult))

    def send_command(self, command, **fields):
        (ack,) = send_command(self.stream, command, **fields)
        assert ack["ok"], ack["reason"]


@contextmanager
def open_rig(name=None, transforms=None, log=None, **picking):
    rig = SphereRig(name)
    options = {"picking": PickingSettings(**picking), "transforms": transforms, "log": log}
    with stream(rig.camera, detector=rig.detector, **options) as rig.stream:
        yield rig


def list_picked_rows(result):
    return [pick["berry"] for pick in result.picks]


def test_visible_unobstructed_untruncated_berry_ranks_first():
    truncated, obstructed, best = (-0.155, 0, 0.4, MATURE), (-0.05, 0, 0.4, MATURE), (0.05, 0, 0.4, MATURE)
    with open_rig() as rig:
        result = rig.show_berries([truncated, obstructed, best, (-0.034, 0, 0.4, 0)], has_depth=False)

    assert list_picked_rows(result) == [2, 1, 0]


def test_berry_behind_its_neighbors_loses_first_rank_despite_its_box_size():
    berries = [TARGET, (0.05, 0, 0.41, MATURE), (0.066, 0, 0.41, 0), *UNRIPE]

    def move_target_back(_image, depth):
        depth[160:200, 220:260] += 0.12

    with open_rig() as rig:
        before = [rig.show_berries(berries) for _ in range(3)][-1]
        after = [rig.show_berries(berries, edit_shot=move_target_back) for _ in range(8)][-1]

    assert (list_picked_rows(before), list_picked_rows(after)) == ([0, 1], [1, 0])


def test_picks_are_limited_unique_and_in_descending_priority():
    berries = [(0.025 * x, 0.025 * y, 0.4 + 0.002 * x, MATURE) for x in range(-4, 5) for y in range(-3, 4)]
    with open_rig() as rig:
        picks = rig.show_berries(berries).picks

    priorities = [pick["priority"] for pick in picks]
    assert len({pick["berry"] for pick in picks}) == len(picks) == MAX_PICKS
    assert priorities == sorted(priorities, reverse=True) and 0 < priorities[-1] < priorities[0] <= 1
    assert {pick["clearance_m"] for pick in picks} == {None}


def test_top_pick_survives_jitter_and_yields_to_clearly_better_berry():
    rng, ranker, best = np.random.default_rng(0), PickRanker(), []
    for frame in range(45):
        scores = rng.normal(0.6, 0.06, 8).clip(0, 1) * np.where(np.arange(8) == 7, 1.6 * (frame >= 30), 0.8)
        indices, priorities = ranker.update(list(range(8)), scores)
        best.append(indices[0])
        assert (np.diff(priorities) <= 0).all() and priorities[0] <= 1

    assert len(set(best[:30])) == 1 and best[-1] == 7


def test_clearance_is_measured_in_3d_and_approach_avoids_unripe_neighbor():
    with open_rig() as rig:
        (beside,) = rig.show_berries([TARGET, (0.02, 0, 0.4, 1)]).picks
        (behind,) = rig.show_berries([TARGET, (0.03, 0, 0.5, 1)]).picks

    assert beside["clearance_m"] == pytest.approx(0.004, abs=0.001)
    assert beside["approach"][0] > 0.2 and np.linalg.norm(beside["approach"]) == pytest.approx(1, abs=0.01)
    assert behind["clearance_m"] == pytest.approx(math.hypot(0.03, 0.1) - DIAMETER_M, abs=0.002)
    assert behind["approach"] == pytest.approx([0, 0, 1], abs=0.05)


@pytest.mark.parametrize("has_depth", [True, False])
def test_visible_fraction_follows_ground_truth(has_depth):
    scenes = list(film(Row(width=640, height=480, berry_pixels=34), generate_positions(4, 300), depth=True))
    camera, pairs = FakeCamera(), []
    with stream(camera, detector=GroundTruthDetector(scenes)) as pipeline:
        for scene in scenes:
            camera.push_item(Shot(scene.picture, depth=scene.depth if has_depth else None, intrinsics=scene.intrinsics))
            picks = next(iter(pipeline)).picks
            pairs += [(pick["visible_fraction"], scene.visible_fractions[pick["berry"]]) for pick in picks]

    estimated, expected = np.array(pairs).T
    assert np.abs(estimated - expected).mean() < 0.08
    assert np.abs(estimated - expected)[expected < 0.7].mean() < 0.2


def test_diameter_comes_from_depth_and_is_omitted_in_holes(tmp_path):
    def add_hole(_image, depth):
        depth[:, 300:] = 0

    with open_rig(log=tmp_path) as rig:
        for distance_m in (0.41, 0.21):
            berries = [(0, 0, distance_m, MATURE), (0.06, 0, distance_m, MATURE)]
            measured, in_hole = rig.show_berries(berries, edit_shot=add_hole, scale_mm=0.68).to_json()["berries"]
            assert measured["diameter_mm"] == pytest.approx(16, rel=0.04) and "diameter_mm" not in in_hole
        assert rig.show_berries(berries, has_depth=False, scale_mm=0.68).berries.diameters_mm is None

    logged = [record["diameter_mm"] for record in read_records_of_kind(tmp_path, "berries") if "diameter_mm" in record]
    assert logged and logged == pytest.approx([16] * len(logged), rel=0.04)


@pytest.mark.parametrize("picking", [{}, FIXED_POSE])
def test_failed_berry_stays_excluded_in_new_pass_and_its_neighbor_does_not(picking):
    berries = [TARGET, NEIGHBOR, *UNRIPE]
    with open_rig(**picking) as rig:
        rig.send_command("failed", track_id=int(rig.show_berries(berries).track_ids[0]))
        assert list_picked_rows(rig.show_berries(berries)) == [1]
        rig.show_berries([])
        rig.send_command("start_pass", plot="A2")

        assert list_picked_rows(rig.show_berries([*UNRIPE, NEIGHBOR, TARGET])) == [len(UNRIPE)]


def test_duplicate_detection_of_failed_berry_is_excluded_too():
    berries = [TARGET, (0.002, 0, 0.4, MATURE), NEIGHBOR, *UNRIPE]
    with open_rig() as rig:
        rig.send_command("failed", track_id=int(rig.show_berries(berries).track_ids[0]))

        assert list_picked_rows(rig.show_berries(berries)) == [2]


def test_exclusion_follows_scene_as_robot_drives():
    def shift_berries(berries, step):
        return [(x - 0.004 * step, y, z, maturity) for x, y, z, maturity in berries]

    follower = (0.04, 0, 0.4, MATURE)
    with open_rig(**FIXED_POSE) as rig:
        rig.show_berries([TARGET, *UNRIPE])
        rig.send_command("picked", robot_xyz_m=TARGET[:3])
        for step in range(10):
            rig.show_berries(shift_berries(UNRIPE, step))

        assert list_picked_rows(rig.show_berries(shift_berries([TARGET, follower, *UNRIPE], 10))) == [1]


@pytest.mark.parametrize(("maturity", "expected_rows"), [(MATURE, [0]), (1, [])])
def test_berry_revealed_behind_picked_one_is_offered_only_if_ripe(maturity, expected_rows):
    with open_rig() as rig:
        track_id = [rig.show_berries([TARGET, *UNRIPE]) for _ in range(4)][-1].picks[0]["track_id"]
        rig.send_command("picked", track_id=track_id)
        assert rig.show_berries([TARGET, *UNRIPE]).picks == []

        assert list_picked_rows(rig.show_berries([(0, 0, 0.425, maturity), *UNRIPE])) == expected_rows


def test_commands_apply_to_queued_results_and_pause_keeps_tracking():
    with open_rig() as rig:
        queued = rig.show_berries([TARGET, NEIGHBOR, *UNRIPE])
        rig.send_command("picked", track_id=int(queued.track_ids[0]))
        assert list_picked_rows(rig.stream.apply_commands(queued)) == [1]
        rig.send_command("pause")
        paused = rig.show_berries([NEIGHBOR, *UNRIPE]).to_json()
        rig.send_command("resume")
        resumed = rig.show_berries([NEIGHBOR, *UNRIPE]).to_json()

    assert (paused["paused"], paused["picks"], resumed["paused"]) == (True, [], False)
    assert resumed["picks"][0]["track_id"] == queued.track_ids[1]


def test_broadcast_track_id_applies_only_to_its_camera():
    with open_rig("left", **FIXED_POSE) as left, open_rig("right", **FIXED_POSE) as right:
        streams = [left.stream, right.stream]
        left.show_berries([TARGET, NEIGHBOR])
        right.show_berries([NEIGHBOR, TARGET])
        ambiguous = send_command(streams, "failed", request_id=7, track_id=1)
        accepted = send_command(streams, "failed", track_id=1, camera="left", robot_xyz_m=TARGET[:3])

        assert [(ack["camera"], ack["request_id"], ack["ok"]) for ack in ambiguous] == [
            ("left", 7, False),
            ("right", 7, False),
        ]
        assert all(ack["ok"] for ack in accepted)
        assert list_picked_rows(left.show_berries([TARGET, NEIGHBOR])) == [1]
        assert list_picked_rows(right.show_berries([NEIGHBOR, TARGET])) == [0]


def test_workspace_and_reach_limit_picks_in_robot_frame():
    pose = FIXED_POSE | {"camera_translation_m": (0, 0, 0.5), "camera_quaternion_xyzw": (-0.5, 0.5, -0.5, 0.5)}
    berries = [(-0.05, 0.02, 0.3, MATURE), (0.05, 0, 0.3, MATURE), (-0.02, 0, 0.6, MATURE)]
    with open_rig(**pose, workspace_min_m=(0, 0, 0), max_reach_m=0.7) as rig:
        (pick,) = rig.show_berries(berries).picks

    assert pick["robot_xyz_m"] == pytest.approx([0.3, 0.05, 0.48], abs=0.002)
    assert pick["robot_approach"] == pytest.approx([0.98, 0.16, -0.07], abs=0.05)


def test_no_picks_are_offered_without_pose_at_capture_time():
    transforms = TransformBuffer()
    with open_rig("wrist", transforms, robot_frame="base") as rig:
        missing = rig.show_berries([TARGET]).to_json()
        transforms.add_pose("base", "wrist", 8, (0, 0, 0), (0, 0, 0, 1))
        stale = rig.show_berries([TARGET]).to_json()
        transforms.add_pose("base", "wrist", 10, (1, 0, 0), (0, 0, 0, 1))
        current = rig.show_berries([TARGET]).to_json()

    assert missing["picks"] == stale["picks"] == [] and "robot_xyz_m" not in stale["berries"][0]
    assert "no pose of wrist in base" in missing["pick_problem"] and "-2.00 s" in stale["pick_problem"]
    assert current["pick_problem"] is None
    assert current["picks"][0]["robot_xyz_m"] == pytest.approx([1, 0, 0.4], abs=0.002)


@pytest.mark.parametrize("encoding", ["gray", "labels", "color", "opaque", "transparent", "16-bit"])
def test_gripper_mask_removes_detections_at_any_resolution(tmp_path, encoding):
    mask = np.zeros((HEIGHT // 2, WIDTH // 2), np.uint8)
    mask[120:] = 255
    images = {
        "gray": mask,
        "labels": mask // 255,
        "color": np.dstack([0 * mask, 0 * mask, mask]),
        "opaque": np.dstack([mask, mask, mask, 0 * mask + 255]),
        "transparent": np.dstack([0 * mask, 0 * mask, 0 * mask, mask]),
        "16-bit": mask.astype(np.uint16) * 257,
    }
    cv2.imwrite(str(tmp_path / "mask.png"), images[encoding])
    with open_rig(gripper_mask=tmp_path / "mask.png") as rig:
        result = rig.show_berries([TARGET, (0.05, 0.037, 0.4, MATURE), (0, 0.08, 0.4, MATURE)])

    assert len(result.berries) == 2
    assert [pick["visible_fraction"] for pick in result.picks] == pytest.approx([1, 0.73], abs=0.1)


@pytest.mark.parametrize(
    ("mask", "expected_error"),
    [(np.zeros((36, 48), np.uint8), "has one color"), (np.eye(48, dtype=np.uint8), "is 48 x 48 and the image 480")],
)
def test_unusable_gripper_mask_is_rejected(tmp_path, mask, expected_error):
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    with pytest.raises(BerryscopeError, match=expected_error), open_rig(gripper_mask=tmp_path / "mask.png") as rig:
        rig.show_berries([TARGET])
