"""Widening codes to 16-bit floats in registers, with integer operations that every chip has.

A thread loads its codes as words of 32 bits, each with four or eight codes of one output column.
One mask picks a code from each half of a word, so every operation makes two floats, in just the
form that `mma.sync` reads. A code's bits are moved to the top of the mantissa and the foot of the
exponent. The float is then the code's value times a power of two, which one product undoes.

The pairs do not come in the order of K. That order is free as long as both operands agree on it, so
XLA puts the columns of the lhs in the same one. Codes for NaN and infinity read as finite numbers.
The quantizers give such blocks a scale of NaN, which does carry over.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.ampere import layouts
from jmoe.pallas_kernels.ampere.instructions import reinterpret
from jmoe.pallas_kernels.base import Arrays, Matrix, Ref
from jmoe.pallas_kernels.codes import read_scale
from jmoe.pallas_kernels.gpu.fragments import part_of
from jmoe.pallas_kernels.gpu.tiles import pad

_WORDS = 8  # Along K, the words of which each gives one pair to the same instruction.
_BOTH_HALVES = 0x1_0001
_INT4_OFFSET = 8


class _Element(NamedTuple):
    """The width of a code and, if it is a float, its mantissa's bits and its exponent's range."""

    bits: int
    mantissa: int = 0
    bias: int = 0
    top: int = 0


_ELEMENTS = {
    "float8_e4m3fn": _Element(8, mantissa=3, bias=7, top=8),
    "float8_e5m2": _Element(8, mantissa=2, bias=15, top=15),
    "e2m1": _Element(4, mantissa=1, bias=1, top=2),
    "int4": _Element(4),
}


def arrange(lhs: Array, weight: Matrix[Array]) -> Array:
    """Puts the columns of `lhs [M, K]` in the order of `Widener.slices`. XLA runs this."""
    per_half = 16 // _element(weight).bits
    lhs = pad(lhs, 2 * _WORDS * per_half)
    return lhs.reshape(len(lhs), -1, 2 * _WORDS, per_half).mT.reshape(lhs.shape)


@dataclasses.dataclass(frozen=True)
class Widener:
    """Widens weights in the format of `weight` to the rhs of a product in `dtype`."""

    weight: Matrix[Array]
    dtype: np.dtype
    warps: layouts.Warps

    @property
    def scales_layout(self) -> layouts.Layout:
        return self._layout.reduce(0)

    def slices(self, slab: Ref, scales: Arrays) -> Iterator[Array]:
        """Yields one step's weights as floats `[16, n]`, for one instruction after another.

        Args:
          slab: The codes `[n, bytes]`, in shared memory.
          scales: For each block of the step, in `scales_layout`, the stored scales to multiply in.
            With none, the floats are the codes' own values.
        """
        as_bytes = self.warps.rhs(slab.dtype)
        codes = plgpu.load(slab.transpose((1, 0)), layout=as_bytes)
        words, element = reinterpret(codes, np.uint32, (as_bytes, self._layout)), self._element
        for first in range(0, len(words), _WORDS):
            group = part_of([words], (first, 0), (_WORDS, words.shape[1]))
            factors = self._factors(scales, len(words), first, group.shape) if scales else None
            for low_bit in range(0, 16, element.bits):
                if factors is None:
                    yield self._values(group, low_bit, element, 0)
                else:  # The scale takes the codes' range, or float16 could not hold a small one.
                    yield self._values(group, low_bit, element, -element.top) * factors

    @property
    def _element(self) -> _Element:
        return _element(self.weight)

    @property
    def _layout(self) -> layouts.Layout:
        return self.warps.rhs(np.uint32)

    def _pairs(self, words: Array, fma: tuple[float, float] | None = None) -> Array:
        return reinterpret(words, self.dtype, (self._layout, self.warps.rhs(self.dtype)), fma)

    def _values(self, words: Array, low_bit: int, element: _Element, exponent: int) -> Array:
        """Returns the codes that begin at a bit of each half of the words, times `2**exponent`."""
        info = jnp.finfo(self.dtype)
        if not element.mantissa:  # The lowest bits of this float count in units.
            base = np.array(2**info.nmant, self.dtype)
            bits = _field(words, low_bit, element.bits, 0) | _in_both(int(base.view(np.uint16)))
            return self._pairs(bits, (1, -float(base) - _INT4_OFFSET))
        gain = 2.0 ** (info.maxexp - 1 - element.bias + exponent)
        return self._pairs(self._float_bits(words, low_bit, element), (gain, -0.0))

    def _float_bits(self, words: Array, low_bit: int, element: _Element) -> Array:
        size, shift = element.bits - 1, jnp.finfo(self.dtype).nmant - element.mantissa
        return _field(words, low_bit, size, shift) | _field(words, low_bit + size, 1, 15)

    def _factors(self, scales: Arrays, num_words: int, first: int, shape: tuple[int, ...]) -> Array:
        """Returns each word's scale times `2**top`, in both halves, for words from `first` on."""
        per_block, top = num_words // len(scales), self._element.top
        own = scales[first // per_block : (first + _WORDS - 1) // per_block + 1]
        is_e4m3 = own[0].dtype == jnp.float8_e4m3fn  # Ampere has no instruction to convert it.
        own = [
            lax.bitcast_convert_type(x, np.uint8).astype(np.uint32) if is_e4m3 else read_scale(x)
            for x in own
        ]
        stored, *later = (layouts.broadcast(x, shape, 1, self._layout) for x in own)
        word = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=self._layout)
        for i, scale in enumerate(later, 1):
            stored = jnp.where(word >= i * per_block, scale, stored)
        if not is_e4m3:
            floats = (stored * 2.0**top).astype(self.dtype)
            bits = lax.bitcast_convert_type(floats, np.uint16).astype(np.uint32)
            return self._pairs(bits * np.uint32(_BOTH_HALVES))
        e4m3 = _ELEMENTS["float8_e4m3fn"]
        bits = self._float_bits(stored * np.uint32(_BOTH_HALVES), 0, e4m3)
        bits = jnp.where(stored & 0x7F == 0x7F, _in_both(0x7FFF), bits)  # NaN stays NaN.
        gain = 2.0 ** (jnp.finfo(self.dtype).maxexp - 1 - e4m3.bias + top)
        return self._pairs(bits, (gain, -0.0))


def _element(weight: Matrix[Array]) -> _Element:
    return _ELEMENTS[weight.element or weight.values.dtype.name]


def _in_both(half: int) -> np.uint32:
    return np.uint32(half * _BOTH_HALVES)


def _field(words: Array, start: int, size: int, to: int) -> Array:
    """Moves `size` bits of each half of the words from bit `start` to bit `to`. The rest are 0."""
    moved = words << np.uint32(to - start) if to >= start else words >> np.uint32(start - to)
    return moved & _in_both((2**size - 1) << to)
