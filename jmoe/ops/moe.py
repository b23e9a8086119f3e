"""The whole layer as a pure function: the router, then the routed, shared and zero experts.

A zero expert has no weights, and returns its input. Its id comes after those of the real experts.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jmoe.config import MoEConfig, num_choices
from jmoe.ops import higher_order, stacked, top_k
from jmoe.ops.fused_moe import check_tokens
from jmoe.ops.plan import Options
from jmoe.ops.sharded import apply_experts
from jmoe.parallel.slots import count_lost
from jmoe.routing import protocol
from jmoe.routing.capacity import over_capacity
from jmoe.routing.fixed import Hash
from jmoe.routing.protocol import Routing
from jmoe.routing.stats import MoEStats, RouterStats, summarize, without_details
from jmoe.routing.steps import bounded, in_range
from jmoe.routing.top_k import TopK
from jmoe.utils import meshes, remat
from jmoe.utils.checks import check_array, check_expert_ids, check_floats, check_integers
from jmoe.utils.debugging import as_one_operation
from jmoe.utils.tracing import standard_promotion
from jmoe.weights import ExpertWeights, WeightCodes


class Parameters(NamedTuple):
    """A layer's arrays. Those that its config lacks are `None`.

    Attributes:
      router: `[E, H]`, with a row for each zero expert too.
      router_bias: `[E]`, added to the logits.
      selection_bias: `[E]`, which changes the choice of experts but not their weights.
      experts: The routed experts.
      shared: The shared expert, which every token goes through.
      shared_gate: `[1, H]`, whose sigmoid weighs the shared expert's output.
      slot_experts: The expert in each slot of `experts`, under a placement.
      codes: The codes of `experts`, while `jmoe.keep_codes` keeps them.
    """

    router: jax.Array
    router_bias: jax.Array | None
    selection_bias: jax.Array | None
    experts: ExpertWeights
    shared: ExpertWeights | None
    shared_gate: jax.Array | None
    slot_experts: jax.Array | None = None
    codes: WeightCodes | None = None


class Batch(NamedTuple):
    """The arguments of `MoE.__call__`, and a random key if routing needs one."""

    x: jax.Array
    mask: jax.Array | None = None
    expert_ids: jax.Array | None = None
    token_ids: jax.Array | None = None
    key: jax.Array | None = None
    segment_ids: jax.Array | None = None
    router_input: jax.Array | None = None
    layer_index: jax.Array | None = None


class Routed(NamedTuple):
    """The results of `route`. The T tokens lie along one axis."""

    x: jax.Array  # [T, H], zero where a token is masked or not finite.
    routing: Routing  # [T, k], after the drops that a capacity asks for.
    usable: jax.Array  # [T, 1], whether a token is unmasked and finite.
    broken: jax.Array  # [T, 1], whether a token is unmasked and not finite. It gives NaN.
    stats: RouterStats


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
    if batch.segment_ids is not None:
        check_integers("segment_ids", batch.segment_ids, tokens)
    if batch.router_input is not None:
        check_floats("router_input", batch.router_input, batch.x.shape)


@as_one_operation(0, 1, 2, 5, holds_nan=False)
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 5))
@standard_promotion()
def run_layer(
    config: MoEConfig,
    options: Options,
    training: bool,
    parameters: Parameters,
    batch: Batch,
    router_stats: bool = False,
) -> tuple[jax.Array, MoEStats]:
    """Returns the output `[..., H]` and the routing's statistics, for a checked batch.

    If the batch has a `layer_index`, the `parameters` are those of a stack.
    """

    def run(parameters: Parameters, batch: Batch) -> tuple[jax.Array, MoEStats]:
        own, index = parameters, batch.layer_index
        if index is not None:
            index = jnp.clip(index.astype(jnp.int32), 0, len(parameters.router) - 1)
            own = stacked.take_layer(parameters, index)
        with jax.named_scope("route"):
            routed = route(config, training, own, batch, options)
        y = _apply_all_experts(config, options, routed, own, parameters, index)
        broken = routed.broken if index is None else routed.broken | (index != batch.layer_index)
        y = _rows_or(~broken, y, jnp.nan).astype(options.dtype).reshape(batch.x.shape)
        stats = routed.stats if router_stats else without_details(routed.stats)
        return remat.named(y, remat.OUTPUT), stats

    spec, kind = meshes.spec_of(batch.x), RouterStats if router_stats else MoEStats
    by_token = PartitionSpec(*spec[:-1])
    # A pytree of specs, in the shape of the statistics.
    specs: dict[str, Any] = {
        field.name: by_token if field.name in ("expert_ids", "logits") else PartitionSpec()
        for field in dataclasses.fields(kind)
    }
    return meshes.with_auto_axes(run, options.mesh, (spec, kind(**specs)))(parameters, batch)


def route(
    config: MoEConfig,
    training: bool,
    parameters: Parameters,
    batch: Batch,
    options: Options | None = None,
) -> Routed:
    """Computes the logits, and lets the routing method choose each token's experts.

    It routes the whole batch at once, so that the result does not depend on how it is sharded. With
    `options`, the backend's kernel may stand in for the method.
    """
    token_shape = batch.x.shape[:-1]
    x = batch.x.reshape(-1, config.hidden_size)
    real = jnp.ones((len(x), 1), bool) if batch.mask is None else batch.mask.reshape(-1, 1) != 0
    usable = real & jnp.isfinite(x).all(axis=1, keepdims=True)
    if batch.router_input is None:
        x = seen = _rows_or(usable, x, 0)
    else:
        seen = batch.router_input.reshape(x.shape)
        usable &= jnp.isfinite(seen).all(axis=1, keepdims=True)
        x, seen = _rows_or(usable, x, 0), _rows_or(usable, seen, 0)

    jitter_key, method_key = (None, None) if batch.key is None else jax.random.split(batch.key)
    logits = _logits(config, parameters, seen, jitter_key)
    logits, routing, usable = _choose(
        config, options, training, parameters, batch._replace(key=method_key), logits, usable
    )
    ids = routing.expert_ids
    dropped = jnp.zeros(ids.shape, bool)
    if config.capacity_factor is not None:
        dropped = over_capacity(ids, config.capacity_factor, num_choices(config))
        dropped &= ids < config.num_experts
    stats = jax.checkpoint(summarize, prevent_cse=False)(
        logits,
        routing,
        usable.reshape(token_shape),
        dropped.sum(dtype=jnp.int32),
        batch.segment_ids,
    )
    routing = dataclasses.replace(routing, expert_ids=jnp.where(dropped, -1, ids))
    if parameters.slot_experts is not None:
        lost = count_lost(routing.expert_ids, parameters.slot_experts, config.num_experts)
        stats = dataclasses.replace(stats, lost=lost)
    return Routed(x, routing, usable, real & ~usable, stats)


def _logits(
    config: MoEConfig, parameters: Parameters, x: jax.Array, jitter_key: jax.Array | None
) -> jax.Array:
    if jitter_key is not None and (jitter := config.input_jitter):
        x = x * jax.random.uniform(jitter_key, x.shape, jnp.float32, 1 - jitter, 1 + jitter)
    logits = _project(x, parameters.router)
    if parameters.router_bias is not None:
        logits += parameters.router_bias.astype(jnp.float32)
    # From kept logits any method makes the same choice again, even one that names nothing itself.
    return remat.named(logits, remat.ROUTING)


def _choose(
    config: MoEConfig,
    options: Options | None,
    training: bool,
    parameters: Parameters,
    batch: Batch,
    logits: jax.Array,
    usable: jax.Array,
) -> tuple[jax.Array, Routing, jax.Array]:
    """Returns finite logits, their routing, and `usable` less the tokens with a NaN logit."""
    method, bias, recorded = config.routing, parameters.selection_bias, batch.expert_ids
    kernel = (
        options
        and recorded is None
        and not options.higher_order
        and top_k.find_kernel(method, options, parameters.experts, logits)
    )
    if kernel and isinstance(method, TopK):
        ids, weights = top_k.choose(kernel, method, logits, bias)
        ids = jnp.where(usable, ids, -1)
        usable = ids[:, :1] >= 0
        logits = _rows_or(usable, bounded(logits), 0)
        return logits, top_k.with_gradient(method, logits, ids, weights), usable

    usable &= ~jnp.isnan(logits).any(axis=1, keepdims=True)
    if bias is not None:
        usable &= ~jnp.isnan(bias).any()
    logits = _rows_or(usable, bounded(logits), 0)
    routing = protocol.call(
        method,
        logits,
        bias=bias,
        expert_ids=None if recorded is None else recorded.reshape(len(logits), recorded.shape[-1]),
        token_ids=None if batch.token_ids is None else batch.token_ids.reshape(-1),
        mask=usable[:, 0],
        training=training,
        key=batch.key,
    )
    ids = jnp.where(usable, in_range(routing.expert_ids, num_choices(config)), -1)
    return logits, dataclasses.replace(routing, expert_ids=ids), usable


def route_to_shared(parameters: Parameters, x: jax.Array, usable: jax.Array) -> Routing:
    """Returns the routing `[T, 1]` that sends each usable token to the shared expert."""
    weights = jnp.ones(usable.shape, jnp.float32)
    if parameters.shared_gate is not None:
        weights = jax.nn.sigmoid(_project(x, parameters.shared_gate))
    return Routing(jnp.where(usable, 0, -1), weights)


@as_one_operation(2)
@functools.partial(jax.checkpoint, static_argnums=2, prevent_cse=False)
def _rows_or(chosen: jax.Array, x: jax.Array, others: float) -> jax.Array:
    """Returns the rows of `x` where `chosen [T, 1]` is true, and `others` in the rest.

    Without the checkpoint, the backward pass would keep a mask and zeros of the size of `x`.
    """
    return jnp.where(chosen, x, others)


def _project(x: jax.Array, w: jax.Array) -> jax.Array:
    """Returns `x @ w.T` in float32, without a float32 copy of `x` for the backward pass to keep."""
    return lax.dot_general(
        x,
        w,
        (((1,), (1,)), ((), ())),
        precision=lax.Precision.HIGHEST,
        preferred_element_type=jnp.float32,
    )


def _apply_all_experts(
    config: MoEConfig,
    options: Options,
    routed: Routed,
    parameters: Parameters,
    stack: Parameters,
    index: jax.Array | None,
) -> jax.Array:
    """Returns the float32 sum `[T, H]` of the routed, the shared and the zero experts.

    With an `index`, the `parameters` are a slice of `stack`.
    """
    x, routing, usable, *_ = routed
    shared_routing = None if parameters.shared is None else route_to_shared(parameters, x, usable)
    ids = in_range(routing.expert_ids, config.num_experts)
    weights, shared, slot_experts = parameters.experts, parameters.shared, parameters.slot_experts
    if index is not None and stacked.can_read_in_place(options, weights, shared):
        weights, ids, slot_experts = stacked.joined_experts(
            options, stack.experts, index, ids, slot_experts
        )
        options = dataclasses.replace(options, num_layers=len(stack.router))
        if shared_routing and stack.shared:
            shared = stacked.joined_weights(stack.shared, index)
            shared_routing = Routing(jnp.where(usable, index, -1), shared_routing.weights)
    real = dataclasses.replace(routing, expert_ids=ids)
    if options.higher_order:
        y = higher_order.apply_experts(options, x, real, weights)
        if shared_routing and shared:
            y += higher_order.apply_experts(options, x, shared_routing, shared)
    else:
        others = shared_routing, shared, slot_experts, parameters.codes
        y = apply_experts(options, x, real, weights, *others)
    if config.num_zero_experts:
        to_zero = jnp.where(routing.expert_ids >= config.num_experts, routing.weights, 0)
        y += to_zero.sum(axis=1, keepdims=True, dtype=jnp.float32) * x
    return y
