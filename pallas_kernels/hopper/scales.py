"""Loading the scales of one step of a GEMM from global memory, where they lie as they are stored.

An index past the last block reads the last one. So a scale that spans an axis serves all of it, and
no step reads the scale of another expert, which may be NaN.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import BLOCK, Arrays, Matrix, Ref, Term
from jmoe.pallas_kernels.gpu import widen
from jmoe.pallas_kernels.gpu.epilogue import Place
from jmoe.pallas_kernels.gpu.fragments import load_vector
from jmoe.pallas_kernels.gpu.tiles import GRANULE
from jmoe.pallas_kernels.hopper.config import KernelConfig
from jmoe.pallas_kernels.hopper.mainloops import Scales

# In an accumulator's own layout a thread loads two neighbouring columns as a pair, and their scales
# are not neighbours in memory. This layout loads them one by one, and shuffles can convert it.
_BY_COLUMN = plgpu.Layout.WGMMA_TRANSPOSED


def of_fp8_step(config: KernelConfig, term: Term[Ref], place: Place, k: Array) -> Scales:
    """Loads the scales that multiply the result of a term's step `k`."""
    rows = term.lhs.scales
    assert rows is not None
    offsets = range(0, config.tile_n, config.piece_n)
    return Scales(
        load_vector(rows.at[pl.ds(place.row, config.consumer_m), _block(rows, k)], 0),
        [_load(w, place, i, k, _BY_COLUMN.reduce(0)) for w in term.weights for i in offsets],
        _BY_COLUMN,
    )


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
        parts = [_load(weight, place, i, block, layout) for i in range(0, size, GRANULE)]
        return parts[0] if parts[0].ndim == 0 else jnp.concatenate(parts)

    return [of_block(k * count + i) for i in range(count)]


def _load(weight: Matrix[Ref], place: Place, offset: int, block: Array, layout: object) -> Array:
    """Loads the scale of a tile's columns from `offset` on: one for all, or a vector for 64."""
    scales, column = weight.scales, place.column + offset
    assert scales is not None
    if weight.block[0] != 1:
        row = jnp.minimum(lax.div(column, BLOCK), scales.shape[1] - 1)
        return scales[place.expert, row, _block(scales, block)]
    rows = pl.ds(jnp.minimum(column, scales.shape[1] - GRANULE), GRANULE)
    vector = scales.at[place.expert, rows, _block(scales, block)]
    return plgpu.load(vector, layout=layout, optimized=False)


def _block(scales: Ref, index: Array) -> Array:
    return jnp.minimum(index, scales.shape[-1] - 1)
