"""A limit on the tokens that an expert takes."""

import jax
import jax.numpy as jnp


def expert_capacity(factor: float, count: jax.Array, num_experts: int) -> jax.Array:
    """`ceil(factor * count / num_experts)`, as a float."""
    # Float32 rounding must not lift an exact quotient to the next integer.
    return jnp.ceil(count.astype(jnp.float32) * (factor / num_experts * (1 - 2**-22)))


def over_capacity(expert_ids: jax.Array, factor: float, num_experts: int) -> jax.Array:
    """`[T, k]`: the slots that arrive at a full expert. Earlier tokens come first."""
    ids = expert_ids.reshape(-1)
    order = jnp.argsort(ids)
    sorted_ids = ids[order]
    places = jnp.arange(len(ids)) - jnp.searchsorted(sorted_ids, sorted_ids)
    places = jnp.zeros_like(places).at[order].set(places).reshape(expert_ids.shape)
    filled = expert_ids >= 0
    return filled & (places >= expert_capacity(factor, filled.sum(), num_experts))
