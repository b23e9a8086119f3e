"""The order in which persistent thread blocks take the tiles of an output.

The tiles are numbered in strips of a few row tiles, and column by column within a strip, so that
the tiles which run at the same time find each other's operands in L2. Thread block b takes the
tiles b, b + grid_size, and so on. The tiles that all thread blocks take at once are a wave.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jmoe.pallas_kernels.base import Ref, Target
from jmoe.pallas_kernels.gpu.launch import grid_index
from jmoe.pallas_kernels.gpu.tiles import num_sms

Carry = TypeVar("Carry")


def num_blocks(target: Target) -> int:
    """Returns the number of persistent thread blocks, which is one for each SM."""
    return target.trial.num_blocks if target.trial else num_sms(target)


def num_occupied(first_tiles: Ref) -> Array:
    """Returns the number of occupied row tiles, which is the last entry of `first_tiles`."""
    return first_tiles[first_tiles.shape[0] - 1]


def row_tiles_of_split(first_tiles: Ref, split: Array, num_splits: int) -> Array:
    """Returns how many of the row tiles `split`, `split + num_splits`, and so on are occupied."""
    return lax.div(num_occupied(first_tiles) - split + num_splits - 1, num_splits)


def for_each_tile(
    visit: Callable[[Array, Array, Array, Carry], Carry],
    carry: Carry,
    num_tiles: tuple[Array | int, int],
    *,
    grid_size: int,
    raster_m: int,
) -> Carry:
    """Calls `visit(wave, m_index, n_index, carry)` on each tile of the calling thread block.

    Args:
      visit: Works on one tile, and returns the next carry.
      carry: The first carry.
      num_tiles: The output's tiles along its rows and along its columns.
      grid_size: The number of thread blocks, or of pairs of them.
      raster_m: The row tiles in a strip.
    """
    (m_tiles, n_tiles), first = num_tiles, grid_index()

    def body(wave: Array, carry: Carry) -> Carry:
        tile = first + wave * grid_size
        strip_start = lax.div(tile, raster_m * n_tiles) * raster_m
        strip_m = jnp.minimum(m_tiles - strip_start, raster_m)  # The last may be shorter.
        within = tile - strip_start * n_tiles
        return visit(wave, strip_start + lax.rem(within, strip_m), lax.div(within, strip_m), carry)

    num_waves = lax.div(m_tiles * n_tiles - first + grid_size - 1, grid_size)
    return lax.fori_loop(0, num_waves, body, carry)
