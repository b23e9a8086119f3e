"""One tile's product on the MXU, for floats and for every kind of codes.

Scales that span K multiply the product, so the codes go to the MXU as they are. Scales for each 128
along K leave half of a 256-deep MXU idle. That is worth it where FP8 runs at twice the rate.
Elsewhere they are folded into their operands in VMEM, which rounds those to bfloat16.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmoe.pallas_kernels.base import BLOCK, Matrix
from jmoe.pallas_kernels.codes import scale_as_float
from jmoe.pallas_kernels.tpu.chips import Chip
from jmoe.pallas_kernels.tpu.widen import repeat_lanes, widen_e2m1, widen_fp8

_PIECE = 512  # Of K. The compiler schedules a product of floats best in pieces this deep.
_TOTALS = 2 * BLOCK  # The columns whose totals are carried over K together.


def dot(a: jax.Array, b: jax.Array, a_axis: int, b_axis: int) -> jax.Array:
    """The float32 product that contracts these axes."""
    if a.dtype == jnp.float32:
        b = b.astype(jnp.float32)
    return lax.dot_general(
        a,
        b,
        (((a_axis,), (b_axis,)), ((), ())),
        precision=lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )


def products(
    x: Matrix, weights: list[Matrix], chip: Chip, *, transposed: bool, whole: bool
) -> list[jax.Array]:
    """`x` times each weight.

    Args:
      x: The rows, which may have more columns than K.
      weights: Their scales that span K come as one row, `[1, N]`.
      chip: The generation.
      transposed: Whether weights are `[K, N]`.
      whole: Whether to multiply in one piece, which leaves a gather's DMAs the most room.
    """
    axis, first = 0 if transposed else 1, weights[0]
    if first.values.dtype == jnp.uint8:
        return [_times_pairs(x.values, w) for w in weights]
    depth = first.values.shape[axis]
    x = Matrix(x.values[:, :depth], x.scales, x.block)
    if chip.has_e4m3fn and not transposed and (x.block[1], *first.block) == (BLOCK,) * 3:
        return [_by_blocks(x, w) for w in weights]

    dtype = x.values.dtype if x.scales is None else jnp.dtype(jnp.bfloat16)
    rows, row_scales = _operand(x, 1, dtype, chip)
    size = depth if whole or first.scales is not None else _PIECE
    results = []
    for weight in weights:
        values, column_scales = _operand(weight, axis, dtype, chip)
        pieces = [slice(start, start + size) for start in range(0, depth, size)]
        parts = [
            dot(rows[:, k], values[k] if transposed else values[:, k], 1, axis) for k in pieces
        ]
        scales = [s for s in (column_scales, row_scales) if s is not None]
        results.append(functools.reduce(jnp.multiply, scales, functools.reduce(jnp.add, parts)))
    return results


def _operand(matrix: Matrix, axis: int, dtype: np.dtype, chip: Chip) -> tuple[jax.Array, Any]:
    """What goes to the MXU, and the scales that are still to be applied."""
    if matrix.scales is None or matrix.block[axis] is None:
        return matrix.values, matrix.scales
    return widen_fp8(matrix.values, matrix.scales, matrix.block, chip).astype(dtype), None


def _by_blocks(x: Any, weight: Any) -> jax.Array:
    """Builds the transpose, in which all of a block's scales are one row that broadcasts freely."""
    row_scales, columns = x.scales.T, []
    for start in range(0, len(weight.values), _TOTALS):
        codes, first = weight.values[start : start + _TOTALS], start // BLOCK
        blocks = range(0, len(codes), BLOCK)
        totals: list[jax.Array] = []
        for k in range(len(row_scales)):
            along = slice(k * BLOCK, (k + 1) * BLOCK)
            part = dot(codes[:, along], x.values[:, along], 1, 1)
            scales = weight.scales[first : first + len(blocks), k : k + 1] * row_scales[k : k + 1]
            parts = [part[at : at + BLOCK] * scales[i : i + 1] for i, at in enumerate(blocks)]
            totals = [a + b for a, b in zip(totals, parts, strict=True)] if k else parts
        columns += [total.T for total in totals]
    return jnp.concatenate(columns, axis=1)


def _times_pairs(x: jax.Array, weight: Any) -> jax.Array:
    """`x` has its even columns in its first half, and meets the low nibbles there."""
    pairs = weight.values.astype(jnp.int32)
    width = pairs.shape[1]
    scales = repeat_lanes(scale_as_float(weight.scales), weight.block[1] // 2, width)
    low, high = (
        dot(x[:, start : start + width], (widen_e2m1(nibbles) * scales).astype(x.dtype), 1, 1)
        for start, nibbles in ((0, pairs), (x.shape[1] // 2, pairs >> 4))
    )
    return low + high
