"""`lax.ragged_all_to_all` for every platform. XLA:CPU lacks it, so it is emulated there."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.parallel.protocol import Axes


def ragged_all_to_all(*arrays: jax.Array, axis_name: Axes) -> jax.Array:
    """Calls `lax.ragged_all_to_all`, or `emulate` on a CPU. `arrays` are those of `emulate`."""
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
    axis_name: Axes,
) -> jax.Array:
    """Emulates `lax.ragged_all_to_all` with one slice for each of the R ranks, by an all-gather.

    Every offset and size affects the result, so that a test on a CPU notices a wrong one.

    Args:
      operand: `[rows, W]`, this rank's rows to send.
      output: `[N, W]`, the buffer to receive into.
      input_offsets: `[R]`, where the slice for each rank starts in `operand`.
      send_sizes: `[R]`, the number of rows to send to each rank.
      output_offsets: `[R]`, where each slice starts in its receiver's `output`.
      recv_sizes: `[R]`, the number of rows to receive from each rank.
      axis_name: The mesh axis of the ranks.

    Returns:
      `output`, with the received slices written into it.
    """
    slices = jnp.stack([input_offsets, send_sizes, output_offsets], axis=1)
    sources, sizes, targets = lax.all_to_all(slices, axis_name, 0, 0, tiled=True).T
    within = jnp.arange(len(output))[:, None] - targets
    is_from = (within >= 0) & (within < jnp.minimum(sizes, recv_sizes))
    senders = jnp.argmax(is_from, axis=1)
    rows = jnp.sum(jnp.where(is_from, sources + within, 0), axis=1)
    arrived = lax.all_gather(operand, axis_name)[senders, rows]
    return jnp.where(is_from.any(axis=1)[:, None], arrived, output)
