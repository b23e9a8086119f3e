"""Which operands the kernels take as codes, and their form there."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.backends.grouped.base import WgradOperand
from jmoe.backends.grouped.permute import Permutation, take, take_or_zero
from jmoe.pallas_kernels.base import BLOCK, Matrix, Requantize, Schedule
from jmoe.quant import blocks
from jmoe.quant.array import QuantizedArray, scale_factors
from jmoe.quant.formats import Format, has_global_scale, is_per_tensor, transposed
from jmoe.quant.operands import (
    LazyQuantized,
    MaybeQuantized,
    Operand,
    dequantize,
    format_of,
    materialize,
)
from jmoe.quant.rounding import encode
from jmoe.quant.scales import SCALE_KINDS


def is_fp8_factor(format: Format | None) -> bool:
    """Whether tensor cores can multiply an operand `[*, K]` in this format as it is."""
    if format is None or format.element not in ("e4m3", "e5m2") or has_global_scale(format):
        return False
    return format.block[0] in (1, BLOCK, None) and format.block[1] in (BLOCK, None)


def can_widen(format: Format | None) -> bool:
    """Whether a kernel can widen weights `[N, K]` in this format."""
    if format is None or has_global_scale(format):
        return False
    if format.element == "e2m1":
        return format.block == (1, 32)
    blocks = (1, 32), (1, BLOCK), (1, None), (BLOCK, BLOCK), (None, None)
    return format.element in ("e4m3", "e5m2") and format.block in blocks


def multiply_as_fp8(
    rows: Sequence[MaybeQuantized], weights: Sequence[Operand], turned: bool
) -> bool:
    """Whether all of these are FP8 factors. Weights are `[K, N]` if `turned`."""
    formats = [format_of(w) for w in weights]
    formats = [transposed(format) if format and turned else format for format in formats]
    return all(map(is_fp8_factor, [*map(format_of, rows), *formats]))


def as_matrix(operand: Operand, *, keep_exponents: bool = False) -> Matrix:
    """Codes with float32 scales or, if asked, with the exponents that they are stored as."""
    operand = _quantized(operand)
    if not isinstance(operand, QuantizedArray):
        return Matrix(operand)
    scales = operand.scales if keep_exponents else _as_floats(operand.scales, operand.format)
    return Matrix(operand.values, scales, operand.format.block)


def as_requantize(format: Format | None) -> Requantize | None:
    """How a kernel rounds rows to this format, if it can."""
    if not format or format.element != "e4m3" or format.scale not in ("float32", "ue8m0"):
        return None
    if format.block not in ((1, BLOCK), (1, None)):
        return None
    return Requantize(format.block[1], SCALE_KINDS[format.scale].power_of_two)


def as_stored(result: Any) -> Any:
    """A kernel's codes as a `QuantizedArray`. Anything else stays as it is."""
    if not isinstance(result, Matrix) or result.scales is None:
        return result
    return QuantizedArray(result.values, result.scales, Format("e4m3", result.block))


def factor_rows(
    factor: WgradOperand, perm: Permutation, dtype: Any, moved: jax.Array | None
) -> jax.Array:
    """A factor's floats `[M, N]`, with zeros in the padding of occupied tiles.

    Args:
      factor, perm, dtype: The factor, and the perm and dtype that its rows should have.
      moved: If its rows are in another perm, where each of the new rows lies in that.
    """
    values, indices = dequantize(factor.values, dtype), perm.tokens if factor.by_token else moved
    return values if indices is None else take_or_zero(values, indices)


def quantize_across(rows: jax.Array, format: Format, schedule: Schedule) -> Matrix:
    """Rounds `[M, N]` along each expert's rows, with a scale for each column of every 128."""
    bands, amax = _bands(rows)
    if format.block[0] is None:
        num_tiles, num_experts = len(schedule.tile_experts), len(schedule.first_tiles) - 1
        occupied = jnp.arange(num_tiles) < schedule.first_tiles[-1]
        experts = jnp.where(occupied, schedule.tile_experts, num_experts)
        experts = experts.repeat(len(bands) // num_tiles)
        # As bit patterns, in which NaN is the largest.
        bits = jnp.zeros((num_experts, rows.shape[1]), jnp.int32)
        bits = bits.at[experts].max(amax.view(jnp.int32), mode="drop")
        if is_per_tensor(format):
            bits = jnp.broadcast_to(bits.max(axis=1, keepdims=True), bits.shape)
        amax = take(bits, experts).view(jnp.float32)
    codes, scales = _encode_bands(bands, format, amax)
    return Matrix(codes.reshape(rows.shape), _as_floats(scales, format), (format.block[0], 1))


def _quantized(operand: Operand) -> MaybeQuantized:
    """`stored`, by way of bands for square blocks."""
    if not isinstance(operand, LazyQuantized) or operand.format.block != (BLOCK, BLOCK):
        return materialize(operand)
    master, format = operand.master, operand.format
    (num_experts, n, k), padding = master.shape, [(0, -size % BLOCK) for size in master.shape[1:]]
    bands, amax = _bands(jnp.pad(master, [(0, 0), padding[0], (0, 0)]))
    amax = jnp.pad(amax, [(0, 0), padding[1]]).reshape(len(bands), -1, BLOCK)
    amax = blocks.largest_magnitude(amax, 2).repeat(BLOCK, axis=1)[:, :k]
    codes, scales = _encode_bands(bands, format, amax)
    scales = scales[:, ::BLOCK].reshape(num_experts, -1, -(-k // BLOCK))
    return QuantizedArray(codes.reshape(num_experts, -1, k)[:, :n], scales, format)


def _bands(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`[..., N, K]` as bands of 128 rows, and the largest magnitude in each of their columns.

    Only the rows are cut, and barriers hold the reshapes in place. Otherwise XLA makes float32
    copies of the whole array on GPU and TPU.
    """
    bands = lax.optimization_barrier(x.reshape(-1, BLOCK, x.shape[-1]))
    return bands, lax.optimization_barrier(blocks.largest_magnitude(bands, 1))


def _encode_bands(bands: jax.Array, format: Format, amax: jax.Array) -> tuple[jax.Array, jax.Array]:
    by_column = Format(format.element, (None, 1), format.scale)
    quantized = encode(bands, by_column, amax=lax.optimization_barrier(amax)[:, None])
    return quantized.values, quantized.scales[:, 0]


def _as_floats(scales: jax.Array, format: Format) -> jax.Array:
    return functools.reduce(jnp.multiply, scale_factors(scales, None, format))
