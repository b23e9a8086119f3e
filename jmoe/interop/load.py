"""From a checkpoint to a layer."""

from flax import nnx
from jax.typing import DTypeLike

from jmoe.interop.files.checkpoint import Checkpoint, Source
from jmoe.interop.mapping.find import Block, all_moe_layers
from jmoe.interop.mapping.read import read_layer
from jmoe.nn.layer import MoE
from jmoe.parallel import ExpertParallel
from jmoe.quant.recipes import RecipeLike


def moe_layers(source: Source, *, revision: str | None = None) -> list[int]:
    """The indices of a model's MoE layers. Multi-token prediction layers follow the decoder's.

    Args:
      source: A folder, or a Hugging Face model id.
      revision: For a model id, the branch, tag or commit.
    """
    return all_moe_layers(Checkpoint(source, revision))


def load_moe(
    source: Source,
    layer: int,
    *,
    revision: str | None = None,
    recipe: RecipeLike = None,
    backend: str = "auto",
    parallel: ExpertParallel | None = None,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    dequantize: bool = False,
    rngs: nnx.Rngs | None = None,
) -> MoE:
    """Loads one layer's MoE block, in evaluation mode. It computes what transformers' block does.

    Quantized matrices load as the stored codes and scales.

    Args:
      source: A folder, or a Hugging Face model id, of which only the shards needed are downloaded.
      layer: One of `moe_layers(source)`.
      revision: For a model id, the branch, tag or commit.
      recipe: As in `MoE`. Without one, activations are not quantized even if the weights are.
        Stored static scales of activations are loaded if the recipe can use them.
      backend, parallel, dtype: As in `MoE`. Each device reads only its own part of the experts.
      param_dtype: The dtype to cast float parameters to. `None` keeps the stored ones.
      dequantize: Whether to turn codes into trainable parameters, of `param_dtype` or float32.
      rngs: For a model that trains with noise, its source. By default `nnx.Rngs(0)`.
    """
    return read_layer(
        Block(Checkpoint(source, revision), layer),
        recipe=recipe,
        backend=backend,
        parallel=parallel,
        dtype=dtype,
        param_dtype=param_dtype,
        dequantize=dequantize,
        rngs=rngs,
    )
