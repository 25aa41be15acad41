"""Class balancing. A berry gets only its top class, so a frequent runner-up such as semi-mature is undercounted."""

import copy
import math
from typing import cast

import torch

from berryscope_training.checkpoint import Checkpoint
from berryscope_training.models.blbe.network import Blbe

_MAX_LOGIT_OFFSET = 0.5


def balance_classes(checkpoint: Checkpoint) -> Checkpoint:
    """Offset each class's logit by half the log ratio of labeled to predicted berries, from `spec.accuracy`.

    Only half, because class frequencies differ between datasets.
    """
    offsets = []
    for name in checkpoint.spec.classes:
        precision, recall = (
            float(checkpoint.spec.accuracy.get(f"{kind}_{name}", 0)) for kind in ("precision", "recall")
        )
        offsets.append(math.log(precision / recall) / 2 if precision and recall else 0.0)
    network = cast(Blbe, copy.deepcopy(checkpoint.network))
    network.shift_logits(torch.tensor(offsets).clamp(-_MAX_LOGIT_OFFSET, _MAX_LOGIT_OFFSET))
    return Checkpoint(checkpoint.spec, network)
