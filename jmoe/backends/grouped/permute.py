"""Sorts the (token, expert) pairs of a batch by expert. Each pair becomes one row of the GEMMs."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.pallas_kernels.base import TileSchedule
from jmoe.routing.ranking import count_earlier, sum_before

Tree = TypeVar("Tree")

# With at most this many experts, rows are ranked by counting, which takes E x T x k of memory.
# Counting avoids a large sort, which takes the TPU compiler 15 seconds.
_FEW_EXPERTS = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Permutation:
    """The map between the T x k assignments of a routing and M rows that are sorted by expert.

    An expert's rows are consecutive and in token order. In every array of rows, a row that belongs
    to no expert may hold anything, NaN included. An index that points to nothing is one past the
    end of what it indexes, so that a gather can fill it and a scatter can drop it.

    Attributes:
      rows: `[T, k]`, the row of each assignment.
      assignments: `[M]`, the flat index `t * k + j` of each row's assignment.
      experts: `[M]`, the expert of each row.
      starts: `[E]`, each expert's first row, which is a multiple of `tile_m`.
      sizes: `[E]`, each expert's number of rows.
      tile_m: The rows in a tile. No tile holds rows of two experts.
      rows_per_expert: An expert's rows under even routing, from which tile sizes are chosen.
      schedule: The expert of each tile, if that was found along with the rows.
      is_dense: Whether row t of each tile is token t, so that an expert's rows are not consecutive.
        Only a `GroupedGemm` whose own `sort` makes such tiles ever gets them.
    """

    rows: jax.Array
    assignments: jax.Array
    experts: jax.Array
    starts: jax.Array
    sizes: jax.Array
    tile_m: int = dataclasses.field(metadata={"static": True})
    rows_per_expert: int = dataclasses.field(metadata={"static": True})
    schedule: TileSchedule[jax.Array] | None = None
    is_dense: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def num_tokens(self) -> int:
        return self.rows.shape[0]

    @property
    def num_rows(self) -> int:
        return self.assignments.shape[0]

    @property
    def num_experts(self) -> int:
        return self.sizes.shape[0]

    @property
    def tokens(self) -> jax.Array:
        """`[M]`, the token of each row."""
        return self.assignments // self.rows.shape[1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SortedRouting:
    """A routing whose assignments are sorted into M rows.

    Attributes:
      perm: Each row's token and expert.
      row_weights: `[M]`, each row's routing weight. It is zero for a row that has no expert.
    """

    perm: Permutation
    row_weights: jax.Array


def count_rows(num_assignments: int, num_experts: int, tile_m: int, max_rows: int | None) -> int:
    """Returns M, which has room for any routing and for padding each expert to whole tiles."""
    num_filled = min(num_assignments, max_rows or num_assignments)
    max_padding = min(num_experts, num_filled) * (tile_m - 1)
    return (num_filled + max_padding) // tile_m * tile_m


def permute(
    expert_ids: jax.Array,
    num_experts: int,
    *,
    tile_m: int,
    rows_per_expert: int,
    max_rows: int | None = None,
    sort: bool = True,
) -> Permutation:
    """Gives a row to each assignment in `expert_ids [T, k]` whose id is in `0..num_experts - 1`.

    `max_rows` promises that at most that many assignments get a row, which makes M smaller. Without
    `sort` the same rows are found by counting, which suits a GPU, and come with their schedule.
    """
    num_assignments = expert_ids.size
    num_rows = count_rows(num_assignments, num_experts, tile_m, max_rows)
    ids = expert_ids.reshape(-1)
    ids = jnp.where((ids >= 0) & (ids < num_experts), ids, num_experts)
    sizes, order = (_rank_within_experts if sort else count_earlier)(ids, num_experts)
    padded = sizes + -sizes % tile_m
    first_tiles = None if sort else sum_before(padded // tile_m)
    starts = jnp.cumsum(padded) - padded if first_tiles is None else first_tiles[:-1] * tile_m
    rows = jnp.where(ids < num_experts, take(starts, ids) + order, num_rows)
    unused = jnp.full(num_rows, num_assignments, jnp.int32)
    assignments = unused.at[rows].set(jnp.arange(num_assignments, dtype=jnp.int32), mode="drop")
    experts, schedule = take_or(ids, assignments, num_experts), None
    if first_tiles is not None:  # The first row of an occupied tile always has an expert.
        if max_rows is not None:  # A broken promise must not lead a kernel out of its buffers.
            first_tiles = jnp.minimum(first_tiles, num_rows // tile_m)
        schedule = TileSchedule(jnp.minimum(experts[::tile_m], num_experts - 1), first_tiles)
    return Permutation(
        rows=rows.reshape(expert_ids.shape),
        assignments=assignments,
        experts=experts,
        starts=starts,
        sizes=sizes,
        tile_m=tile_m,
        rows_per_expert=rows_per_expert,
        schedule=schedule,
    )


def _rank_within_experts(ids: jax.Array, num_experts: int) -> tuple[jax.Array, jax.Array]:
    """Counts each expert's entries in `ids`, and for each entry the earlier ones of its expert."""
    if num_experts <= _FEW_EXPERTS:
        is_own = jnp.arange(num_experts)[:, None] == ids
        counts = jnp.cumsum(is_own, axis=1, dtype=jnp.int32)
        return counts[:, -1], jnp.sum(counts - 1, axis=0, where=is_own, dtype=jnp.int32)
    sizes = jnp.zeros(num_experts, jnp.int32).at[ids].add(1, mode="drop")
    positions = jnp.zeros_like(ids) + jnp.arange(len(ids), dtype=jnp.int32)
    sorted_ids, origins = lax.sort((ids, positions), num_keys=1)
    order = positions - take(jnp.cumsum(sizes) - sizes, sorted_ids)
    return sizes, jnp.zeros_like(ids).at[origins].set(order)


