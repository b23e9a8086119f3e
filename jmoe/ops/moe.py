"""The whole layer as a pure function: it routes the tokens, and hands them to `block.py`."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jmoe.config import MoEConfig, num_choices, router_shape
from jmoe.ops import router, stacked, top_k
from jmoe.ops.block import apply_block
from jmoe.ops.fused_moe import check_tokens
from jmoe.ops.parameters import Parameters
from jmoe.ops.plan import Options
from jmoe.parallel.slots import count_lost
from jmoe.routing import protocol
from jmoe.routing.capacity import over_capacity, over_sequence_capacity
from jmoe.routing.fixed import Hash
from jmoe.routing.protocol import Routing
from jmoe.routing.stats import MoEStats, RouterStats, summarize, without_details
from jmoe.routing.steps import bounded, in_range
from jmoe.routing.top_k import TopK
from jmoe.utils import meshes, remat
from jmoe.utils.checks import check_array, check_expert_ids, check_floats, check_integers
from jmoe.utils.debugging import as_one_operation
from jmoe.utils.tracing import standard_promotion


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
    shared_routing: Routing | None  # [T, S], to each of the shared experts.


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
        check_floats("router_input", batch.router_input, (*tokens, router_shape(config)[1]))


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
        routings = routed.routing, routed.shared_routing
        y = apply_block(config, options, routed.x, *routings, own, parameters, index)
        if own.extras:  # Padding gets no bias, and its cotangent must reach no projection or norm.
            y = _rows_or(routed.usable, y, 0)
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
        x = _rows_or(usable, x, 0)
        seen = router.state_of(parameters, x, None) if config.router_mlp_size else x
    else:
        seen = batch.router_input.reshape(len(x), batch.router_input.shape[-1])
        usable &= jnp.isfinite(seen).all(axis=1, keepdims=True)
        x, seen = _rows_or(usable, x, 0), _rows_or(usable, seen, 0)

    jitter_key, method_key = (None, None) if batch.key is None else jax.random.split(batch.key)
    all_logits = router.logits_of(config, parameters, seen, jitter_key)
    logits = all_logits[:, : num_choices(config)]
    logits, routing, usable = _choose(
        config, options, training, parameters, batch._replace(key=method_key), logits, usable
    )
    ids = routing.expert_ids
    dropped = _over_capacities(config, batch, ids)
    stats = jax.checkpoint(summarize, prevent_cse=False)(
        logits,
        routing,
        usable.reshape(token_shape),
        dropped.sum(dtype=jnp.int32),
        batch.segment_ids,
    )
    routing, shared_routing = router.weigh(config, parameters, x, all_logits, routing, usable)
    routing = dataclasses.replace(routing, expert_ids=jnp.where(dropped, -1, ids))
    if parameters.slot_experts is not None:
        lost = count_lost(routing.expert_ids, parameters.slot_experts, config.num_experts)
        stats = dataclasses.replace(stats, lost=lost)
    return Routed(x, routing, usable, real & ~usable, stats, shared_routing)


def _over_capacities(config: MoEConfig, batch: Batch, ids: jax.Array) -> jax.Array:
    """Returns which of the assignments `ids [T, k]` are dropped. Zero experts take any number."""
    dropped = jnp.zeros(ids.shape, bool)
    if config.sequence_capacity is not None and ids.size:
        by_row = ids.reshape(-1, (1, *batch.x.shape)[-2], ids.shape[1])
        dropped = over_sequence_capacity(by_row, batch.segment_ids, config.sequence_capacity)
        dropped = dropped.reshape(ids.shape) & (ids < config.num_experts)
    if config.capacity_factor is not None:
        kept = ids if config.sequence_capacity is None else jnp.where(dropped, -1, ids)
        over = over_capacity(kept, config.capacity_factor, num_choices(config))
        dropped |= over & (ids < config.num_experts)
    return dropped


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


@as_one_operation(2)
@functools.partial(jax.checkpoint, static_argnums=2, prevent_cse=False)
def _rows_or(chosen: jax.Array, x: jax.Array, others: float) -> jax.Array:
    """Returns the rows of `x` where `chosen [T, 1]` is true, and `others` in the rest.

    Without the checkpoint, the backward pass would keep a mask and zeros of the size of `x`.
    """
    return jnp.where(chosen, x, others)
