"""Training a layer under the fixed scales of a quantized one."""

import dataclasses
from typing import Any

import jax
from flax import nnx

from jmoe.nn import precision
from jmoe.nn.layer import MoE
from jmoe.nn.parts import read_weights
from jmoe.quant.array import QuantizedArray
from jmoe.quant.grid import straight_through
from jmoe.utils.meshes import sharded_alike
from jmoe.weights import ExpertWeights, matrices


@jax.transfer_guard("allow")
def round_to_grid(layer: MoE, grid: MoE) -> MoE:
    """Returns a copy of a float layer, with its matrices rounded under another layer's scales.

    Use it to fine-tune a quantized checkpoint on its own grid. A recipe would choose the scales
    anew, and so change the weights before the first step. Call it inside the loss: gradients pass
    straight through the rounding to `layer`. Saving the result keeps the checkpoint's scales, and
    stores exactly the weights that the loss saw.

    Args:
      layer: The layer that trains, with float weights. The copy shares its other variables, and
        keeps the formats of its recipe for activations and gradients.
      grid: A layer of the same shape that holds codes, as `load_moe` gives it. Only its scales are
        used. Values past their range saturate. Neither layer may have a placement.

    Returns:
      The copy, in which every matrix that `grid` holds as codes is rounded.

    Example:
      >>> config = jmoe.MoEConfig(
      ...     hidden_size=16, intermediate_size=8, num_experts=4, routing=jmoe.routing.TopK(k=2)
      ... )
      >>> layer, x = jmoe.MoE(config, rngs=nnx.Rngs(0)), jnp.ones((3, 16))
      >>> grid = nnx.clone(layer)
      >>> grid.quantize("w4a16")
      >>> np.allclose(jmoe.round_to_grid(layer, grid)(x)[0], grid(x)[0], atol=1e-5)
      True
    """
    for name, value in (("layer", layer), ("grid", grid)):
        if not isinstance(value, MoE):
            raise TypeError(f"{name} must be a jmoe.MoE, not {type(value).__name__}")
        if value.slot_experts is not None:
            raise ValueError(
                f"{name} has a placement, so the slots of the two layers may hold different "
                "experts; make both without num_slots=, and set no placement"
            )
    parts, grids = ([read_weights(part) for part in each._parts()] for each in (layer, grid))
    if [_shapes(part) for part in parts] != [_shapes(part) for part in grids]:
        raise ValueError(
            f"layer has matrices {list(map(_shapes, parts))}, but grid has "
            f"{list(map(_shapes, grids))}; load both from the same layer of one checkpoint"
        )
    if not any(isinstance(w, QuantizedArray) for part in grids for w in matrices(part).values()):
        raise ValueError("grid holds no codes; load it from a quantized checkpoint as it is stored")
    rounded = nnx.clone(layer, variables=False)
    recipe, shared = (dataclasses.replace(r, weights=None) for r in precision.recipes_of(layer))
    recipes = recipe, None if layer.shared_recipe is None else shared
    precision.store(rounded, list(map(_rounded, parts, grids)), recipes)
    return rounded


def _shapes(weights: ExpertWeights) -> dict[str, list[int]]:
    return {name: list(w.shape) for name, w in matrices(weights).items()}


def _rounded(weights: ExpertWeights, grid: ExpertWeights) -> ExpertWeights:
    changes: dict[str, Any] = {}
    for name, w in matrices(weights).items():
        if isinstance(w, QuantizedArray):
            raise ValueError(f"the layer's {name} holds codes; call layer.dequantize() first")
        if isinstance(q := getattr(grid, name), QuantizedArray):
            changes[name] = sharded_alike(lambda pair: straight_through(*pair), (w, q))
    return dataclasses.replace(weights, **changes)
