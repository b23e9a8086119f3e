"""PyTorch models in and out: checkpoints, read and written without torch, and models in memory."""

from jmoe.interop import families  # noqa: F401  Registers the built-in families.
from jmoe.interop.export import quantize_checkpoint, quantize_stream
from jmoe.interop.family import Family, Naming, register_family
from jmoe.interop.in_memory import from_torch, patch_model, to_torch
from jmoe.interop.load import load_moe, moe_layers
from jmoe.interop.save import save_checkpoint

__all__ = [
    "Family",
    "Naming",
    "from_torch",
    "load_moe",
    "moe_layers",
    "patch_model",
    "quantize_checkpoint",
    "quantize_stream",
    "register_family",
    "save_checkpoint",
    "to_torch",
]
