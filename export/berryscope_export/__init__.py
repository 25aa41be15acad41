"""Export of checkpoints to bundles and TensorRT engines, verified by the parity check."""
