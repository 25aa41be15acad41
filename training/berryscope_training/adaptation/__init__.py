"""Unsupervised adaptation of a detector to one farm, by self-training on a teacher's pseudo-labels."""
