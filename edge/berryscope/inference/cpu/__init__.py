"""The detection pipeline on the CPU."""
