"""Turning codes into float32 values in VMEM."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from jmoe.pallas_kernels.codes import scale_as_float
from jmoe.pallas_kernels.tpu.chips import LANES, Chip

_MAGNITUDES = 0x7F7F7F7F  # Of the four codes in a word.
_BIAS_DIFFERENCE = 2**4  # Between e4m3fn and e4m3b11fnuz.


def widen_fp8(codes: jax.Array, scales: jax.Array, block: Any, chip: Chip) -> jax.Array:
    """FP8 codes times the scales of their blocks."""
    scales = scale_as_float(scales)
    if codes.dtype == jnp.float8_e4m3fn and not chip.has_e4m3fn and len(codes) % 4 == 0:
        codes, scales = _as_e4m3b11(codes), scales * _BIAS_DIFFERENCE
    values, (rows, columns) = codes.astype(jnp.float32), block
    by_column = repeat_lanes(scales, columns, codes.shape[1])
    if rows in (1, None):
        return values * by_column
    starts = enumerate(range(0, len(codes), rows))
    return jnp.concatenate([values[at : at + rows] * by_column[i : i + 1] for i, at in starts])


def _as_e4m3b11(codes: jax.Array) -> jax.Array:
    """The same bits in the type that older chips unpack, in a third of the operations.

    Its NaN has the bits of minus zero, so those lose their sign first. In turn an e4m3fn NaN reads
    as a number, which is harmless beside the NaN scale that quantizing gives its block.
    """
    words = pltpu.bitcast(codes, jnp.int32)
    keep = ((words & _MAGNITUDES) + _MAGNITUDES) | _MAGNITUDES
    return pltpu.bitcast(words & keep, jnp.float8_e4m3b11fnuz)


def widen_e2m1(nibbles: jax.Array) -> jax.Array:
    """The low nibbles of int32s. From 1 up, their bits are a float's exponent and mantissa."""
    magnitude = nibbles & 7
    bits = jnp.where(magnitude == 1, 0, magnitude << 22) + (126 << 23)
    bits = jnp.where(magnitude == 0, 0, bits) | ((nibbles & 8) << 28)
    return lax.bitcast_convert_type(bits, jnp.float32)


def repeat_lanes(scales: jax.Array, times: int | None, width: int) -> jax.Array:
    """`scales.repeat(times, axis=1)[:, :width]`, which Mosaic can do only 128 lanes at a time."""
    if times is None or times == 1:
        return scales
    shape = len(scales), LANES
    if times == LANES:
        pieces = [jnp.broadcast_to(scales[:, i : i + 1], shape) for i in range(scales.shape[1])]
    else:
        padded = jnp.pad(scales, ((0, 0), (0, -scales.shape[1] % LANES)))
        offsets = lax.broadcasted_iota(jnp.int32, shape, 1) >> (times.bit_length() - 1)
        places = (divmod(start // times, LANES) for start in range(0, width, LANES))
        pieces = [
            jnp.take_along_axis(
                padded[:, i * LANES : (i + 1) * LANES], offsets + first, 1, mode="promise_in_bounds"
            )
            for i, first in places
        ]
    return jnp.concatenate(pieces, axis=1)[:, :width]
