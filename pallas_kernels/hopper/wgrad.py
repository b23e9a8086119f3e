"""The Hopper weight gradient kernel: `lhs.T @ rhs` over each expert's own rows.

The output is `[E, N, K]`, and the sum runs along M. So in this file a tile's rows lie along N, its
columns along K, and a step covers some of an expert's rows. One thread block sums a whole tile, so
there are no atomics and results repeat exactly. An expert without rows takes no steps and stores
zeros. The only synchronisation is that of `pipeline.py` and `staging.py`.

16-bit operands are read as they lie, and the wgmma transposes them. It cannot transpose FP8, so XLA
first transposes FP8 operands to `[N, M]` and `[K, M]`.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from jmoe.pallas_kernels.base import BLOCK, Arrays, Matrix, Ref, Target, WgradOperands, gather_rows
from jmoe.pallas_kernels.hopper import mainloops
from jmoe.pallas_kernels.hopper.mainloops import Scales, Steps, load_vector
from jmoe.pallas_kernels.hopper.operands import pad, transpose_codes
from jmoe.pallas_kernels.hopper.pipeline import Copies, Ring, Span, launch, warpgroup
from jmoe.pallas_kernels.hopper.staging import Stores, staging_buffers
from jmoe.pallas_kernels.hopper.tiles import (
    GRANULE,
    MAX_TILE_N,
    WGMMA_M,
    Buffer,
    choose_tile_n,
    num_stages,
)

_CONSUMERS = 2
_TILE_ROWS = _CONSUMERS * WGMMA_M
_FP8_STEP, _FLOAT_STEP = BLOCK, GRANULE  # The extent of a step along M.


def run(dtype: np.dtype, operands: WgradOperands, target: Target) -> Array:
    """Returns the weight gradient `[E, N, K]` in `dtype`."""
    schedule, (lhs_tokens, rhs_tokens) = operands.schedule, operands.tokens
    lhs = Matrix(gather_rows(operands.lhs.values, lhs_tokens), operands.lhs.scales)
    rhs = Matrix(gather_rows(operands.rhs.values, rhs_tokens), operands.rhs.scales)
    (m, n), k, num_experts = lhs.values.shape, rhs.values.shape[1], len(schedule.first_tiles) - 1
    padded_n, padded_k = n + -n % GRANULE, k + -k % GRANULE
    is_fp8 = lhs.scales is not None
    staging = staging_buffers([dtype], (_CONSUMERS, WGMMA_M, GRANULE), padded_k)

    def stage(tile_columns: int) -> list[Buffer]:
        if is_fp8:
            return [
                Buffer((_TILE_ROWS, _FP8_STEP), lhs.values.dtype),
                Buffer((tile_columns, _FP8_STEP), rhs.values.dtype),
            ]
        return [
            Buffer((_CONSUMERS, _FLOAT_STEP, WGMMA_M), lhs.values.dtype),
            Buffer((_FLOAT_STEP, tile_columns), rhs.values.dtype),
        ]

    # FP8 has a scale for each column, which leaves the registers no room for the widest tile.
    choices = (BLOCK, GRANULE) if is_fp8 else (MAX_TILE_N, BLOCK, GRANULE)
    stages = {columns: num_stages(stage(columns), [*staging.values()]) for columns in choices}
    tile_columns = choose_tile_n(stages, padded_k, num_experts * math.ceil(n / _TILE_ROWS), target)
    steps_per_row_tile = m // len(schedule.tile_experts) // (_FP8_STEP if is_fp8 else _FLOAT_STEP)
    gradient = launch(
        f"jmoe_{'fp8' if is_fp8 else 'floats'}_weight_gradient",
        lambda inputs, gradient, staging: _Program(tile_columns, gradient, staging, *inputs),
        (schedule.first_tiles * steps_per_row_tile, _prepare(lhs), _prepare(rhs)),
        ShapeDtypeStruct((num_experts, padded_n, padded_k), dtype),
        staging,
        stage=stage(tile_columns),
        num_stages=stages[tile_columns],
        copies_per_part=(2 if is_fp8 else 1 + _CONSUMERS,),
        num_consumers=_CONSUMERS,
        target=target,
    )
    return gradient[:, :n, :k]


def _prepare(operand: Matrix[Array]) -> Matrix[Array]:
    """Pads an operand's columns and, if it is FP8, transposes its codes.

    The scales gain a step at the end, which the mainloop loads and never uses.
    """
    values = pad(operand.values, GRANULE)
    if operand.scales is None:
        return Matrix(values)
    codes = transpose_codes(Matrix(values)).values
    return Matrix(codes, pad(operand.scales, len(operand.scales) + 1, BLOCK))


class _Place(NamedTuple):
    """The position of a tile in the gradient, and of its expert's steps along M."""

    expert: Array
    first_row: Array
    first_step: Array
    num_steps: Array


