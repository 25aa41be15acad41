"""Rewrites of an FP32 ONNX graph. Precision lives in the graph, so that every back end computes the same thing."""
