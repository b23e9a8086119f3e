"""From experts to the slots that hold them, and between those slots. All runs inside `shard_map`.

A table is int32 `[num_slots]`: the expert in each slot, or -1 on a dead rank.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def _count(ids: jax.Array, num_experts: int) -> jax.Array:
    return jnp.sum(ids.reshape(-1, 1) == jnp.arange(num_experts), axis=0, dtype=jnp.int32)


def place(ids: jax.Array, table: jax.Array, shard: jax.Array | int) -> jax.Array:
    """Expert ids as slot ids, with -1 where an expert has no slot.

    An expert's tokens go to its replicas in turn. Each `shard` of the tokens starts at another.
    """
    num_experts = len(table)  # No fewer than there are.
    replicas, load = _count(table, num_experts), _count(ids, num_experts)
    slots = jnp.argsort(jnp.where(table < 0, num_experts, table))
    order = jnp.argsort(jnp.where(ids < 0, num_experts, ids).ravel())
    position = jnp.zeros_like(order).at[order].set(jnp.arange(ids.size)).reshape(ids.shape)
    turn = position - (jnp.cumsum(load) - load)[ids] + shard
    index = (jnp.cumsum(replicas) - replicas)[ids] + turn % jnp.maximum(replicas[ids], 1)
    return jnp.where((ids >= 0) & (replicas[ids] > 0), slots[index], -1).astype(jnp.int32)


def count_lost(ids: jax.Array, table: jax.Array, num_experts: int) -> jax.Array:
    """How many of the ids name an expert that has no slot."""
    return jnp.sum(_count(ids, num_experts), where=_count(table, num_experts) == 0, dtype=jnp.int32)


def own_share_of_active(ids: jax.Array, num_experts: int, axis: str) -> jax.Array:
    """Keeps the ids in this rank's consecutive share of the experts that have tokens."""
    active = _count(ids, num_experts) > 0
    owners = (jnp.cumsum(active) - 1) * lax.axis_size(axis) // jnp.maximum(active.sum(), 1)
    return jnp.where(owners[ids] == lax.axis_index(axis), ids, -1)


def own_part(table: jax.Array, axis: str) -> jax.Array:
    """This rank's entries of an array `[num_slots]`."""
    return table.reshape(lax.axis_size(axis), -1)[lax.axis_index(axis)]


def sum_replicas(arrays: Any, table: jax.Array, axis: str) -> Any:
    """Gives every replica of an expert the same sum of them all, taken in float32."""
    is_shared = _count(table, len(table)) > 1
    groups = jnp.where((table >= 0) & is_shared[table], jnp.cumsum(is_shared)[table] - 1, -1)
    return _share(arrays, groups, arrays, groups, axis)


def rearrange(arrays: Any, old: jax.Array, new: jax.Array, axis: str) -> Any:
    """This rank's arrays `[slots, ...]` under another table, which may have another length.

    Only an expert that a rank lacks travels. One that no rank has becomes zeros.
    """
    num_ranks = lax.axis_size(axis)
    holds = (new.reshape(num_ranks, -1, 1) == old.reshape(num_ranks, 1, -1)).reshape(len(new), -1)
    is_lacking = (new >= 0) & ~holds.any(axis=1)
    travels = _count(jnp.where(is_lacking, new, -1), max(len(old), len(new))) > 0
    groups = jnp.cumsum(travels) - 1
    is_first = jnp.argmax(old[:, None] == old, axis=1) == jnp.arange(len(old))
    sources = jnp.where((old >= 0) & is_first & travels[old], groups[old], -1)
    targets = jnp.where(is_lacking, groups[new], -1)

    # As integers, whose sum with the other ranks' zeros changes no bit.
    words = jax.tree.map(lambda x: x.view(f"uint{8 * x.dtype.itemsize}"), arrays)
    kept = jax.tree.map(lambda x: x[own_part(jnp.argmax(holds, axis=1), axis)], words)
    moved = _share(words, sources, kept, targets, axis)
    return jax.tree.map(lambda word, x: word.view(x.dtype), moved, arrays)


def _share(arrays: Any, sources: jax.Array, into: Any, targets: jax.Array, axis: str) -> Any:
    """Writes the sum of each group's slots of `arrays` to that group's slots of `into`.

    `sources` and `targets` give the group of each slot of all ranks, numbered from 0, or -1. One
    group travels at a time, so one compiled program serves any tables, with room for one expert.
    """

    def for_own(groups: jax.Array, group: jax.Array, visit: Any, init: Any) -> Any:
        is_member = own_part(groups, axis) == group
        slots = jnp.argsort(~is_member)
        return lax.fori_loop(0, is_member.sum(), lambda i, carry: visit(slots[i], carry), init)

    def zeros(x: jax.Array) -> jax.Array:
        return jnp.zeros_like(x[0], jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else None)

    def add(slot: jax.Array, total: Any) -> Any:
        return jax.tree.map(lambda sum, x: sum + x[slot].astype(sum.dtype), total, arrays)

    def one_group(group: jax.Array, result: Any) -> Any:
        total = lax.psum(for_own(sources, group, add, jax.tree.map(zeros, arrays)), axis)

        def write(slot: jax.Array, result: Any) -> Any:
            return jax.tree.map(lambda x, sum: x.at[slot].set(sum.astype(x.dtype)), result, total)

        return for_own(targets, group, write, result)

    return lax.fori_loop(0, targets.max() + 1, one_group, into)
