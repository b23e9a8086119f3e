"""The choices for one call: backend, dispatcher and sizes."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np
from jax.sharding import AbstractMesh

from jmoe.activations import Activation, function_name
from jmoe.backends.grouped.base import Problem
from jmoe.backends.grouped.quantizer import Products
from jmoe.backends.registry import select
from jmoe.parallel import expert_parallel
from jmoe.parallel.expert_parallel import ExpertParallel, size_of
from jmoe.parallel.schedule import DispatchSchedule, make_schedule
from jmoe.quant.formats import is_per_tensor
from jmoe.quant.operands import MaybeQuantized, format_of
from jmoe.quant.recipes import Recipe
from jmoe.sharding.specs import check_blocks, check_sizes
from jmoe.utils import meshes
from jmoe.weights import ExpertWeights


@dataclasses.dataclass(frozen=True)
class Options:
    """What the caller chose, checked and with defaults filled in.

    Attributes:
      mesh: The mesh that the call runs on, which may be empty.
    """

    activation: Activation | None
    recipe: Recipe
    backend: str
    parallel: ExpertParallel | None
    dtype: np.dtype
    mesh: AbstractMesh

    def parts(self, *axes: str | None) -> int:
        """Into how many parts some axes cut an argument. In a caller's `shard_map`, they have."""
        if self.parallel is None or self.mesh.manual_axes:
            return 1
        return size_of(self.parallel, *axes)

    @property
    def token_shards(self) -> int:
        """Into how many parts the call cuts its tokens."""
        return self.parts(*expert_parallel.token_axes(self.parallel)) if self.parallel else 1

    def num_slots(self, weights: MaybeQuantized) -> int:
        """How many experts all ranks hold together."""
        if self.parallel is None or not self.mesh.manual_axes:
            return weights.shape[0]
        return weights.shape[0] * expert_parallel.num_ranks(self.parallel)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one set of experts runs."""

    products: Products
    schedule: DispatchSchedule
    backend_name: str
    refusals: tuple[tuple[str, str], ...]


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
    num_slots, (_, width, hidden_size) = options.num_slots(weights.up), weights.up.shape
    if parallel.num_slots not in (None, num_slots):
        raise ValueError(
            f"parallel has num_slots={parallel.num_slots}, but the weights hold {num_slots} "
            "experts; pass one expert for each slot, or leave num_slots out"
        )
    expert_parallel.initial_slots(parallel, num_slots)
    if not options.mesh.manual_axes:
        check_sizes(parallel, width, hidden_size)
    check_blocks(parallel, weights, options.recipe, width // options.parts(parallel.tensor_axis))


def make_plan(
    options: Options,
    matrices: Iterable[MaybeQuantized],
    num_tokens: int,
    k: int,
    *,
    has_shared: bool = False,
    is_calibrated: bool = False,
) -> Plan:
    """Plans a call of the routed experts.

    Args:
      options: The caller's choices.
      matrices: The weights, of which only shapes and formats are read.
      num_tokens: The tokens of the call.
      k: Slots for each token.
      has_shared: Whether a shared expert runs beside them.
      is_calibrated: Whether the hidden activation has static scales.
    """
    matrices, parallel, format = list(matrices), options.parallel, options.recipe.activations
    num_slots = options.num_slots(matrices[0])
    ranks = expert_parallel.num_ranks(parallel) if parallel else 1
    schedule = make_schedule(
        parallel,
        num_tokens=-(-num_tokens // options.token_shards),
        k=k,
        experts_per_rank=num_slots // ranks,
        platform=meshes.target_device(options.mesh).platform,
        has_shared=has_shared,
        needs_all_rows=bool(format and is_per_tensor(format)) and not is_calibrated,
    )
    tokens = schedule.chunk_tokens
    replica_axes: tuple[str, ...] = ()
    if schedule.dispatcher is not None:
        tokens = ranks * schedule.dispatcher.traffic.num_tokens
    if parallel:
        is_sharded = expert_parallel.slot_axis(parallel) is not None
        replica_axes = parallel.data_axes if is_sharded else expert_parallel.all_axes(parallel)
    return _with_backend(options, matrices, schedule, tokens, k, num_slots, replica_axes)


def plan_shared(options: Options, matrices: Iterable[MaybeQuantized], num_tokens: int) -> Plan:
    """Plans the shared expert, which every device holds, for the `num_tokens` of one."""
    schedule = make_schedule(None, num_tokens=num_tokens)
    axes = expert_parallel.all_axes(options.parallel) if options.parallel else ()
    return _with_backend(options, list(matrices), schedule, num_tokens, 1, 1, axes)


def _with_backend(
    options: Options,
    matrices: list[MaybeQuantized],
    schedule: DispatchSchedule,
    num_tokens: int,
    k: int,
    num_slots: int,
    replica_axes: tuple[str, ...],
) -> Plan:
    recipe, parallel, device = (
        options.recipe,
        options.parallel,
        meshes.target_device(options.mesh),
    )
    is_ours = parallel is not None and not options.mesh.manual_axes
    problem = Problem(
        device_kind=device.device_kind,
        num_cores=device.num_cores,
        partitioned=not is_ours and meshes.is_partitioned(options.mesh),
        dtype=options.dtype,
        weight_formats=frozenset(format_of(w) or recipe.weights for w in matrices),
        activation_format=recipe.activations,
        activation=None if options.activation is None else function_name(options.activation),
        num_tokens=num_tokens,
        expected_size=max(math.ceil(num_tokens * k / num_slots), 1),
    )
    name, backend, refusals = select(options.backend, problem)
    products = Products(
        backend,
        recipe,
        options.dtype,
        backend.alignment(problem),
        problem.expected_size,
        expert_parallel.all_axes(parallel) if parallel else (),
        replica_axes,
        num_slots,
    )
    return Plan(products, schedule, name, refusals)
