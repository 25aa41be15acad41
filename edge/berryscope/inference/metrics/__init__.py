"""Detection metrics and active-learning scores. Needs only numpy and OpenCV."""
