"""A consumer's loop along K, which turns the steps of one tile into float32 accumulators.

Both loops return the consumer's rows of the tile in registers, as a list of pieces that lie side by
side along N.

A wgmma is asynchronous: it goes on reading shared memory after it has been issued. Neither the
interpreter nor the compiler notices a stage that is refilled meanwhile, or a wgmma that misses a
fence. So each release and each fence in this folder has a comment that says why it is safe.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Arrays, Ref
from jmoe.pallas_kernels.codes import read_scale, scale_as_float
from jmoe.pallas_kernels.gpu.fragments import broadcast_vector, zeros
from jmoe.pallas_kernels.hopper.ring import Ring


class Steps(NamedTuple):
    """The steps of one tile, which begin at the ring's step `first`. There may be none."""

    ring: Ring
    first: Array
    num_steps: Array | int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scales:
    """The scales of one FP8 step, as they are stored.

    Attributes:
      rows: The scale of each row of the accumulator.
      columns: For each piece, one scale for all its columns, or a vector with one for each.
      layout: The layout of the tiles that such vectors are the columns of.
    """

    rows: Array
    columns: Arrays
    layout: object = dataclasses.field(default=plgpu.Layout.WGMMA, metadata={"static": True})


def accumulate_16bit(
    steps: Steps, shape: tuple[int, int], operands: Callable[[Array, Ref, Ref], tuple[Ref, Ref]]
) -> Arrays:
    """Multiplies 16-bit floats and sums them in the tensor cores. The result is a single piece.

    Each step issues its wgmma before it waits for the previous one, which keeps the tensor cores
    busy. So a stage is released one step late, and the last one after the loop.

    Args:
      steps: The tile's steps.
      shape: The shape `[m, n]` of the accumulator.
      operands: Maps a step's index within the tile, and the lhs and rhs buffers of its stage, to
        the wgmma's operands `[m, k]` and `[k, n]`.
    """
    ring, first, count = steps

    def run(accumulator: Ref) -> Array:
        @pl.loop(0, count)
        def _(k: Array) -> None:
            plgpu.wgmma(accumulator, *operands(k, *ring.wait(first + k)))
            # After this wait only step k's wgmma is in flight, so step k - 1's stage is free.
            plgpu.wgmma_wait(1)
            pl.when(k > 0)(lambda: ring.release(first + k - 1))

        return accumulator[...]

    total = pl.run_scoped(run, plgpu.ACC(shape, jnp.float32))
    # Reading the accumulator has waited for every wgmma, so the last step's stage is free too.
    pl.when(jnp.asarray(count > 0))(lambda: ring.release(first + count - 1))
    return [total]


def accumulate_fp8(
    steps: Steps,
    shape: tuple[int, int],
    operands: Callable[[Array, int, Ref, Ref], tuple[Ref, Ref]],
    scales: Callable[[Array], Scales] | None,
    totals: Arrays | None = None,
) -> Arrays:
    """Multiplies FP8 codes, and adds each step's scaled result to float32 totals in registers.

    The tensor cores keep too few bits to sum FP8 over all of K. So each step starts from a fresh
    accumulator, which is then promoted to float32, as in DeepGEMM.

    Each part of a stage gives one piece of the result. The pieces are multiplied one after another,
    because the registers have room for two totals and only one accumulator. The other consumer uses
    the tensor cores in the gaps. The barrier wait between two pieces also keeps the assembler from
    overlapping their accumulators, which would spill registers.

    Args:
      steps: The tile's steps.
      shape: The shape `[m, n]` of one piece.
      operands: Maps a step's index within the tile, a piece's index, and the lhs and rhs buffers of
        the stage, to the wgmma's operands `[m, k]` and `[n, k]`.
      scales: Loads the scales of a step, given its index within the tile. It is also called for the
        step after the last, whose scales go unused. `None` if the epilogue applies the scales.
      totals: The result of earlier steps to add to, if there is one.
    """
    ring, first, count = steps
    num_pieces = len(ring.type.copies_per_part)

    def multiply(lhs: Ref, rhs: Ref) -> Array:
        def run(accumulator: Ref) -> Array:
            plgpu.wgmma(accumulator, lhs, rhs.transpose((1, 0)))
            return accumulator[...]

        return pl.run_scoped(run, plgpu.ACC(shape, jnp.float32))

    def body(k: Array, carry: tuple[Arrays, Scales | None]) -> tuple[Arrays, Scales | None]:
        totals, current = list(carry[0]), carry[1]
        # The next step's scales are loaded now, which hides the latency of global memory.
        upcoming = None if scales is None else scales(k + 1)
        for piece in range(num_pieces):
            partial = multiply(*operands(k, piece, *ring.wait(first + k, piece)))
            if piece == num_pieces - 1:
                # Reading each piece's accumulator has waited for its wgmma, so the stage is free.
                ring.release(first + k)
            totals[piece] += partial if current is None else partial * _outer(current, piece, shape)
        return totals, upcoming

    first_scales = None if scales is None else scales(jnp.int32(0))
    return lax.fori_loop(0, count, body, (totals or [zeros(shape)] * num_pieces, first_scales))[0]


def _outer(scales: Scales, piece: int, shape: tuple[int, int]) -> Array:
    """Returns the scale of each element of a piece: its row's scale times its column's."""
    rows, columns = scale_as_float(scales.rows), scales.columns[piece]
    if columns.ndim == 0:  # Mosaic GPU can take the bits only of a vector.
        return broadcast_vector(rows * read_scale(jnp.full(rows.shape, columns)), shape, 0)
    by_column = plgpu.layout_cast(
        broadcast_vector(scale_as_float(columns), shape, 1), scales.layout
    )
    by_row = plgpu.layout_cast(broadcast_vector(rows, shape, 0), plgpu.Layout.WGMMA)
    return plgpu.layout_cast(
        by_row * plgpu.layout_cast(by_column, plgpu.Layout.WGMMA), plgpu.Layout.WGMMA
    )
