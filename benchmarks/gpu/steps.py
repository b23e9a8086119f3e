"""The layer of a case, and the functions of it that are compiled."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jmoe
from benchmarks.gpu.case import Case


def make_layer(case: Case, weights: dict[str, jax.Array] | None = None) -> jmoe.MoE:
    """Returns a layer with bfloat16 weights, which are quantized if the case serves.

    `weights` has the router and the experts' arrays by name. Without it, the layer draws its own.
    """
    layer = jmoe.MoE(case.config, recipe=case.recipe, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    for name, value in (weights or {}).items():
        variable = layer.router.weight if name == "router" else getattr(layer.experts, name)
        variable.set_value(value)
    if case.recipe and not case.is_training:
        layer.quantize()
    return layer


def forward(layer: jmoe.MoE, tokens: jax.Array) -> jax.Array:
    """Returns the layer's output alone, so that no statistic is computed."""
    return layer(tokens)[0]


def train(
    layer: jmoe.MoE,
    tokens: jax.Array,
    cotangent: jax.Array,
    call: Callable[[jmoe.MoE, jax.Array], jax.Array] = forward,
) -> tuple[jax.Array, Any]:
    """Returns the output of `call`, and the gradients of the layer and of the tokens."""
    y, pull_back = jax.vjp(call, layer, tokens)
    # As in a model, the backward pass cannot start before the forward pass has ended.
    y, cotangent = jax.lax.optimization_barrier((y, cotangent))
    return y, pull_back(cotangent.astype(y.dtype))
