import pytest
import torch

from berryscope.bundles.manifest import ModelSpec
from berryscope.detections import MATURITIES
from berryscope.simulator import still
from berryscope_training.checkpoint import Checkpoint
from berryscope_training.models.blbe.network import build_network


@pytest.fixture(scope="session")
def untrained_checkpoint(tmp_path_factory):
    """Random weights, with layers that neither fade nor blow up, and a threshold that many cells reach."""
    spec = ModelSpec(
        name="untrained",
        task="detect",
        architecture="blbe-n",
        classes=MATURITIES,
        input_size=256,
        score_threshold=0.008,
        licence="CC BY 4.0",
    )
    torch.manual_seed(0)
    network = build_network(spec)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    network(
        torch.stack([torch.from_numpy(still(256, 256, 9, seed=seed).picture) for seed in range(4)]).movedim(3, 1) * 1.0
    )
    path = tmp_path_factory.mktemp("run") / "model.safetensors"
    Checkpoint(spec, network.eval()).save(path)
    return path
