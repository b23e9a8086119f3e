"""The kinds of scale: how each follows from a block's largest magnitude, and how it is stored.

`amax` is a block's largest magnitude. Scales are computed only by multiplying with constants and
from exponent bits, because XLA's division, `exp2` and `log2` round differently between versions and
under jit.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jmoe.quant.elements import ELEMENTS, Element, inf_as_nan

SMALLEST_SCALE = 2.0**-126  # The smallest normal float32. XLA flushes anything below to zero.
_E4M3 = ELEMENTS["e4m3"]
_SMALLEST_E4M3_SCALE = _E4M3.step  # A subnormal number, as in ModelOpt and TensorRT-LLM.
_UE8M0_NAN = 255
_MANTISSA_BITS = 23


@dataclasses.dataclass(frozen=True)
class ScaleKind:
    """How the scales of blocks are chosen, stored and read.

    Attributes:
      dtype: The dtype of stored scales.
      choose: Maps the blocks' `amax` and the element type to stored scales. An `amax` that is not
        finite gives a scale of NaN.
      factors: Maps stored scales to float32 arrays whose product is the scale.
      relative: Whether the scales are multiplied by a global scale for the whole matrix.
      power_of_two: Whether every scale is a power of two, so that scaling rounds nothing.
    """

    dtype: DTypeLike
    choose: Callable[[jax.Array, Element], jax.Array]
    factors: Callable[[jax.Array], tuple[jax.Array, ...]]
    relative: bool = False
    power_of_two: bool = False


def _float32_scale(amax: jax.Array, element: Element) -> jax.Array:
    scale = jnp.maximum(amax * np.float32(1 / element.target), SMALLEST_SCALE)
    return jnp.where(jnp.isfinite(amax), scale, jnp.nan)


def _e4m3_scale(amax: jax.Array, element: Element) -> jax.Array:
    scale = jnp.maximum(_float32_scale(amax, element), _SMALLEST_E4M3_SCALE)
    return _E4M3.store(_E4M3.round(scale))


def global_scale(amax: jax.Array, element: Element) -> jax.Array:
    """Returns the global scale under which a block with this `amax` gets the largest e4m3 scale."""
    scale = amax * np.float32(1 / (element.target * _E4M3.highest))
    return jnp.maximum(scale, SMALLEST_SCALE / _SMALLEST_E4M3_SCALE)


def scale_for_range(low: jax.Array, high: jax.Array, element: Element) -> jax.Array:
    """Returns the float32 scale that spreads the values from `low` to `high` over all codes."""
    # Each end is scaled alone, since their distance can overflow. The maximum of each keeps the
    # compiler from fusing a product into the sum, which would round it otherwise.
    below, above = (_float32_scale(end, element) for end in (-low, high))
    return below + above


def zero_point(low: jax.Array, scale: jax.Array, element: Element) -> jax.Array:
    """Returns the uint8 zero point under which `low`, a block's least value or 0, is code 0."""
    code = element.round(-low * (1 / scale))
    return jnp.where(jnp.isnan(code), 0, code).astype(jnp.uint8)


def _ue8m0_scale(amax: jax.Array, element: Element, *, round_up: bool) -> jax.Array:
    """Returns each block's power-of-two scale, as a uint8 exponent with a bias of 127.

    The exponent is that of `amax` less that of the element's target. With `round_up`, it is one
    higher where `amax` has the larger mantissa, since the block would clip otherwise.
    """
    bits = lax.bitcast_convert_type(amax, jnp.int32)
    fraction, exponent = math.frexp(element.target)
    byte = (bits >> _MANTISSA_BITS) - (exponent - 1)
    if round_up:
        mantissa = bits & (2**_MANTISSA_BITS - 1)
        byte += mantissa > int((2 * fraction - 1) * 2**_MANTISSA_BITS)
    return jnp.where(jnp.isfinite(amax), jnp.maximum(byte, 0), _UE8M0_NAN).astype(jnp.uint8)


def _ue8m0_factors(scales: jax.Array) -> tuple[jax.Array, ...]:
    """Returns two factors, because byte 0 means the subnormal 2**-127, which XLA would flush."""
    byte = scales.astype(jnp.int32)
    power = lax.bitcast_convert_type(jnp.maximum(byte, 1) << _MANTISSA_BITS, jnp.float32)
    half = jnp.where(byte == 0, np.float32(0.5), np.float32(1))
    return half, jnp.where(byte == _UE8M0_NAN, jnp.nan, power)


def _ue8m0(*, round_up: bool) -> ScaleKind:
    return ScaleKind(
        jnp.uint8,
        lambda amax, element: _ue8m0_scale(amax, element, round_up=round_up),
        _ue8m0_factors,
        power_of_two=True,
    )


def _upcast(scales: jax.Array) -> tuple[jax.Array, ...]:
    return (inf_as_nan(scales.astype(jnp.float32)),)


SCALE_KINDS = {
    "float32": ScaleKind(jnp.float32, _float32_scale, _upcast),
    "ue8m0": _ue8m0(round_up=True),
    "ue8m0_floor": _ue8m0(round_up=False),
    "e4m3": ScaleKind(jnp.float8_e4m3fn, _e4m3_scale, _upcast, relative=True),
}
