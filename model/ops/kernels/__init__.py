"""Triton kernels. Each has one launch function, for both its torch op and its TensorRT plugin."""
