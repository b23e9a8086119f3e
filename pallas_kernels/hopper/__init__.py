"""Kernels for NVIDIA Hopper (sm_90a), in Mosaic GPU."""
