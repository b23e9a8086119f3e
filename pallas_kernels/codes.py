"""Arithmetic on codes and scales, in the few operations that both kernel compilers can lower."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmoe.pallas_kernels.base import Requantize

_E4M3_LARGEST = 448
_MANTISSA_BITS = 23
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def scale_as_float(scales: jax.Array) -> jax.Array:
    """Float32 scales from stored ones. The exponent 0, which is subnormal, reads as zero."""
    if scales.dtype == jnp.float32:
        return scales
    exponents = scales.astype(jnp.int32)
    powers = lax.bitcast_convert_type(exponents << _MANTISSA_BITS, jnp.float32)
    return jnp.where(exponents == 255, np.float32(np.nan), powers)


def scale_for(amax: jax.Array, output: Requantize) -> jax.Array:
    """The e4m3 scale of blocks with these largest magnitudes, or NaN where one is not finite."""
    if output.power_of_two:
        # 448 is 1.75 * 2**8, so a mantissa above 1.75 carries into the next exponent.
        bits = lax.bitcast_convert_type(amax, jnp.int32) + (2 ** (_MANTISSA_BITS - 2) - 1)
        exponents = jnp.maximum((bits >> _MANTISSA_BITS) - 8, 1)
        scales = lax.bitcast_convert_type(exponents << _MANTISSA_BITS, jnp.float32)
    else:
        scales = jnp.maximum(amax * np.float32(1 / _E4M3_LARGEST), np.float32(2.0**-126))
    return jnp.where(amax <= _LARGEST_FLOAT, scales, np.float32(np.nan))


def as_e4m3(ratios: jax.Array) -> jax.Array:
    """Rounds values that have been divided by their scales."""
    return jnp.clip(ratios, -_E4M3_LARGEST, _E4M3_LARGEST).astype(jnp.float8_e4m3fn)


def split_pairs(x: jax.Array, block: int) -> jax.Array:
    """Reorders `[M, K]` so that each block of columns has its even ones first.

    A kernel can then multiply by the low nibbles of 4-bit pairs and by the high ones, without
    interleaving them. K is padded to whole blocks.
    """
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % block)))
    return x.reshape(len(x), -1, block // 2, 2).mT.reshape(x.shape)
