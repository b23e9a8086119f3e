"""Splitting an array's last two axes `[N, K]` into the blocks `[n, k]` that share a scale."""

import jax
import jax.numpy as jnp
from jax import lax

Block = tuple[int | None, int | None]  # Rows and columns. `None` spans the whole axis.
WITHIN_BLOCK = (-3, -1)  # The axes of `split`'s result that run within one block.


def _extents(shape: tuple[int, ...], block: Block) -> tuple[int, int]:
    """Returns a block's rows and columns in an array of `shape`, at most the array's own."""
    rows, columns = (
        max(min(extent or size, size), 1) for extent, size in zip(block, shape[-2:], strict=True)
    )
    return rows, columns


def grid_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """Returns `[..., ceil(N / n), ceil(K / k)]`, the shape that has one entry for each block."""
    rows, columns = _extents(shape, block)
    return (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))


def split(x: jax.Array, block: Block) -> jax.Array:
    """Reshapes `[..., N, K]` to `[..., N / n, n, K / k, k]`, padding the edge blocks with zeros."""
    rows, columns = _extents(x.shape, block)
    *leading, grid_rows, grid_columns = grid_shape(x.shape, block)
    padding = [(0, grid_rows * rows - x.shape[-2]), (0, grid_columns * columns - x.shape[-1])]
    return jnp.pad(x, [(0, 0)] * len(leading) + padding).reshape(
        *leading, grid_rows, rows, grid_columns, columns
    )


def join(blocks: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Undoes `split`, for an array whose shape was `shape`."""
    *leading, grid_rows, rows, grid_columns, columns = blocks.shape
    return blocks.reshape(*leading, grid_rows * rows, grid_columns * columns)[
        ..., : shape[-2], : shape[-1]
    ]


def spread(grid: jax.Array) -> jax.Array:
    """Adds axes to an array with one entry for each block, so that it broadcasts over `split`'s."""
    return grid[..., :, None, :, None]


def largest_magnitude(x: jax.Array, axis: int | tuple[int, ...]) -> jax.Array:
    """Returns `max(abs(x))` along `axis` as float32, or NaN if any of the values is NaN.

    It compares bit patterns, because a float `max` loses NaN in large arrays before jax 0.12.
    """
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) & 0x7FFFFFFF
    return lax.bitcast_convert_type(jnp.max(bits, axis, initial=0), jnp.float32)
