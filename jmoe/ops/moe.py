"""The whole block as a pure function: router, routed experts, zero experts and shared expert."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jmoe.config import MoEConfig, num_choices
from jmoe.ops.fused_moe import check_tokens
from jmoe.ops.plan import Options
from jmoe.ops.sharded import Work, apply_experts
from jmoe.parallel.slots import count_lost
from jmoe.routing import protocol
from jmoe.routing.capacity import over_capacity
from jmoe.routing.fixed import Hash
from jmoe.routing.protocol import Routing
from jmoe.routing.stats import MoEStats, summarize
from jmoe.routing.steps import bounded, in_range
from jmoe.utils import meshes
from jmoe.utils.checks import check_array, check_expert_ids, check_integers
from jmoe.utils.tracing import standard_promotion
from jmoe.weights import ExpertWeights


class Parameters(NamedTuple):
    """A layer's arrays. Those that its config lacks are `None`."""

    router: jax.Array
    router_bias: jax.Array | None
    selection_bias: jax.Array | None
    experts: ExpertWeights
    shared: ExpertWeights | None
    shared_gate: jax.Array | None
    slot_experts: jax.Array | None = None  # The expert in each row of `experts`, if it is placed.


class Batch(NamedTuple):
    """The arguments of a layer's call. `key` is `None` unless the call is random."""

    x: jax.Array
    mask: jax.Array | None = None
    expert_ids: jax.Array | None = None
    token_ids: jax.Array | None = None
    key: jax.Array | None = None


class Routed(NamedTuple):
    """A batch after routing, with its T tokens along one axis."""

    x: jax.Array  # [T, H], zero where a token is masked or not finite.
    routing: Routing  # After drops.
    usable: jax.Array  # [T, 1]: real and finite.
    broken: jax.Array  # [T, 1]: real and not finite.
    stats: MoEStats


def check_batch(config: MoEConfig, batch: Batch) -> None:
    """Requires arguments that fit the layer and each other."""
    check_tokens(batch.x, config.hidden_size)
    tokens = batch.x.shape[:-1]
    if batch.mask is not None:
        check_array("mask", batch.mask, tokens)
        if jnp.issubdtype(batch.mask.dtype, jnp.floating):
            raise TypeError(
                f"mask has dtype {batch.mask.dtype}; pass bools or integers, true for real tokens"
            )
    if batch.expert_ids is not None:
        check_integers("expert_ids", batch.expert_ids, (*tokens, "k"))
        check_expert_ids("expert_ids", batch.expert_ids, num_choices(config))
    if batch.token_ids is not None:
        check_integers("token_ids", batch.token_ids, tokens)
        if isinstance(config.routing, Hash):
            config.routing._check_token_ids(batch.token_ids, batch.mask)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@standard_promotion()
def run_layer(
    config: MoEConfig, options: Options, training: bool, parameters: Parameters, batch: Batch
) -> tuple[jax.Array, MoEStats]:
    """The output and the statistics for a checked batch."""

    def run(parameters: Parameters, batch: Batch) -> tuple[jax.Array, MoEStats]:
        with jax.named_scope("route"):
            routed = route(config, training, parameters, batch)
        return _mix(config, options, parameters, routed).reshape(batch.x.shape), routed.stats

    spec = meshes.spec_of(batch.x)
    replicated = {field.name: PartitionSpec() for field in dataclasses.fields(MoEStats)}
    stats_specs = MoEStats(**replicated | {"expert_ids": PartitionSpec(*spec[:-1])})  # type: ignore[arg-type]
    return meshes.with_auto_axes(run, options.mesh, (spec, stats_specs))(parameters, batch)


