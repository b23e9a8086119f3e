"""Sorts a call's rows, also when its weights hold the experts of several layers."""

import dataclasses

import jax
import jax.numpy as jnp

from jmoe.backends.base import ExpertsSpec
from jmoe.backends.grouped.base import GroupedGemm
from jmoe.backends.grouped.permute import Permutation, SortedRouting, take, take_or_zero
from jmoe.pallas_kernels.base import TileSchedule
from jmoe.routing.protocol import Routing


@jax.named_scope("sort")
def sort(gemm: GroupedGemm, spec: ExpertsSpec, routing: Routing) -> SortedRouting:
    """Returns `gemm.sort(spec, routing)`, at the cost and with the padding of a single layer."""
    if spec.num_layers == 1:
        return gemm.sort(spec, routing)
    size, ids = spec.num_experts // spec.num_layers, routing.expert_ids
    first = ids.max(initial=0) // size * size
    rows = gemm.sort(
        dataclasses.replace(spec, num_experts=size, num_layers=1),
        dataclasses.replace(routing, expert_ids=jnp.where(ids >= 0, ids - first, -1)),
    )
    return dataclasses.replace(rows, perm=_shifted(rows.perm, first, spec.num_experts))


def _shifted(perm: Permutation, first: jax.Array, num_experts: int) -> Permutation:
    """Renumbers the experts of `perm` to start at `first`, among `num_experts` in all."""
    size, schedule = perm.num_experts, perm.schedule
    # An expert of another layer has no rows, and starts where this layer's rows start or end.
    position = jnp.arange(num_experts + 1, dtype=jnp.int32) - first
    nearest = jnp.clip(position, 0, size)
    end = perm.starts[-1:] + perm.sizes[-1:] + -perm.sizes[-1:] % perm.tile_m
    if schedule is not None:
        first_tiles = schedule.first_tiles if perm.is_dense else take(schedule.first_tiles, nearest)
        schedule = TileSchedule(schedule.tile_experts + first, first_tiles)
    return dataclasses.replace(
        perm,
        experts=jnp.where(perm.experts < size, perm.experts + first, num_experts),
        starts=take(jnp.concatenate([perm.starts, end]), nearest[:-1]),
        sizes=take_or_zero(perm.sizes, jnp.where(position < 0, size, position)[:-1]),
        schedule=schedule,
    )
