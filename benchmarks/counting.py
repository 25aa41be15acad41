"""Counting in video: error against Ultralytics' `track`, id switches, 3D position error, tracker cost and total time.

Two external scripts render the test videos. Each takes the video path and prints the true counts as JSON. `--make-walk`
renders a row with depth, and writes its true boxes beside the video; `--make-pass` pans over a flat labelled photo.
"""

import argparse
import json
import pickle
import subprocess
import sys
import time
from collections import defaultdict, deque
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

WALK_STYLES = ("side", "slow-device", "oblique", "back-up", "arm")
SWEEP_STYLES = ("walk", "fast", "hesitate")
TRACKERS = ("botsort", "bytetrack")
PEER_SIZE = (736, 1280)
SCORE_THRESHOLD = 0.25


def ensure_video(video, *command):
    """Run `command` to render `video` unless it is cached. Return the path and the true count."""
    if not (truth_path := video.with_suffix(".json")).exists():
        video.parent.mkdir(parents=True, exist_ok=True)
        truth_path.write_bytes(subprocess.check_output([sys.executable, *map(str, command)]))
    return video, json.loads(truth_path.read_text())["total"]


def generate_walk_videos(options):
    for style in options.walk_styles:
        for seed in options.seeds:
            video = options.cache / f"{style}-{seed}.mp4"
            yield ensure_video(video, options.make_walk, style, video, "--seed", seed)


def generate_sweep_videos(options):
    for photo in options.photos:
        for style in options.sweep_styles:
            video = options.cache / f"{photo.stem}-{style}-0.mp4"
            yield ensure_video(video, options.make_pass, photo, video, "--style", style)


def summarize_video(video, detector, every_frame):
    from berryscope import stream

    with stream(video, detector=detector, every_frame=every_frame) as events:
        (summary,) = deque(events, maxlen=1)  # keeping each event would keep each image
    return summary


def count_video(video, detector, every_frame):
    return sum(summarize_video(video, detector, every_frame).counts.values())


def open_peer(options):
    from benchmarks import peers

    images = sorted(options.pictures.iterdir())[:64]
    path = peers.export_model(options.peer, "openvino-int8", PEER_SIZE, options.peer_cache, images)
    return peers.YOLO(path, task="detect")


def track_with_peer(model, video, tracker):
    """Return the number of distinct track ids in `video`."""
    settings = {"imgsz": list(PEER_SIZE), "tracker": f"{tracker}.yaml", "device": "cpu", "max_det": 3000}
    results = model.track(video, stream=True, verbose=False, **settings)
    return len({int(number) for result in results if result.boxes.is_track for number in result.boxes.id})


def get_peer_count(options, video, tracker):
    if not (cache_path := video.with_suffix(f".{options.peer.stem}-{tracker}.json")).exists():
        peer = open_peer(options)  # a new one, as a model keeps its first tracker
        cache_path.write_text(str(track_with_peer(peer, video, tracker)))
    return int(cache_path.read_text())


def benchmark_accuracy(options):
    """Count error: on every frame, with frame skipping as in `run`, and by the peer."""
    from benchmarks import peers  # noqa: F401 - before anything imports OpenVINO
    from berryscope import Detector

    detector = Detector(options.model, profile=None)
    print(detector.provenance)
    walks, sweeps = generate_walk_videos(options), generate_sweep_videos(options)
    for kind, videos, trackers in ("with depth", walks, TRACKERS), ("flat", sweeps, ()):
        print(f"\n{kind:36}", *(f"{name:>10}" for name in ("truth", "every", "skipping", *trackers, "metres")))
        rows = []
        for video, truth in videos:
            summary = summarize_video(video, detector, every_frame=True)
            counts = [sum(summary.counts.values()), count_video(video, detector, every_frame=False)]
            rows.append([truth, *counts, *(get_peer_count(options, video, tracker) for tracker in trackers)])
            print(f"{video.stem:36}", *map("{:10}".format, rows[-1]), f"{summary.metres:10.2f}", *summary.partial)
        if rows:
            table = np.array(rows)
            errors, skipped = np.abs(table[:, 1:] / table[:, :1] - 1), table[:, 2] / table[:, 1] - 1
            print(f"{'mean error':47}", *(f"{error:10.1%}" for error in errors.mean(axis=0)))
            print(f"{'worst':47}", *(f"{error:10.1%}" for error in errors.max(axis=0)))
            print(f"skipping changes a count by {skipped.min():+.1%} to {skipped.max():+.1%}")
    if options.frames:
        count_image_sequence(sorted(options.frames.iterdir()), detector)


