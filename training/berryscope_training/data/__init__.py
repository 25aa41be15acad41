"""Training data: label formats, the image store, synthetic images and augmentation."""