def route(config: MoEConfig, training: bool, parameters: Parameters, batch: Batch) -> Routed:
    """Routes the whole batch at once, so that the result does not depend on how it is sharded."""
    token_shape = batch.x.shape[:-1]
    x = batch.x.reshape(-1, config.hidden_size)
    real = jnp.ones((len(x), 1), bool) if batch.mask is None else batch.mask.reshape(-1, 1) != 0
    usable = real & jnp.isfinite(x).all(axis=1, keepdims=True)
    x = _rows_or(usable, x, 0)

    jitter_key, method_key = (None, None) if batch.key is None else jax.random.split(batch.key)
    seen = x
    if jitter_key is not None and (jitter := config.input_jitter):
        seen = x * jax.random.uniform(jitter_key, x.shape, jnp.float32, 1 - jitter, 1 + jitter)
    logits = _project(seen, parameters.router)
    if parameters.router_bias is not None:
        logits += parameters.router_bias.astype(jnp.float32)
    usable &= ~jnp.isnan(logits).any(axis=1, keepdims=True)
    if parameters.selection_bias is not None:
        usable &= ~jnp.isnan(parameters.selection_bias).any()
    logits = _rows_or(usable, bounded(logits), 0)

    recorded = batch.expert_ids
    routing = protocol.call(
        config.routing,
        logits,
        bias=parameters.selection_bias,
        expert_ids=None if recorded is None else recorded.reshape(len(x), recorded.shape[-1]),
        token_ids=None if batch.token_ids is None else batch.token_ids.reshape(-1),
        mask=usable[:, 0],
        training=training,
        key=method_key,
    )
    ids = jnp.where(usable, in_range(routing.expert_ids, num_choices(config)), -1)
    dropped = jnp.zeros(ids.shape, bool)
    if config.capacity_factor is not None:
        dropped = over_capacity(ids, config.capacity_factor, num_choices(config))
        dropped &= ids < config.num_experts
    stats = jax.checkpoint(summarize, prevent_cse=False)(
        logits,
        dataclasses.replace(routing, expert_ids=ids),
        usable.reshape(token_shape),
        dropped.sum(dtype=jnp.int32),
    )
    routing = dataclasses.replace(routing, expert_ids=jnp.where(dropped, -1, ids))
    if parameters.slot_experts is not None:
        lost = count_lost(routing.expert_ids, parameters.slot_experts, config.num_experts)
        stats = dataclasses.replace(stats, lost=lost)
    return Routed(x, routing, usable, real & ~usable, stats)


def shared_routing(parameters: Parameters, routed: Routed) -> Routing:
    """Sends every usable token to the one shared expert, weighted by its gate."""
    weights = jnp.ones(routed.usable.shape, jnp.float32)
    if parameters.shared_gate is not None:
        weights = jax.nn.sigmoid(_project(routed.x, parameters.shared_gate))
    return Routing(jnp.where(routed.usable, 0, -1), weights)


@functools.partial(jax.checkpoint, static_argnums=2, prevent_cse=False)
def _rows_or(chosen: jax.Array, x: jax.Array, others: float) -> jax.Array:
    """A plain `where` would keep a mask and zeros of the size of `x` for the backward pass."""
    return jnp.where(chosen, x, others)


def _project(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x @ w.T` in float32, without a float32 copy of `x` for the backward pass to keep."""
    return lax.dot_general(
        x,
        w,
        (((1,), (1,)), ((), ())),
        precision=lax.Precision.HIGHEST,
        preferred_element_type=jnp.float32,
    )


def _mix(config: MoEConfig, options: Options, parameters: Parameters, routed: Routed) -> jax.Array:
    x, routing, shared = routed.x, routed.routing, None
    if parameters.shared is not None:
        shared = Work(shared_routing(parameters, routed), parameters.shared)
    ids = in_range(routing.expert_ids, config.num_experts)
    work = Work(dataclasses.replace(routing, expert_ids=ids), parameters.experts)
    y = apply_experts(options, x, work, shared, parameters.slot_experts)
    if config.num_zero_experts:
        weights = jnp.where(routing.expert_ids >= config.num_experts, routing.weights, 0)
        y += weights.sum(axis=1, keepdims=True, dtype=jnp.float32) * x
    return _rows_or(~routed.broken, y, jnp.nan).astype(options.dtype)
