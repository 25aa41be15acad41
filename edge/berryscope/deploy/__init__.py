"""Model deployment on a device: parity check, TensorRT engines, installed models and signed releases."""
