"""The optional limit on the number of assignments that one expert takes."""

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.routing.ranking import count_earlier


def expert_capacity(factor: float, count: jax.Array, num_experts: int) -> jax.Array:
    """Returns `ceil(factor * count / num_experts)` as a float32 scalar. `count` may be traced."""
    # Float32 rounding must not lift an exact quotient to the next integer.
    return jnp.ceil(count.astype(jnp.float32) * (factor / num_experts * (1 - 2**-22)))


def over_capacity(expert_ids: jax.Array, factor: float, num_experts: int) -> jax.Array:
    """Finds the assignments that arrive at a full expert. Earlier tokens are served first.

    Args:
      expert_ids: `[T, k]`, with -1 for an empty assignment.
      factor: An expert's capacity, as a multiple of an even share of the non-empty assignments.
      num_experts: The number of experts that share the assignments.

    Returns:
      Bool `[T, k]`, true for each assignment that must be dropped.
    """

    def by_sorting(ids: jax.Array) -> jax.Array:
        order = jnp.argsort(ids)
        sorted_ids = ids[order]
        arrival = jnp.arange(len(ids), dtype=jnp.int32) - jnp.searchsorted(sorted_ids, sorted_ids)
        return jnp.zeros_like(arrival).at[order].set(arrival)

    # An assignment's `arrival` is the number of earlier assignments to the same expert.
    arrival = lax.platform_dependent(
        expert_ids.reshape(-1),
        cuda=lambda ids: count_earlier(ids, num_experts)[1],
        default=by_sorting,
    ).reshape(expert_ids.shape)
    is_assigned = expert_ids >= 0
    return is_assigned & (arrival >= expert_capacity(factor, is_assigned.sum(), num_experts))


def over_sequence_capacity(
    expert_ids: jax.Array, segment_ids: jax.Array | None, capacity: int
) -> jax.Array:
    """Finds the assignments that follow `capacity` others of their sequence to the same expert.

    Args:
      expert_ids: `[B, S, k]`, for B rows of S tokens, with -1 for an empty assignment.
      segment_ids: B x S integers that cut the rows into sequences, or `None` for whole rows.
      capacity: The number of assignments that an expert takes from one sequence.

    Returns:
      Bool `[B, S * k]`, true for each assignment that must be dropped.
    """
    num_rows, length, k = expert_ids.shape
    keys = [ids := expert_ids.reshape(num_rows, length * k)]
    if segment_ids is not None:
        keys.append(jnp.repeat(segment_ids.reshape(num_rows, length), k, axis=1))
    positions = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    *keys, order = lax.sort((*keys, positions), dimension=1, num_keys=len(keys))
    # In sorted order, an assignment is too late if the one `capacity` places earlier is its like.
    is_late = positions >= capacity
    for key in keys:
        is_late &= key == jnp.roll(key, capacity, axis=1)
    return lax.sort((order, is_late), dimension=1, num_keys=1)[1] & (ids >= 0)
