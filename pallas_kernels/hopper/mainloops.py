"""The loops along K. Each returns a warpgroup's float32 products, in pieces from left to right.

Neither the interpreter nor the compiler notices a stage that is refilled while a wgmma still reads
it, or a wgmma that misses a fence. So each release and each fence here says why it is safe.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Arrays
from jmoe.pallas_kernels.hopper.pipeline import Ring


class Steps(NamedTuple):
    """The steps of one tile: `count` of them, from `first` on."""

    ring: Ring
    first: jax.Array
    count: Any


class Scales(NamedTuple):
    """One step's scales: a vector along the rows and, for each piece, a scalar or a vector."""

    rows: jax.Array
    columns: Arrays


def load_vector(reference: Any, axis: int) -> jax.Array:
    """A vector from global memory, laid out along one axis of an accumulator.

    Reading it from the ring would cost a fence at each step.
    """
    return plgpu.load(reference, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def spread(vector: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Such a vector, repeated across a tile."""
    return lax.broadcast_in_dim(vector, shape, (axis,))


def accumulate(
    steps: Steps, shape: tuple[int, int], operands: Callable[..., tuple[Any, Any]]
) -> Arrays:
    """Sums 16-bit products in the tensor cores, with one wgmma always in flight.

    Args:
      steps: The steps, of which there may be none.
      shape: The shape of the result.
      operands: From the index of a step within the tile and its buffers to the wgmma's operands.
    """
    ring, first, count = steps

    def run(accumulator: Any) -> jax.Array:
        @pl.loop(0, count)
        def _(k: jax.Array) -> None:
            plgpu.wgmma(accumulator, *operands(k, *ring.wait(first + k)))
            # Only this step's wgmma is still in flight after this, so the last stage is free.
            plgpu.wgmma_wait(1)
            pl.when(k > 0)(lambda: ring.release(first + k - 1))

        return accumulator[...]

    total = pl.run_scoped(run, plgpu.ACC(shape, jnp.float32))
    # Reading the accumulator has waited for every wgmma.
    pl.when(jnp.asarray(count > 0))(lambda: ring.release(first + count - 1))
    return [total]


def promote(
    steps: Steps,
    shape: tuple[int, int],
    operands: Callable[..., tuple[Any, Any]],
    scales: Callable[[jax.Array], Scales] | None,
) -> Arrays:
    """Sums FP8 products in registers, from a fresh accumulator for each step.

    The tensor cores keep too few bits to sum FP8 over all of K. Each part of a stage is a piece of
    the result. They are multiplied in turn, since the registers hold two totals and only one
    accumulator; the other warpgroup fills the gaps. The wait between them also keeps the assembler
    from overlapping their accumulators, which would spill.

    Args:
      steps: The steps, of which there may be none.
      shape: The shape of one piece.
      operands: From a step's buffers to the left operand and the right one, `[N, K]`.
      scales: Loads the scales of a step within the tile. It is also asked for the one past the end.
    """
    ring, first, count = steps
    num_pieces = len(ring.parts)

    def multiply(left: Any, right: Any) -> jax.Array:
        def run(accumulator: Any) -> jax.Array:
            plgpu.wgmma(accumulator, left, right.transpose((1, 0)))
            return accumulator[...]

        return pl.run_scoped(run, plgpu.ACC(shape, jnp.float32))

    def body(k: jax.Array, carry: tuple[Arrays, Any]) -> tuple[Arrays, Any]:
        totals, now = list(carry[0]), carry[1]
        ahead = scales and scales(k + 1)  # A step early, which hides their latency.
        for piece in range(num_pieces):
            left, right = operands(*ring.wait(first + k, piece))
            part = multiply(left, right.at[pl.ds(piece * shape[1], shape[1])])
            if piece == num_pieces - 1:
                ring.release(first + k)  # Reading each accumulator has waited for its wgmma.
            totals[piece] += part if now is None else part * _outer(now, piece, shape)
        return totals, ahead

    zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)
    return lax.fori_loop(0, count, body, ([zeros] * num_pieces, scales and scales(jnp.int32(0))))[0]


def _outer(scales: Scales, piece: int, shape: tuple[int, int]) -> jax.Array:
    columns = scales.columns[piece]
    if columns.ndim == 0:
        return spread(scales.rows * columns, shape, 0)
    return spread(scales.rows, shape, 0) * spread(columns, shape, 1)


def columns_of(pieces: Arrays, start: int, size: int) -> jax.Array:
    """Some columns of a mainloop's result, which lie within one piece."""
    piece, offset = divmod(start, pieces[0].shape[1])
    return lax.slice(pieces[piece], (0, offset), (len(pieces[piece]), offset + size))
