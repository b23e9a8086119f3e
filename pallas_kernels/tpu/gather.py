"""Fetching a tile's rows by token inside the kernel, one DMA each and a tile ahead.

Mosaic cannot copy one row of a 2-D array of narrow floats, so each row is laid out as a slab
`[K / 128, 128]` first. The tokens reach scalar memory a tile at a time, so any number of rows fits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jmoe.pallas_kernels.tpu.chips import LANES


class Slabs(NamedTuple):
    """The arrays of a gather, or their specs or references."""

    rows: Any  # [T + 1, K / 128, 128]. The last is zeros, for padding.
    tokens: Any  # [tiles, 1, tile_rows]
    next_tokens: Any  # The same array, read one tile further.


def moves_fewer_bytes(x: jax.Array, num_rows: int, passes: int) -> bool:
    """Whether `passes` gathers in the kernel beat XLA's one, whose result is then read as often."""
    slab = x.shape[1] + -x.shape[1] % (8 * LANES)  # Stored and copied in whole tiles of 8 lines.
    return (
        len(x) * (x.shape[1] + slab) + passes * num_rows * slab
        < (2 + passes) * num_rows * x.shape[1]
    )


def as_slabs(x: jax.Array, tokens: jax.Array, tile_rows: int) -> Slabs:
    rows = jnp.pad(x, ((0, 1), (0, -x.shape[1] % LANES))).reshape(len(x) + 1, -1, LANES)
    tokens = tokens.reshape(-1, 1, tile_rows)
    return Slabs(rows, tokens, tokens)


def specs(slabs: Slabs) -> Slabs:
    """For a grid whose last axis runs over the tiles, with one prefetched argument."""
    block, last = (None, *slabs.tokens.shape[1:]), len(slabs.tokens) - 1

    def tokens(ahead: int) -> pl.BlockSpec:
        def index(*arguments: Any) -> tuple[Any, int, int]:
            return jnp.minimum(arguments[-2] + ahead, last), 0, 0

        return pl.BlockSpec(block, index, memory_space=pltpu.SMEM)

    return Slabs(pl.BlockSpec(memory_space=pl.ANY), tokens(0), tokens(1))


def scratch(slabs: Slabs) -> tuple[Any, Any]:
    """Two tiles, and a semaphore for each."""
    shape = 2, slabs.tokens.shape[2], *slabs.rows.shape[1:]
    return pltpu.VMEM(shape, slabs.rows.dtype), pltpu.SemaphoreType.DMA((2,))


def fetch(axis: int, slabs: Slabs, buffers: Any, semaphores: Any) -> jax.Array:
    """The rows of this step of a grid axis, with K padded to 128s. End it with `finish`."""
    tile, tile_rows = pl.program_id(axis), buffers.shape[1]
    slot = lax.rem(tile, 2)

    def start(tokens: Any, slot: Any, unroll: bool) -> None:
        @pl.loop(0, tile_rows, unroll=unroll)
        def _(row: jax.Array) -> None:
            source = slabs.rows.at[tokens[0, row]]
            pltpu.make_async_copy(source, buffers.at[slot, row], semaphores.at[slot]).start()

    pl.when(tile == 0)(lambda: start(slabs.tokens, 0, unroll=False))
    _wait(buffers, semaphores, slot)
    rows = buffers[slot].reshape(tile_rows, -1)
    # With no loop or condition around them, these are issued in the bundles of the products.
    start(slabs.next_tokens, 1 - slot, unroll=True)
    return rows


def finish(axis: int, buffers: Any, semaphores: Any) -> None:
    """After the last row tile, awaits the rows that were fetched for none."""
    tile = pl.program_id(axis)
    pl.when(tile + 1 == pl.num_programs(axis))(
        lambda: _wait(buffers, semaphores, 1 - lax.rem(tile, 2))
    )


def _wait(buffers: Any, semaphores: Any, slot: jax.Array) -> None:
    """A semaphore counts bytes, padding included, so one wait for the buffer covers its rows."""
    pltpu.make_async_copy(buffers.at[slot], buffers.at[slot], semaphores.at[slot]).wait()
