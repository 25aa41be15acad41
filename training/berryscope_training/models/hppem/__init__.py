"""HPPEM: a Hybrid Task Cascade on ConvNeXt that finds berries and their masks."""
