"""Tiles and vectors in a warpgroup's registers, by default laid out like a wgmma's accumulator."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Arrays, Ref


def vector_layout(axis: int, layout: Any = plgpu.Layout.WGMMA) -> object:
    """Returns the layout of a vector along the rows (axis 0) or the columns of a tile."""
    return layout.reduce(1 - axis)


def load_vector(ref: Ref, axis: int, layout: Any = plgpu.Layout.WGMMA) -> Array:
    """Loads a vector from global memory, in the `vector_layout` of this axis.

    Vectors bypass the ring, because reading them from a stage would cost a fence at every step.
    """
    return plgpu.load(ref, layout=vector_layout(axis, layout), optimized=False)


def broadcast_vector(vector: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Broadcasts a vector that lies along `axis` to a tile of this shape."""
    return lax.broadcast_in_dim(vector, shape, (axis,))


def zeros(shape: tuple[int, int], layout: Any = plgpu.Layout.WGMMA) -> Array:
    """Returns a float32 tile of zeros, laid out like an accumulator."""
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)


def part_of(pieces: Arrays, start: tuple[int, int], shape: tuple[int, int]) -> Array:
    """Returns the part of a mainloop's result from a row and a column. It must lie in one piece."""
    row, (piece, column) = start[0], divmod(start[1], pieces[0].shape[1])
    return lax.slice(pieces[piece], (row, column), (row + shape[0], column + shape[1]))
