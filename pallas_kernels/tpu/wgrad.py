"""The TPU weight gradient kernel: `lhs.T @ rhs` over each expert's own rows.

The output is `[E, N, K]`, and the sum runs along M. The grid is `(tiles of N, tiles of K, steps)`,
and the steps go through the experts in order. An expert's first step clears a float32 accumulator
in VMEM, and its last step stores it. Every expert has a step, so one without rows stores zeros.

A band is 128 consecutive rows, which belong to one expert and in FP8 share their scales. A step
multiplies two bands, which fill an MXU that is 256 deep. It replaces with zeros a band that lies
past the end of its expert.
"""

import functools
import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jmoe.pallas_kernels.base import (
    BLOCK,
    Leaf,
    Matrix,
    Ref,
    Target,
    TileSchedule,
    WgradOperands,
    gather_rows,
)
from jmoe.pallas_kernels.tpu import gather
from jmoe.pallas_kernels.tpu.call import compiler_params, num_bytes
from jmoe.pallas_kernels.tpu.chips import Chip, chip_of
from jmoe.pallas_kernels.tpu.dequantize import dequantize_fp8
from jmoe.pallas_kernels.tpu.dots import dot

_BANDS_PER_STEP = 2
_MAX_TILE = 2048
_STEP_AXIS = 2

# An operand of the kernel: the slabs that it gathers from, or one window for each band of a step.
_Operand = gather.Slabs[Leaf] | list[Matrix[Leaf]]


class _Steps(NamedTuple, Generic[Leaf]):
    """The table that the kernel prefetches, with an int32 entry for each step.

    Attributes:
      experts: The step's expert.
      first_bands: The step's first band, counted along all of M.
      done: How many of the expert's bands earlier steps have summed.
      remaining: How many of the expert's bands are left, including those of this step.
    """

    experts: Leaf
    first_bands: Leaf
    done: Leaf
    remaining: Leaf


def run(dtype: np.dtype, operands: WgradOperands, target: Target) -> Array:
    """Returns the weight gradient `[E, N, K]` in `dtype`."""
    schedule, lhs, rhs, tokens = operands.schedule, operands.lhs, operands.rhs, operands.tokens
    chip = chip_of(target)
    m = len(lhs.values if tokens[0] is None else tokens[0])
    n, k = lhs.values.shape[1], rhs.values.shape[1]
    steps, num_steps = _make_steps(schedule, m // BLOCK)
    tile = _choose_tile(n, k, dtype, chip)
    num_tiles = math.ceil(n / tile[0]), math.ceil(k / tile[1])

    arrays: list[_Operand[Array]] = []
    specs: list[_Operand[pl.BlockSpec]] = []
    scratch: list[tuple[pl.MemoryRef, ...]] = []
    for axis, (operand, indices) in enumerate(zip((lhs, rhs), tokens, strict=True)):
        # The kernel can gather only whole rows, and does so for each tile of the other operand.
        if (
            indices is not None
            and num_tiles[axis] == 1
            and gather.moves_fewer_bytes(operand.values, m, num_tiles[1 - axis])
        ):
            by_step = _tokens_by_step(indices, steps, len(operand.values))
            slabs = gather.as_slabs(operand.values, by_step, _BANDS_PER_STEP * BLOCK)
            arrays.append(slabs)
            specs.append(gather.specs(slabs))
            scratch.append(gather.scratch(slabs))
        else:
            values = gather_rows(operand.values, indices)
            scales = None if operand.scales is None else operand.scales[:, None]
            rows = Matrix(values, scales, operand.block)
            arrays.append([rows] * _BANDS_PER_STEP)
            specs.append([_band_spec(rows, i, axis, tile[axis]) for i in range(_BANDS_PER_STEP)])
            scratch.append(())

    out_type = jax.ShapeDtypeStruct((len(schedule.first_tiles) - 1, n, k), dtype)
    bytes_read = m * (num_tiles[1] * n + num_tiles[0] * k) * lhs.values.dtype.itemsize
    return pl.pallas_call(
        functools.partial(_step, chip),
        out_shape=out_type,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(*num_tiles, num_steps),
            in_specs=[specs],
            out_specs=pl.BlockSpec((None, *tile), lambda i, j, s, steps: (steps.experts[s], i, j)),
            scratch_shapes=[pltpu.VMEM(tile, jnp.float32), scratch],
        ),
        compiler_params=compiler_params(3, chip),
        cost_estimate=pl.CostEstimate(2 * m * n * k, 0, bytes_read + num_bytes(out_type)),
        interpret=target.interpret or False,
        name="jmoe_weight_gradient",
    )(steps, arrays)


