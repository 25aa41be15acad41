"""ROS image messages and bags, built from the real message definitions in rosbags."""

from array import array
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berryscope.camera import is_watched_directory, open_camera
from berryscope.camera.ros_messages import DepthSynchronizer, decode_depth, decode_image, get_stamp_ns, to_pending_shot
from berryscope.errors import BerryscopeError
from berryscope.pictures import read_tags
from berryscope.pipeline import stream
from tests.support.cameras import is_blue
from tests.support.daemon import read_records_of_kind
from tests.support.fake_stream import GroundTruthDetector, simulate_scenes

pytest.importorskip("rosbags")
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

ROS_1, ROS_2 = get_typestore(Stores.ROS1_NOETIC), get_typestore(Stores.ROS2_HUMBLE)
BLUE = np.full((24, 32, 3), (220, 60, 30), np.uint8)
START_NS, FRAME_NS = 1_781_445_600_123_456_789, 33_333_333


def make_message(kind, stamp_ns=START_NS, frame="color", store=ROS_2, **fields):
    stamp = store.types["builtin_interfaces/msg/Time"](*divmod(stamp_ns, 10**9))
    header = store.types["std_msgs/msg/Header"](stamp=stamp, frame_id=frame, **({"seq": 0} if store is ROS_1 else {}))
    return store.types[f"sensor_msgs/msg/{kind}"](header=header, **fields)


def make_image(pixels, encoding, padding=0, **header):
    rows = np.pad(np.ascontiguousarray(pixels).view(np.uint8).reshape(len(pixels), -1), [(0, 0), (0, padding)])
    size = {"height": len(pixels), "width": pixels.shape[1], "step": rows.shape[1]}
    is_bigendian = int(pixels.dtype.byteorder == ">")
    return make_message("Image", **header, **size, encoding=encoding, is_bigendian=is_bigendian, data=rows.ravel())


def make_compressed_image(content, file_format, **header):
    return make_message("CompressedImage", **header, format=file_format, data=np.frombuffer(content, np.uint8))


def make_camera_info(focal, store=ROS_2, **header):
    matrices = {
        "d": np.zeros(5),
        "k": np.array([focal, 0, 32, 0, focal, 24, 0, 0, 1.0]),
        "r": np.zeros(9),
        "p": np.zeros(12),
    }
    fields = {name.upper() if store is ROS_1 else name: value for name, value in matrices.items()}
    fields.update(roi=store.types["sensor_msgs/msg/RegionOfInterest"](0, 0, 0, 0, False), binning_x=2, binning_y=2)
    return make_message(
        "CameraInfo", **header, store=store, height=48, width=64, distortion_model="plumb_bob", **fields
    )


def make_bayer_mosaic(pattern):
    cell = np.array([BLUE[0, 0, "bgr".index(channel)] for channel in pattern]).reshape(2, 2)
    return np.tile(cell, (12, 16))


@pytest.mark.parametrize(
    "published",
    [
        make_image(BLUE, "bgr8", padding=4),
        make_image(BLUE[..., ::-1], "rgb8"),
        make_image(cv2.cvtColor(BLUE, cv2.COLOR_BGR2RGBA), "rgba8"),
        make_image(np.tile(np.uint8([[208, 72], [104, 72]]), (24, 16, 1)), "yuv422"),
        make_image(np.tile(np.uint8([[72, 208], [72, 104]]), (24, 16, 1)), "yuv422_yuy2"),
        *(make_image(make_bayer_mosaic(pattern), f"bayer_{pattern}8") for pattern in ("rggb", "bggr", "gbrg", "grbg")),
        make_compressed_image(cv2.imencode(".jpg", BLUE)[1], "rgb8; jpeg compressed bgr8"),
        make_compressed_image(cv2.imencode(".png", BLUE)[1], "png"),
        make_compressed_image(cv2.imencode(".png", make_bayer_mosaic("grbg"))[1], "bayer_grbg8; png compressed "),
        make_compressed_image(cv2.imencode(".jpg", BLUE)[1], "bayer_rggb8; jpeg compressed bgr8"),
    ],
    ids=lambda published: getattr(published, "encoding", None) or published.format,
)
def test_all_image_encodings_decode_to_bgr(published):
    picture = decode_image(replace(published, data=array("B", published.data.tobytes())))  # as rclpy has it
    assert picture.shape == BLUE.shape and is_blue(picture)


