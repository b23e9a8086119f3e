"""PyTorch models in and out: checkpoints, read and written without torch, and models in memory."""

from jmoe.interop.export.quantize import quantize_checkpoint, quantize_stream
from jmoe.interop.families import builtin as families  # noqa: F401  Registers the built-in families.
from jmoe.interop.family import Family, Naming, register_family
from jmoe.interop.load import load_moe, moe_layers
from jmoe.interop.pytorch.model import from_torch, patch_model, to_torch
from jmoe.interop.save import save_checkpoint
from jmoe.utils.moved import register_old_names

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

register_old_names()  # For the pickles of earlier releases.
