"""Loads an MoE layer, or a stack of them, from a checkpoint."""

from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.files.locations import Source
from jmoe.interop.lora.attach import attach
from jmoe.interop.lora.folder import find_adapter
from jmoe.interop.mapping.find import StoredLayer, all_moe_layers, layer_indices
from jmoe.interop.mapping.read import read_layer
from jmoe.nn.layer import MoE
from jmoe.nn.stack import stack_layers
from jmoe.parallel import ExpertParallel
from jmoe.quant.recipes import RecipeLike


def moe_layers(source: Source, *, revision: str | None = None) -> list[int]:
    """Lists the layers of a checkpoint that have experts.

    Args:
      source: A folder that transformers' `save_pretrained` wrote, or a Hugging Face model id.
      revision: For a model id, the branch, tag or commit.

    Returns:
      The indices that `load_moe` accepts, in order. Multi-token prediction layers, if the model has
      any, are numbered after the last decoder layer.

    Example:
      >>> from transformers import MixtralConfig, MixtralForCausalLM
      >>> config = MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=2)
      >>> MixtralForCausalLM(config).save_pretrained("tiny-mixtral")
      >>> jmoe.interop.moe_layers("tiny-mixtral")
      [0, 1]
    """
    return all_moe_layers(Checkpoint(source, revision))


@jax.transfer_guard("allow")
def load_moe(
    source: Source,
    layer: int | Sequence[int],
    *,
    revision: str | None = None,
    adapter: Source | Literal[False] | None = None,
    recipe: RecipeLike = None,
    shared_recipe: RecipeLike = None,
    backend: str = "auto",
    parallel: ExpertParallel | None = None,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    dequantize: bool = False,
    rngs: nnx.Rngs | None = None,
) -> MoE:
    """Loads one MoE layer of a checkpoint, or several as a stack, without PyTorch.

    Quantized matrices load as the codes and scales that the checkpoint stores.

    Args:
      source: A folder that transformers' `save_pretrained` wrote, or a Hugging Face model id. Only
        the shards that hold the layer are downloaded.
      layer: The layer's index, one of `moe_layers(source)`. A list of indices gives a stack for
        `nnx.scan`, in which every array has a leading axis of layers.
      revision: For a model id, the branch, tag or commit.
      adapter: The folder or model id of a PEFT adapter, whose LoRA factors the layer gets. `None`
        takes one that lies beside the weights, as transformers does, and `False` takes none.
      recipe: The quantization recipe, as in `MoE`. Without one, activations are not quantized even
        if the weights are. Static activation scales in the checkpoint are loaded if the recipe can
        use them.
      shared_recipe: The shared expert's recipe, as in `MoE`. `None` gives it `recipe`, unless the
        checkpoint quantizes only the routed experts. It then stays unquantized, as in an engine.
      backend: The backend that runs the experts, as in `MoE`.
      parallel: How to shard the layer, as in `MoE`. Each device reads only its own part of the
        experts.
      dtype: The dtype of the computation, as in `MoE`.
      param_dtype: The dtype to cast float parameters to. `None` keeps the stored dtypes.
      dequantize: Whether to turn quantized matrices into trainable floats, of `param_dtype` or else
        float32.
      rngs: The source of randomness for a model that trains with noise. The default is
        `nnx.Rngs(0)`.

    Returns:
      A layer in evaluation mode, which computes what the model's MoE module in transformers does.

    Example:
      >>> from transformers import MixtralConfig, MixtralForCausalLM
      >>> config = MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=2)
      >>> MixtralForCausalLM(config).save_pretrained("tiny-mixtral")
      >>> layer = jmoe.interop.load_moe("tiny-mixtral", layer=1)
      >>> layer.experts.up.shape
      (8, 32, 64)
      >>> jmoe.interop.load_moe("tiny-mixtral", layer=[0, 1]).experts.up.shape
      (2, 8, 32, 64)
    """
    checkpoint, indices = Checkpoint(source, revision), layer_indices(layer)
    stored = {index: StoredLayer(checkpoint, index) for index in indices}
    rngs = nnx.Rngs(0) if rngs is None else rngs  # The layers of a stack fork one stream.
    peft = find_adapter(checkpoint, adapter)

    def load(index: int) -> MoE:
        factors = peft.of_layer(stored[index]) if peft else None  # Checked before any weight.
        loaded = read_layer(
            stored[index],
            recipe=recipe,
            shared_recipe=shared_recipe,
            backend=backend,
            parallel=parallel,
            dtype=dtype,
            param_dtype=param_dtype,
            dequantize=dequantize,
            rngs=rngs,
        )
        if factors is not None:
            attach(loaded, factors, param_dtype)
        return loaded

    return stack_layers(load, indices) if np.ndim(layer) else load(indices[0])
