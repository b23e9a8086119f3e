"""Works with transformers models in memory. Only patch.py imports torch.

model.py     from_torch, to_torch and patch_model, the public functions
patch.py     the forward and backward passes of a patched module
wrappers.py  finds a module's tensors and their LoRA factors inside PEFT's wrappers
arrays.py    moves arrays between PyTorch, NumPy and JAX
"""