def load_features(video, detector):
    """Return the counter's input for each frame of `video`. Detections and descriptors are cached per model."""
    from berryscope.count import FrameFeatures
    from berryscope.detections import Detections

    if not (cache_path := video.with_suffix(f".{detector.provenance['model']}.pkl")).exists():
        capture, rows = cv2.VideoCapture(str(video)), []
        while (image := capture.read()[1]) is not None:
            detections = detector.detect(image)
            features = FrameFeatures.from_image(image, detections, None, None, None).to_compact()
            columns = detections.boxes, detections.scores, detections.classes
            rows.append((features.image, *columns, features.measurements.descriptors))
        cache_path.write_bytes(pickle.dumps(rows))
    first_image, frames = cv2.VideoCapture(str(video)).read()[1], []
    for thumbnail, *columns, descriptors in pickle.loads(cache_path.read_bytes()):
        features = FrameFeatures.from_image(first_image, Detections(*columns), None, None, None)
        measurements = replace(features.measurements, descriptors=descriptors)
        frames.append(features._replace(image=thumbnail, measurements=measurements))
    return frames


def benchmark_frame_rates(options):
    """Count error on every frame, and on every n-th as from a slower camera. An asterisk marks lost tracking."""
    from berryscope import Detector
    from berryscope.count import PassCounter

    detector = Detector(options.model, profile=None)
    print(detector.provenance)
    for kind, videos in ("with depth", generate_walk_videos(options)), ("flat", generate_sweep_videos(options)):
        print(f"\n{kind:36} {'truth':>6}", *(f"{f'1/{stride}':>8}" for stride in options.strides))
        errors = defaultdict(list)
        for video, truth in videos:
            frames, cells = load_features(video, detector), []
            for stride in options.strides:
                counter = PassCounter(detector.min_score)
                for features in frames[::stride]:
                    counter.track_frame(features)
                error = sum(counter.counts.values()) / truth - 1
                errors[stride] += [] if counter.lost_tracking else [abs(error)]
                cells.append(f"{error:+7.1%}{'*' if counter.lost_tracking else ' '}")
            print(f"{video.stem:36} {truth:6}", *cells)
        print(f"{'mean error, unflagged':43}", *(f"{np.mean(values or np.nan):7.1%} " for values in errors.values()))


def count_image_sequence(paths, detector):
    from berryscope.count import PassCounter

    counter, detection_count, linked_count = PassCounter(detector.min_score), 0, 0
    for image in map(cv2.imread, map(str, paths)):
        tracked = counter.update(image, detector.detect(image))
        detection_count, linked_count = detection_count + len(tracked.berries), linked_count + tracked.linked
    print(
        f"\n{len(paths)} frames, {linked_count} linked: {detection_count} detections, {sum(counter.counts.values())} "
        f"counted over {counter.metres:.1f} m, lost tracking: {counter.lost_tracking}"
    )


def benchmark_ids(options):
    """The tracker alone, on ground-truth boxes with 1 px of jitter and a tenth dropped."""
    from berryscope.count import PassCounter
    from berryscope.detections import Detections

    print(f"{'':16} {'truth':>6} {'count':>6} {'error':>7} {'id switches':>11} {'metres':>7}")
    for video, truth in generate_walk_videos(options):
        capture, rng, counter = cv2.VideoCapture(str(video)), np.random.default_rng(0), PassCounter(SCORE_THRESHOLD)
        last_ids, id_switches = {}, []
        for line in video.with_suffix(".jsonl").read_text().splitlines():
            rows = np.array(json.loads(line)).reshape(-1, 6)
            rows = rows[rng.random(len(rows)) > 0.1]
            boxes = (rows[:, 2:] + rng.normal(0, 1, (len(rows), 4))).astype(np.float32)
            detections = Detections(boxes, np.ones(len(rows), np.float32), rows[:, 1].astype(np.intp))
            track_ids = dict(zip(rows[:, 0], counter.update(capture.read()[1], detections).track_ids, strict=True))
            id_switches += [last_ids[berry] != track for berry, track in track_ids.items() if berry in last_ids]
            last_ids |= track_ids
        count = sum(counter.counts.values())
        print(
            f"{video.stem:16} {truth:6} {count:6} {count / truth - 1:+7.1%} {np.mean(id_switches):11.1%} "
            f"{counter.metres:7.2f}{' lost tracking' * counter.lost_tracking}"
        )


