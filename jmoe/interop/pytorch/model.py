"""Copies MoE layers to and from a transformers model in memory, or runs that model's in jmoe."""

import functools
import sys
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

from jmoe.interop.families.passed_over import warn_of_passed_over_keys
from jmoe.interop.files.hf_config import HFConfig
from jmoe.interop.lora.attach import attach
from jmoe.interop.lora.factors import Lora, to_layer
from jmoe.interop.mapping.find import StoredLayer, decoder_moe_layers
from jmoe.interop.mapping.read import abstract_layer, read_layer
from jmoe.interop.mapping.siblings import check_alone
from jmoe.interop.mapping.write import changed_tensors
from jmoe.interop.pytorch import wrappers
from jmoe.interop.pytorch.arrays import as_torch, torch_to_numpy
from jmoe.nn.layer import MoE
from jmoe.quant.recipes import RecipeLike, as_recipe

Model = TypeVar("Model", bound=Any)  # A `transformers.PreTrainedModel`.


class TorchModel:
    """The parameters and buffers of a transformers model, as a `TensorSource`.

    Attributes:
      model: The model, without any `PeftModel` around it.
      state: Its `state_dict` without an adapter, whose tensors share memory with the model.
    """

    def __init__(self, model: Any) -> None:
        self.model = model = wrappers.base_model(model)
        self.source = type(model).__name__
        is_module = "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)
        if not (is_module and hasattr(getattr(model, "config", None), "to_dict")):
            raise TypeError(
                f"model must be a whole transformers model, not a {self.source}; "
                "for a folder or a model id, use load_moe"
            )
        self.hf_config = HFConfig(model.config.to_dict())
        self.quantization = self.hf_config.get("quantization_config") or {}
        self.state = wrappers.without_wrappers(model.state_dict())
        # A tensor is read once for each expert, and should leave an accelerator only once.
        self._to_host = functools.lru_cache(maxsize=2)(torch_to_numpy)

    @property
    def names(self) -> Collection[str]:
        return self.state.keys()

    def read(self, name: str) -> np.ndarray:
        if self.state[name].is_meta:
            raise ValueError(f"{name!r} is on the meta device; load the model without offloading")
        return self._to_host(self.state[name])

    def module_of(self, stored: StoredLayer) -> Any:
        """Returns the module that holds a layer's tensors, and nothing of another job."""
        module = self.model.get_submodule(stored.prefix[:-1])
        if stored.naming.block:
            return module
        return wrappers.only_parts(module, stored.naming.tensors.values())

    def loras(self, stored: StoredLayer) -> list[Lora]:
        """Returns the factors that PEFT now applies to a layer's tensors, as torch tensors."""
        module = self.module_of(stored)
        if not wrappers.has_wrappers(module):
            return []
        names = [name.removeprefix(stored.prefix) for name in sorted(stored.names)]
        wrappers.check_all_used(module, names)
        found = wrappers.find_tensors(module, names)[1]
        return [lora._replace(name=stored.prefix + lora.name) for lora in found]


def from_torch(model: Any, layer: int, **keywords: Any) -> MoE:
    """Copies one MoE layer out of a transformers model.

    Args:
      model: A whole transformers model, such as a `MixtralForCausalLM`, or a `PeftModel` around
        one. The layer gets the LoRA adapters that are active.
      layer: The index of the decoder layer.
      **keywords: `recipe`, `shared_recipe`, `backend`, `parallel`, `dtype`, `param_dtype`,
        `dequantize` and `rngs`, as in `load_moe`.

    Returns:
      A layer in evaluation mode, which shares no memory with the model.

    Example:
      >>> from transformers import MixtralConfig, MixtralForCausalLM
      >>> config = MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=2)
      >>> layer = jmoe.interop.from_torch(MixtralForCausalLM(config), layer=1)
      >>> layer.config.num_experts
      8
    """
    tensors = TorchModel(model)
    stored = StoredLayer(tensors, layer)
    loras = [
        lora._replace(a=torch_to_numpy(lora.a), b=torch_to_numpy(lora.b))
        for lora in tensors.loras(stored)
    ]
    adapter, moe = to_layer(stored.slices, loras, np), read_layer(stored, **keywords)
    attach(moe, adapter, keywords.get("param_dtype"))
    return moe


