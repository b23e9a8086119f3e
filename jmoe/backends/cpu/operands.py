"""An operand as the kernels take it: three buffers, and attributes that describe them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.quant.array import QuantizedArray
from jmoe.quant.formats import Format
from jmoe.quant.operands import LazyQuantized, Operand, View

_WHOLE_AXIS = 2**30


class Described(NamedTuple):
    """The values, scales and global scales, and what `cpu_kernels/ffi.cc` is told about them."""

    buffers: tuple[jax.Array, jax.Array, jax.Array]
    attributes: dict[str, Any]


def or_empty(array: jax.Array | None) -> jax.Array:
    """An optional float32 argument. The kernels take one with no elements as left out."""
    return jnp.zeros(0, jnp.float32) if array is None else array.astype(jnp.float32)


def prefixed(prefix: object, attributes: dict[str, Any]) -> dict[str, Any]:
    """Nests attributes under a name. JAX cannot pass a dictionary within a dictionary."""
    return {f"{prefix}.{name}": value for name, value in attributes.items()}


def describe(operand: Operand, dtype: np.dtype, rounding: Format | None = None) -> Described:
    """Describes an operand of a product in `dtype`, which copies nothing.

    The kernels round it as they read it: to `rounding`, to its deferred format, or to `dtype`.
    """
    if isinstance(operand, LazyQuantized):
        return describe(operand.master, dtype, operand.format)
    attributes: dict[str, Any] = {"columns": np.int64(operand.shape[-1])}
    if isinstance(operand, QuantizedArray):
        buffers = operand.values, operand.scales, or_empty(operand.global_scale)
        attributes |= _codes(operand.format)
    else:
        assert not isinstance(operand, View)
        buffers = operand, or_empty(None), or_empty(None)
        attributes |= _floats(operand.dtype)
        if dtype not in (operand.dtype, jnp.float32):
            attributes |= prefixed("rounding", _floats(dtype))
    if rounding is not None:
        attributes |= prefixed("rounding", _codes(rounding))
    return Described(buffers, attributes)


def _codes(format: Format) -> dict[str, Any]:
    rows, columns = (min(extent or _WHOLE_AXIS, _WHOLE_AXIS) for extent in format.block)
    return _format(format.element, format.scale, rows, columns)


def _floats(dtype: np.dtype) -> dict[str, Any]:
    return _format(dtype.name, "none", 1, 1)


def _format(element: str, scale: str, block_rows: int, block_columns: int) -> dict[str, Any]:
    return {
        "element": element,
        "scale": scale,
        "block_rows": np.int64(block_rows),
        "block_columns": np.int64(block_columns),
    }
