"""The element types: which numbers a code can be, and how codes are stored."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


@dataclasses.dataclass(frozen=True)
class Element:
    """A small number type.

    Attributes:
      dtype: The dtype of stored codes.
      lowest, highest: The range of the codes.
      target: The code that a block's largest magnitude is scaled to.
      step: The spacing of the codes nearest to zero.
      mantissa_bits: From `step * 2**mantissa_bits` on, the spacing doubles with each binade.
      to_nibbles, from_nibbles: For 4-bit types, the map between float32 codes and their bits.
    """

    dtype: Any
    lowest: float
    highest: float
    target: float
    step: float
    mantissa_bits: int
    to_nibbles: Callable[[jax.Array], jax.Array] | None = None
    from_nibbles: Callable[[jax.Array], jax.Array] | None = None

    @property
    def per_byte(self) -> int:
        """How many codes share one byte."""
        return 1 if self.to_nibbles is None else 2

    def round(self, x: jax.Array) -> jax.Array:
        """The nearest code, ties to even and saturating, still as float32."""
        x = jnp.clip(x, self.lowest, self.highest)
        evenly_spaced = jnp.abs(x) < self.step * 2**self.mantissa_bits
        return jnp.where(
            evenly_spaced,
            jnp.round(x * (1 / self.step)) * self.step,
            lax.reduce_precision(x, exponent_bits=8, mantissa_bits=self.mantissa_bits),
        )

    def store(self, codes: jax.Array) -> jax.Array:
        """Packs rounded float32 codes. The even element of a 4-bit pair takes the low nibble."""
        if self.to_nibbles is None:
            return codes.astype(self.dtype)
        # Four bits cannot hold NaN. The block's scale does.
        nibbles = self.to_nibbles(jnp.where(jnp.isnan(codes), 0, codes)).astype(jnp.uint8)
        nibbles = jnp.pad(nibbles, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
        pairs = nibbles.reshape(*codes.shape[:-1], nibbles.shape[-1] // 2, 2)
        return pairs[..., 0] | (pairs[..., 1] << 4)

    def load(self, values: jax.Array, num_columns: int) -> jax.Array:
        """Unpacks stored codes to float32."""
        if self.dtype == jnp.float8_e4m3fn:
            return 256 * e4m3_over_256(values).astype(jnp.float32)
        if self.from_nibbles is None:
            return inf_as_nan(values.astype(jnp.float32))
        pairs = (values[..., None].astype(jnp.int32) >> jnp.array([0, 4], jnp.int32)) & 15
        nibbles = pairs.reshape(*values.shape[:-1], 2 * values.shape[-1])
        return self.from_nibbles(nibbles[..., :num_columns])


def e4m3_over_256(codes: jax.Array) -> jax.Array:
    """As float16, which a CPU widens in one instruction. XLA's own cast takes dozens there."""
    shifted = codes.view(jnp.int8).astype(jnp.int16) << 7
    # The top bit of the exponent now repeats the sign. It must be clear, except in NaN, the only
    # code whose increment carries into it.
    return (shifted ^ ((shifted + 0x80) & 0x4000)).view(jnp.float16)


def inf_as_nan(x: jax.Array) -> jax.Array:
    """A stored inf must read as NaN, or saturating the product would make it an ordinary number."""
    return jnp.where(jnp.isinf(x), jnp.nan, x)


def _e2m1_to_nibbles(codes: jax.Array) -> jax.Array:
    """Magnitudes 0, 0.5, 1, 1.5, 2, 3, 4, 6 count from 0 to 7, and bit 3 is the sign."""
    size = jnp.abs(codes)
    index = jnp.where(size <= 2, 2 * size, jnp.minimum(size + 2, 7))
    return index.astype(jnp.int32) + 8 * jnp.signbit(codes)


def _e2m1_from_nibbles(nibbles: jax.Array) -> jax.Array:
    index = (nibbles & 7).astype(jnp.float32)
    size = jnp.where(index <= 4, index / 2, jnp.where(index == 7, 6, index - 2))
    return jnp.where(nibbles >= 8, -size, size)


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
    # Offset binary, scaled to half the range, as compressed-tensors stores symmetric INT4.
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
}
