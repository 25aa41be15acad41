import runpy
from types import SimpleNamespace

from berryscope.detections import Detections
from berryscope.simulator import Row
from tests.support.checkout import CHECKOUT


def test_example_offers_reachable_berries_once_and_cameras_agree(monkeypatch):
    example, detections_by_image, render_scene = runpy.run_path(CHECKOUT / "examples/picking_loop.py"), {}, Row.view

    def record_scene(*args, **kwargs):
        scene = render_scene(*args, **kwargs)
        detections_by_image[scene.picture[::20].tobytes()] = scene.berries
        return scene

    monkeypatch.setattr(Row, "view", record_scene)
    detector = SimpleNamespace(
        min_score=0.25, detect=lambda image: detections_by_image.get(image[::20].tobytes(), Detections.empty())
    )
    arm = example["SimulatedArm"](seed=0)

    example["clear_bush"](arm, detector)

    assert len(arm.reachable) >= 20 and set(arm.outcomes.values()) == {"picked", "failed"}
    assert len(arm.offered & arm.reachable) >= 0.95 * len(arm.reachable)
    assert len(arm.outcomes.keys() & arm.reachable) >= 0.95 * len(arm.reachable)
    assert arm.offered_again == set() and arm.miss_count == 0
    assert len(arm.disagreements_m) > 100 and max(arm.disagreements_m) < 0.01
