"""Turning experts' weights into codes for serving, and back."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jmoe.quant.array import QuantizedArray
from jmoe.quant.operands import Stored
from jmoe.quant.recipes import Recipe
from jmoe.quant.rounding import quantize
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
    return _map_matrices(
        weights, lambda w: w if isinstance(w, QuantizedArray) else quantize(w, format)
    )


def dequantize_weights(weights: ExpertWeights, dtype: DTypeLike) -> ExpertWeights:
    """Widens the matrices that are codes."""
    return _map_matrices(
        weights, lambda w: w.dequantize(dtype) if isinstance(w, QuantizedArray) else w
    )


def _map_matrices(weights: ExpertWeights, function: Callable[[Stored], Stored]) -> ExpertWeights:
    """Replaces each matrix, and keeps the result sharded over the leading axes as it was."""

    def apply(w: Stored) -> Any:
        result = function(w)
        first = jax.tree.leaves(w)[0]
        if isinstance(first, jax.core.Tracer) or result is w:
            return result
        if not isinstance(placement := getattr(first, "sharding", None), NamedSharding):
            return result
        leading = PartitionSpec(*placement.spec[: first.ndim - 2])
        return jax.device_put(result, NamedSharding(placement.mesh, leading))

    return dataclasses.replace(weights, **{name: apply(w) for name, w in matrices(weights).items()})
