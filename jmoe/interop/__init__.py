"""Checkpoints of PyTorch models, read without PyTorch."""

from jmoe.interop.load import load_moe, moe_layers

__all__ = ["load_moe", "moe_layers"]