def window(perm: Permutation, first: jax.Array, count: int) -> Permutation:
    """Returns the permutation of only the `count` rows from row `first` on. `tile_m` must be 1."""
    rows = first + jnp.arange(count, dtype=jnp.int32)
    inside = jnp.minimum(count, perm.num_rows - first)  # The last window may reach past the end.
    starts = jnp.clip(perm.starts - first, 0, inside)
    is_inside = (perm.rows >= first) & (perm.rows < first + inside)
    return dataclasses.replace(
        perm,
        rows=jnp.where(is_inside, perm.rows - first, count),
        assignments=take_or(perm.assignments, rows, perm.rows.size),
        experts=take_or(perm.experts, rows, perm.num_experts),
        starts=starts,
        sizes=jnp.clip(perm.starts + perm.sizes - first, 0, inside) - starts,
    )


def realigned(perm: Permutation, multiple: int) -> tuple[Permutation, jax.Array | None]:
    """Returns a permutation of the same assignments whose `tile_m` is a multiple of `multiple`.

    The second result gives each new row's index in `perm`, or is `None` if `perm` already fits.
    """
    if perm.tile_m % multiple == 0:
        return perm, None
    aligned = permute(
        take_or(perm.experts, perm.rows, -1),
        perm.num_experts,
        tile_m=multiple,
        rows_per_expert=perm.rows_per_expert,
        max_rows=perm.num_rows,
    )
    return aligned, take_or(perm.rows.ravel(), aligned.assignments, perm.num_rows)


def take(tree: Tree, indices: jax.Array) -> Tree:
    """Gathers along the first axis of every array. An index past the end reads the last entry."""
    return jax.tree.map(lambda x: jnp.asarray(x).at[indices].get(mode="clip"), tree)


def take_or(x: jax.Array, indices: jax.Array, fill: int) -> jax.Array:
    """Gathers along the first axis. An index past the end reads `fill`."""
    # Under `jax.disable_jit`, a caller's NumPy array gets here unconverted.
    return jnp.asarray(x).at[indices].get(mode="fill", fill_value=fill)


def take_or_zero(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Gathers along the first axis. An index past the end reads zeros."""
    return take_or(x, indices, 0)
