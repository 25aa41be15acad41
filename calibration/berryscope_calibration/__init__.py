"""INT8 ranges, white balance, scale and count regression."""
