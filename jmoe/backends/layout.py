"""Rows: the (token, expert) pairs of a batch, sorted by expert."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Tree = TypeVar("Tree")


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
    sizes = jnp.zeros(num_experts, jnp.int32).at[ids].add(1, mode="drop")
    padding = -sizes % alignment
    shifts = jnp.cumsum(padding) - padding

    positions = jnp.arange(num_slots, dtype=jnp.int32)
    sorted_ids, slots = lax.sort((ids, jnp.zeros_like(ids) + positions), num_keys=1)
    rows = jnp.where(sorted_ids < num_experts, positions + take(shifts, sorted_ids), num_rows)
    return Layout(
        rows=jnp.zeros_like(ids).at[slots].set(rows).reshape(expert_ids.shape),
        slots=jnp.full(num_rows, num_slots, jnp.int32).at[rows].set(slots, mode="drop"),
        experts=jnp.full(num_rows, num_experts, jnp.int32).at[rows].set(sorted_ids, mode="drop"),
        starts=jnp.cumsum(sizes) - sizes + shifts,
        sizes=sizes,
        alignment=alignment,
        expected_size=expected_size,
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
