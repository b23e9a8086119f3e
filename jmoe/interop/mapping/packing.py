"""Reads and writes codes that a checkpoint packs into words in another way than jmoe does."""

import dataclasses
from typing import Literal

import numpy as np

from jmoe.interop.mapping.slices import LazyArray, Shape, TensorSlice

_INTERLEAVED = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble that holds each of a word's eight codes.


@dataclasses.dataclass(frozen=True)
class Packing:
    """How integer words hold codes. The first code of a word is in its lowest bits.

    Attributes:
      bits: The size of a code, 4 or 8.
      along: Whether a word holds neighbouring `"columns"` or `"rows"` of the matrix `[N, K]`.
      is_interleaved: Whether the even codes of a 32-bit word come before its odd ones, as in AWQ.
      flips_top_bit: Whether a code's top bit differs from jmoe's. That converts between two's
        complement and codes to which half of their range was added.
      is_less_one: Whether 1 was subtracted from each code of a 32-bit word, as from the zero points
        of GPTQ. A zero then borrows from its neighbour.
    """

    bits: int
    along: Literal["columns", "rows"] = "columns"
    is_interleaved: bool = False
    flips_top_bit: bool = False
    is_less_one: bool = False

    def unpack(self, words: np.ndarray) -> np.ndarray:
        """Returns a new array with a uint8 for each code of the words along the last axis."""
        words = np.ascontiguousarray(words)
        codes = (words.view(np.uint32) + self._ones if self.is_less_one else words).view(np.uint8)
        codes = from_pairs(codes) if self.bits == 4 else codes
        if self.is_interleaved:
            codes = codes.reshape(-1, 8)[:, _INTERLEAVED].reshape(codes.shape)
        return codes ^ self._flip

    def pack(self, codes: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Undoes `unpack`, and returns words of `dtype`."""
        codes = codes ^ self._flip
        if self.is_interleaved:
            codes = codes.reshape(-1, 8)[:, np.argsort(_INTERLEAVED)].reshape(codes.shape)
        words = np.ascontiguousarray(to_pairs(codes) if self.bits == 4 else codes)
        return (words.view(np.uint32) - self._ones if self.is_less_one else words).view(dtype)

    @property
    def _flip(self) -> np.uint8:
        return np.uint8(self.flips_top_bit << (self.bits - 1))

    @property
    def _ones(self) -> np.uint32:
        return np.uint32((2**32 - 1) // (2**self.bits - 1))


def from_pairs(pairs: np.ndarray) -> np.ndarray:
    """Gives each 4-bit code along the last axis a byte of its own."""
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], -1)


def to_pairs(codes: np.ndarray) -> np.ndarray:
    """Undoes `from_pairs`."""
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedArray(LazyArray):
    """Codes or zero points that are unpacked as they are read. `where` counts codes, not words.

    Attributes:
      packing: How the tensors hold them.
      in_pairs: Whether the layer holds two in each byte, as it does 4-bit codes.
    """

    packing: Packing
    in_pairs: bool = False

    @property
    def shape(self) -> Shape:
        experts, rows, columns = self.where.shape
        return experts, rows, columns // (2 if self.in_pairs else 1)

    def words(self, dtype: np.dtype) -> TensorSlice:
        """Returns the slice that is the whole of the tensors, if their words have `dtype`."""
        shape = [self.where.shape[0], *self.where.stored_shape[1:]]
        shape[self._axis] = -(-shape[self._axis] * self.packing.bits // (8 * dtype.itemsize))
        return TensorSlice(self.where.name, tuple(shape))

    def select(self, tensor: np.ndarray) -> np.ndarray:
        return self._read(self._as_words(tensor))

    def __getitem__(self, index: int) -> np.ndarray:
        words = self._as_words(self.tensors.read(self.where.name.replace("{expert}", str(index))))
        return self._read(words if self.where.is_per_expert else words[index, None])[0]

    def with_values(self, tensor: np.ndarray, values: np.ndarray) -> np.ndarray:
        codes = self.packing.unpack(self._as_words(tensor))
        own, values = self._own_part(codes), values.view(np.uint8)
        if self.packing.is_less_one and ((values == 0) & (own != 0)).any():
            raise ValueError(
                f"{self.where.name!r} cannot hold a new zero point of 0, on which the readers of "
                "GPTQ disagree; keep the stored ones by saving jmoe.round_to_grid(layer, grid)"
            )
        own[...] = from_pairs(values) if self.in_pairs else values
        words = self.packing.pack(codes, tensor.dtype).swapaxes(self._axis, -1)
        return np.ascontiguousarray(words).reshape(tensor.shape)

    @property
    def _axis(self) -> int:
        """The axis of a tensor along which its words hold neighbouring codes."""
        return -1 if (self.packing.along == "columns") != self.where.transposed else -2

    def _as_words(self, tensor: np.ndarray) -> np.ndarray:
        """Returns a tensor with an axis for the experts first, and the packed axis last."""
        return tensor.reshape(self.words(tensor.dtype).stored_shape).swapaxes(self._axis, -1)

    def _own_part(self, codes: np.ndarray) -> np.ndarray:
        """Returns a view of this array's part of some experts' unpacked `_as_words`."""
        _, rows, columns = self.where.stored_shape
        where = dataclasses.replace(self.where, shape=(len(codes), *self.where.shape[1:]))
        return where.select(codes.swapaxes(self._axis, -1)[:, :rows, :columns])

    def _read(self, words: np.ndarray) -> np.ndarray:
        codes = self._own_part(self.packing.unpack(words))
        return (to_pairs(codes) if self.in_pairs else codes).view(self.dtype)
