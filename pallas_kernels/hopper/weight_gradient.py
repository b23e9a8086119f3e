"""The weight gradients on Hopper: each expert's `left.T @ right`, summed over its own rows.

One thread block sums a whole tile of the gradient, so there are no atomics and results repeat. An
expert without rows takes no steps and stores zeros.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jmoe.pallas_kernels.base import BLOCK, Arrays, Factors, Matrix, Target, gathered
from jmoe.pallas_kernels.hopper import mainloops
from jmoe.pallas_kernels.hopper.mainloops import Scales, Steps, load_vector
from jmoe.pallas_kernels.hopper.operands import WIDEST, pad, turned
from jmoe.pallas_kernels.hopper.pipeline import Copies, Ring, launch, warpgroup
from jmoe.pallas_kernels.hopper.staging import Stores, staging_buffers
from jmoe.pallas_kernels.hopper.tiles import (
    GRANULE,
    WGMMA_ROWS,
    Buffer,
    choose_columns,
    num_stages,
)

_WARPGROUPS = 2
_HEIGHT = _WARPGROUPS * WGMMA_ROWS


def multiply(dtype: np.dtype, factors: Factors, target: Target) -> jax.Array:
    """The gradients `[E, N, K]`."""
    schedule, pairs = factors.schedule, zip(factors[1:3], factors.tokens, strict=True)
    left, right = (Matrix(gathered(x.values, tokens), x.scales) for x, tokens in pairs)
    (num_rows, n), k = left.values.shape, right.values.shape[1]
    shape = len(schedule.first_tiles) - 1, n + -n % GRANULE, k + -k % GRANULE
    is_fp8 = left.scales is not None
    depth = BLOCK if is_fp8 else GRANULE
    staging = staging_buffers([dtype], (_WARPGROUPS, WGMMA_ROWS, GRANULE), shape[2])

    def stage(columns: int) -> list[Buffer]:
        if is_fp8:
            return [
                Buffer((_HEIGHT, depth), left.values.dtype),
                Buffer((columns, depth), right.values.dtype),
            ]
        return [
            Buffer((_WARPGROUPS, depth, WGMMA_ROWS), left.values.dtype),
            Buffer((depth, columns), right.values.dtype),
        ]

    # A scale for each column leaves the registers no room for the widest tile.
    widths = (BLOCK, GRANULE) if is_fp8 else (WIDEST, BLOCK, GRANULE)
    stages = {columns: num_stages(stage(columns), [*staging.values()]) for columns in widths}
    columns = choose_columns(stages, shape[2], shape[0] * math.ceil(n / _HEIGHT), target)
    steps_per_tile = num_rows // len(schedule.tile_experts) // depth
    gradients = launch(
        f"jmoe_{'fp8' if is_fp8 else 'floats'}_weight_gradient",
        functools.partial(_Program, columns),
        (schedule.first_tiles * steps_per_tile, _arranged(left), _arranged(right)),
        jax.ShapeDtypeStruct(shape, dtype),
        staging,
        stage=stage(columns),
        stages=stages[columns],
        parts=(2 if is_fp8 else 1 + _WARPGROUPS,),
        warpgroups=_WARPGROUPS,
        target=target,
    )
    return gradients[:, :n, :k]


def _arranged(factor: Matrix) -> Matrix:
    """FP8 is turned, and its scales gain a step at the end, which is loaded and never used."""
    values = pad(factor.values, GRANULE)
    if factor.scales is None:
        return Matrix(values)
    return Matrix(turned(Matrix(values)).values, pad(factor.scales, len(factor.scales) + 1, BLOCK))


@dataclasses.dataclass(frozen=True)
class _Program:
    """Implements `pipeline.Program`. Its row tiles run over the experts, and then over N."""

    columns: int
    inputs: Any
    gradients: Any
    staging: dict[str, Any]

    def num_tiles(self) -> tuple[Any, int]:
        num_experts, n, k = self.gradients.shape
        return num_experts * math.ceil(n / _HEIGHT), math.ceil(k / self.columns)

    def load(self, ring: Ring, step: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
        (_, first_row, start, count), (_, left, right) = self._locate(row), self.inputs
        columns = pl.ds(column * self.columns, self.columns)

        def copies(k: jax.Array, to_left: Any, to_right: Any) -> Copies:
            if left.scales is not None:
                along = pl.ds(k * BLOCK, BLOCK)
                rows = left.values.at[pl.ds(first_row, _HEIGHT), along]
                return [(rows, to_left), (right.values.at[columns, along], to_right)]
            along = pl.ds(k * GRANULE, GRANULE)
            return [(right.values.at[along, columns], to_right)] + [
                (
                    left.values.at[along, pl.ds(first_row + i * WGMMA_ROWS, WGMMA_ROWS)],
                    to_left.at[i],
                )
                for i in range(_WARPGROUPS)
            ]

        @pl.loop(0, count)
        def _each_step(k: jax.Array) -> None:
            ring.fill(step + k, functools.partial(copies, start + k))

        return step + count

    def compute(self, ring: Ring, step: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
        expert, first_row, start, count = self._locate(row)
        rows = pl.ds(first_row + warpgroup() * WGMMA_ROWS, WGMMA_ROWS)
        first_column = column * self.columns
        pieces = self._multiply(Steps(ring, step, count), start, rows, first_column)
        Stores(self.staging).store(
            [piece.astype(self.gradients.dtype) for piece in pieces],
            lambda i, size: self.gradients.at[expert, rows, pl.ds(first_column + i, size)],
        )
        return step + count

    def _locate(self, row: jax.Array) -> tuple[jax.Array, ...]:
        """A row tile's expert and first row, and that expert's first step and number of steps."""
        per_expert, first_steps = math.ceil(self.gradients.shape[1] / _HEIGHT), self.inputs[0]
        expert = lax.div(row, per_expert)
        start = first_steps[expert]
        return expert, lax.rem(row, per_expert) * _HEIGHT, start, first_steps[expert + 1] - start

    def _multiply(self, steps: Steps, start: jax.Array, rows: Any, first_column: Any) -> Arrays:
        (_, left, right), shape = self.inputs, (WGMMA_ROWS, self.columns)
        if left.scales is None:
            return mainloops.accumulate(
                steps, shape, lambda _, a, b: (a.at[warpgroup()].transpose((1, 0)), b)
            )

        def scales(k: jax.Array) -> Scales:
            columns = right.scales.at[start + k, pl.ds(first_column, self.columns)]
            return Scales(
                load_vector(left.scales.at[start + k, rows], 0), [load_vector(columns, 1)]
            )

        own = pl.ds(warpgroup() * WGMMA_ROWS, WGMMA_ROWS)
        return mainloops.promote(steps, shape, lambda a, b: (a.at[own], b), scales)
