"""The configurations of `hppem` and `hppem-edge`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HppemConfig:
    backbone: str
    """A timm model with its pretrained tag."""
    input_size: int
    pyramid_width: int
    anchor_strides: int
    """The anchor size, in strides of its level."""
    finest_box: int
    """Boxes under twice this many pixels are read from the finest level."""
    bin_samples: int
    """Points sampled along each side of a RoI bin."""
    box_width: int
    mask_width: int
    mask_convolutions: int
    proposals: int
    training_proposals: int
    training_masks: int
    batch_size: int
    learning_rate: float


HPPEM_CONFIGS = {
    "hppem": HppemConfig(
        backbone="convnext_tiny.fb_in22k_ft_in1k",
        input_size=800,
        pyramid_width=256,
        anchor_strides=4,
        finest_box=56,
        bin_samples=2,
        box_width=1024,
        mask_width=256,
        mask_convolutions=4,
        proposals=1000,
        training_proposals=512,
        training_masks=64,
        batch_size=2,
        learning_rate=2e-4,
    ),
    "hppem-edge": HppemConfig(
        backbone="convnext_atto.d2_in1k",
        input_size=640,
        pyramid_width=64,
        anchor_strides=4,
        finest_box=32,
        bin_samples=1,
        box_width=256,
        mask_width=48,
        mask_convolutions=2,
        proposals=256,
        training_proposals=256,
        training_masks=24,
        batch_size=16,
        learning_rate=1e-3,
    ),
}
