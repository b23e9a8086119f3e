"""Loading the scales of one step of a GEMM, by the rules of `gpu/scales.py`."""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import BLOCK, Arrays, Matrix, Ref, Term
from jmoe.pallas_kernels.gpu import widen
from jmoe.pallas_kernels.gpu.epilogue import Place
from jmoe.pallas_kernels.gpu.fragments import load_vector
from jmoe.pallas_kernels.gpu.scales import block_within, of_columns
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
        load_vector(rows.at[pl.ds(place.row, config.consumer_m), block_within(rows, k)], 0),
        [of_columns(w, place, i, k, _BY_COLUMN.reduce(0)) for w in term.weights for i in offsets],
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
        parts = [of_columns(weight, place, i, block, layout) for i in range(0, size, GRANULE)]
        return parts[0] if parts[0].ndim == 0 else jnp.concatenate(parts)

    return [of_block(k * count + i) for i in range(count)]
