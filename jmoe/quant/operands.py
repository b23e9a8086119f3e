"""The forms in which a product receives its operands."""

import dataclasses

import jax
import numpy as np
from jax.typing import DTypeLike

from jmoe.quant.array import QuantizedArray, dequantize
from jmoe.quant.formats import Format
from jmoe.quant.rounding import encode, round_trip


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LazyQuantized:
    """Master weights that are yet to be quantized, so that unused experts need never be."""

    master: jax.Array
    format: Format = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.master.shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """Float weights `[E, N, K]` within another array, for a forward pass that copies none.

    Attributes:
      base: `[E, rows, K]` or, if `is_transposed`, `[E, K, rows]`.
      rows: The N rows that are these weights, or `None` for all. Gate and up either have none, or
        share their base.
    """

    base: jax.Array
    rows: range | None = dataclasses.field(metadata={"static": True})
    is_transposed: bool = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        experts, *sizes = self.base.shape
        rows, columns = reversed(sizes) if self.is_transposed else sizes
        return experts, rows if self.rows is None else len(self.rows), columns

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    def select(self, x: jax.Array) -> jax.Array:
        """The entries along the second axis that belong to `rows`."""
        return x if self.rows is None else x[:, self.rows.start : self.rows.stop : self.rows.step]

    def copy(self) -> jax.Array:
        """The weights as an array of their own."""
        return self.select(self.base.mT if self.is_transposed else self.base)


MaybeQuantized = jax.Array | QuantizedArray
Operand = MaybeQuantized | LazyQuantized | View


def deferred(weight: MaybeQuantized, format: Format | None) -> Operand:
    """Marks float weights for quantization. Codes stay as they are."""
    if format is None or isinstance(weight, QuantizedArray):
        return weight
    return LazyQuantized(weight, format)


def stored(operand: Operand) -> MaybeQuantized:
    """Carries out a deferred quantization, or copies a view."""
    if isinstance(operand, View):
        return operand.copy()
    return encode(operand.master, operand.format) if isinstance(operand, LazyQuantized) else operand


def widen(operand: Operand, dtype: DTypeLike) -> jax.Array:
    """The floats that an operand stands for."""
    if isinstance(operand, LazyQuantized):
        return round_trip(operand.master, operand.format, dtype)
    array = stored(operand)
    return dequantize(array, dtype) if isinstance(array, QuantizedArray) else array.astype(dtype)


def format_of(operand: Operand) -> Format | None:
    """An operand's format, or `None` for plain floats."""
    return operand.format if isinstance(operand, QuantizedArray | LazyQuantized) else None
