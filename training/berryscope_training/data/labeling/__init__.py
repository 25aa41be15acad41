"""Model-assisted labeling: masks for boxes, and draft labels to correct."""
