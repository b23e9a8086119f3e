"""Arithmetic on quantized codes and their scales, which the architectures share.

The functions that run inside a kernel use only operations that Mosaic lowers for both GPU and TPU.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmoe.pallas_kernels.base import Requantize

_E4M3_LARGEST = 448
_MANTISSA_BITS = 23  # Of float32.
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def scale_as_float(scales: Array) -> Array:
    """Converts scales that are stored as uint8 exponents to float32, and passes float32 through.

    The exponent 255 is NaN. The exponent 0 stands for a subnormal number, and reads as zero.
    """
    if scales.dtype == jnp.float32:
        return scales
    exponents = scales.astype(jnp.int32)
    powers = _power_of_two(exponents)
    return jnp.where(exponents == 255, np.float32(np.nan), powers)


def read_scale(scales: Array) -> Array:
    """Converts stored scales of any kind to float32, with NaN for inf, which a clamp would hide."""
    if scales.dtype == jnp.uint8:
        return scale_as_float(scales)
    scales = scales.astype(jnp.float32)
    return _or_nan(jnp.abs(scales), scales)


def scale_for(amax: Array, output: Requantize) -> Array:
    """Returns the float32 scale that fits each block into e4m3, or NaN if the block is not finite.

    Args:
      amax: The largest magnitude in each block.
      output: Says whether the scales are rounded up to powers of two.
    """
    if not output.power_of_two:
        return float_scale_for(amax)
    return _or_nan(amax, _power_of_two(jnp.maximum(_fitting_exponent(amax), 1)))


def float_scale_for(amax: Array) -> Array:
    """Returns the scale that maps each block's largest magnitude to the largest e4m3 code."""
    return _or_nan(amax, jnp.maximum(amax * np.float32(1 / _E4M3_LARGEST), np.float32(2.0**-126)))


def exponent_for(amax: Array) -> tuple[Array, Array]:
    """Returns the uint8 exponent of the scale that fits each block into e4m3, and its inverse."""
    exponents = jnp.maximum(_fitting_exponent(amax), 0)
    stored = jnp.where(amax <= _LARGEST_FLOAT, exponents, 255).astype(jnp.uint8)
    return stored, _or_nan(amax, _power_of_two(254 - exponents))


def _fitting_exponent(amax: Array) -> Array:
    # 448 is 1.75 * 2**8. The addition carries a mantissa above 1.75 into the next exponent.
    bits = lax.bitcast_convert_type(amax, jnp.int32) + (2 ** (_MANTISSA_BITS - 2) - 1)
    return (bits >> _MANTISSA_BITS) - 8


def _power_of_two(exponents: Array) -> Array:
    return lax.bitcast_convert_type(exponents << _MANTISSA_BITS, jnp.float32)


def _or_nan(magnitudes: Array, values: Array) -> Array:
    """Returns `values` where `magnitudes` are finite, and NaN elsewhere."""
    return jnp.where(magnitudes <= _LARGEST_FLOAT, values, np.float32(np.nan))


def as_e4m3(ratios: Array) -> Array:
    """Clips and rounds values to e4m3 codes. The values are already divided by their scales."""
    return jnp.clip(ratios, -_E4M3_LARGEST, _E4M3_LARGEST).astype(jnp.float8_e4m3fn)


def split_pairs(lhs: Array, span: int) -> Array:
    """Reorders `lhs [M, K]` so that in every `span` columns the even ones precede the odd ones.

    4-bit weights keep an even column in the low nibble of a byte, and the next column in the high
    nibble. With the lhs in this order, a kernel can multiply by all the low nibbles and then by all
    the high ones, without interleaving them. K is padded to a multiple of `span`. XLA runs this.
    """
    lhs = jnp.pad(lhs, ((0, 0), (0, -lhs.shape[1] % span)))
    return lhs.reshape(len(lhs), -1, span // 2, 2).mT.reshape(lhs.shape)
