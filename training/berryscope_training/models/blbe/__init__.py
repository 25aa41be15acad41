"""YOLO-BLBE: the detector, its losses and its training recipe."""
