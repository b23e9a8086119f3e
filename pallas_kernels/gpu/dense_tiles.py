"""Listing the experts that have a token, for decoding, where each of them gets one dense tile.

Thread block s finds the s-th such expert by bisection, and copies that expert's row of two tables.
No thread block waits for another.
"""

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Ref, Target, TileSchedule
from jmoe.pallas_kernels.glue import DenseRows
from jmoe.pallas_kernels.gpu.fragments import load_vector
from jmoe.pallas_kernels.gpu.launch import grid_index, launch, span
from jmoe.pallas_kernels.gpu.tiles import WGMMA_M


def run(
    num_experts: int, num_tiles: int, tables: DenseRows[Array], target: Target
) -> tuple[TileSchedule[Array], DenseRows[Array]]:
    """Returns the schedule of `num_tiles` dense tiles, and their rows `[M]`.

    Args:
      num_experts: E.
      num_tiles: At least the number of experts that have a token.
      tables: Each expert's tile, `[E, tile_m]`, with E padded to a multiple of 64.
      target: The device.
    """
    tile_m = tables.experts.shape[1]

    def body(
        tables: DenseRows[Ref], outputs: tuple[TileSchedule[Ref], DenseRows[Ref]], _: None
    ) -> None:
        (schedule, rows), tile = outputs, grid_index()
        bands = [
            tables.experts.at[span(i, WGMMA_M)] for i in range(tables.experts.shape[0] // WGMMA_M)
        ]
        # Each expert's own id if it has a token, and otherwise E.
        ids = [plgpu.load(x, layout=plgpu.Layout.WGMMA, optimized=False).min(axis=1) for x in bands]

        def count_below(expert: Array | int) -> Array:
            return jnp.sum(sum(jnp.where(x < expert, 1, 0) for x in ids))

        expert = jnp.int32(0)
        for bit in reversed(range((num_experts - 1).bit_length())):
            later = jnp.minimum(expert + 2**bit, num_experts - 1)
            expert = jnp.where(count_below(later) <= tile, later, expert)
        num_occupied, own = count_below(num_experts), span(tile, tile_m)
        schedule.tile_experts[tile] = expert
        is_occupied = jnp.full(tile_m, tile) < num_occupied
        for table, column, idle in zip(tables, rows, (num_experts, 0), strict=True):
            column[own] = jnp.where(is_occupied, load_vector(table.at[expert], 0), idle)

        @pl.when(tile == 0)
        def _count() -> None:  # Too few tiles must not lead a GEMM out of its buffers.
            schedule.first_tiles[0] = jnp.minimum(num_occupied, num_tiles)

    schedule = TileSchedule(*(ShapeDtypeStruct((n,), jnp.int32) for n in (num_tiles, 1)))
    rows = DenseRows(*(ShapeDtypeStruct((num_tiles * tile_m,), x.dtype) for x in tables))
    return launch(
        "jmoe_dense_tiles", body, tables, (schedule, rows), target=target, grid_size=num_tiles
    )