@dataclasses.dataclass(frozen=True)
class _Program:
    """The weight gradient's `pipeline.Program`. Its row tiles count through N, expert by expert.

    Attributes:
      tile_columns: The extent of a tile along K.
      gradient: The output `[E, N, K]`, in global memory.
      staging: The buffers that the output is stored through.
      first_steps: `[E + 1]`, each expert's first step along M, and then the end of the last.
      lhs: Floats `[M, N]`, or FP8 codes `[N, M]` with scales `[M / 128 + 1, N]`.
      rhs: Floats `[M, K]`, or FP8 codes `[K, M]` with scales `[M / 128 + 1, K]`.
    """

    tile_columns: int
    gradient: Ref
    staging: dict[str, Ref]
    first_steps: Ref
    lhs: Matrix[Ref]
    rhs: Matrix[Ref]

    def num_tiles(self) -> tuple[int, int]:
        num_experts, n, k = self.gradient.shape
        return num_experts * math.ceil(n / _TILE_ROWS), math.ceil(k / self.tile_columns)

    def produce(self, ring: Ring, step: Array, m_index: Array, n_index: Array) -> Array:
        place, lhs, rhs = self._locate(m_index), self.lhs.values, self.rhs.values
        columns = pl.ds(n_index * self.tile_columns, self.tile_columns)

        def copies(step_along_m: Array, to_lhs: Ref, to_rhs: Ref) -> Copies:
            if self.lhs.scales is not None:
                along_m = pl.ds(step_along_m * _FP8_STEP, _FP8_STEP)
                rows = pl.ds(place.first_row, _TILE_ROWS)
                return [(lhs.at[rows, along_m], to_lhs), (rhs.at[columns, along_m], to_rhs)]
            # Each consumer's share of the lhs is a buffer of its own, which its wgmma transposes.
            along_m = pl.ds(step_along_m * _FLOAT_STEP, _FLOAT_STEP)
            return [(rhs.at[along_m, columns], to_rhs)] + [
                (lhs.at[along_m, pl.ds(place.first_row + i * WGMMA_M, WGMMA_M)], to_lhs.at[i])
                for i in range(_CONSUMERS)
            ]

        @pl.loop(0, place.num_steps)
        def _(i: Array) -> None:
            ring.fill(step + i, functools.partial(copies, place.first_step + i))

        return step + place.num_steps

    def consume(self, ring: Ring, step: Array, m_index: Array, n_index: Array) -> Array:
        place = self._locate(m_index)
        rows = pl.ds(place.first_row + warpgroup() * WGMMA_M, WGMMA_M)
        first_column = n_index * self.tile_columns
        steps = Steps(ring, step, place.num_steps)
        pieces = self._mainloop(steps, place.first_step, rows, first_column)
        Stores(self.staging).store(
            [piece.astype(self.gradient.dtype) for piece in pieces],
            lambda i, size: self.gradient.at[place.expert, rows, pl.ds(first_column + i, size)],
        )
        return step + place.num_steps

    def _locate(self, m_index: Array) -> _Place:
        tiles_per_expert = math.ceil(self.gradient.shape[1] / _TILE_ROWS)
        expert = lax.div(m_index, tiles_per_expert)
        first_step = self.first_steps[expert]
        first_row = lax.rem(m_index, tiles_per_expert) * _TILE_ROWS
        return _Place(expert, first_row, first_step, self.first_steps[expert + 1] - first_step)

    def _mainloop(self, steps: Steps, first_step: Array, rows: Span, first_column: Array) -> Arrays:
        """Returns this consumer's `rows` of the tile, summed over the expert's steps."""
        shape = WGMMA_M, self.tile_columns
        lhs_scales, rhs_scales = self.lhs.scales, self.rhs.scales
        if lhs_scales is None or rhs_scales is None:
            return mainloops.accumulate_16bit(
                steps, shape, lambda _, lhs, rhs: (lhs.at[warpgroup()].transpose((1, 0)), rhs)
            )

        def scales(i: Array) -> Scales:
            columns = rhs_scales.at[first_step + i, pl.ds(first_column, self.tile_columns)]
            row_scales = load_vector(lhs_scales.at[first_step + i, rows], 0)
            return Scales(row_scales, [load_vector(columns, 1)])

        own_rows = pl.ds(warpgroup() * WGMMA_M, WGMMA_M)
        return mainloops.accumulate_fp8(
            steps, shape, lambda lhs, rhs: (lhs.at[own_rows], rhs), scales
        )
