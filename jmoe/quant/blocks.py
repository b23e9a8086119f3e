"""The geometry of blocks over an array's last two axes."""

import jax
import jax.numpy as jnp
from jax import lax

Block = tuple[int | None, int | None]
WITHIN_BLOCK = (-3, -1)


def _extents(shape: tuple[int, ...], block: Block) -> tuple[int, int]:
    rows, columns = (
        max(min(extent or size, size), 1) for extent, size in zip(block, shape[-2:], strict=True)
    )
    return rows, columns


def grid_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """The shape of an array with one entry for each block."""
    rows, columns = _extents(shape, block)
    return (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))


def split(x: jax.Array, block: Block) -> jax.Array:
    """`[..., N, K]` as `[..., N / n, n, K / k, k]`, with the edge blocks filled with zeros."""
    rows, columns = _extents(x.shape, block)
    *leading, down, across = grid_shape(x.shape, block)
    padding = [(0, down * rows - x.shape[-2]), (0, across * columns - x.shape[-1])]
    return jnp.pad(x, [(0, 0)] * len(leading) + padding).reshape(
        *leading, down, rows, across, columns
    )


def join(blocks: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Undoes `split`."""
    *leading, down, rows, across, columns = blocks.shape
    return blocks.reshape(*leading, down * rows, across * columns)[..., : shape[-2], : shape[-1]]


def spread(grid: jax.Array) -> jax.Array:
    """Lets one entry for each block broadcast against the result of `split`."""
    return grid[..., :, None, :, None]


def largest_magnitude(x: jax.Array, axis: int | tuple[int, ...]) -> jax.Array:
    """`max(abs(x))` as float32, NaN if any value is.

    It compares bit patterns, because a float `max` loses NaN in large arrays before jax 0.12.
    """
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) & 0x7FFFFFFF
    return lax.bitcast_convert_type(jnp.max(bits, axis, initial=0), jnp.float32)
