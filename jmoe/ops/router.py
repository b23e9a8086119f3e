"""The router's arithmetic on either side of the routing method: its logits, and learned weights."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.activations import as_function
from jmoe.config import MoEConfig, num_choices, num_logits
from jmoe.ops.parameters import Parameters
from jmoe.ops.surroundings import normalized, project
from jmoe.routing import steps
from jmoe.routing.protocol import Routing
from jmoe.routing.top_k import TopK
from jmoe.utils import remat
from jmoe.utils.tracing import standard_promotion


@standard_promotion()
def state_of(parameters: Parameters, x: jax.Array, previous: jax.Array | None) -> jax.Array:
    """Returns the float32 input `[..., R]` of a router's MLP, for the tokens `x [..., H]`."""
    extras = parameters.extras
    state = _affine(x, extras["router.state_weight"], extras["router.state_bias"])
    if previous is None:
        return state
    scale = jnp.broadcast_to(extras["router.state_scale"].astype(jnp.float32), state.shape)
    return state + previous.astype(jnp.float32) * scale


def logits_of(
    config: MoEConfig, parameters: Parameters, x: jax.Array, jitter_key: jax.Array | None
) -> jax.Array:
    """Returns all float32 logits, for what the router reads: the tokens, or its state."""
    extras = parameters.extras
    if jitter_key is not None and (jitter := config.input_jitter):
        x = x * jax.random.uniform(jitter_key, x.shape, jnp.float32, 1 - jitter, 1 + jitter)
    x = normalized(config, parameters, "router_input", x)
    for name in ("router.mlp_1", "router.mlp_2") if config.router_mlp_size else ():
        x = as_function("gelu")(_affine(x, extras[f"{name}_weight"], extras[f"{name}_bias"]))
    logits = _affine(x, parameters.router, parameters.router_bias)
    if config.logit_scale != 1:
        logits *= config.logit_scale
    # From kept logits any method makes the same choice again, even one that names nothing itself.
    return remat.named(logits, remat.ROUTING)


def _affine(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    y = project(x, weight)
    return y if bias is None else y + jnp.broadcast_to(bias.astype(jnp.float32), y.shape)


def weigh(
    config: MoEConfig,
    parameters: Parameters,
    x: jax.Array,
    logits: jax.Array,
    routing: Routing,
    usable: jax.Array,
) -> tuple[Routing, Routing | None]:
    """Returns the method's `routing` with its final weights, and the shared experts' routing.

    Args:
      config, parameters: The layer.
      x: The tokens `[T, H]`.
      logits: All of the router's logits, those of the shared experts included.
      routing: What the routing method chose, `[T, k]`.
      usable: `[T, 1]`, whether a token goes to any expert.
    """
    weights, shared = routing.weights, jnp.ones(usable.shape, jnp.float32)
    if parameters.shared_gate is not None:
        shared = jax.nn.sigmoid(project(x, parameters.shared_gate))
    if config.num_shared_logits:
        weights, shared = _jointly_normalized(config, jnp.where(usable, logits, 0), routing)
    if config.routing_scale:
        scale = parameters.extras["router.scale"].astype(jnp.float32)
        scale = jnp.broadcast_to(scale, num_logits(config))
        is_assigned = routing.expert_ids >= 0
        weights = jnp.where(is_assigned, weights, 0) * scale[jnp.maximum(routing.expert_ids, 0)]
        shared = shared * scale[num_choices(config) :] if config.num_shared_logits else shared
    routing = dataclasses.replace(routing, weights=weights)
    if parameters.shared is None:
        return routing, None
    ids = jnp.where(usable, lax.broadcasted_iota(jnp.int32, shared.shape, 1), -1)
    return routing, Routing(
        ids, shared if config.shared_scale == 1 else config.shared_scale * shared
    )


def _jointly_normalized(
    config: MoEConfig, logits: jax.Array, routing: Routing
) -> tuple[jax.Array, jax.Array]:
    """Returns the weights of the chosen and of the shared experts, which share one sum."""
    method, ids = config.routing, routing.expert_ids
    assert isinstance(method, TopK)
    log_scores = steps.LOG_SCORES[method.score](method._capped(steps.bounded(logits)))
    shared = log_scores[:, num_choices(config) :]
    included = jnp.concatenate([ids >= 0, jnp.ones(shared.shape, bool)], axis=1)
    both = jnp.concatenate([steps.at_ids(log_scores, ids), shared], axis=1)
    weights = method.scale * steps.softmax_over(both, included)
    return weights[:, : ids.shape[1]], weights[:, ids.shape[1] :]
