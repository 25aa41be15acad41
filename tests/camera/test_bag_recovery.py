"""Bags as recorders, their tools and power cuts leave them: split, compressed, without metadata, or truncated."""

import shutil
import sqlite3
from contextlib import closing, nullcontext

import cv2
import pytest
from typer.testing import CliRunner

from berryscope.apps.cli.import_ import app
from berryscope.camera import DamagedFile, is_watched_directory, join_chapters, open_camera
from berryscope.errors import BerryscopeError
from berryscope.pipeline import stream
from tests.support.cameras import is_blue
from tests.support.cards import make_noise_image, write_photo
from tests.support.command import parse_json_lines
from tests.support.fake_stream import GroundTruthDetector, simulate_scenes

pytest.importorskip("rosbags")
import mcap.writer
import zstandard
from rosbags import rosbag1, rosbag2

from tests.camera.test_ros import BLUE, FRAME_NS, ROS_1, ROS_2, START_NS, make_compressed_image, make_image

MCAP, SQLITE = rosbag2.StoragePlugin.MCAP, rosbag2.StoragePlugin.SQLITE3
TOPIC, FRAME_COUNT = "/camera/color/image_raw", 20
ALL_FRAMES = list(range(FRAME_COUNT))


def make_messages(number, **header):
    return {TOPIC: make_image(make_noise_image(number), "bgr8", **header)}


def write_bag(path, numbers=ALL_FRAMES, storage=SQLITE, compression=None, make_messages=make_messages):
    path.parent.mkdir(parents=True, exist_ok=True)
    store, connections = ROS_1 if path.suffix == ".bag" else ROS_2, {}
    writer = rosbag1.Writer(path) if store is ROS_1 else rosbag2.Writer(path, version=8, storage_plugin=storage)
    if compression:
        writer.set_compression(*compression)
    serialize = store.serialize_ros1 if store is ROS_1 else store.serialize_cdr
    with writer:
        for number in numbers:
            stamp_ns = START_NS + number * FRAME_NS
            for topic, message in make_messages(number, stamp_ns=stamp_ns, store=store).items():
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=store)
                writer.write(connections[topic], stamp_ns, serialize(message, message.__msgtype__))
    return path


