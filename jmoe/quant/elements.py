"""The element types: which numbers a code can be, and how codes are stored."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True)
class Element:
    """A number type of 8 or 4 bits, whose values are called codes.

    Attributes:
      dtype: The dtype of stored codes. Two 4-bit codes are packed into one uint8.
      lowest, highest: The range of the codes.
      target: The value that a block's largest magnitude is scaled to.
      step: The spacing of the codes nearest to zero.
      mantissa_bits: From `step * 2**mantissa_bits` on, the spacing doubles at each power of two.
      to_nibbles: For a 4-bit type, maps float32 codes to their bit patterns, from 0 to 15.
      from_nibbles: The inverse of `to_nibbles`.
      has_zero_point: Whether each block has a zero point: the code that stands for zero. `target`
        is then what the distance from a block's least value to its greatest is scaled to.
    """

    dtype: DTypeLike
    lowest: float
    highest: float
    target: float
    step: float
    mantissa_bits: int
    to_nibbles: Callable[[jax.Array], jax.Array] | None = None
    from_nibbles: Callable[[jax.Array], jax.Array] | None = None
    has_zero_point: bool = False

    @property
    def per_byte(self) -> int:
        """The number of codes that share one byte."""
        return 1 if self.to_nibbles is None else 2

    def round(self, x: jax.Array, zero_points: jax.Array | None = None) -> jax.Array:
        """Rounds float32 values to the nearest code, ties to even and saturating, as float32.

        With float32 `zero_points`, the result is each code less its zero point.
        """
        if zero_points is not None:
            return jnp.clip(jnp.round(x), self.lowest - zero_points, self.highest - zero_points)
        x = jnp.clip(x, self.lowest, self.highest)
        evenly_spaced = jnp.abs(x) < self.step * 2**self.mantissa_bits
        return jnp.where(
            evenly_spaced,
            jnp.round(x * (1 / self.step)) * self.step,
            lax.reduce_precision(x, exponent_bits=8, mantissa_bits=self.mantissa_bits),
        )

    def store(self, codes: jax.Array) -> jax.Array:
        """Converts float32 codes `[..., K]` to `dtype`. 4-bit codes become `[..., ceil(K / 2)]`.

        The even column of a pair takes the low four bits.
        """
        if jnp.issubdtype(self.dtype, jnp.integer):
            codes = jnp.where(jnp.isnan(codes), 0, codes)  # Only the block's scale records NaN.
        if self.to_nibbles is None:
            return codes.astype(self.dtype)
        nibbles = self.to_nibbles(codes).astype(jnp.uint8)
        nibbles = jnp.pad(nibbles, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
        pairs = nibbles.reshape(*codes.shape[:-1], nibbles.shape[-1] // 2, 2)
        return pairs[..., 0] | (pairs[..., 1] << 4)

    def load(self, values: jax.Array, num_columns: int) -> jax.Array:
        """Undoes `store`, and returns float32 codes `[..., num_columns]`."""
        if self.dtype == jnp.float8_e4m3fn:
            return 256 * e4m3_over_256(values).astype(jnp.float32)
        if self.from_nibbles is None:
            return inf_as_nan(values.astype(jnp.float32))
        pairs = (values[..., None].astype(jnp.int32) >> jnp.array([0, 4], jnp.int32)) & 15
        nibbles = pairs.reshape(*values.shape[:-1], 2 * values.shape[-1])
        return self.from_nibbles(nibbles[..., :num_columns])


def e4m3_over_256(codes: jax.Array) -> jax.Array:
    """Returns e4m3 codes divided by 256 as float16, which takes only a few bit operations.

    A CPU upcasts float16 in one instruction, while XLA's own cast from e4m3 takes dozens.
    """
    shifted = codes.view(jnp.int8).astype(jnp.int16) << 7
    # The top bit of the float16 exponent now repeats the sign. That bit must be set for NaN and
    # clear otherwise, and NaN is the only code whose increment carries into that bit.
    return (shifted ^ ((shifted + 0x80) & 0x4000)).view(jnp.float16)


def inf_as_nan(x: jax.Array) -> jax.Array:
    """Replaces inf by NaN. Dequantizing saturates, which would turn inf into a finite number."""
    return jnp.where(jnp.isinf(x), jnp.nan, x)


def _e2m1_to_nibbles(codes: jax.Array) -> jax.Array:
    """Numbers the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4, 6 from 0 to 7, and puts the sign in bit 3."""
    size = jnp.abs(codes)
    index = jnp.where(size <= 2, 2 * size, jnp.minimum(size + 2, 7))
    return index.astype(jnp.int32) + 8 * jnp.signbit(codes)


def _e2m1_from_nibbles(nibbles: jax.Array) -> jax.Array:
    index = (nibbles & 7).astype(jnp.float32)
    size = jnp.where(index <= 4, index / 2, jnp.where(index == 7, 6, index - 2))
    return jnp.where(nibbles >= 8, -size, size)


FP8_ELEMENTS = ("e4m3", "e5m2")
INTEGER_ELEMENTS = ("int4", "int8", "uint4", "uint8")
ELEMENTS = {
    "e4m3": Element(jnp.float8_e4m3fn, -448, 448, target=448, step=2**-9, mantissa_bits=3),
    "e5m2": Element(jnp.float8_e5m2, -57344, 57344, target=57344, step=2**-16, mantissa_bits=2),
    "e2m1": Element(
        jnp.uint8,
        -6,
        6,
        target=6,
        step=0.5,
        mantissa_bits=1,
        to_nibbles=_e2m1_to_nibbles,
        from_nibbles=_e2m1_from_nibbles,
    ),
    # As compressed-tensors stores symmetric INT4: each code is offset by 8, and a block's largest
    # magnitude is scaled to half of the range from -8 to 7.
    "int4": Element(
        jnp.uint8,
        -8,
        7,
        target=7.5,
        step=1,
        mantissa_bits=4,
        to_nibbles=lambda codes: codes.astype(jnp.int32) + 8,
        from_nibbles=lambda nibbles: (nibbles - 8).astype(jnp.float32),
    ),
    "int8": Element(jnp.int8, -128, 127, target=127.5, step=1, mantissa_bits=7),
    "uint4": Element(
        jnp.uint8,
        0,
        15,
        target=15,
        step=1,
        mantissa_bits=4,
        to_nibbles=lambda codes: codes.astype(jnp.int32),
        from_nibbles=lambda nibbles: nibbles.astype(jnp.float32),
        has_zero_point=True,
    ),
    "uint8": Element(jnp.uint8, 0, 255, target=255, step=1, mantissa_bits=8, has_zero_point=True),
}