@pytest.mark.parametrize(
    ("published", "cause"),
    [
        (make_image(BLUE, "hsv8"), "encoded as 'hsv8'"),
        (replace(make_image(BLUE, "bgr8"), height=25), "has 2304 bytes"),
        (make_compressed_image(b"", "jpeg"), "corrupt"),
        (make_compressed_image(cv2.imencode(".jpg", BLUE)[1][:-20], "jpeg"), "corrupt"),
    ],
)
def test_invalid_image_reports_cause(published, cause):
    with pytest.raises(BerryscopeError, match=cause):
        to_pending_shot(published).convert()


def test_all_depth_encodings_decode():
    def encode_png(value):
        return cv2.imencode(".png", np.full((2, 3), value, np.uint16))[1].tobytes()

    assert decode_depth(make_image(np.full((2, 3), 500, ">u2"), "16UC1", padding=2)).tolist() == [[500] * 3] * 2
    assert decode_depth(make_image(np.full((2, 3), 0.5, "f4"), "32FC1")).tolist() == [[0.5] * 3] * 2
    assert (
        decode_depth(make_compressed_image(bytes(12) + encode_png(500), "16UC1; compressedDepth png")).tolist()
        == [[500] * 3] * 2
    )
    header = bytes(4) + np.float32([10100, -1009]).tobytes()
    assert (
        decode_depth(make_compressed_image(header + encode_png(19191), "32FC1; compressedDepth png")).tolist()
        == [[0.5] * 3] * 2
    )


@given(st.lists(st.booleans(), min_size=12, max_size=12), st.integers(-3, 3), st.integers(-15, 15))
def test_synchronizer_pairs_matching_depth_or_none_at_any_latency(has_depth, frames_late, stamp_offset_ms):
    images = [make_message("Temperature", START_NS + n * FRAME_NS, temperature=n, variance=0) for n in range(12)]
    depths = [
        replace(
            make_message("Temperature", get_stamp_ns(message) + stamp_offset_ms * 10**6, temperature=0, variance=0),
            temperature=message.temperature,
        )
        for message in images
    ]
    synchronizer = DepthSynchronizer(expects_depth=True)
    events = [(n, synchronizer.add_image, message) for n, message in enumerate(images)]
    events += [
        (n + frames_late + 0.5, synchronizer.add_depth, message) for n, message in enumerate(depths) if has_depth[n]
    ]
    pairs = [
        pair for _, add, message in sorted(events, key=lambda event: event[0]) for pair in add(message)
    ] + synchronizer.flush()
    assert [message for message, _ in pairs] == images
    assert all(depth is None or abs(get_stamp_ns(depth) - get_stamp_ns(message)) <= 20e6 for message, depth in pairs)
    assert all(
        depth is depths[n] for n, (_, depth) in enumerate(pairs) if has_depth[n] and all(has_depth[max(0, n - 5) : n])
    )


