"""The consumer's reads of sums from tensor memory, with the scales that the tensor cores refuse.

They take no float32 scale. So FP8 codes with such scales are summed only as far as a scale reaches,
and the consumer promotes each sum: it scales it, and adds it to totals in its registers.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Arrays, Ref
from jmoe.pallas_kernels.blackwell.ring import Ring
from jmoe.pallas_kernels.blackwell.ring_type import LANES
from jmoe.pallas_kernels.blackwell.scales import Scales, loop_with_prefetch
from jmoe.pallas_kernels.codes import read_scale, scale_as_float
from jmoe.pallas_kernels.gpu import fragments
from jmoe.pallas_kernels.gpu.fragments import broadcast_vector, vector_layout

LAYOUT = plgpu.Layout.TCGEN05
CHUNK_N = 32  # The columns that are read at once. They take as many registers in each thread.
# In `LAYOUT` a thread loads two neighbouring columns as a pair, so their scales must be neighbours
# in memory. This layout loads them one by one, and shuffles can convert it.
_BY_COLUMN = plgpu.Layout.TCGEN05_TRANSPOSED


class Factors(NamedTuple):
    """The scales of one sum, as they are stored.

    Attributes:
      rows: The scale of each row.
      columns: For each chunk, a vector with a scale for each column. Or one scalar for them all.
    """

    rows: Array
    columns: Arrays


class Outer(NamedTuple):
    """The scales of the sums of one tile, which begins at this row and column."""

    lhs: Scales
    rhs: Scales
    row: Array
    column: Array

    def load(self, depth: Array, num_columns: int) -> Factors:
        """Loads the scales of the `depth`-th block."""
        rows = self.lhs.load(self.row, LANES, depth, vector_layout(0, LAYOUT))
        columns = []
        for start in range(0, num_columns, CHUNK_N):
            layout = vector_layout(1, self._layout)
            columns.append(self.rhs.load(self.column + start, CHUNK_N, depth, layout))
            if columns[0].ndim == 0:
                break
        return Factors(rows, columns)

    def scale(self, chunk: Array, index: int, factors: Factors) -> Array:
        """Multiplies the `index`-th chunk of a sum by its rows' and its columns' scales."""
        rows, columns = scale_as_float(factors.rows), factors.columns
        if columns[0].ndim == 0:  # Mosaic GPU can take the bits only of a vector.
            rows *= read_scale(jnp.full(rows.shape, columns[0]))
        else:
            by_column = broadcast_vector(scale_as_float(columns[index]), chunk.shape, 1)
            chunk *= plgpu.layout_cast(plgpu.layout_cast(by_column, self._layout), LAYOUT)
        return chunk * plgpu.layout_cast(broadcast_vector(rows, chunk.shape, 0), LAYOUT)

    @property
    def _layout(self) -> object:
        return LAYOUT if self.rhs.depth_first else _BY_COLUMN


def read(columns: Ref) -> Array:
    """Loads some columns of tensor memory. `plgpu.wait_load_tmem` must precede their next write."""
    return plgpu.async_load_tmem(columns, layout=LAYOUT)


def for_each_pass(
    first: Array, size: int, end: Array | int, width: int, visit: Callable[[Array], None]
) -> None:
    """Calls `visit` with the offset of every `width` of a tile's columns that begin before `end`.

    The tile has `size` columns from `first` on. A loop keeps the code of an epilogue short.
    """
    count = lax.div(jnp.clip(end - first, 0, size) + width - 1, width)
    pl.loop(0, count)(lambda i: visit(i * width))


def zeros(num_columns: int) -> Arrays:
    """Returns the chunks of a tile of zeros."""
    return [fragments.zeros((LANES, CHUNK_N), LAYOUT)] * (num_columns // CHUNK_N)


def promote(
    ring: Ring,
    first: Array,
    count: Array | int,
    outer: Outer,
    totals: Arrays,
    depth_of: Callable[[Array], Array] = lambda i: i,
) -> Arrays:
    """Adds `count` sums from the ring's `first` on, times their scales, to the chunks of `totals`.

    `depth_of` maps the index of a sum from 0 to that of its block of scales.
    """

    def add(i: Array, factors: Factors, totals: Arrays) -> Arrays:
        columns = ring.take(first + i)
        totals = [
            total + outer.scale(read(columns(j * CHUNK_N, CHUNK_N)), j, factors)
            for j, total in enumerate(totals)
        ]
        ring.release(first + i)
        return totals

    return loop_with_prefetch(
        count, lambda i: outer.load(depth_of(i), ring.type.columns), add, totals
    )
