"""Reads and writes the MoE layers of PyTorch models, in checkpoints or in memory.

Checkpoints are read and written without PyTorch. Only this package knows the names of models.

The folder holds::

    load.py     moe_layers and load_moe: from a checkpoint to a layer
    save.py     save_checkpoint: from layers back to a checkpoint
    tensors.py  load_tensors and moe_tensors: a checkpoint or a layer as named tensors
    create.py   write_checkpoint: from a config and named tensors to a new checkpoint
    upcycle.py  upcycle_checkpoint: from a dense checkpoint to one with experts
    family.py   Family, Naming and register_family: how a kind of model is described
    families/   the descriptions of the built-in families
    files/      config.json and safetensors files, in a folder or on the Hugging Face Hub
    mapping/    which stored tensor holds which array of a layer, in both directions
    export/     quantize_checkpoint and quantize_stream: quantizing a model for another program
    lora/       save_adapter, and reading the adapters that PEFT writes
    pytorch/    from_torch, to_torch and patch_model: transformers models in memory
"""

from jmoe.interop.create import write_checkpoint
from jmoe.interop.export.quantize import quantize_checkpoint, quantize_stream
from jmoe.interop.families.builtin import BUILTIN_FAMILIES
from jmoe.interop.family import Family, Naming, add_builtin_families, register_family
from jmoe.interop.load import load_moe, moe_layers
from jmoe.interop.lora.save import save_adapter
from jmoe.interop.pytorch.model import from_torch, patch_model, to_torch
from jmoe.interop.save import save_checkpoint
from jmoe.interop.tensors import load_tensors, moe_tensors
from jmoe.interop.upcycle import upcycle_checkpoint
from jmoe.utils.moved import register_old_names

__all__ = [
    "Family",
    "Naming",
    "from_torch",
    "load_moe",
    "load_tensors",
    "moe_layers",
    "moe_tensors",
    "patch_model",
    "quantize_checkpoint",
    "quantize_stream",
    "register_family",
    "save_adapter",
    "save_checkpoint",
    "to_torch",
    "upcycle_checkpoint",
    "write_checkpoint",
]

add_builtin_families(BUILTIN_FAMILIES)
register_old_names()  # For the pickles of earlier releases.
