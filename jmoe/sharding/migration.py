"""Arrays with a row for each slot, from one table of slots to another.

Each array comes with the field of `ExpertWeights` that it is, or mirrors, which says how it is
sharded. A table is `[..., slots]`, where the leading axes are those of a stack of layers.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jmoe.parallel.expert_parallel import ExpertParallel, num_ranks
from jmoe.parallel.slots import rearrange
from jmoe.sharding.specs import spec_for
from jmoe.utils import meshes
from jmoe.utils.tracing import standard_promotion

Named = Sequence[tuple[str, Any]]


def put(x: Any, placement: Sharding) -> jax.Array:
    """`jax.device_put`, which for a host array would wait for every process, dead ones too."""
    if isinstance(x, jax.Array):
        return jax.device_put(x, placement)
    return jax.make_array_from_callback(np.shape(x), placement, lambda index: np.asarray(x)[index])


def rearranged(parallel: ExpertParallel, named: Named, old: Any, new: Any) -> list[jax.Array]:
    """The arrays under a new table."""
    names, arrays = tuple(name for name, _ in named), [x for _, x in named]
    return _rearrange(parallel, names, arrays, old, new)


def each_once(parallel: ExpertParallel, named: Named, table: Any, count: int) -> list[jax.Array]:
    """The arrays with one row for each of `count` experts."""
    return rearranged(parallel, named, table, _in_order(table, count))


def into_slots(parallel: ExpertParallel, named: Named, table: np.ndarray) -> list[jax.Array]:
    """Undoes `each_once`."""
    axis = table.ndim - 1

    def place(name: str, x: Any) -> jax.Array:
        shape = (*table.shape, *x.shape[axis + 1 :])
        if isinstance(x, jax.Array) and not x.is_fully_addressable:
            return rearranged(parallel, [(name, x)], _in_order(table, x.shape[axis]), table)[0]
        host = np.asarray(x)

        def read(index: Any) -> np.ndarray:
            experts = table[index[: axis + 1]]
            rows = experts.reshape(*experts.shape, *[1] * (host.ndim - table.ndim))
            return np.take_along_axis(host[(..., *index[axis + 1 :])], rows, axis)

        placement = NamedSharding(parallel.mesh, _spec(parallel, name, shape, axis))
        return jax.make_array_from_callback(shape, placement, read)

    return [place(name, x) for name, x in named]


@functools.partial(jax.jit, donate_argnums=2)
def select(rows: np.ndarray, chosen: jax.Array, others: jax.Array) -> jax.Array:
    """`chosen` in the slots where `rows` is true. It takes the memory of `others`."""
    return jnp.where(rows.reshape(*rows.shape, *[1] * (chosen.ndim - rows.ndim)), chosen, others)


def check_hosts_agree(parallel: ExpertParallel, table: np.ndarray) -> None:
    """Requires the same table on every host. It sets how many collectives a step runs."""
    mesh = parallel.mesh
    if not mesh.is_multi_process:
        return
    by_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    tables = put(np.broadcast_to(table, (mesh.size, *table.shape)), by_device)
    if _rows_differ(tables):
        raise ValueError(
            "the hosts were given different placements; plan from stats.expert_load, which is the "
            "same on all, and make the same call on each"
        )


@jax.jit
def _rows_differ(x: jax.Array) -> jax.Array:
    return jnp.any(x.min(axis=0) != x.max(axis=0))


def _in_order(table: Any, count: int) -> np.ndarray:
    return np.broadcast_to(np.arange(count, dtype=np.int32), (*table.shape[:-1], count))


def _spec(parallel: ExpertParallel, name: str, shape: tuple[int, ...], axis: int) -> PartitionSpec:
    spec = [*[None] * axis, *spec_for(parallel, name)]
    if shape[axis] % (ranks := num_ranks(parallel)):  # Or every device would hold all experts.
        spec += [None] * (len(shape) - len(spec))
        free = [i for i in range(axis + 1, len(shape)) if not spec[i] and shape[i] % ranks == 0]
        if free:
            spec[free[0]] = parallel.expert_axis
    return meshes.fitted(PartitionSpec(*spec), shape, parallel.mesh)


@functools.partial(jax.jit, static_argnums=(0, 1))
@standard_promotion()
def _rearrange(
    parallel: ExpertParallel, names: tuple[str, ...], arrays: list[Any], old: Any, new: Any
) -> list[jax.Array]:
    axis, mesh, count = old.ndim - 1, meshes.auto_mesh(parallel.mesh), new.shape[-1]

    def specs(arrays: list[Any], rows: int) -> list[PartitionSpec]:
        shapes = [(*x.shape[:axis], rows, *x.shape[axis + 1 :]) for x in arrays]
        return [_spec(parallel, *pair, axis) for pair in zip(names, shapes, strict=True)]

    def fill_ranks(x: jax.Array, value: int = 0) -> jax.Array:
        padding = [(0, -n % num_ranks(parallel) * (i == axis)) for i, n in enumerate(x.shape)]
        return jnp.pad(x, padding, constant_values=value)

    def run(arrays: list[jax.Array], old: jax.Array, new: jax.Array) -> list[jax.Array]:
        on_rank: Any = functools.partial(rearrange, axis=parallel.expert_axis)
        for _ in range(axis):
            on_rank = functools.partial(_for_each_layer, on_rank)
        by_rank, everywhere = specs(arrays, num_ranks(parallel)), PartitionSpec()
        moved = jax.shard_map(
            on_rank,
            mesh=mesh,
            in_specs=(by_rank, everywhere, everywhere),
            out_specs=by_rank,
            check_vma=False,
        )([fill_ranks(x) for x in arrays], fill_ranks(old, -1), fill_ranks(new, -1))
        return [
            jax.lax.with_sharding_constraint(
                jax.lax.slice_in_dim(x, 0, count, axis=axis), NamedSharding(mesh, spec)
            )
            for x, spec in zip(moved, specs(arrays, count), strict=True)
        ]

    out_specs = specs(arrays, count)
    return meshes.with_auto_axes(run, parallel.mesh.abstract_mesh, out_specs)(arrays, old, new)


def _for_each_layer(function: Any, *arguments: Any) -> Any:
    return jax.lax.map(lambda each: function(*each), arguments)
