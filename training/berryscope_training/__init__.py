"""Data sets, YOLO-BLBE, HPPEM and evaluation."""
