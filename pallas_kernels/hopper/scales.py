"""Loading the scales of one step of a GEMM, by the rules of `gpu/scales.py`."""

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Ref, Term
from jmoe.pallas_kernels.gpu.epilogue import Place
from jmoe.pallas_kernels.gpu.fragments import load_vector
from jmoe.pallas_kernels.gpu.scales import block_within, of_columns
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
