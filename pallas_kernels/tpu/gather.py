"""Gathering a tile's rows by token inside a kernel, with one DMA from HBM for each row.

Mosaic cannot copy a single row of a 2-D array whose elements are narrower than 32 bits. So XLA
first reshapes each row to a slab `[K / 128, 128]`. The token indices reach scalar memory (SMEM) one
tile at a time, so there is no limit on the number of rows.

The gather is double-buffered. Tile t uses buffer `t % 2` and that buffer's semaphore. At each step
`fetch` does this:

1. At tile 0, start the DMAs of tile 0, since no earlier step has.
2. Wait for this tile's DMAs, and read its buffer.
3. Start the next tile's DMAs into the other buffer, which the previous step has finished reading.

Step 3 is unconditional, so the last tile also starts DMAs, whose rows are never used. `finish`
waits for them. That leaves both semaphores at zero, as the next pass over the tiles and the end of
the kernel require.
"""

from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jmoe.pallas_kernels.base import Leaf, Ref
from jmoe.pallas_kernels.tpu.chips import LANES


class Slabs(NamedTuple, Generic[Leaf]):
    """The inputs of a gather.

    Attributes:
      rows: `[T + 1, K / 128, 128]`, which stays in HBM. The last slab is zeros, for padding rows.
      tokens: `[tiles, 1, tile_m]`, the token of each row. A step sees those of its own tile.
      next_tokens: The same array, of which a step sees the next tile.
    """

    rows: Leaf
    tokens: Leaf
    next_tokens: Leaf


def moves_fewer_bytes(x: Array, num_rows: int, passes: int) -> bool:
    """Returns whether gathering in the kernel moves fewer bytes than gathering in XLA.

    The first copies `x` to slabs once, and reads a slab for each row in each pass. The second reads
    and writes each row once, and the kernel then reads it in each pass.

    Args:
      x: The tokens `[T, K]`.
      num_rows: M, the number of rows to gather.
      passes: How often the kernel goes over the rows, which is once for each column tile.
    """
    num_tokens, k = x.shape
    slab = k + -k % (8 * LANES)  # A slab is stored and copied in whole units of 8 x 128.
    return num_tokens * (k + slab) + passes * num_rows * slab < (2 + passes) * num_rows * k


def as_slabs(x: Array, tokens: Array, tile_m: int) -> Slabs[Array]:
    """Lays out `x [T, K]` and `tokens [M]` for a gather in tiles of `tile_m` rows."""
    rows = jnp.pad(x, ((0, 1), (0, -x.shape[1] % LANES))).reshape(len(x) + 1, -1, LANES)
    tokens = tokens.reshape(-1, 1, tile_m)
    return Slabs(rows, tokens, tokens)


def specs(slabs: Slabs[Array]) -> Slabs[pl.BlockSpec]:
    """Returns the specs for a kernel that prefetches one argument, with tiles on its last axis."""
    shape, last_tile = (None, *slabs.tokens.shape[1:]), len(slabs.tokens) - 1

    def tokens(ahead: int) -> pl.BlockSpec:
        def index(*arguments: Array) -> tuple[Array, int, int]:
            *_, tile, _prefetched = arguments
            return jnp.minimum(tile + ahead, last_tile), 0, 0

        return pl.BlockSpec(shape, index, memory_space=pltpu.SMEM)

    return Slabs(pl.BlockSpec(memory_space=pl.ANY), tokens(0), tokens(1))


def scratch(slabs: Slabs[Array]) -> tuple[pl.MemoryRef, pl.MemoryRef]:
    """Returns the types of the two buffers `[2, tile_m, K / 128, 128]` and of their semaphores."""
    shape = 2, slabs.tokens.shape[2], *slabs.rows.shape[1:]
    return pltpu.VMEM(shape, slabs.rows.dtype), pltpu.SemaphoreType.DMA((2,))


def fetch(axis: int, slabs: Slabs[Ref], buffers: Ref, semaphores: Ref) -> Array:
    """Returns this step's rows `[tile_m, K]`, with K padded to 128s, and prefetches the next.

    Call this exactly once in every step, and call `finish` at the end of the step.

    Args:
      axis: The grid axis that counts the row tiles. Its steps must run in order.
      slabs: The inputs, as `specs` describes them.
      buffers: The buffers that `scratch` describes.
      semaphores: The semaphores that `scratch` describes.
    """
    tile, tile_m = pl.program_id(axis), buffers.shape[1]
    current = lax.rem(tile, 2)

    def start(tokens: Ref, buffer: Array | int, unroll: bool) -> None:
        @pl.loop(0, tile_m, unroll=unroll)
        def _(row: Array) -> None:
            source = slabs.rows.at[tokens[0, row]]
            pltpu.make_async_copy(source, buffers.at[buffer, row], semaphores.at[buffer]).start()

    pl.when(tile == 0)(lambda: start(slabs.tokens, 0, unroll=False))
    _wait(buffers, semaphores, current)
    rows = buffers[current].reshape(tile_m, -1)
    # With no loop or condition around these DMAs, the compiler issues them in the same instruction
    # bundles as the matrix multiplication.
    start(slabs.next_tokens, 1 - current, unroll=True)
    return rows


def finish(axis: int, buffers: Ref, semaphores: Ref) -> None:
    """At the last step of grid axis `axis`, waits for the DMAs that `fetch` started in excess."""
    tile = pl.program_id(axis)
    pl.when(tile + 1 == pl.num_programs(axis))(
        lambda: _wait(buffers, semaphores, 1 - lax.rem(tile, 2))
    )


def _wait(buffers: Ref, semaphores: Ref, buffer: Array) -> None:
    """Waits for the DMAs of all the rows of one buffer.

    A DMA semaphore counts bytes, padding included. So it is enough to wait for one copy the size of
    the whole buffer, which is only described here and never started.
    """
    pltpu.make_async_copy(buffers.at[buffer], buffers.at[buffer], semaphores.at[buffer]).wait()
