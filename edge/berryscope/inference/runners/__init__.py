"""Runners, which map host input tensors to host output tensors. One module per library."""
