"""`lax.ragged_all_to_all` on every platform. XLA:CPU lacks it."""

import functools

import jax
import jax.numpy as jnp
from jax import lax


def ragged_all_to_all(*arrays: jax.Array, axis_name: str) -> jax.Array:
    """Takes the arguments of `lax.ragged_all_to_all`, with one slice for each rank."""
    return lax.platform_dependent(
        *arrays,
        cpu=functools.partial(emulate, axis_name=axis_name),
        default=functools.partial(lax.ragged_all_to_all, axis_name=axis_name),
    )


def emulate(
    operand: jax.Array,
    output: jax.Array,
    input_offsets: jax.Array,
    send_sizes: jax.Array,
    output_offsets: jax.Array,
    recv_sizes: jax.Array,
    *,
    axis_name: str,
) -> jax.Array:
    """Gathers all operands. It reads every offset and size, so that a wrong one shows on a CPU."""
    told = jnp.stack([input_offsets, send_sizes, output_offsets], axis=1)
    sources, sizes, targets = lax.all_to_all(told, axis_name, 0, 0, tiled=True).T
    within = jnp.arange(len(output))[:, None] - targets
    is_from = (within >= 0) & (within < jnp.minimum(sizes, recv_sizes))
    senders = jnp.argmax(is_from, axis=1)
    rows = jnp.sum(jnp.where(is_from, sources + within, 0), axis=1)
    arrived = lax.all_gather(operand, axis_name)[senders, rows]
    return jnp.where(is_from.any(axis=1)[:, None], arrived, output)