def to_torch(moe: MoE, model: Any, layer: int) -> None:
    """Copies the weights of a jmoe layer into a transformers model, in place.

    Args:
      moe: The layer. It must have the config that `from_torch(model, layer)` gives, apart from
        `capacity_factor` and `input_jitter`.
      model: A whole transformers model. Its parameters keep their identity, dtype and device,
        except that a selection bias or a scale becomes float32 if its dtype would round it.
      layer: The index of the decoder layer to write to.

    Example:
      >>> from transformers import MixtralConfig, MixtralForCausalLM
      >>> config = MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=2)
      >>> model = MixtralForCausalLM(config)
      >>> moe = jmoe.interop.from_torch(model, layer=1)
      >>> moe.experts.down[...] *= 0
      >>> jmoe.interop.to_torch(moe, model, layer=1)
      >>> model.model.layers[1].mlp.experts.down_proj.any()
      tensor(False)
    """
    tensors = TorchModel(model)
    stored = StoredLayer(tensors, layer)
    if wrappers.has_wrappers(tensors.module_of(stored)):
        raise ValueError(
            f"layer {layer} of {tensors.source} has a PEFT adapter, which would act on top of the "
            "new weights; call the model's merge_and_unload() or unload() first"
        )
    variables = wrappers.without_wrappers(tensors.model.state_dict(keep_vars=True))
    for name, array in changed_tensors(stored, moe).items():
        tensor, values = variables[name], as_torch(array, "cpu")
        if values.dtype != tensor.dtype:  # It was widened, because its values must stay exact.
            tensor.data, tensor.grad = values.to(tensor.device), None
        else:
            tensors.state[name].copy_(values)


def patch_model(
    model: Model,
    *,
    recipe: RecipeLike = None,
    backend: str = "auto",
    shared_recipe: RecipeLike = None,
) -> Model:
    """Makes a transformers model run all of its MoE layers in jmoe.

    The parameters stay in PyTorch and share their memory with JAX on each call, so gradients,
    optimizers and `save_pretrained` work as before. Call it again to change the recipe or backend.
    PEFT's LoRA adapters take effect whether they are added before or after.

    Args:
      model: A whole transformers model with float weights, or a `PeftModel` around one. It is
        changed in place.
      recipe: The quantization recipe, as in `MoE`.
      backend: The backend that runs the experts, as in `MoE`.
      shared_recipe: The shared expert's recipe, as in `MoE`.

    Returns:
      `model`.

    Example:
      >>> import torch
      >>> from transformers import MixtralConfig, MixtralForCausalLM
      >>> config = MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=2)
      >>> model = jmoe.interop.patch_model(MixtralForCausalLM(config))
      >>> model(torch.tensor([[1, 2, 3]])).logits.shape
      torch.Size([1, 3, 32000])
    """
    tensors = TorchModel(model)
    from jmoe.interop.pytorch.patch import patch_layer  # Imports torch.

    layers = [StoredLayer(tensors, index) for index in decoder_moe_layers(tensors)]
    if not layers:
        raise ValueError(f"this {tensors.source} has no MoE layer; pass a model that has")
    # Check everything first, so that an error leaves no layer patched.
    abstract_layer(layers[0].config, recipe=recipe, shared_recipe=shared_recipe, backend=backend)
    for stored in layers:
        check_alone(tensors.hf_config, stored.index, "patch_model", "copy them with from_torch")
        if stored.is_quantized:
            raise ValueError(
                f"{stored.prefix[:-1]!r} holds codes; load the model dequantized, and pass recipe="
            )
        module = tensors.module_of(stored)
        wrappers.check_all_used(module, (n.removeprefix(stored.prefix) for n in stored.names))
    shared = None if shared_recipe is None else as_recipe(shared_recipe)
    for stored in layers:
        warn_of_passed_over_keys(tensors.source, tensors.hf_config, stored.config)
        patch_layer(tensors.model, stored, as_recipe(recipe), backend, shared)
    return model
