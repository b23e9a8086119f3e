"""Turning experts' weights into codes for serving, and back."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jmoe.quant.array import QuantizedArray
from jmoe.quant.operands import Stored
from jmoe.quant.recipes import Recipe
from jmoe.quant.rounding import quantize
from jmoe.sharding import with_auto_axes
from jmoe.weight_sharding import fitted
from jmoe.weights import STATIC_SCALES, ExpertWeights, check_stored_format, matrices


def change_recipe(weights: ExpertWeights, old: Recipe, new: Recipe) -> ExpertWeights:
    """Checks that weights suit a recipe, and drops static scales made for another format."""
    for name, w in matrices(weights).items():
        check_stored_format(name, w, new)
    if new.activations == old.activations:
        return weights
    no_scales: dict[str, Any] = dict.fromkeys(STATIC_SCALES)
    return dataclasses.replace(weights, **no_scales)


def quantize_weights(weights: ExpertWeights, recipe: Recipe) -> ExpertWeights:
    """Quantizes the matrices that are still floats."""
    if (format := recipe.weights) is None:
        raise ValueError(
            f"recipe '{recipe}' has no format for weights; pass one that has, such as 'fp8_block'"
        )
    return _map_matrices(weights, lambda w: quantize(w, format), codes=False)


def dequantize_weights(weights: ExpertWeights, dtype: DTypeLike) -> ExpertWeights:
    """Widens the matrices that are codes."""
    return _map_matrices(weights, lambda w: w.dequantize(dtype), codes=True)


def _map_matrices(
    weights: ExpertWeights, function: Callable[[Any], Stored], *, codes: bool
) -> ExpertWeights:
    """Replaces the codes, or the floats, by arrays that are sharded alike where they divide."""

    def apply(w: Stored) -> Any:
        first = jax.tree.leaves(w)[0]
        is_traced = isinstance(first, jax.core.Tracer)
        placement = jax.typeof(first).sharding if is_traced else getattr(first, "sharding", None)
        if not isinstance(placement, NamedSharding):
            return function(w)
        mesh, shapes = (
            placement.mesh,
            jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), w),
        )
        specs = jax.tree.map(
            lambda part: fitted(placement.spec, part.shape, mesh), jax.eval_shape(function, shapes)
        )
        result = with_auto_axes(function, mesh.abstract_mesh, specs)(w)
        if is_traced:
            return result
        return jax.device_put(result, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))

    chosen = {n: w for n, w in matrices(weights).items() if isinstance(w, QuantizedArray) == codes}
    return dataclasses.replace(weights, **{name: apply(w) for name, w in chosen.items()})
