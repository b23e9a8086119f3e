"""Keeping the codes of a model's experts across the microbatches of a training step."""

import contextlib
from collections.abc import Iterator

from flax import nnx

from jmoe.nn.layer import MoE
from jmoe.nn.layer_axes import check_matrices_last
from jmoe.nn.parts import FrozenWeight, read_weights
from jmoe.nn.recipes import layers_of
from jmoe.ops import codes
from jmoe.ops.plan import Options
from jmoe.quant.recipes import as_recipe
from jmoe.utils import meshes
from jmoe.weights import WeightCodes, compute_dtype, matrices


@contextlib.contextmanager
def keep_codes(model: nnx.Module) -> Iterator[None]:
    """Quantizes a model's routed experts once, for all the calls within a `with` block.

    Under a recipe, a layer quantizes its float weights on every call. With gradient accumulation
    they are the same for each microbatch, so put the loop over the microbatches in this block. The
    outputs and the gradients are those that the calls give without it. The codes take one or two
    bytes for each weight until the block ends.

    Update the weights after the block, because a call within it reads the codes from its start.

    Args:
      model: Any NNX module that holds `MoE` layers, which may be stacked. Use it inside or outside
        `jit`. A layer whose recipe has no format for weights is left as it is.

    Example:
      >>> config = jmoe.MoEConfig(
      ...     hidden_size=16, intermediate_size=8, num_experts=4, routing=jmoe.routing.TopK(k=2)
      ... )
      >>> layer = jmoe.MoE(config, recipe="fp8_block", rngs=nnx.Rngs(0))
      >>> gradient = nnx.jit(nnx.grad(lambda layer, x: layer(x)[0].sum()))
      >>> with jmoe.keep_codes(layer):
      ...     gradients = [gradient(layer, x) for x in jnp.ones((2, 3, 16))]
      >>> len(gradients)
      2
    """
    layers = [layer for layer in layers_of(model).values() if layer._kept_codes is None]
    try:
        for layer in layers:
            if (found := _codes_of(layer)) is not None:
                layer._kept_codes = FrozenWeight(found)
        yield
    finally:
        for layer in layers:
            layer._drop_codes()


def _codes_of(layer: MoE) -> WeightCodes | None:
    check_matrices_last(layer)
    config, weights = layer.config, read_weights(layer.experts)
    dtype = compute_dtype(layer.dtype, layer.router.weight.get_value(), *matrices(weights).values())
    mesh = meshes.target_mesh(layer.parallel, weights)
    recipe = as_recipe(layer.recipe)
    options = Options(config.activation, recipe, layer.backend, layer.parallel, dtype, mesh)
    return codes.for_calls(options, weights, getattr(config.routing, "k", 1))
