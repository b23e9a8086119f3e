"""The reference for what surrounds the experts: the router, capacity, zero and shared experts."""

import functools
import math

import jax
import jax.numpy as jnp

from jmoe.config import MoEConfig
from jmoe.nn.layer import MoE
from jmoe.ops.moe import Parameters
from jmoe.reference.experts import fused_moe
from jmoe.reference.linear import matmul
from jmoe.routing import protocol
from jmoe.routing.protocol import Routing
from jmoe.weights import ExpertWeights, compute_dtype, matrices


@jax.transfer_guard("allow")
def moe(
    layer: MoE,
    x: jax.Array,
    *,
    mask: jax.Array | None = None,
    expert_ids: jax.Array | None = None,
    token_ids: jax.Array | None = None,
    router_input: jax.Array | None = None,
    layer_index: int | jax.Array | None = None,
) -> jax.Array:
    """Computes a layer's output in evaluation mode, plainly and in float32.

    The layer's routing method is part of the layer's definition, so the reference calls that same
    method. Everything else is computed independently.

    Args:
      layer: Supplies the config, recipe, dtype and parameters, which must be on one device.
      x: The tokens, `[..., H]`.
      mask, expert_ids, token_ids, router_input, layer_index: As in a call of the layer.

    Returns:
      The output, float32 `[..., H]`, without the statistics.

    Example:
      >>> config = jmoe.MoEConfig(
      ...     hidden_size=16, intermediate_size=8, num_experts=4, routing=jmoe.routing.TopK(k=2)
      ... )
      >>> layer, x = jmoe.MoE(config, rngs=nnx.Rngs(0)), jnp.ones((3, 16))
      >>> np.allclose(layer(x)[0], jmoe.reference.moe(layer, x), atol=1e-5)
      True
    """
    config, parameters = layer.config, layer._parameters()
    if layer_index is not None:
        parameters = jax.tree.map(lambda w: jnp.asarray(w)[layer_index], parameters)
    if parameters.slot_experts is not None:
        parameters = parameters._replace(experts=_each_once(config, parameters))
    dtype = compute_dtype(layer.dtype, x, *matrices(parameters.experts).values())
    experts = functools.partial(
        fused_moe, activation=config.activation, recipe=layer.recipe, dtype=dtype
    )
    real = jnp.ones(x.shape[:-1], bool) if mask is None else jnp.asarray(mask, bool)
    router_input = x if router_input is None else router_input
    tokens, routing, shared = _route(
        config, parameters, x, router_input, real, expert_ids, token_ids
    )

    y = experts(tokens, routing, parameters.experts)
    is_identity = routing.expert_ids >= config.num_experts
    y += jnp.sum(routing.weights, axis=1, where=is_identity, keepdims=True) * tokens
    if parameters.shared is not None:
        y += experts(tokens, shared, parameters.shared)
    return y.reshape(x.shape)


def _each_once(config: MoEConfig, parameters: Parameters) -> ExpertWeights:
    """Returns each expert's weights from its first slot, with a gradient to all of its slots."""
    slot_experts = jnp.asarray(parameters.slot_experts)
    first = jnp.argmax(jnp.arange(config.num_experts)[:, None] == slot_experts, axis=1)

    def take(w: jax.Array) -> jax.Array:
        fixed = jax.lax.stop_gradient(jnp.asarray(w))
        if w.dtype.itemsize == 1:  # Codes and one-byte scales have no gradient.
            return fixed[first]
        return fixed[first] + jax.ops.segment_sum(w - fixed, slot_experts, config.num_experts)

    return jax.tree.map(take, parameters.experts)


@functools.partial(jax.jit, static_argnums=0)
def _route(
    config: MoEConfig,
    parameters: Parameters,
    x: jax.Array,
    router_input: jax.Array,
    real: jax.Array,
    expert_ids: jax.Array | None,
    token_ids: jax.Array | None,
) -> tuple[jax.Array, Routing, Routing]:
    """Returns the tokens as float32 `[T, H]`, their routing, and the shared expert's routing."""
    real = real.reshape(-1, 1)
    tokens = jnp.where(real, x.reshape(-1, config.hidden_size), 0).astype(jnp.float32)
    seen = jnp.where(real, router_input.reshape(tokens.shape), 0).astype(jnp.float32)
    logits = matmul(seen, parameters.router.T)
    if parameters.router_bias is not None:
        logits += parameters.router_bias
    routing = protocol.call(
        config.routing,
        logits,
        bias=parameters.selection_bias,
        expert_ids=None if expert_ids is None else expert_ids.reshape(-1, expert_ids.shape[-1]),
        token_ids=None if token_ids is None else token_ids.reshape(-1),
        mask=real[:, 0],
        training=False,
        key=None,
    )
    ids = jnp.where(real & (routing.expert_ids < logits.shape[1]), routing.expert_ids, -1)
    if config.capacity_factor is not None:
        ids = _within_capacity(ids, config, config.capacity_factor)

    gate = jnp.ones(real.shape, jnp.float32)
    if parameters.shared_gate is not None:
        gate = jax.nn.sigmoid(matmul(tokens, parameters.shared_gate.T))
    routed = Routing(ids, routing.weights, weigh_inputs=routing.weigh_inputs)
    return tokens, routed, Routing(jnp.where(real, 0, -1), gate)


def _within_capacity(ids: jax.Array, config: MoEConfig, factor: float) -> jax.Array:
    """Returns `ids [T, k]` with -1 for each assignment that arrives at a full expert."""
    choices = config.num_experts + config.num_zero_experts
    capacities = [math.ceil(round(factor * n / choices, 9)) for n in range(ids.size + 1)]
    arrivals = jax.nn.one_hot(ids.reshape(-1), config.num_experts, dtype=jnp.int32)
    position = (jnp.cumsum(arrivals, axis=0) * arrivals).sum(axis=1).reshape(ids.shape)
    return jnp.where(position <= jnp.array(capacities)[(ids >= 0).sum()], ids, -1)
