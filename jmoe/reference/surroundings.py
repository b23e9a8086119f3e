"""The reference for the norms, the router's logits and the learned parts of the routing weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jmoe.config import MoEConfig
from jmoe.ops.parameters import Parameters
from jmoe.reference.linear import as_floats, matmul

_SCORES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrt_softplus": lambda x: jnp.sqrt(jax.nn.softplus(x)),
}


def normalize(
    config: MoEConfig,
    parameters: Parameters,
    place: str,
    x: jax.Array,
    experts: jax.Array | None = None,
) -> jax.Array:
    """Applies the norm at `place`, if there is one, to rows that belong to `experts`."""
    for norm in (norm for norm in config.norms if norm.place == place):
        weight = norm.offset + as_floats(parameters.extras[f"norms.{place}"])
        weight = weight[experts] if norm.per_expert else weight[None]
        measured = x * weight if norm.weigh_first else x
        square = jnp.sum(measured * measured, axis=1, keepdims=True) / x.shape[1]
        x = x * weight * (square + norm.epsilon) ** -0.5
    return x


def router_logits(
    config: MoEConfig, parameters: Parameters, tokens: jax.Array, router_input: jax.Array | None
) -> jax.Array:
    """Returns every logit of the router, for the float32 `tokens [T, H]`."""

    def linear(name: str, x: jax.Array) -> jax.Array:
        weight, bias = (parameters.extras[f"router.{name}_{kind}"] for kind in ("weight", "bias"))
        return matmul(x, weight.T) + as_floats(bias)[None]

    if router_input is None:
        router_input = linear("state", tokens) if config.router_mlp_size else tokens
    x = normalize(config, parameters, "router_input", router_input.astype(jnp.float32))
    if config.router_mlp_size:
        x = jax.nn.gelu(linear("mlp_1", x), approximate=False)
        x = jax.nn.gelu(linear("mlp_2", x), approximate=False)
    logits = matmul(x, parameters.router.T)
    if parameters.router_bias is not None:
        logits += as_floats(parameters.router_bias)[None]
    return config.logit_scale * logits


def final_weights(
    config: MoEConfig,
    parameters: Parameters,
    tokens: jax.Array,
    logits: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns the weights of the chosen experts `ids [T, k]`, and those of the shared experts."""
    shared, count = jnp.ones((len(tokens), 1), jnp.float32), config.num_shared_logits
    if parameters.shared_gate is not None:
        shared = jax.nn.sigmoid(matmul(tokens, parameters.shared_gate.T))
    if count:
        method: Any = config.routing
        cap = method.soft_cap
        scores = _SCORES[method.score](cap * jnp.tanh(logits / cap) if cap else logits)
        chosen = jnp.where(ids >= 0, scores[jnp.arange(len(ids))[:, None], ids], 0)
        total = chosen.sum(axis=1, keepdims=True) + scores[:, -count:].sum(axis=1, keepdims=True)
        weights, shared = method.scale * chosen / total, method.scale * scores[:, -count:] / total
    if config.routing_scale:
        scale = as_floats(parameters.extras["router.scale"]) * jnp.ones(logits.shape[1], "float32")
        weights = jnp.where(ids >= 0, weights, 0) * scale[ids]
        shared = shared * scale[None, -count:] if count else shared
    return weights, config.shared_scale * shared
