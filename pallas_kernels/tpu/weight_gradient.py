"""The weight gradients on TPU: each expert's `left.T @ right`, summed over its own rows.

A step takes two blocks of 128 rows, which fill a 256-deep MXU, and masks a block that is not the
expert's. Every expert has a step, so one without rows stores zeros.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jmoe.pallas_kernels.base import BLOCK, Factors, Matrix, Schedule, Target, gathered
from jmoe.pallas_kernels.tpu import gather
from jmoe.pallas_kernels.tpu.call import compiler_params, num_bytes
from jmoe.pallas_kernels.tpu.chips import Chip, chip_of
from jmoe.pallas_kernels.tpu.dots import dot
from jmoe.pallas_kernels.tpu.widen import widen_fp8

_BLOCKS = 2
_ROWS = _BLOCKS * BLOCK
_WIDEST = 2048
_STEP_AXIS = 2


class _Steps(NamedTuple):
    """For each step, its expert, its first block, and the expert's blocks before it and from it."""

    experts: Any
    first_blocks: Any
    done: Any
    remaining: Any


def multiply(dtype: np.dtype, factors: Factors, target: Target) -> jax.Array:
    """The gradients `[E, N, K]`."""
    (schedule, left, right, tokens), chip = factors, chip_of(target)
    num_rows = len(left.values if tokens[0] is None else tokens[0])
    steps, num_steps = _make_steps(schedule, num_rows // BLOCK)
    n, k = left.values.shape[1], right.values.shape[1]
    tile = _choose_tile(n, k, dtype, chip)
    counts = math.ceil(n / tile[0]), math.ceil(k / tile[1])

    inputs: list[Any] = []
    scratch: list[Any] = []
    for axis, (factor, by_token) in enumerate(zip((left, right), tokens, strict=True)):
        is_whole = counts[axis] == 1 and by_token is not None
        if is_whole and gather.moves_fewer_bytes(factor.values, num_rows, counts[1 - axis]):
            table = _tokens_by_step(by_token, steps, len(factor.values))
            slabs = gather.as_slabs(factor.values, table, _ROWS)
            inputs.append((slabs, gather.specs(slabs)))
            scratch.append(gather.scratch(slabs))
        else:
            rows = Matrix(gathered(factor.values, by_token), factor.scales, factor.block)
            inputs.append(_blocks_of(rows, axis, tile[axis]))
            scratch.append(())

    out_type = jax.ShapeDtypeStruct((len(schedule.first_tiles) - 1, n, k), dtype)
    read = num_rows * (counts[1] * n + counts[0] * k) * left.values.dtype.itemsize
    return pl.pallas_call(
        functools.partial(_step, chip),
        out_shape=out_type,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(*counts, num_steps),
            in_specs=[[specs for _, specs in inputs]],
            out_specs=pl.BlockSpec((None, *tile), lambda i, j, s, steps: (steps.experts[s], i, j)),
            scratch_shapes=[pltpu.VMEM(tile, jnp.float32), scratch],
        ),
        compiler_params=compiler_params(3, chip),
        cost_estimate=pl.CostEstimate(2 * num_rows * n * k, 0, read + num_bytes(out_type)),
        interpret=target.interpret or False,
        name="jmoe_weight_gradient",
    )(steps, [arrays for arrays, _ in inputs])


def _make_steps(schedule: Schedule, num_blocks: int) -> tuple[_Steps, jax.Array]:
    starts = schedule.first_tiles * (num_blocks // len(schedule.tile_experts))
    sizes = jnp.diff(starts)
    counts = jnp.maximum(-(-sizes // _BLOCKS), 1)
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    indices = jnp.arange(num_blocks // _BLOCKS + len(sizes), dtype=jnp.int32)
    experts = jnp.sum(indices[:, None] >= ends[:-1], axis=1, dtype=jnp.int32)
    done = (indices - (ends - counts)[experts]) * _BLOCKS
    return _Steps(experts, starts[experts] + done, done, sizes[experts] - done), ends[-1]


def _tokens_by_step(tokens: Any, steps: _Steps, num_tokens: int) -> jax.Array:
    offsets = jnp.arange(_BLOCKS)
    blocks = tokens.reshape(-1, BLOCK).at[steps.first_blocks[:, None] + offsets].get(mode="clip")
    return jnp.where((offsets < steps.remaining[:, None])[..., None], blocks, num_tokens)


def _choose_tile(n: int, k: int, dtype: np.dtype, chip: Chip) -> tuple[int, int]:
    """The largest tile whose total, product and two results fit."""
    height = chip.tile_size(n, _WIDEST)
    most = chip.room * 3 // 4 // (height * (8 + 2 * dtype.itemsize))
    return height, chip._replace(cores=1).tile_size(k, min(most, _WIDEST))


def _blocks_of(factor: Matrix, axis: int, size: int) -> tuple[list[Any], list[Any]]:
    """The arrays and specs of a step's two blocks."""
    last = len(factor.values) // BLOCK - 1

    def specs(offset: int) -> Matrix:
        def index(i: jax.Array, j: jax.Array, s: jax.Array, steps: _Steps) -> tuple[Any, Any]:
            return jnp.minimum(steps.first_blocks[s] + offset, last), (i, j)[axis]

        values: Any = pl.BlockSpec((BLOCK, size), index)
        scales: Any = pl.BlockSpec((None, 1, size), lambda *a: (index(*a)[0], 0, index(*a)[1]))
        return Matrix(values, None if factor.scales is None else scales, factor.block)

    scales = None if factor.scales is None else factor.scales[:, None]
    arrays = Matrix(factor.values, scales, factor.block)
    return [arrays] * _BLOCKS, [specs(offset) for offset in range(_BLOCKS)]


def _step(chip: Chip, steps: _Steps, factors: Any, gradient: Any, total: Any, scratch: Any) -> None:
    step = pl.program_id(_STEP_AXIS)
    remaining = steps.remaining[step]
    # Scales that span an expert's rows are applied at the end, so its codes can stay FP8.
    scales_last = all(
        isinstance(x, list) and x[0].scales is not None and x[0].block[0] is None for x in factors
    )

    @pl.when(steps.done[step] == 0)
    def _() -> None:
        total[...] = jnp.zeros_like(total)

    left, right = (
        gather.fetch(_STEP_AXIS, factor, *buffers)[:, :width]
        if buffers
        else _rows(factor, remaining, scales_last, chip)
        for factor, buffers, width in zip(factors, scratch, total.shape, strict=True)
    )
    total[...] += dot(left, right, 0, 0)

    @pl.when(remaining <= _BLOCKS)
    def _() -> None:
        result = total[...]
        if scales_last:
            rows, columns = (jnp.where(remaining > 0, x[0].scales[...], 0) for x in factors)
            result = result * rows.T * columns
        gradient[...] = result.astype(gradient.dtype)

    for buffers in filter(None, scratch):
        gather.finish(_STEP_AXIS, *buffers)


def _rows(blocks: list[Any], remaining: jax.Array, scales_last: bool, chip: Chip) -> jax.Array:
    parts = []
    for i, block in enumerate(blocks):
        values = block.values[...]
        if block.scales is not None and not scales_last:
            values = widen_fp8(values, block.scales[...], (None, 1), chip).astype(jnp.bfloat16)
        # As words, since older chips cannot select narrow floats.
        words = jnp.where(i < remaining, pltpu.bitcast(values, jnp.int32), 0)
        parts.append(pltpu.bitcast(words, values.dtype))
    return jnp.concatenate(parts)
