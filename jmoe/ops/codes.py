"""Quantizing float weights once for several calls, as `jmoe.keep_codes` does."""

import dataclasses
from typing import Any

import jax
from jax import lax

from jmoe.backends.grouped.quantizer import dgrad_weight_format
from jmoe.ops.plan import Options, plan_for_tokens
from jmoe.quant.array import QuantizedArray
from jmoe.quant.operands import format_of
from jmoe.quant.recipes import Recipe
from jmoe.weights import ExpertWeights, WeightCodes, matrices, quantize_weights


def for_calls(options: Options, weights: ExpertWeights, k: int) -> WeightCodes | None:
    """Quantizes the float matrices of a layer, or of a stack of layers, for later training calls.

    Returns `None` if the recipe rounds no weights, or if the backend has no GEMMs to read codes.
    """
    if (format := options.recipe.weights) is None:
        return None
    leading = len(weights.up.shape) - 3
    one_layer = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[leading:], x.dtype), weights)
    backend, spec = plan_for_tokens(options, one_layer, options.token_shards, k).select(
        training=True
    )
    if (gemm := backend.gemm) is None:
        return None

    def quantized(recipe: Recipe) -> dict[str, QuantizedArray]:
        found = matrices(quantize_weights(lax.stop_gradient(floats), recipe))
        return {name: q for name, q in found.items() if isinstance(q, QuantizedArray)}

    frozen: dict[str, Any] = {n: None for n, w in matrices(weights).items() if format_of(w)}
    floats = dataclasses.replace(weights, **frozen)
    forward, dgrad_format = quantized(options.recipe), dgrad_weight_format(options.recipe)
    dgrad = forward if dgrad_format == format else quantized(Recipe(dgrad_format))
    stored = {name: gemm.for_dgrad(spec, q) for name, q in dgrad.items()}
    return WeightCodes(forward, {name: q for name, q in stored.items() if q is not forward[name]})
