"""The detection pipeline on an NVIDIA GPU. pycuda is imported only when a GPU is opened."""
