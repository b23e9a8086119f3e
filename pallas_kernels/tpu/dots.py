"""One tile's matrix multiplication on the MXU, for floats and for every kind of codes.

Scales are applied in one of three ways:

- Scales that span K multiply the result, and the codes go to the MXU as they are.
- Scales for each 128 along K can multiply the result of each block. But a block fills only half of
  an MXU that is 256 deep, so this pays only on chips that multiply FP8 at twice the rate.
- Otherwise the operand is dequantized in VMEM, which rounds it to bfloat16.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmoe.pallas_kernels.base import BLOCK, Arrays, Matrix
from jmoe.pallas_kernels.codes import scale_as_float
from jmoe.pallas_kernels.tpu.chips import Chip
from jmoe.pallas_kernels.tpu.dequantize import dequantize_fp8, repeat_lanes, upcast_e2m1

_PIECE_K = 512  # The compiler schedules a matmul of floats best in pieces of this much of K.
_PIECE_N = 2 * BLOCK  # The columns whose totals are carried over K together in `_matmul_by_blocks`.


def dot(lhs: Array, rhs: Array, lhs_axis: int, rhs_axis: int) -> Array:
    """Contracts one axis of each matrix, and returns float32. A float32 lhs keeps all its bits."""
    if lhs.dtype == jnp.float32:
        rhs = rhs.astype(jnp.float32)
    return lax.dot_general(
        lhs,
        rhs,
        (((lhs_axis,), (rhs_axis,)), ((), ())),
        precision=lax.Precision.HIGHEST if lhs.dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )


def matmuls(
    lhs: Matrix[Array], weights: list[Matrix[Array]], chip: Chip, *, transposed: bool, split_k: bool
) -> Arrays:
    """Returns the float32 tile `[tile_m, tile_n]` of `lhs` times each weight.

    Args:
      lhs: The rows `[tile_m, K]`, which may be padded along K.
      weights: Each `[tile_n, K]`. Scales that span K come as one row, `[1, tile_n]`.
      chip: The device.
      transposed: Whether the weights are `[K, tile_n]` instead.
      split_k: Whether floats are multiplied in pieces along K. A kernel that gathers does better
        with one piece, which leaves the compiler the most room to place the DMAs.
    """
    k_axis, first = 0 if transposed else 1, weights[0]
    if first.values.dtype == jnp.uint8:
        return [_matmul_e2m1(lhs.values, w) for w in weights]
    k = first.values.shape[k_axis]
    lhs = Matrix(lhs.values[:, :k], lhs.scales, lhs.block)
    if chip.has_e4m3fn and not transposed and (lhs.block[1], *first.block) == (BLOCK,) * 3:
        return [_matmul_by_blocks(lhs, w) for w in weights]

    dtype = lhs.values.dtype if lhs.scales is None else jnp.dtype(jnp.bfloat16)
    rows, row_scales = _mxu_operand(lhs, 1, dtype, chip)
    piece_k = _PIECE_K if split_k and first.scales is None else k
    pieces = [slice(start, start + piece_k) for start in range(0, k, piece_k)]
    results = []
    for weight in weights:
        rhs, column_scales = _mxu_operand(weight, k_axis, dtype, chip)
        parts = [dot(rows[:, p], rhs[p] if transposed else rhs[:, p], 1, k_axis) for p in pieces]
        scales = [s for s in (column_scales, row_scales) if s is not None]
        results.append(functools.reduce(jnp.multiply, scales, functools.reduce(jnp.add, parts)))
    return results


def _mxu_operand(
    matrix: Matrix[Array], k_axis: int, dtype: np.dtype, chip: Chip
) -> tuple[Array, Array | None]:
    """Returns the values for the MXU, and the scales that must still multiply the result."""
    if matrix.scales is None or matrix.block[k_axis] is None:
        return matrix.values, matrix.scales
    return dequantize_fp8(matrix.values, matrix.scales, matrix.block, chip).astype(dtype), None


def _matmul_by_blocks(lhs: Matrix[Array], weight: Matrix[Array]) -> Array:
    """Multiplies FP8 by FP8, one block of 128 along K at a time, and scales each block's result.

    The totals are kept transposed, as `[N, tile_m]`. The scales of a block's result then form a
    single row, which costs nothing to broadcast.
    """
    assert lhs.scales is not None
    assert weight.scales is not None
    row_scales, columns = lhs.scales.T, []
    for start in range(0, len(weight.values), _PIECE_N):
        codes, first_block = weight.values[start : start + _PIECE_N], start // BLOCK
        offsets = range(0, len(codes), BLOCK)  # Where each block along N starts in `codes`.
        totals: Arrays = []
        for k in range(len(row_scales)):
            along_k = slice(k * BLOCK, (k + 1) * BLOCK)
            part = dot(codes[:, along_k], lhs.values[:, along_k], 1, 1)
            weight_scales = weight.scales[first_block : first_block + len(offsets), k : k + 1]
            scales = weight_scales * row_scales[k : k + 1]
            parts = [part[at : at + BLOCK] * scales[i : i + 1] for i, at in enumerate(offsets)]
            totals = [a + b for a, b in zip(totals, parts, strict=True)] if k else parts
        columns += [total.T for total in totals]
    return jnp.concatenate(columns, axis=1)


def _matmul_e2m1(lhs: Array, weight: Matrix[Array]) -> Array:
    """Multiplies floats by pairs of 4-bit codes `[tile_n, K / 2]`.

    `split_pairs` has put the even columns of `lhs` into its first half, which meets the low
    nibbles. The second half meets the high nibbles.
    """
    assert weight.scales is not None
    assert weight.block[1] is not None
    pairs = weight.values.astype(jnp.int32)
    half_k = pairs.shape[1]
    scales = repeat_lanes(scale_as_float(weight.scales), weight.block[1] // 2, half_k)
    low, high = (
        dot(lhs[:, start : start + half_k], (upcast_e2m1(nibbles) * scales).astype(lhs.dtype), 1, 1)
        for start, nibbles in ((0, pairs), (lhs.shape[1] // 2, pairs >> 4))
    )
    return low + high
