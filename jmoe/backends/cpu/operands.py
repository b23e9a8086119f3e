"""Turns an operand into what the kernels take: its buffers, and attributes that describe them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.quant.array import QuantizedArray
from jmoe.quant.formats import Format, has_zero_point
from jmoe.quant.operands import LazyQuantized, Operand, Transposed, View, materialize

# The names that cpu_kernels/ffi.cc knows.
ELEMENTS = ("e4m3", "e5m2", "e2m1", "int4", "int8", "uint4", "uint8")
SCALES = ("float32", "ue8m0", "ue8m0_floor", "e4m3")

_WHOLE_AXIS = 2**30  # The extent of a block that spans its whole axis.

Attributes = dict[str, str | np.int64]


class FfiOperand(NamedTuple):
    """The values, scales, global scales and any zero points, and what the kernels are told."""

    buffers: list[jax.Array]
    attributes: Attributes


def or_empty(array: jax.Array | None) -> jax.Array:
    """Returns an optional argument as float32. An array with no elements stands for `None`."""
    return jnp.zeros(0, jnp.float32) if array is None else array.astype(jnp.float32)


def prefixed(prefix: object, attributes: Attributes) -> Attributes:
    """Nests attributes under a name. JAX cannot pass a dictionary within a dictionary."""
    return {f"{prefix}.{name}": value for name, value in attributes.items()}


def describe(operand: Operand, dtype: np.dtype, rounding: Format | None = None) -> FfiOperand:
    """Describes an operand of a GEMM that computes in `dtype`, without copying it.

    The kernels round the operand as they read it: to `rounding`, to the format of a
    `LazyQuantized`, or to `dtype`.
    """
    if isinstance(operand, LazyQuantized):
        if has_zero_point(operand.format):  # The kernels read zero points, and XLA chooses them.
            return describe(materialize(operand), dtype)
        return describe(operand.master, dtype, operand.format)
    attributes: Attributes = {"columns": np.int64(operand.shape[-1])}
    if isinstance(operand, QuantizedArray):
        buffers = [operand.values, operand.scales, or_empty(operand.global_scale)]
        buffers += [] if operand.zero_points is None else [operand.zero_points]
        attributes |= _codes(operand.format)
    else:
        assert not isinstance(operand, View | Transposed)
        buffers = [operand, or_empty(None), or_empty(None)]
        attributes |= _floats(operand.dtype)
        if dtype not in (operand.dtype, jnp.float32):
            attributes |= prefixed("rounding", _floats(dtype))
    if rounding is not None:
        attributes |= prefixed("rounding", _codes(rounding))
    return FfiOperand(buffers, attributes)


def share_scale(weights: Sequence[Operand]) -> bool:
    """Returns whether the weights of a GEMM are a fused set, which the kernels round as one."""
    counts = {len(w.partners) if isinstance(w, LazyQuantized) else 0 for w in weights}
    assert counts in ({0}, {len(weights) - 1})
    return counts != {0}


def _codes(format: Format) -> Attributes:
    rows, columns = (min(extent or _WHOLE_AXIS, _WHOLE_AXIS) for extent in format.block)
    return _format(format.element, format.scale, rows, columns)


def _floats(dtype: np.dtype) -> Attributes:
    return _format(dtype.name, "none", 1, 1)


def _format(element: str, scale: str, block_rows: int, block_columns: int) -> Attributes:
    return {
        "element": element,
        "scale": scale,
        "block_rows": np.int64(block_rows),
        "block_columns": np.int64(block_columns),
    }