def read_frame_numbers(source):
    """Return (the numbers of the frames in `source`, the message of its DamagedFile error or None)."""
    numbers = []
    with open_camera(source) as camera:
        try:
            numbers.extend((frame.stamp_ns - START_NS) // FRAME_NS for frame in camera)
        except DamagedFile as error:
            return numbers, str(error)
    return numbers, None


def truncate_file(path, size):
    path.write_bytes(path.read_bytes()[:size])
    return path


@pytest.mark.parametrize("storage", [SQLITE, MCAP])
@pytest.mark.parametrize("change", ["absent", "empty", "reindexed", "renamed"])
def test_bag_is_read_whole_despite_its_metadata(tmp_path, storage, change):
    bag = write_bag(tmp_path / "walk", storage=storage)
    metadata = bag / "metadata.yaml"
    reindexed = metadata.read_text().replace(f"identifier: {storage.name.lower()}", 'identifier: ""')
    if change == "absent":
        metadata.unlink()
    elif change == "renamed":
        next(bag.glob("walk.*")).rename(bag / f"row #1 100%{next(bag.glob('walk.*')).suffix}")
    else:
        metadata.write_text(reindexed if change == "reindexed" else "")
    assert not is_watched_directory(bag)
    assert read_frame_numbers(bag) == (ALL_FRAMES, None)


@pytest.mark.parametrize("mode", [rosbag2.CompressionMode.FILE, rosbag2.CompressionMode.MESSAGE])
def test_compressed_bag_needs_no_metadata(tmp_path, mode):
    bag = write_bag(tmp_path / "walk", compression=(mode, rosbag2.CompressionFormat.ZSTD))
    (bag / "metadata.yaml").unlink()
    assert read_frame_numbers(bag) == (ALL_FRAMES, None)


def test_ros1_bag_converted_to_mcap_is_read(tmp_path):
    with (tmp_path / "walk.mcap").open("wb") as file:
        writer = mcap.writer.Writer(file)
        writer.start("ros1")
        channel = writer.register_channel(TOPIC, "ros1", writer.register_schema("sensor_msgs/Image", "ros1msg", b""))
        message = make_messages(0, store=ROS_1)[TOPIC]
        writer.add_message(channel, START_NS, bytes(ROS_1.serialize_ros1(message, message.__msgtype__)), START_NS)
        writer.finish()
    assert read_frame_numbers(tmp_path / "walk.mcap") == ([0], None)


@pytest.mark.parametrize("padding", [b"", bytes(4096)], ids=["cut", "zeros"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("walk", {"storage": MCAP}),
        ("walk", {"storage": SQLITE}),
        ("walk.bag", {}),
        ("walk.bag", {"compression": [rosbag1.Writer.CompressionFormat.LZ4]}),
    ],
)
def test_truncated_bag_yields_its_frames_then_raises(tmp_path, name, options, padding):
    bag = write_bag(tmp_path / name, **options)
    file = next(bag.glob("walk.*")) if bag.is_dir() else bag
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 4 // 5] + padding)
    numbers, error = read_frame_numbers(bag)
    assert FRAME_COUNT // 2 <= len(numbers) < FRAME_COUNT and numbers == ALL_FRAMES[: len(numbers)]
    assert "cut off" in error and "reindex" not in error


def test_messages_in_write_ahead_log_are_read(tmp_path):
    whole, killed = write_bag(tmp_path / "whole") / "whole.db3", write_bag(tmp_path / "walk", range(5)) / "walk.db3"
    with closing(sqlite3.connect(killed, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("ATTACH ? AS whole", [str(whole)])
        database.execute("INSERT INTO messages SELECT * FROM whole.messages WHERE id > 5")
        shutil.copytree(killed.parent, tmp_path / "copy", ignore=shutil.ignore_patterns("*.yaml", "*-shm"))
    numbers, error = read_frame_numbers(tmp_path / "copy")
    assert numbers == ALL_FRAMES and "cut off" in error


def write_splits(directory, names, suffix=".bag"):
    """Write consecutive files of two frames. A name of None is a lost file."""
    for index, name in enumerate(names):
        numbers = [2 * index, 2 * index + 1]
        if name and suffix == ".bag":
            write_bag(directory / f"{name}.bag", numbers)
        elif name:
            bag = write_bag(directory / "temporary", numbers, MCAP)
            (bag / "temporary.mcap").rename(directory / f"{name}{suffix}")
            shutil.rmtree(bag)
    return directory


@pytest.mark.parametrize(
    ("names", "suffix"),
    [
        ([f"walk_{number}" for number in range(11)], ".mcap"),
        (["walk_0", "walk_1"], ".bag"),
        (["A1_left", "A1_left_2"], ".bag"),
        (["2026-06-14-10-00-00_0", "2026-06-14-10-00-01_1"], ".bag"),
    ],
)
def test_split_bag_is_one_recording_from_any_of_its_files(tmp_path, names, suffix):
    bag = write_splits(tmp_path / "walk", names, suffix)
    for source in (bag, f"{bag / names[-1]}{suffix}#{TOPIC}"):
        assert read_frame_numbers(source) == (list(range(2 * len(names))), None)


def test_missing_or_empty_split_is_reported_after_the_others(tmp_path):
    numbers, error = read_frame_numbers(write_splits(tmp_path / "lost", ["walk_0", None, "walk_2"]))
    assert numbers == [0, 1, 4, 5] and "is missing" in error
    bag = write_splits(tmp_path / "killed", ["walk_0"])
    (bag / "walk_1.bag.active").touch()
    numbers, error = read_frame_numbers(bag)
    assert numbers == [0, 1] and "walk_1.bag.active: is corrupt or was cut off" in error


def test_separate_bags_are_not_joined(tmp_path):
    files = [write_bag(tmp_path / f"row_{number}.bag", [300 * number, 300 * number + 1]) for number in (1, 2, 3, 4)]
    truncate_file(files[1], 100)
    assert join_chapters(files) == [[file] for file in files]
    with pytest.raises(BerryscopeError, match=r"contains 4 ROS bags.*berryscope import"):
        open_camera(tmp_path)
    write_photo(tmp_path / "bush.jpg", BLUE)
    assert is_watched_directory(tmp_path)


def test_unusable_depth_is_noted_and_color_is_read(tmp_path, caplog):
    def make_messages(_, **header):
        depth = make_compressed_image(cv2.imencode(".jpg", BLUE[..., 0])[1], "16UC1; jpeg compressed ", **header)
        return {TOPIC: make_image(BLUE, "bgr8", **header), "/camera/aligned/compressed": depth}

    with open_camera(write_bag(tmp_path / "walk", range(3), make_messages=make_messages)) as camera:
        assert [frame.depth for frame in camera if is_blue(frame.picture)] == [None] * 3
    assert "/camera/aligned/compressed is not used" in caplog.text


def test_import_counts_each_bag_once_and_flags_truncated_ones(tmp_path, monkeypatch):
    scenes, card, log = simulate_scenes(24), tmp_path / "card", tmp_path / "log"
    detector = GroundTruthDetector(scenes)
    monkeypatch.setattr("berryscope.inference.detector.Detector", lambda *_, **__: nullcontext(detector))

    def write_pass(name, numbers=range(24), **options):
        def make_messages(number, **header):
            return {TOPIC: make_image(scenes[number].picture, "bgr8", **header)}

        return write_bag(card / name, numbers, make_messages=make_messages, **options)

    whole = write_pass("whole/bag", storage=MCAP)
    (write_pass("unlisted/bag") / "metadata.yaml").unlink()
    shutil.copy(write_pass("split/walk_0.bag", range(12)), card / "split/walk_0.orig.bag")
    write_pass("split/walk_1.bag", range(12, 24))
    (card / "cut").mkdir()
    content = (whole / "bag.mcap").read_bytes()
    with zstandard.open(card / "cut/walk.mcap.zstd", "wb") as file:
        file.write(content[: len(content) * 3 // 4])
    *_, expected = stream(whole, detector=detector, log=log, plot="whole", every_frame=False)

    result = CliRunner().invoke(app, [str(card), "--folders", "plot", "--log", str(log), "--json"])

    lines = {line["files"][0].split("/card/")[1]: line for line in parse_json_lines(result.stdout)}
    assert lines["whole/bag/bag.mcap"]["outcome"] in ("already counted", "corrected"), result.stderr
    for name in ("unlisted/bag/bag.db3", "split/walk_0.bag"):
        assert (lines[name]["counts"], lines[name]["partial"]) == (expected.counts, [])
    assert lines["split/walk_0.orig.bag"]["outcome"] == "left out"
    assert "damaged_file" in lines["cut/walk.mcap.zstd"]["partial"] and lines["cut/walk.mcap.zstd"]["counts"]