def benchmark_places(options):
    """Error of `xyz_m` against the simulator's ground truth, for detected berries."""
    from berryscope import Detector
    from berryscope.count import PassCounter
    from berryscope.simulator import Row, film, generate_positions

    detector, errors, measured = Detector(options.model, profile=None), defaultdict(list), []
    for seed in options.seeds:
        counters = {name: PassCounter(detector.min_score) for name in ("depth", "map")}
        for scene in film(Row(seed, parallax=0.6, shake=1.5), generate_positions(30, speed=60), depth=True):
            detections = detector.detect(scene.picture)
            detected, true = match_boxes(detections.boxes, scene.berries.boxes)
            for name, counter in counters.items():
                depth = scene.depth if name == "depth" else None
                tracked = counter.update(scene.picture, detections, intrinsics=scene.intrinsics, depth=depth)
                errors_m = np.linalg.norm(tracked.xyz_m[detected] - scene.xyz_m[true], axis=1)
                if depth is None:
                    distances_m = np.linalg.norm(scene.xyz_m[true], axis=1)
                    errors["from the map, % of distance"] += list(100 * errors_m / distances_m)
                else:
                    errors["measured, mm"] += list(1000 * errors_m[tracked.depth_measured[detected]])
                    measured += list(tracked.depth_measured[detected])
    print(detector.provenance, f"\n{len(measured)} detections, {np.mean(measured):.1%} with measured depth")
    for (name, values), limit in zip(errors.items(), (5, 15), strict=True):
        median, p95 = np.percentile(values, [50, 95])
        within = np.mean(np.less(values, limit))
        print(f"{name:28} median {median:.1f}, 95th percentile {p95:.1f}, within {limit}: {within:.1%}")


