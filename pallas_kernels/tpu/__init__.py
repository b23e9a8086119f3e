"""Kernels for TPU, in Mosaic."""
