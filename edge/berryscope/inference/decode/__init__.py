"""Post-processing: box decoding, NMS and score adjustment."""
