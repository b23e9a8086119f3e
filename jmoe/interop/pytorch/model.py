"""Layers to and from a transformers model in memory. torch is imported only by its user."""

import functools
import sys
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

from jmoe.interop.files.hf_config import Settings
from jmoe.interop.mapping.find import Block, decoder_moe_layers
from jmoe.interop.mapping.read import empty_layer, read_layer
from jmoe.interop.mapping.write import edited_tensors
from jmoe.interop.pytorch.arrays import as_torch, torch_to_numpy
from jmoe.nn.layer import MoE
from jmoe.quant.recipes import RecipeLike, as_recipe

Model = TypeVar("Model")


class TorchModel:
    """A model's parameters and buffers, in the guise of a checkpoint."""

    def __init__(self, model: Any) -> None:
        self.source = type(model).__name__
        is_module = "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)
        if not (is_module and hasattr(getattr(model, "config", None), "to_dict")):
            raise TypeError(
                f"model must be a whole transformers model, not a {self.source}; "
                "for a folder or a model id, use load_moe"
            )
        self.settings = Settings(model.config.to_dict())
        self.quantization = self.settings.get("quantization_config") or {}
        self.state = model.state_dict()
        self._on_host = functools.lru_cache(maxsize=2)(torch_to_numpy)  # Read expert by expert.

    @property
    def names(self) -> Collection[str]:
        return self.state.keys()

    def read(self, name: str) -> np.ndarray:
        if self.state[name].is_meta:
            raise ValueError(f"{name!r} is on the meta device; load the model without offloading")
        return self._on_host(self.state[name])


def from_torch(model: Any, layer: int, **keywords: Any) -> MoE:
    """A copy of one of a transformers model's MoE blocks, in evaluation mode.

    Args:
      model: A transformers model.
      layer: The index of the decoder layer.
      **keywords: `recipe`, `backend`, `parallel`, `dtype`, `param_dtype`, `dequantize` and `rngs`,
        as in `load_moe`.
    """
    return read_layer(Block(TorchModel(model), layer), **keywords)


def to_torch(moe: MoE, model: Any, layer: int) -> None:
    """Copies a layer's weights into one of a transformers model's MoE blocks, in place.

    Args:
      moe: A layer with that block's config.
      model: A transformers model. Its parameters keep their identity, dtype and device.
      layer: The index of the decoder layer.
    """
    tensors = TorchModel(model)
    for name, array in edited_tensors(Block(tensors, layer), moe).items():
        tensors.state[name].copy_(as_torch(array, "cpu"))


def patch_model(model: Model, *, recipe: RecipeLike = None, backend: str = "auto") -> Model:
    """Makes a transformers model run its MoE blocks in jmoe, in place, and returns it.

    The parameters stay torch's, and reach JAX through DLPack on each call, so gradients,
    optimizers and `save_pretrained` work as before. Calling it again changes the recipe.

    Args:
      model: A transformers model with float weights.
      recipe, backend: As in `MoE`.
    """
    tensors = TorchModel(model)
    from jmoe.interop.pytorch.patch import patch_block  # Imports torch.

    blocks = [Block(tensors, layer) for layer in decoder_moe_layers(tensors)]
    if not blocks:
        raise ValueError(f"this {tensors.source} has no MoE layer; pass a model that has")
    empty_layer(blocks[0].config, recipe=recipe, backend=backend)  # Checks the arguments.
    for block in blocks:
        if block.has_codes:
            raise ValueError(
                f"{block.prefix[:-1]!r} holds codes; load the model dequantized, and pass recipe="
            )
    for block in blocks:
        patch_block(model, block, as_recipe(recipe), backend)
    return model
