from dataclasses import replace

import pytest

from berryscope_training.models.hppem.config import HPPEM_CONFIGS


@pytest.fixture(scope="module")
def few_proposals():
    """Reduce the proposal counts to what small images need. The weights are unaffected."""
    with pytest.MonkeyPatch.context() as patch:
        for name, config in HPPEM_CONFIGS.items():
            patch.setitem(HPPEM_CONFIGS, name, replace(config, proposals=32, training_proposals=32, training_masks=6))
        yield
