"""One step of a GEMM: loading its operands from a stage, multiplying them, and scaling the result.

Scales that change within a step are folded into the widened weights. Those that hold for a whole
step multiply its float32 result, which rounds nothing. So a chip that widens FP8 codes computes the
same numbers as one that multiplies them.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.ampere import layouts
from jmoe.pallas_kernels.ampere.config import KernelConfig
from jmoe.pallas_kernels.ampere.instructions import reinterpret
from jmoe.pallas_kernels.ampere.widen import Widener
from jmoe.pallas_kernels.base import BLOCK, Arrays, Matrix, Ref, Term
from jmoe.pallas_kernels.codes import read_scale, scale_as_float
from jmoe.pallas_kernels.gpu.epilogue import Place
from jmoe.pallas_kernels.gpu.fragments import load_vector, part_of, vector_layout, zeros
from jmoe.pallas_kernels.gpu.scales import block_within, of_columns


class Scales(NamedTuple):
    """The scales of one step, as they are stored.

    Attributes:
      rows: The scale of each row of the lhs, if it has any.
      columns: For each weight, and each of its blocks within the step, a scalar or a vector.
    """

    rows: Array | None
    columns: list[Arrays]


@dataclasses.dataclass(frozen=True)
class Product:
    """The steps of one term, for a thread block's share of a tile."""

    config: KernelConfig
    term: Term[Ref]
    place: Place

    def load_scales(self, k: Array) -> Scales:
        """Loads the scales of step k from global memory. A step past the last has the last's."""
        config, rows, by_row = self.config, self.term.lhs.scales, None
        if rows is not None:
            own = rows.at[pl.ds(self.place.row, config.block_m), block_within(rows, k)]
            by_row = load_vector(own, 0, config.warps.accumulator)
        count = 0 if config.weight.scales is None else BLOCK // (config.weight.block[1] or BLOCK)
        by_column = [
            [self._load_columns(weight, k * count + i) for i in range(count)]
            for weight in self.term.weights
        ]
        return Scales(by_row, by_column)

    def step(
        self, k: Array, lhs: Ref, rhs: Ref, totals: Arrays, scales: Scales
    ) -> tuple[Arrays, Scales]:
        """Adds the product of a stage to the accumulators. Also returns the next scales."""
        config = self.config
        multiply = self._multiply_widened if config.widens else self._multiply
        # The next scales arrive during a product. FP8 has registers for them only after this one.
        is_late = config.scales_steps and not config.widens
        upcoming = None if is_late else self.load_scales(k + 1)
        if config.scales_steps:
            fresh = [zeros((config.block_m, config.tile_n), config.warps.accumulator)] * len(totals)
            each = zip(totals, multiply(lhs, rhs, fresh, scales), scales.columns, strict=True)
            totals = [total + self._scaled(x, scales.rows, own) for total, x, own in each]
        else:
            totals = [*multiply(lhs, rhs, totals, scales)]
        return totals, upcoming or self.load_scales(k + 1)

    @property
    def _widener(self) -> Widener:
        return Widener(self.config.weight, self.term.lhs.values.dtype, self.config.warps)

    def _load_columns(self, weight: Matrix[Ref], block: Array) -> Array:
        config, size = self.config, self.config.chunk_n
        # An accumulator's own layout would load pairs, and these scales lie apart in memory.
        layout = vector_layout(1, config.warps.singles)
        layout = self._widener.scales_layout if config.folds_scales else layout
        offsets = range(0, config.tile_n if weight.block[0] == 1 else 1, size)
        parts = [of_columns(weight, self.place, i, block, layout, size) for i in offsets]
        return parts[0] if len(parts) == 1 else jnp.concatenate(parts)

    def _multiply(self, lhs: Ref, rhs: Ref, totals: Arrays, _: Scales) -> Iterator[Array]:
        """Yields each product before it loads the next weight, so that fewer registers are live."""
        warps, slabs = self.config.warps, [rhs.at[i] for i in range(rhs.shape[0])]
        rows, layout = plgpu.load(lhs.at[0], layout=warps.lhs(lhs.dtype)), warps.rhs(rhs.dtype)
        if self.config.gemm.transposed:
            weight = jnp.concatenate([plgpu.load(x, layout=layout) for x in slabs], axis=1)
            yield plgpu.mma(totals[0], rows, weight)
        else:
            for total, slab in zip(totals, slabs, strict=True):
                yield plgpu.mma(total, rows, plgpu.load(slab.transpose((1, 0)), layout=layout))

    def _multiply_widened(self, lhs: Ref, rhs: Ref, totals: Arrays, scales: Scales) -> Arrays:
        config, (num_slabs, _, width) = self.config, lhs.shape
        weights = [
            self._widener.slices(rhs.at[i], own if config.folds_scales else [])
            for i, own in enumerate(scales.columns)
        ]
        for slab in range(num_slabs):
            rows = plgpu.load(lhs.at[slab], layout=config.warps.lhs(lhs.dtype))
            for start in range(0, width, layouts.MMA_K):
                part = part_of([rows], (0, start), (len(rows), layouts.MMA_K))
                totals = [plgpu.mma(x, part, next(w)) for x, w in zip(totals, weights, strict=True)]
        return totals

    def _scaled(self, partial: Array, rows: Array | None, columns: Arrays) -> Array:
        """Multiplies a step's result by each row's scale and by each column's, if it has any."""
        if not columns:
            return partial
        warps, (scale,) = self.config.warps, columns
        layout, by_row = warps.accumulator, 1.0 if rows is None else scale_as_float(rows)
        if scale.ndim == 0:  # Mosaic GPU can take the bits only of a vector.
            scale = layouts.broadcast(scale, partial.shape[:1], 0, vector_layout(0, layout))
            return partial * layouts.broadcast(read_scale(scale) * by_row, partial.shape, 0, layout)
        in_pairs = vector_layout(1, warps.singles), vector_layout(1, layout)
        by_column = reinterpret(read_scale(scale), jnp.float32, in_pairs)
        factors = layouts.broadcast(by_column, partial.shape, 1, layout)
        if rows is not None:
            factors *= layouts.broadcast(scale_as_float(rows), partial.shape, 0, layout)
        return partial * factors
