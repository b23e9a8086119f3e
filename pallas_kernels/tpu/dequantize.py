"""Turning FP8 and FP4 codes into float32 values in VMEM."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu

from jmoe.pallas_kernels.base import Block
from jmoe.pallas_kernels.codes import scale_as_float
from jmoe.pallas_kernels.tpu.chips import LANES, Chip

_MAGNITUDE_BITS = 0x7F7F7F7F  # All but the sign bit of each of the four codes in a word.
_E4M3B11_TO_E4M3FN = 2**4  # The exponent biases of the two types are 11 and 7.


def dequantize_fp8(codes: Array, scales: Array, block: Block, chip: Chip) -> Array:
    """Returns a matrix of FP8 codes times the scales of their blocks, in float32.

    Args:
      codes: `[rows, columns]`.
      scales: One for each block, as float32 or as uint8 exponents.
      block: The rows and columns that share a scale. `None` spans the whole axis.
      chip: The device.
    """
    scales = scale_as_float(scales)
    # Four rows of codes share a 32-bit word, so only whole groups of four can be read as words.
    if codes.dtype == jnp.float8_e4m3fn and not chip.has_e4m3fn and len(codes) % 4 == 0:
        codes, scales = _as_e4m3b11(codes), scales * _E4M3B11_TO_E4M3FN
    values, (block_rows, block_columns) = codes.astype(jnp.float32), block
    by_column = repeat_lanes(scales, block_columns, codes.shape[1])
    if block_rows is None or block_rows == 1:
        return values * by_column
    starts = enumerate(range(0, len(codes), block_rows))
    return jnp.concatenate(
        [values[at : at + block_rows] * by_column[i : i + 1] for i, at in starts]
    )


def _as_e4m3b11(codes: Array) -> Array:
    """Reinterprets e4m3fn codes as e4m3b11fnuz, which older chips upcast in a third of the work.

    The two types differ in their bias and in their NaN. The NaN of e4m3b11fnuz has the bits of
    minus zero, so zeros lose their sign first. An e4m3fn NaN reads as a number. That is harmless,
    because quantizing a NaN also gives its block a NaN scale.
    """
    words = pltpu.bitcast(codes, jnp.int32)
    # Adding 0x7F to a magnitude carries into the sign bit unless the magnitude is zero.
    keep = ((words & _MAGNITUDE_BITS) + _MAGNITUDE_BITS) | _MAGNITUDE_BITS
    return pltpu.bitcast(words & keep, jnp.float8_e4m3b11fnuz)


def upcast_e2m1(nibbles: Array) -> Array:
    """Returns the float32 value of the e2m1 code in the low nibble of each int32.

    The codes 2 to 7 are normal numbers, whose three bits become the end of a float32's exponent and
    the start of its mantissa. The code 1 is the subnormal 0.5, and the code 0 is zero.
    """
    magnitude = nibbles & 7
    bits = jnp.where(magnitude == 1, 0, magnitude << 22) + (126 << 23)
    bits = jnp.where(magnitude == 0, 0, bits) | ((nibbles & 8) << 28)
    return lax.bitcast_convert_type(bits, jnp.float32)


def repeat_lanes(scales: Array, times: int | None, width: int) -> Array:
    """Returns `scales.repeat(times, axis=1)[:, :width]`, 128 lanes at a time as Mosaic requires.

    `times` is a power of two up to 128. If it is `None`, the single column is left to broadcast.
    """
    if times is None or times == 1:
        return scales
    shape = len(scales), LANES
    if times == LANES:
        pieces = [jnp.broadcast_to(scales[:, i : i + 1], shape) for i in range(scales.shape[1])]
    else:
        # Each 128 lanes of the result are a shuffle of some 128 lanes of the scales.
        padded = jnp.pad(scales, ((0, 0), (0, -scales.shape[1] % LANES)))
        offsets = lax.broadcasted_iota(jnp.int32, shape, 1) >> (times.bit_length() - 1)
        sources = (divmod(start // times, LANES) for start in range(0, width, LANES))
        pieces = [
            jnp.take_along_axis(
                padded[:, i * LANES : (i + 1) * LANES], offsets + first, 1, mode="promise_in_bounds"
            )
            for i, first in sources
        ]
    return jnp.concatenate(pieces, axis=1)[:, :width]