def _make_steps(schedule: TileSchedule[Array], num_bands: int) -> tuple[_Steps[Array], Array]:
    """Returns a table that is long enough for any routing, and the number of steps in use."""
    starts = schedule.first_tiles * (num_bands // len(schedule.tile_experts))
    sizes = jnp.diff(starts)  # Each expert's number of bands.
    counts = jnp.maximum(-(-sizes // _BANDS_PER_STEP), 1)  # Each expert's number of steps.
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    indices = jnp.arange(num_bands // _BANDS_PER_STEP + len(sizes), dtype=jnp.int32)
    experts = jnp.sum(indices[:, None] >= ends[:-1], axis=1, dtype=jnp.int32)
    done = (indices - (ends - counts)[experts]) * _BANDS_PER_STEP
    return _Steps(experts, starts[experts] + done, done, sizes[experts] - done), ends[-1]


def _tokens_by_step(tokens: Array, steps: _Steps[Array], num_tokens: int) -> Array:
    """Returns the tokens `[steps, 2, 128]` to gather. Another expert's band reads the zero slab."""
    offsets = jnp.arange(_BANDS_PER_STEP)
    bands = tokens.reshape(-1, BLOCK).at[steps.first_bands[:, None] + offsets].get(mode="clip")
    return jnp.where((offsets < steps.remaining[:, None])[..., None], bands, num_tokens)


def _choose_tile(n: int, k: int, dtype: np.dtype, chip: Chip) -> tuple[int, int]:
    """Chooses the largest tile of `[N, K]` that leaves a quarter of the budget to the operands.

    VMEM holds the tile twice in float32, as the accumulator and as a step's result, and twice in
    `dtype`, as the output's windows. Two cores split only N between them.
    """
    tile_n = chip.tile_size(n, _MAX_TILE)
    limit = chip.vmem_budget * 3 // 4 // (tile_n * (8 + 2 * dtype.itemsize))
    return tile_n, chip._replace(cores=1).tile_size(k, min(limit, _MAX_TILE))


def _band_spec(operand: Matrix[Array], offset: int, axis: int, size: int) -> Matrix[pl.BlockSpec]:
    """Returns the specs of one band of each step.

    Args:
      operand: Values `[M, columns]`, with scales `[M / 128, 1, columns]` if they are codes.
      offset: Which of the step's bands this is.
      axis: The grid axis that counts the tiles of the operand's columns.
      size: The columns of a tile.
    """
    last_band = len(operand.values) // BLOCK - 1

    def index(i: Array, j: Array, step: Array, steps: _Steps[Ref]) -> tuple[Array, Array]:
        return jnp.minimum(steps.first_bands[step] + offset, last_band), (i, j)[axis]

    values = pl.BlockSpec((BLOCK, size), index)
    scales = pl.BlockSpec((None, 1, size), lambda *a: (index(*a)[0], 0, index(*a)[1]))
    return Matrix(values, None if operand.scales is None else scales, operand.block)


def _step(
    chip: Chip,
    steps: _Steps[Ref],
    operands: list[_Operand[Ref]],
    gradient: Ref,
    accumulator: Ref,
    scratch: list[Sequence[Ref]],
) -> None:
    """The kernel: adds two bands' `lhs.T @ rhs` to the accumulator of one tile of one expert."""
    step = pl.program_id(_STEP_AXIS)
    remaining = steps.remaining[step]
    # Scales that span an expert's rows are applied once at the end, so the MXU can take the codes.
    expert_scales = [
        x[0].scales
        for x in operands
        if isinstance(x, list) and x[0].scales is not None and x[0].block[0] is None
    ]
    scale_at_end = len(expert_scales) == len(operands)

    @pl.when(steps.done[step] == 0)
    def _clear() -> None:
        accumulator[...] = jnp.zeros(accumulator.shape, accumulator.dtype)

    lhs, rhs = (
        gather.fetch(_STEP_AXIS, operand, *buffers)[:, :columns]
        if isinstance(operand, gather.Slabs)
        else _load_bands(operand, remaining, scale_at_end, chip)
        for operand, buffers, columns in zip(operands, scratch, accumulator.shape, strict=True)
    )
    accumulator[...] += dot(lhs, rhs, 0, 0)

    @pl.when(remaining <= _BANDS_PER_STEP)
    def _store() -> None:
        result = accumulator[...]
        if scale_at_end:
            # An expert without rows sees the scales of some other band, which may be NaN.
            lhs_scales, rhs_scales = (jnp.where(remaining > 0, s[...], 0) for s in expert_scales)
            result = result * lhs_scales.T * rhs_scales
        gradient[...] = result.astype(gradient.dtype)

    for buffers in filter(None, scratch):
        gather.finish(_STEP_AXIS, *buffers)


def _load_bands(bands: list[Matrix[Ref]], remaining: Array, keep_codes: bool, chip: Chip) -> Array:
    """Returns a step's rows `[256, columns]`, with zeros after the expert's `remaining` bands."""
    parts = []
    for i, band in enumerate(bands):
        values = band.values[...]
        if band.scales is not None and not keep_codes:
            values = dequantize_fp8(values, band.scales[...], (None, 1), chip).astype(jnp.bfloat16)
        # Older chips cannot select 8-bit or 16-bit floats, so this selects 32-bit words.
        words = jnp.where(i < remaining, pltpu.bitcast(values, jnp.int32), 0)
        parts.append(pltpu.bitcast(words, values.dtype))
    return jnp.concatenate(parts)
