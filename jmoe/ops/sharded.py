"""The routed experts and the shared one, on one device or under `shard_map`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jmoe.activations import as_function
from jmoe.backends.grouped.mlp import Mlp
from jmoe.ops.chunking import in_chunks, padded
from jmoe.ops.dispatch import Exchange, Held, Tokens, run_experts
from jmoe.ops.plan import Options, Plan, make_plan, plan_shared
from jmoe.parallel import slots
from jmoe.parallel.expert_parallel import (
    ExpertParallel,
    all_axes,
    size_of,
    summed_axes,
    token_axes,
)
from jmoe.quant.array import QuantizedArray
from jmoe.quant.formats import FP8_TILE
from jmoe.routing.protocol import Routing
from jmoe.routing.steps import in_range
from jmoe.sharding.replicas import tie_replicas
from jmoe.sharding.specs import weight_specs
from jmoe.utils import meshes
from jmoe.weights import ExpertWeights, matrices


class Work(NamedTuple):
    """A set of experts, and which of them each token goes to."""

    routing: Routing
    weights: ExpertWeights


class _Rows(NamedTuple):
    """Everything that has a row for each token. Ids are plus one, so that padding is zeros."""

    x: jax.Array
    routed: tuple[jax.Array, jax.Array]
    shared: tuple[jax.Array, jax.Array] | None


class _Experts(NamedTuple):
    routed: ExpertWeights
    shared: ExpertWeights | None
    slot_experts: jax.Array | None


class _Call(NamedTuple):
    parallel: ExpertParallel | None
    routed: Exchange
    shared: Exchange | None


def plan_routed(
    options: Options, weights: ExpertWeights, num_tokens: int, k: int, *, has_shared: bool
) -> Plan:
    """The plan that `apply_experts` follows."""
    return make_plan(
        options,
        matrices(weights).values(),
        num_tokens,
        k,
        has_shared=has_shared,
        is_calibrated=weights.hidden_scale is not None,
    )


def apply_experts(
    options: Options,
    x: jax.Array,
    routed: Work,
    shared: Work | None = None,
    slot_experts: jax.Array | None = None,
) -> jax.Array:
    """The float32 output for checked arguments and `x [T, H]`, under Auto axes.

    Args:
      options: The caller's choices.
      x: The tokens.
      routed: The experts that `options.parallel` shards.
      shared: One that every device holds.
      slot_experts: The expert in each row of the routed weights, if that is not the row's index.
    """
    if routed.routing.expert_ids.shape[1] == 0:
        routed = routed._replace(routing=Routing(jnp.full((len(x), 1), -1), jnp.zeros((len(x), 1))))
    call, parallel = _plan_call(options, routed, shared), options.parallel
    if len(x) == 0:
        return jnp.zeros(x.shape, jnp.float32)

    def as_rows(routing: Routing, count: int) -> tuple[jax.Array, jax.Array]:
        return in_range(routing.expert_ids, count) + 1, routing.weights.astype(jnp.float32)

    rows = _Rows(
        x.astype(options.dtype),
        as_rows(routed.routing, options.num_slots(routed.weights.up)),
        shared and as_rows(shared.routing, 1),
    )
    weights = routed.weights
    if parallel and slot_experts is not None:
        weights = tie_replicas(parallel, options.mesh, weights, slot_experts)
    experts = _Experts(weights, shared and shared.weights, slot_experts)
    if parallel is None:
        return _on_device(call, *meshes.varying_alike((rows, experts)))
    if options.mesh.manual_axes:
        return lax.psum(_on_device(call, rows, experts), summed_axes(parallel))
    return _on_mesh(parallel, call, padded(rows, options.token_shards), experts)[: len(x)]


def _plan_call(options: Options, routed: Work, shared: Work | None) -> _Call:
    def exchange(plan: Plan, routing: Routing) -> Exchange:
        assert options.activation is not None
        mlp = Mlp(plan.products, as_function(options.activation), routing.weigh_inputs)
        is_fp8 = options.parallel is not None and options.parallel.fp8_combine
        return Exchange(mlp, plan.schedule, FP8_TILE if is_fp8 else None)

    num_tokens, k = routed.routing.expert_ids.shape
    plan = plan_routed(options, routed.weights, num_tokens, k, has_shared=shared is not None)
    call = _Call(options.parallel, exchange(plan, routed.routing), None)
    if shared is None:
        return call
    plan = plan_shared(options, matrices(shared.weights).values(), plan.schedule.chunk_tokens)
    return call._replace(shared=exchange(plan, shared.routing))


def _on_mesh(parallel: ExpertParallel, call: _Call, rows: _Rows, experts: _Experts) -> jax.Array:
    # Float matrices are gathered inside, so that their gradients leave by a reduce-scatter.
    stored = weight_specs(parallel, experts.routed)
    gathered = [
        name
        for name, w in matrices(experts.routed).items()
        if parallel.fsdp and not isinstance(w, QuantizedArray)
    ]
    specs = dataclasses.replace(
        weight_specs(dataclasses.replace(parallel, fsdp=False), experts.routed),
        **{name: getattr(stored, name) for name in gathered},
    )

    def run(rows: _Rows, experts: _Experts) -> jax.Array:
        whole: dict[str, Any] = {
            name: lax.all_gather(
                getattr(experts.routed, name),
                parallel.data_axes,
                axis=1 if name == "down" else 2,
                tiled=True,
            )
            for name in gathered
        }
        experts = experts._replace(routed=dataclasses.replace(experts.routed, **whole))
        return _on_device(call, rows, experts)[None]

    by_token, everywhere = token_axes(parallel), PartitionSpec()
    parts = jax.shard_map(
        run,
        mesh=meshes.auto_mesh(parallel.mesh),
        in_specs=(PartitionSpec(by_token), _Experts(specs, everywhere, everywhere)),  # type: ignore[arg-type]
        out_specs=PartitionSpec(summed_axes(parallel), by_token),
        # Kernels carry no varying-axis types. shard_map's own transpose sums the gradients of
        # replicated weights, so the VJP inside must not.
        check_vma=False,
    )(rows, experts)
    # Summed out here, where the transpose is a broadcast. That of a psum would be another psum.
    return parts.sum(axis=0)


def _on_device(call: _Call, rows: _Rows, experts: _Experts) -> jax.Array:
    """This device's part of its tokens' output."""
    held = Held(experts.routed)
    if (parallel := call.parallel) is not None:
        rows, held = _own_work(parallel, rows, experts)
        everything = rows, held, experts
        rows, held, experts = meshes.varying_alike(everything, *all_axes(parallel))

    def run(rows: _Rows, held: Held, shared_weights: ExpertWeights | None) -> jax.Array:
        def tokens(ids: jax.Array, weights: jax.Array) -> Tokens:
            return Tokens(rows.x, ids - 1, weights)

        shared = None
        if call.shared and rows.shared and shared_weights:
            with jax.named_scope("shared_expert"):
                shared, _ = run_experts(call.shared, tokens(*rows.shared), Held(shared_weights))
        beside = shared if call.routed.schedule.overlap.shared_expert.on else None
        with jax.named_scope("experts"):
            y, beside = run_experts(call.routed, tokens(*rows.routed), held, beside)
        y = y.astype(jnp.float32)
        return y if shared is None else y + (shared if beside is None else beside)

    schedule = call.routed.schedule
    return in_chunks(run, rows, (held, experts.shared), schedule.num_chunks, schedule.chunk_tokens)


def _own_work(parallel: ExpertParallel, rows: _Rows, experts: _Experts) -> tuple[_Rows, Held]:
    """Turns ids into slots, and leaves out what another device with the same tokens computes."""
    axis, weights, owners = parallel.expert_axis, experts.routed, None
    ids, count = rows.routed[0] - 1, weights.up.shape[0]
    if experts.slot_experts is not None:
        ids = slots.place(ids, experts.slot_experts, _index(token_axes(parallel)))
        owners = slots.own_part(experts.slot_experts, axis)
        if weights.input_scale is not None:  # The largest is used, so a dead rank's must not count.
            scale = jnp.where(owners >= 0, weights.input_scale, 0)
            weights = dataclasses.replace(weights, input_scale=scale)
    if parallel.dispatch == "split_active":
        ids = slots.own_share_of_active(ids, count, axis)
    elif parallel.dispatch == "replicated":
        ids = in_range(ids - lax.axis_index(axis) * count, count)
    rows = rows._replace(routed=(ids + 1, rows.routed[1]))

    if parallel.tensor_axis is not None and weights.down_bias is not None:
        bias = jnp.where(lax.axis_index(parallel.tensor_axis) == 0, weights.down_bias, 0)
        weights = dataclasses.replace(weights, down_bias=bias)
    if rows.shared is not None and summed_axes(parallel):
        is_own = _own_tokens(parallel, len(ids), experts.slot_experts)[:, None]
        rows = rows._replace(shared=(jnp.where(is_own, rows.shared[0], 0), rows.shared[1]))
    return rows, Held(weights, owners)


def _own_tokens(parallel: ExpertParallel, count: int, table: jax.Array | None) -> jax.Array:
    """Deals tokens out among the live devices that hold the same ones."""
    axes = summed_axes(parallel)
    is_live = jnp.ones(size := size_of(parallel, *axes), bool)
    if table is not None and axes[0] == parallel.expert_axis:
        by_rank = table.reshape(size_of(parallel, axes[0]), -1)[:, 0] >= 0
        is_live = jnp.repeat(by_rank, size // len(by_rank))
    turn = jnp.where(is_live, jnp.cumsum(is_live) - 1, -1)[_index(axes)]
    return jnp.arange(count) % is_live.sum() == turn


def _index(axes: tuple[str, ...]) -> jax.Array | int:
    return lax.axis_index(axes) if axes else 0
