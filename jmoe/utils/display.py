"""Short reprs: fields at their defaults are left out, and a large array shows only its type."""

import dataclasses
import textwrap
from typing import Any

import jax
import numpy as np

_WIDTH = 96
_MOST_VALUES = 64


def brief_repr(instance: Any) -> str:
    """A dataclass as a call of its constructor, with a line for each field if one is too long."""
    parts = [
        f"{field.name}={_show(value)}"
        for field in dataclasses.fields(instance)
        if not _goes_without_saying(value := getattr(instance, field.name), field)
    ]
    name, line = type(instance).__name__, ", ".join(parts)
    if len(name) + len(line) + 2 <= _WIDTH and "\n" not in line:
        return f"{name}({line})"
    return "\n".join([f"{name}(", *(textwrap.indent(f"{part},", "  ") for part in parts), ")"])


def array_type(array: Any) -> str:
    """Such as `float32[8, 128]`."""
    return f"{array.dtype}{list(array.shape)}"


def _goes_without_saying(value: object, field: dataclasses.Field) -> bool:
    """A positional field, such as a method's k, says what the object is even at its default."""
    is_default = type(value) is type(field.default) and value == field.default
    return is_default and (value is None or field.kw_only is True)


def _show(value: Any) -> str:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
        return repr(value)
    if value.ndim > 1 or not _is_readable(value):
        return array_type(value)
    return np.array2string(
        np.asarray(value),
        max_line_width=_WIDTH - 16,
        precision=4,
        separator=", ",
        threshold=_MOST_VALUES,
        edgeitems=4,
    )


def _is_readable(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    if not isinstance(array, jax.Array):
        return True
    return not array.is_deleted() and (array.is_fully_addressable or array.is_fully_replicated)
