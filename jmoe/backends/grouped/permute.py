"""Rows: the (token, expert) pairs of a batch, sorted by expert."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Tree = TypeVar("Tree")

# Up to here, counting needs little memory. A large sort takes the TPU compiler 15 seconds.
_FEW_EXPERTS = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each of the T x k slots of a routing lies among M rows.

    An expert's rows are consecutive and in token order. Rows that belong to no expert may hold
    anything, NaN included, in every array of rows. An index to nothing is one past the end.

    Attributes:
      rows: `[T, k]`, the row of each slot.
      slots: `[M]`, the flat slot `t * k + j` of each row.
      experts: `[M]`, the expert of each row.
      starts: `[E]`, each expert's first row, a multiple of `alignment`.
      sizes: `[E]`, each expert's number of rows.
      alignment: The height of the row tiles, of which none holds two experts.
      expected_size: An expert's rows under even routing, from which tile sizes are chosen.
    """

    rows: jax.Array
    slots: jax.Array
    experts: jax.Array
    starts: jax.Array
    sizes: jax.Array
    alignment: int = dataclasses.field(metadata={"static": True})
    expected_size: int = dataclasses.field(metadata={"static": True})

    @property
    def num_tokens(self) -> int:
        return self.rows.shape[0]

    @property
    def num_rows(self) -> int:
        return self.slots.shape[0]

    @property
    def num_experts(self) -> int:
        return self.sizes.shape[0]

    @property
    def tokens(self) -> jax.Array:
        """`[M]`, the token of each row."""
        return self.slots // self.rows.shape[1]


def sort_by_expert(
    expert_ids: jax.Array,
    num_experts: int,
    *,
    alignment: int,
    expected_size: int,
    most_filled: int | None = None,
) -> Layout:
    """Lays out `expert_ids [T, k]`. An id outside `0..num_experts - 1` gets no row.

    `most_filled` promises that no more slots than that get one.
    """
    num_slots = expert_ids.size
    num_filled = min(num_slots, most_filled or num_slots)
    most_padding = min(num_experts, num_filled) * (alignment - 1)
    num_rows = (num_filled + most_padding) // alignment * alignment

    ids = expert_ids.reshape(-1)
    ids = jnp.where((ids >= 0) & (ids < num_experts), ids, num_experts)
    sizes, order = _count_off(ids, num_experts)
    padded = sizes + -sizes % alignment
    starts = jnp.cumsum(padded) - padded
    rows = jnp.where(ids < num_experts, take(starts, ids) + order, num_rows)
    slots = jnp.full(num_rows, num_slots, jnp.int32)
    slots = slots.at[rows].set(jnp.arange(num_slots, dtype=jnp.int32), mode="drop")
    return Layout(
        rows=rows.reshape(expert_ids.shape),
        slots=slots,
        experts=ids.at[slots].get(mode="fill", fill_value=num_experts),
        starts=starts,
        sizes=sizes,
        alignment=alignment,
        expected_size=expected_size,
    )


def _count_off(ids: jax.Array, num_experts: int) -> tuple[jax.Array, jax.Array]:
    """Each expert's number of slots, and how many earlier slots share each slot's expert."""
    if num_experts <= _FEW_EXPERTS:
        is_own = jnp.arange(num_experts)[:, None] == ids
        counts = jnp.cumsum(is_own, axis=1, dtype=jnp.int32)
        return counts[:, -1], jnp.sum(counts - 1, axis=0, where=is_own, dtype=jnp.int32)
    sizes = jnp.zeros(num_experts, jnp.int32).at[ids].add(1, mode="drop")
    positions = jnp.zeros_like(ids) + jnp.arange(len(ids), dtype=jnp.int32)
    sorted_ids, slots = lax.sort((ids, positions), num_keys=1)
    order = positions - take(jnp.cumsum(sizes) - sizes, sorted_ids)
    return sizes, jnp.zeros_like(ids).at[slots].set(order)


def window(layout: Layout, first: jax.Array, count: int) -> Layout:
    """The layout of `count` rows from `first` on, for a layout with no alignment."""
    rows = first + jnp.arange(count, dtype=jnp.int32)
    inside = jnp.minimum(count, layout.num_rows - first)  # The last window may reach past the end.
    starts = jnp.clip(layout.starts - first, 0, inside)
    is_inside = (layout.rows >= first) & (layout.rows < first + inside)
    return dataclasses.replace(
        layout,
        rows=jnp.where(is_inside, layout.rows - first, count),
        slots=layout.slots.at[rows].get(mode="fill", fill_value=layout.rows.size),
        experts=layout.experts.at[rows].get(mode="fill", fill_value=layout.num_experts),
        starts=starts,
        sizes=jnp.clip(layout.starts + layout.sizes - first, 0, inside) - starts,
    )


def realigned(layout: Layout, multiple: int) -> tuple[Layout, jax.Array | None]:
    """A layout whose tiles are a multiple high and, if it is a new one, each row's old place."""
    if layout.alignment % multiple == 0:
        return layout, None
    expert_ids = layout.experts.at[layout.rows].get(mode="fill", fill_value=-1)
    taller = sort_by_expert(
        expert_ids,
        layout.num_experts,
        alignment=multiple,
        expected_size=layout.expected_size,
        most_filled=layout.num_rows,
    )
    return taller, layout.rows.ravel().at[taller.slots].get(mode="fill", fill_value=layout.num_rows)


def take(tree: Tree, indices: jax.Array) -> Tree:
    """Gathers along the first axis of every array. An index past the end reads the last entry."""
    return jax.tree.map(lambda x: x.at[indices].get(mode="clip"), tree)


def take_or_zero(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Gathers along the first axis. An index past the end reads zeros."""
    return x.at[indices].get(mode="fill", fill_value=0)
