"""Conversion of an Ultralytics YOLO checkpoint, or its ONNX export, to the source of an ordinary bundle."""
