"""Which of a warpgroup's 128 threads holds which element of a tile."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

MMA_M, MMA_K = 16, 16  # The rows and the depth of one `mma.sync` of 16-bit floats.
THREADS = 128
_LANES, _WARPS = 32, 4

Layout = Any  # Pallas exports no type for one.


@dataclasses.dataclass(frozen=True)
class Warps:
    """How the four warps divide a product: `along_m` ways by rows, and the rest by columns."""

    along_m: int

    @property
    def accumulator(self) -> Layout:
        return plgpu.Layout.MMA_ACC(np.float16, m_warps=self.along_m)  # It is so for every type.

    @property
    def singles(self) -> Layout:
        """An accumulator's layout, but with each element by itself, and not in pairs of columns."""
        pairs = self.accumulator.to_mgpu()
        warps, lanes = (tuple(d - 1 for d in dims) for dims in (pairs.warp_dims, pairs.lane_dims))
        tiling = plgpu.Tiling((*pairs.tiling.tiles, (1,)))
        return plgpu.Layout.TILED(tiling, warp_dims=warps, lane_dims=lanes, vector_dim=-1)

    def lhs(self, dtype: DTypeLike) -> Layout:
        return plgpu.Layout.MMA_LHS(dtype, m_warps=self.along_m)

    def rhs(self, dtype: DTypeLike) -> Layout:
        return plgpu.Layout.MMA_RHS(dtype, m_warps=self.along_m)


def by_rows(columns: int, neighbours: int = 1) -> Layout:
    """Returns a layout in which the threads, in order, run along the rows of a tile.

    That is the order in which global memory is fastest. Each thread holds `neighbours` at a time.
    """
    rows = _LANES * neighbours // columns
    return plgpu.Layout.TILED(
        plgpu.Tiling(((_WARPS * rows, columns), (rows, columns), (neighbours,))),
        warp_dims=(-5,),
        lane_dims=(-3, -2),
        vector_dim=-1,
    )


def broadcast(vector: Array, shape: tuple[int, ...], axis: int, layout: Layout) -> Array:
    """Broadcasts a vector along `axis`, or a scalar, to a tile in this layout."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,) * vector.ndim), layout)
