"""Turns the caller's options and the shapes of a call into its static choices, a `Plan`."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from jmoe.activations import GLU, Activation, as_function
from jmoe.backends.base import AmaxAxes, Backend, ExpertsSpec, Feature
from jmoe.backends.registry import Candidates, create_candidates, select
from jmoe.parallel import expert_parallel
from jmoe.parallel.expert_parallel import ExpertParallel, size_of
from jmoe.parallel.protocol import Axes, Dispatcher
from jmoe.parallel.schedule import DispatchSchedule, make_schedule
from jmoe.quant.formats import FP8_TILE, Format, is_per_tensor
from jmoe.quant.operands import MaybeQuantized, format_of
from jmoe.quant.recipes import Recipe
from jmoe.routing.protocol import Routing
from jmoe.sharding.specs import check_blocks, check_sizes
from jmoe.utils import debugging, meshes
from jmoe.weights import (
    BIASES,
    STATIC_SCALES,
    AdaptedWeights,
    ExpertWeights,
    float_fields,
    matrices,
)


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `fused_moe`, checked and with their defaults filled in.

    Attributes:
      activation: The experts' activation. It is `None` only in `grouped_matmul`.
      mesh: The mesh that the call runs on, which may be empty.
      checks_nans: Whether `jax.debug_nans` is on. `jit` does not trace again when that changes.
      higher_order: Whether `higher_order.py` runs the experts, in place of a backend.
      num_layers: The number of layers whose experts the weights hold, as `stacked.py` joins them.
      shared_activation, shared_recipe: The shared expert's, where they are not the routed ones'.
    """

    activation: Activation | None
    recipe: Recipe
    backend: str
    parallel: ExpertParallel | None
    dtype: np.dtype
    mesh: AbstractMesh
    checks_nans: bool = dataclasses.field(default_factory=debugging.checks_nans)
    higher_order: bool = False
    num_layers: int = 1
    shared_activation: Activation | None = None
    shared_recipe: Recipe | None = None

    def for_shared(self) -> "Options":
        """Returns the options with the shared expert's activation and recipe."""
        activation = self.activation if self.shared_activation is None else self.shared_activation
        recipe = self.shared_recipe or self.recipe
        return dataclasses.replace(self, activation=activation, recipe=recipe)

    def num_shards(self, *axes: Axes | None) -> int:
        """Returns the number of shards along the mesh `axes`.

        Inside the caller's own `shard_map` it is 1, because the arguments are already sharded.
        """
        if self.parallel is None or self.mesh.manual_axes:
            return 1
        return size_of(self.parallel, *axes)

    @property
    def token_shards(self) -> int:
        """The number of shards that the call cuts its tokens into."""
        return self.num_shards(*expert_parallel.token_axes(self.parallel)) if self.parallel else 1

    def num_slots(self, w: MaybeQuantized) -> int:
        """Returns the number of experts on all ranks together, given one of their matrices."""
        if self.parallel is None or not self.mesh.manual_axes:
            return w.shape[0]
        return w.shape[0] * expert_parallel.num_ranks(self.parallel)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one set of experts, the routed ones or the shared one, runs on each device.

    Attributes:
      schedule: How the tokens reach their experts.
      candidates: The backends to choose from.
      spec: What the backend is told about a call that is not differentiated.
      float_fields: The fields of `ExpertWeights` that can have a gradient.
      combine_format: The format in which the outputs are sent back, or `None` for floats.
      checks_nans: As in `Options`.
    """

    schedule: DispatchSchedule
    candidates: Candidates
    spec: ExpertsSpec
    float_fields: frozenset[str]
    combine_format: Format | None = None
    checks_nans: bool = False

    def specs(self, *, training: bool) -> list[ExpertsSpec]:
        """Returns the spec of the first dispatch round and, if there can be more, of those."""
        spec = self.spec
        if training:
            spec = dataclasses.replace(spec, training=True, trainable=self.float_fields)
        if self.schedule.overflow is None:
            return [spec]
        return [spec, spec_of_round(spec, self.schedule.overflow)]

    def select(self, *, training: bool) -> tuple[Backend, ExpertsSpec]:
        """Chooses the backend for serving or for training, and returns it with the first spec."""
        specs = self.specs(training=training)
        return select(self.candidates, *specs), specs[0]


def spec_of_round(spec: ExpertsSpec, dispatcher: Dispatcher) -> ExpertsSpec:
    """Returns `spec` for the tokens that one round of `dispatcher` brings to a rank."""
    num_tokens = dispatcher.traffic.num_ranks * dispatcher.traffic.num_tokens
    return dataclasses.replace(spec, num_tokens=num_tokens, max_rows=dispatcher.pair_limit)


def check_parallel(parallel: ExpertParallel | None) -> None:
    """Requires `None` or an `ExpertParallel`."""
    if not isinstance(parallel, ExpertParallel | None):
        raise TypeError(
            f"parallel must be a jmoe.parallel.ExpertParallel(mesh), not {type(parallel).__name__}"
        )


def check_sharding(options: Options, weights: ExpertWeights) -> None:
    """Requires routed experts that can be sharded as the options ask."""
    if (parallel := options.parallel) is None:
        return
    num_slots, (_, intermediate_size, hidden_size) = options.num_slots(weights.up), weights.up.shape
    if parallel.num_slots not in (None, num_slots):
        raise ValueError(
            f"parallel has num_slots={parallel.num_slots}, but the weights hold {num_slots} "
            "experts; pass one expert for each slot, or leave num_slots out"
        )
    expert_parallel.initial_slots(parallel, num_slots)
    if not options.mesh.manual_axes:
        check_sizes(parallel, intermediate_size, hidden_size)
    shard_size = intermediate_size // options.num_shards(parallel.tensor_axis)
    check_blocks(parallel, weights, options.recipe, shard_size)


def plan_routed(
    options: Options, routing: Routing, weights: ExpertWeights, *, has_shared: bool = False
) -> Plan:
    """Plans a call of the routed experts. It reads only the arrays' shapes and formats.

    Args:
      options: The caller's choices.
      routing: `[T, k]`, for all tokens of the call.
      weights: The experts, as the call received them.
      has_shared: Whether a shared expert can run while the tokens are dispatched.
    """
    parallel, format = options.parallel, options.recipe.activations
    (num_tokens, k), num_slots = routing.expert_ids.shape, options.num_slots(weights.up)
    num_ranks = expert_parallel.num_ranks(parallel) if parallel else 1
    schedule = make_schedule(
        parallel,
        num_tokens=-(-num_tokens // options.token_shards),
        k=k,
        experts_per_rank=num_slots // num_ranks,
        platform=meshes.target_device(options.mesh).platform,
        has_shared=has_shared,
        needs_all_rows=bool(format and is_per_tensor(format)) and weights.hidden_scale is None,
    )
    (num_experts, intermediate_size, hidden_size), axes = weights.up.shape, AmaxAxes()
    if parallel:
        slot_axis, all_axes = (
            expert_parallel.slot_axis(parallel),
            expert_parallel.all_axes(parallel),
        )
        num_experts //= options.num_shards(slot_axis)
        intermediate_size //= options.num_shards(parallel.tensor_axis)
        axes = AmaxAxes(all_axes, parallel.data_axes if slot_axis else all_axes, num_slots)
    shape = num_experts, intermediate_size, hidden_size
    spec = _make_spec(options, matrices(weights).values(), shape, schedule.chunk_tokens, k, axes)
    if schedule.dispatcher is not None:
        spec = spec_of_round(spec, schedule.dispatcher)
    rows = _mean_rows(spec.num_tokens * k, num_slots // options.num_layers)
    spec = dataclasses.replace(spec, rows_per_expert=rows)
    return _plan_experts(options, schedule, spec, routing, weights)


def plan_for_tokens(
    options: Options, weights: ExpertWeights, num_tokens: int, k: int, weigh_inputs: bool = False
) -> Plan:
    """Plans the routed experts for tokens that have not been routed yet."""
    shape: Any = jax.ShapeDtypeStruct((num_tokens, k), np.int32)
    return plan_routed(options, Routing(shape, shape, weigh_inputs=weigh_inputs), weights)


def plan_shared(
    options: Options, routing: Routing, weights: ExpertWeights, num_tokens: int
) -> Plan:
    """Plans the shared expert, which every device holds, for the `num_tokens` of one chunk."""
    all_axes = expert_parallel.all_axes(options.parallel) if options.parallel else ()
    axes, options = AmaxAxes(all_axes, replicas=all_axes), options.for_shared()
    k = routing.expert_ids.shape[1]
    spec = _make_spec(options, matrices(weights).values(), weights.up.shape, num_tokens, k, axes)
    schedule = make_schedule(None, num_tokens=num_tokens)
    return _plan_experts(options, schedule, spec, routing, weights)


def plan_matmul(options: Options, w: MaybeQuantized, num_rows: int) -> Plan:
    """Plans `grouped_matmul` of `num_rows` rows with the matrices `w [E, N, K]`."""
    schedule = make_schedule(None, num_tokens=num_rows)
    spec = _make_spec(options, [w], w.shape, schedule.chunk_tokens, 1, AmaxAxes())
    fields = frozenset() if format_of(w) else frozenset({"up"})
    return _checked(Plan(schedule, create_candidates(options.backend, spec.device), spec, fields))


def _make_spec(
    options: Options,
    stored: Collection[MaybeQuantized],
    shape: tuple[int, ...],
    num_tokens: int,
    k: int,
    axes: AmaxAxes,
) -> ExpertsSpec:
    """Describes a plain MLP with the matrices `stored`, whose up is `shape` on each device."""
    num_experts, intermediate_size, hidden_size = shape
    has_own_shard_map = options.parallel is not None and not options.mesh.manual_axes
    activation = options.activation
    if isinstance(activation, str) and isinstance(function := as_function(activation), GLU):
        activation = function
    return ExpertsSpec(
        device=meshes.target_device(options.mesh),
        partitioned=not has_own_shard_map and meshes.is_partitioned(options.mesh),
        dtype=options.dtype,
        num_tokens=num_tokens,
        k=k,
        num_experts=num_experts,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        rows_per_expert=_mean_rows(num_tokens * k, num_experts // options.num_layers),
        num_layers=options.num_layers,
        activation=activation,
        recipe=options.recipe,
        stored_formats=tuple(map(format_of, stored)),
        stored_dtypes=tuple(getattr(w, "dtype", None) for w in stored),
        amax_axes=axes,
    )


def _mean_rows(num_rows: int, num_experts: int) -> int:
    return max(math.ceil(num_rows / num_experts), 1)


def _plan_experts(
    options: Options,
    schedule: DispatchSchedule,
    spec: ExpertsSpec,
    routing: Routing,
    weights: ExpertWeights,
) -> Plan:
    spec = dataclasses.replace(spec, features=_features(spec, routing, weights))
    candidates = create_candidates(options.backend, spec.device)
    combine_format = FP8_TILE if options.parallel and options.parallel.fp8_combine else None
    fields = float_fields(weights)
    return _checked(Plan(schedule, candidates, spec, fields, combine_format, options.checks_nans))


def _features(spec: ExpertsSpec, routing: Routing, weights: ExpertWeights) -> frozenset[Feature]:
    """Returns what the call uses beyond a plain MLP."""
    has_static_scales = any(getattr(weights, name) is not None for name in STATIC_SCALES)
    formats = filter(None, (spec.recipe.activations, spec.recipe.gradients))
    shares_scales = has_static_scales or any(map(is_per_tensor, formats))
    used: dict[Feature, bool] = {
        "bias": any(getattr(weights, name) is not None for name in BIASES),
        "weigh_inputs": routing.weigh_inputs,
        "static_scales": has_static_scales,
        "mesh_amax": shares_scales and bool(spec.amax_axes.all),
        "lora": isinstance(weights, AdaptedWeights),
    }
    return frozenset(feature for feature, is_used in used.items() if is_used)


def _checked(plan: Plan) -> Plan:
    """Raises now if a named backend refuses the call, even if the call has no tokens."""
    plan.select(training=False)
    return plan
