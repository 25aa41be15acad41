"""Preprocessing: tiling and I-MSRCR enhancement."""
