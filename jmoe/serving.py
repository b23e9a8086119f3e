"""Turning experts' weights into codes for serving, and back."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.typing import DTypeLike

from jmoe.quant.array import QuantizedArray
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
    return _map_matrices(weights, lambda w: quantize(w, format), codes=False)


def dequantize_weights(weights: ExpertWeights, dtype: DTypeLike) -> ExpertWeights:
    """Widens the matrices that are codes."""
    return _map_matrices(weights, lambda w: w.dequantize(dtype), codes=True)


def _map_matrices(
    weights: ExpertWeights, function: Callable[[Any], Any], *, codes: bool
) -> ExpertWeights:
    """Replaces the codes, or the floats."""
    chosen = {n: w for n, w in matrices(weights).items() if isinstance(w, QuantizedArray) == codes}
    return dataclasses.replace(weights, **{name: function(w) for name, w in chosen.items()})