def match_boxes(detected, true):
    """Return the index pairs of `detected` and `true` xyxy boxes with an IoU above 0.5."""
    overlap_wh = np.minimum(detected[:, None, 2:], true[:, 2:]) - np.maximum(detected[:, None, :2], true[:, :2])
    intersection = overlap_wh.clip(0).prod(-1)
    detected_areas, true_areas = ((boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (detected, true))
    return np.nonzero(3 * intersection > detected_areas[:, None] + true_areas)


def benchmark_overhead(options):
    """Tracker time per frame until its map is full, interleaved with the detector so that caches are cold."""
    from berryscope import Detector
    from berryscope.count import PassCounter
    from berryscope.simulator import Row, generate_positions

    detector, row = Detector(options.model, profile=None), Row(berry_pixels=36, parallax=0.3, density=3.6)
    counter, rows = PassCounter(detector.min_score), []
    for position in generate_positions(options.frames, speed=60):
        image = row.view(position, position / 900).picture
        started = time.perf_counter()
        detections = detector.detect(image)
        detected = time.perf_counter()
        counter.update(image, detections)
        rows.append((len(detections), 1000 * (detected - started), 1000 * (time.perf_counter() - detected)))
    print(detector.provenance)
    for name, part in ("first 50 frames", rows[:50]), ("last 50 frames", rows[-50:]):
        in_view, detection_ms, tracking_ms = np.median(part, axis=0)
        print(
            f"{name:16} {in_view:.0f} berries in view: detection {detection_ms:.2f} ms, "
            f"tracking {tracking_ms:.2f} ms ({tracking_ms / detection_ms:.1%})"
        )


def benchmark_long_row(options):
    """Memory, time, count and length along a row of two-color discs, which are fast to render."""
    import psutil

    from berryscope.count import PassCounter
    from berryscope.detections import Detections

    rng, focal, size, step_m = np.random.default_rng(0), 480, np.array([640, 360]), 0.05
    total = 120 * options.metres
    depths = rng.uniform(0.3, 0.8, total)
    along, down = np.sort(rng.uniform(0, options.metres, total)), depths * rng.uniform(-0.33, 0.33, total)
    colors = rng.integers(30, 226, (total, 2, 3), np.uint8)
    counter, started, frames = PassCounter(SCORE_THRESHOLD), time.process_time(), int(options.metres / step_m)
    for frame in range(1, frames + 1):
        near = np.arange(*along.searchsorted([frame * step_m - 0.6, frame * step_m + 0.6]))
        near = near[np.argsort(-depths[near])]
        centers = np.column_stack([along[near] - frame * step_m, down[near]]) * focal / depths[near, None] + size / 2
        is_visible = ((centers > 0) & (centers < size)).all(axis=1)
        near, centers = near[is_visible], centers[is_visible]
        radii, image = 0.007 * focal / depths[near, None], np.zeros((*size[::-1], 3), np.uint8)
        discs = zip(centers.astype(int).tolist(), radii[:, 0].tolist(), colors[near].tolist(), strict=True)
        for center, radius, (skin, calyx) in discs:
            cv2.circle(image, center, round(radius), skin, -1)
            cv2.circle(image, center, round(radius / 2), calyx, -1)
        boxes = np.hstack([centers - radii, centers + radii]) + rng.normal(0, 0.5, (len(near), 4))
        counter.update(image, Detections(boxes.astype(np.float32), np.ones(len(near), np.float32), np.ones_like(near)))
        if frame % (frames // 10) == 0:
            passed, megabytes = along.searchsorted(frame * step_m + 0.35), psutil.Process().memory_info().rss / 1e6
            print(
                f"{frame * step_m:6.0f} m: {counter.metres:7.1f} m by the map, {sum(counter.counts.values()):7} of "
                f"{passed:7} berries, {megabytes:.1f} MB, "
                f"{1e4 * (time.process_time() - started) / frames:.2f} ms a frame with drawing"
            )
            started = time.process_time()


def benchmark_race(options):
    """Time from file to count, with models loaded and warm."""
    peer = open_peer(options)
    from berryscope import Detector

    detector = Detector(options.model, profile=None)
    runs = {
        "berryscope": lambda: count_video(options.video, detector, every_frame=False),
        "berryscope, every frame": lambda: count_video(options.video, detector, every_frame=True),
        f"{options.peer.stem} INT8, {options.tracker}": lambda: track_with_peer(peer, options.video, options.tracker),
    }
    times, counts = defaultdict(list), {}
    for _ in range(1 + options.rounds):
        for name, run in runs.items():
            started = time.perf_counter()
            counts[name] = run()
            times[name].append(time.perf_counter() - started)
    seconds = {name: np.median(durations[1:]) for name, durations in times.items()}
    print(detector.provenance)
    for name, durations in seconds.items():
        print(f"{name:28} {durations:6.2f} s  {durations / seconds['berryscope']:4.1f}x  {counts[name]} berries")


def main():
    model, seeds, walk, sweep, peer = (argparse.ArgumentParser(add_help=False) for _ in range(5))
    model.add_argument("--model", help="a bundle; by default the shipped one")
    seeds.add_argument("--seeds", type=int, nargs="*", default=[11, 12], help="constants were chosen on 0, 1 and 11")
    walk.add_argument("--make-walk", type=Path, required=True)
    walk.add_argument("--walk-styles", nargs="+", choices=WALK_STYLES, default=WALK_STYLES)
    walk.add_argument("--cache", type=Path, required=True, help="a directory for the videos and the peer's counts")
    sweep.add_argument("--make-pass", type=Path)
    sweep.add_argument("--photos", type=Path, nargs="+", default=[], help="for --make-pass")
    sweep.add_argument("--sweep-styles", nargs="+", choices=SWEEP_STYLES, default=SWEEP_STYLES)
    peer.add_argument("--peer", type=Path, required=True, help="Ultralytics weights")
    peer.add_argument("--pictures", type=Path, required=True, help="images for the peer's INT8 calibration")
    peer.add_argument("--peer-cache", type=Path, required=True, help="a directory for the exported peer")

    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def add_command(run, *parents):
        name = run.__name__.removeprefix("benchmark_").replace("_", "-")
        command = commands.add_parser(name, parents=parents, help=run.__doc__)
        command.set_defaults(run=run)
        return command

    command = add_command(benchmark_accuracy, model, seeds, walk, sweep, peer)
    command.add_argument("--frames", type=Path, help="a directory of real frames in order, to count as well")
    command = add_command(benchmark_frame_rates, model, seeds, walk, sweep)
    command.add_argument("--strides", type=int, nargs="+", default=[1, 3, 6, 12])
    add_command(benchmark_ids, seeds, walk)
    add_command(benchmark_places, model, seeds)
    add_command(benchmark_overhead, model).add_argument("--frames", type=int, default=300)
    add_command(benchmark_long_row).add_argument("--metres", type=int, default=1000)
    command = add_command(benchmark_race, model, peer)
    command.add_argument("video", type=Path)
    command.add_argument("--tracker", choices=TRACKERS, default="bytetrack")
    command.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
