"""The forms in which a product receives its operands."""

import dataclasses

import jax
from jax.typing import DTypeLike

from jmoe.quant.array import QuantizedArray, dequantize
from jmoe.quant.formats import Format
from jmoe.quant.rounding import encode, round_trip


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Deferred:
    """Master weights that are yet to be quantized, so that unused experts need never be."""

    master: jax.Array
    format: Format = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.master.shape


Stored = jax.Array | QuantizedArray
Operand = Stored | Deferred


def deferred(weight: Stored, format: Format | None) -> Operand:
    """Marks float weights for quantization. Codes stay as they are."""
    if format is None or isinstance(weight, QuantizedArray):
        return weight
    return Deferred(weight, format)


def stored(operand: Operand) -> Stored:
    """Carries out a deferred quantization."""
    return encode(operand.master, operand.format) if isinstance(operand, Deferred) else operand


def widen(operand: Operand, dtype: DTypeLike) -> jax.Array:
    """The floats that an operand stands for."""
    if isinstance(operand, Deferred):
        return round_trip(operand.master, operand.format, dtype)
    if isinstance(operand, QuantizedArray):
        return dequantize(operand, dtype)
    return operand.astype(dtype)


def format_of(operand: Operand) -> Format | None:
    """An operand's format, or `None` for plain floats."""
    return operand.format if isinstance(operand, QuantizedArray | Deferred) else None