def write_bag(path, cameras=("/arm",), aligned=True, **options):
    store = ROS_1 if path.suffix == ".bag" else ROS_2
    with rosbag1.Writer(path) if store is ROS_1 else rosbag2.Writer(path, version=8, **options) as bag:
        connections = {}
        for number in range(5):
            for camera in cameras:
                header = {"stamp_ns": START_NS + number * FRAME_NS, "store": store, "frame": camera}
                published = {
                    "depth/image_rect_raw": make_image(np.full((24, 32), 9, np.uint16), "16UC1", **header),
                    "depth/camera_info": make_camera_info(40, **header),
                    "infra1/image_rect_raw": make_image(BLUE[..., 0], "mono8", **header),
                    "color/image_raw": make_image(BLUE[..., ::-1], "rgb8", **header),
                    "color/image_raw/compressed": make_compressed_image(
                        cv2.imencode(".jpg", BLUE)[1], "jpeg", **header
                    ),
                    "color/camera_info": make_camera_info(60, **header),
                }
                if aligned:
                    published["aligned/image_raw"] = make_image(
                        np.full((24, 32), 500 + number, np.uint16), "16UC1", **header
                    )
                    published["aligned/camera_info"] = make_camera_info(60, **header)
                for order, (name, message) in enumerate(published.items()):
                    if (topic := f"{camera}/{name}") not in connections:
                        connections[topic] = bag.add_connection(topic, message.__msgtype__, typestore=store)
                    data = (store.serialize_ros1 if store is ROS_1 else store.serialize_cdr)(
                        message, message.__msgtype__
                    )
                    bag.write(connections[topic], header["stamp_ns"] + order, data)
    return path


@pytest.mark.parametrize(
    ("name", "options", "storage_file"),
    [
        ("a.bag", {}, ""),
        ("a", {}, ""),
        ("a", {}, "a.db3"),
        ("a", {"storage_plugin": rosbag2.StoragePlugin.MCAP}, "a.mcap"),
    ],
)
def test_bag_yields_color_images_with_depth_intrinsics_and_stamps(tmp_path, name, options, storage_file):
    source = write_bag(tmp_path / name, **options) / storage_file
    with open_camera(source) as camera:
        frames = list(camera)
    assert (camera.frame_count, round(camera.fps), len(camera.files), is_watched_directory(source)) == (5, 30, 1, False)
    assert read_tags(camera.files[0]).taken.timestamp() == pytest.approx(START_NS / 1e9, abs=0.01)
    assert [frame.stamp_ns for frame in frames] == [START_NS + number * FRAME_NS for number in range(5)]
    assert [frame.depth[0, 0] for frame in frames] == pytest.approx([0.5, 0.501, 0.502, 0.503, 0.504])
    assert all(is_blue(frame.picture) and frame.intrinsics == (30, 30, 16, 12) for frame in frames)
    assert (frames[3].seconds, frames[3].captured_at) == pytest.approx((0.1, START_NS / 1e9 + 0.1), abs=1e-3)


def test_multi_camera_bag_requires_topic_and_ignores_unaligned_depth(tmp_path):
    bag = write_bag(tmp_path / "a.bag", cameras=("/left", "/right"), aligned=False)
    with pytest.raises(BerryscopeError, match=r"several cameras.*a\.bag#/left/color/image_raw"):
        open_camera(bag)
    with pytest.raises(BerryscopeError, match="no images on /middle; it has /left/"):
        open_camera(f"{bag}#/middle")
    with open_camera(f"{bag}#/right/color/image_raw/compressed") as camera:
        assert [frame.depth for frame in camera] == [None] * 5
    with open_camera(f"{bag}#/right/color/image_raw,/right/depth/image_rect_raw") as camera:
        assert camera.read().depth[0, 0] == pytest.approx(0.009)


def test_each_camera_in_bag_has_own_digest(tmp_path):
    bag, model = write_bag(tmp_path / "a.bag", ("/left", "/right")), GroundTruthDetector(simulate_scenes(1))
    for side, topic in (("left", "image_raw"), ("right", "image_raw"), ("right", "image_raw/compressed")):
        list(stream(f"{bag}#/{side}/color/{topic}", detector=model, log=tmp_path / "log", plot="A1", side=side))
    left, right, right_again = (start["digests"] for start in read_records_of_kind(tmp_path / "log", "pass_start"))
    assert left != right == right_again


def test_corrupt_bag_error_names_file(tmp_path):
    bag = write_bag(tmp_path / "a.bag")
    bag.write_bytes(bag.read_bytes()[:4_200])
    with pytest.raises(BerryscopeError, match=r"a\.bag: is corrupt"):
        open_camera(bag)
