"""The sizes and buffers of one product over rows on Hopper."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import BLOCK, Gemm, Requantize, Store, SumRows, Target
from jmoe.pallas_kernels.hopper.operands import WIDEST, Arranged, Mode
from jmoe.pallas_kernels.hopper.staging import staging_buffers
from jmoe.pallas_kernels.hopper.tiles import (
    GRANULE,
    WGMMA_ROWS,
    Buffer,
    choose_columns,
    num_stages,
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A product with its tile width chosen. Only the shapes and dtypes of `inputs` are read.

    Attributes:
      scales_by_column: Whether each FP8 step loads a scale for every column.
      columns: The width of a tile of each weight.
    """

    gemm: Gemm
    inputs: Arranged
    mode: Mode
    scales_by_column: bool
    columns: int

    @property
    def warpgroups(self) -> int:
        """Widened weights belong to one warpgroup, which spares a barrier between two."""
        return 2 if self.gemm.tile_rows > WGMMA_ROWS and self.mode != "widen" else 1

    @property
    def height(self) -> int:
        """The rows that one warpgroup multiplies."""
        return max(self.gemm.tile_rows // self.warpgroups, WGMMA_ROWS)

    @property
    def depth(self) -> int:
        """The extent of a step along K. Tall 16-bit tiles take half, to leave room for stages."""
        return GRANULE if self.mode == "floats" and self.warpgroups == 2 else BLOCK

    @property
    def chunk(self) -> int:
        """The columns that pass through the epilogue at once. A derivative needs many registers."""
        if isinstance(self.gemm.outputs[0], Requantize):
            return BLOCK
        return GRANULE // 2 if self.reads_tiles else GRANULE

    @property
    def reads_tiles(self) -> bool:
        """Whether the epilogue reads matrices, as that of an activation's derivative does."""
        return any(x.ndim == 2 for x in self.inputs.per_row)

    @property
    def num_weights(self) -> int:
        return len(self.inputs.weights[0])

    @property
    def width(self) -> int:
        return self.inputs.weights[0][0].values.shape[2 if self.gemm.transposed else 1]

    @property
    def column_tiles(self) -> int:
        return math.ceil(self.width / self.columns)

    @property
    def term_steps(self) -> int:
        return math.ceil(self.inputs.xs[0].shape[1] / self.depth)

    @property
    def steps(self) -> int:
        return len(self.inputs.xs) * self.term_steps

    @property
    def piece(self) -> int:
        """The columns of a weight in one copy. In FP8, also those of one wgmma."""
        return min(self.columns, BLOCK) if self.mode == "fp8" else self.columns

    @property
    def parts(self) -> tuple[int, ...]:
        """The copies in each part of a stage. The rows come with the first."""
        pieces = self.num_weights * self.columns // self.piece
        return (2, *[1] * (pieces - 1)) if self.mode == "fp8" else (1 + pieces,)

    @property
    def stages(self) -> int:
        return num_stages(self.stage(), jax.tree.leaves(self.buffers()))

    def stage(self) -> list[Buffer]:
        """A step's rows, and its weights side by side."""
        x, w = self.inputs.xs[0], self.inputs.weights[0][0].values
        shape = self.num_weights * self.columns, self.depth // (2 if w.dtype == jnp.uint8 else 1)
        return [
            Buffer((self.warpgroups * self.height, self.depth), x.dtype, _row_bytes(x)),
            Buffer(shape[::-1] if self.gemm.transposed else shape, w.dtype, _row_bytes(w)),
        ]

    def buffers(self) -> tuple[dict[str, Buffer], list[Buffer], Buffer | None]:
        """Those for the stores, for the epilogue's matrices, and for widened weights."""
        dtypes = [
            output.dtype if isinstance(output, Store) else jnp.dtype(jnp.float8_e4m3fn)
            for output in self.gemm.outputs
            if not isinstance(output, SumRows)
        ]
        tile = self.warpgroups, self.height, self.columns
        widened = Buffer((2, self.num_weights * self.columns, BLOCK), self.inputs.xs[0].dtype)
        return (
            staging_buffers(dtypes, (self.warpgroups, self.height, self.chunk), self.width),
            [
                Buffer(tile, x.dtype, self.chunk * x.dtype.itemsize)
                for x in self.inputs.per_row
                if x.ndim == 2
            ],
            widened if self.mode == "widen" else None,
        )

    def tile_barriers(self) -> Any:
        """For each warpgroup, the barrier that the epilogue's matrices arrive on."""
        count = len(self.buffers()[1])
        return plgpu.Barrier(num_arrivals=count, num_barriers=self.warpgroups) if count else None

    def fits_registers(self) -> bool:
        """The totals may take 128 registers, or 64 beside scales, widened codes or a derivative."""
        crowded = self.scales_by_column or self.mode == "widen" or self.reads_tiles
        return self.num_weights * self.columns <= (BLOCK if crowded else WIDEST)


def make_plan(gemm: Gemm, inputs: Arranged, mode: Mode, by_column: bool, target: Target) -> Plan:
    """Chooses the width of the tiles."""
    plans = {n: Plan(gemm, inputs, mode, by_column, n) for n in (WIDEST, BLOCK, GRANULE)}
    width = plans[BLOCK].width
    stages = {
        columns: plan.stages
        for columns, plan in plans.items()
        # The scales of widened weights are not padded, so their tiles must end with N.
        if plan.fits_registers()
        and columns >= plan.chunk
        and (mode != "widen" or width % columns == 0)
    }
    return plans[choose_columns(stages, width, len(inputs.schedule.tile_experts), target)]


def _row_bytes(x: jax.Array) -> int:
    return x.shape[-1] * x.dtype.itemsize
