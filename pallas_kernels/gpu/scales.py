"""Loading the weights' scales from global memory, where they lie as they are stored.

An index past the last block reads the last one. So a scale that spans an axis serves all of it, and
no step reads the scale of another expert, which may be NaN.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import BLOCK, Arrays, Matrix, Ref
from jmoe.pallas_kernels.gpu import widen
from jmoe.pallas_kernels.gpu.epilogue import Place
from jmoe.pallas_kernels.gpu.tiles import GRANULE


def of_columns(
    weight: Matrix[Ref],
    place: Place,
    offset: int,
    block: Array,
    layout: object,
    size: int = GRANULE,
) -> Array:
    """Loads the scale of a tile's columns from `offset` on: one for all, or a vector `[size]`."""
    scales, column = weight.scales, place.column + offset
    assert scales is not None
    if weight.block[0] != 1:
        row = jnp.minimum(lax.div(column, BLOCK), scales.shape[1] - 1)
        return scales[place.expert, row, block_within(scales, block)]
    rows = pl.ds(jnp.minimum(column, scales.shape[1] - size), size)
    vector = scales.at[place.expert, rows, block_within(scales, block)]
    return plgpu.load(vector, layout=layout, optimized=False)


def to_widen(weight: Matrix[Ref], place: Place, size: int, k: Array) -> Arrays:
    """Loads the scales that `widen.widen` multiplies into `size` rows of a weight at step `k`.

    Returns:
      For each block that the step covers along K, a scalar or a vector `[size]`. The list is empty
      if the weight has no scales, because the epilogue applies them.
    """
    if weight.scales is None:
        return []
    count, layout = BLOCK // (weight.block[1] or BLOCK), widen.LAYOUT.reduce(1)

    def of_block(block: Array) -> Array:
        parts = [of_columns(weight, place, i, block, layout) for i in range(0, size, GRANULE)]
        return parts[0] if parts[0].ndim == 0 else jnp.concatenate(parts)

    return [of_block(k * count + i) for i in range(count)]


def block_within(scales: Ref, index: Array) -> Array:
    """Returns the index of a block along K, or that of the last block if there are fewer."""
    return jnp.minimum(index, scales.shape[-1] - 1)
