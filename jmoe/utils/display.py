"""Short reprs: fields at their defaults are left out, and a large array shows only its type."""

import dataclasses
import textwrap
from typing import Any

import jax
import numpy as np

from jmoe.utils.checks import Shaped

_LINE_LENGTH = 96
_MAX_VALUES = 64  # A longer vector shows only its ends.


def brief_repr(instance: Any) -> str:
    """Formats a dataclass as a call of its constructor, over several lines if it is long."""
    parts = [
        f"{field.name}={_show(value)}"
        for field in dataclasses.fields(instance)
        if not _is_omitted(value := getattr(instance, field.name), field)
    ]
    name, line = type(instance).__name__, ", ".join(parts)
    if len(name) + len(line) + 2 <= _LINE_LENGTH and "\n" not in line:
        return f"{name}({line})"
    return "\n".join([f"{name}(", *(textwrap.indent(f"{part},", "  ") for part in parts), ")"])


def array_type(array: Shaped) -> str:
    """Formats an array's dtype and shape, such as `float32[8, 128]`."""
    return f"{array.dtype}{list(array.shape)}"


def _is_omitted(value: object, field: dataclasses.Field) -> bool:
    """Returns whether a field is left out of the repr because it has its default value.

    A positional field, such as a routing method's k, is shown even then, unless it is `None`.
    """
    is_default = type(value) is type(field.default) and value == field.default
    return is_default and (value is None or field.kw_only is True)


def _show(value: object) -> str:
    """Formats a field. Only a scalar or a vector shows its values, and other arrays their type."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
        return repr(value)
    if value.ndim > 1 or not _is_readable(value):
        return array_type(value)
    return np.array2string(
        np.asarray(value),
        max_line_width=_LINE_LENGTH - 16,
        precision=4,
        separator=", ",
        threshold=_MAX_VALUES,
        edgeitems=4,
    )


def _is_readable(array: object) -> bool:
    """Returns whether an array has values that this host can read."""
    if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    if not isinstance(array, jax.Array):
        return True
    return not array.is_deleted() and (array.is_fully_addressable or array.is_fully_replicated)
