"""Argument checks, which give all of jmoe's errors the same wording.

In each check, `name` is the argument's name as the user wrote it, for the error message.
"""

import math
import numbers
from collections.abc import Iterable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

FLOAT_DTYPES = ("float32", "bfloat16", "float16")

ShapePattern = tuple[int | str, ...]  # A string names an axis of any size.


class Shaped(Protocol):
    """Anything with a shape and a dtype: an array, a tracer or a `jax.ShapeDtypeStruct`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Requires a string that is one of `choices`."""
    choices = tuple(choices)
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}")


def check_count(name: str, value: object, minimum: int = 1) -> None:
    """Requires an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name}={value!r} must be an integer of at least {minimum}")


def check_positive(name: str, value: object, *, or_zero: bool = False) -> None:
    """Requires a finite Python number above zero or, with `or_zero`, at least zero."""
    try:
        number = float(value) if isinstance(value, numbers.Real) else math.nan
    except OverflowError:
        number = math.inf
    if not (0 < number < math.inf or (or_zero and number == 0)):
        bound = "zero or more" if or_zero else "above zero"
        raise ValueError(f"{name}={value!r} must be a finite Python number, {bound}")


def check_flags(owner: object, *names: str) -> None:
    """Requires that the named attributes of `owner` are bools. "false" would count as true."""
    for name in names:
        if not isinstance(value := getattr(owner, name), bool | np.bool_):
            raise ValueError(f"{name}={value!r} must be True or False")


def check_float_dtype(name: str, dtype: DTypeLike) -> None:
    """Requires a dtype that jmoe computes in. NumPy's float64 counts as what JAX makes of it."""
    if jax.dtypes.canonicalize_dtype(dtype).name not in FLOAT_DTYPES:
        is_one_byte = jnp.dtype(dtype).itemsize == 1
        hint = " (lower precisions are chosen with `recipe=` or held in a QuantizedArray)"
        raise TypeError(
            f"{name} has dtype {jnp.dtype(dtype).name}; use one of {', '.join(FLOAT_DTYPES)}"
            + (hint if is_one_byte else "")
        )


def check_array(name: str, value: object, shape: ShapePattern | None = None) -> None:
    """Requires an array, of `shape` if given. A string in `shape` names an axis of any size."""
    if not isinstance(getattr(value, "dtype", None), np.dtype) or not hasattr(value, "shape"):
        raise TypeError(
            f"{name} must be a JAX or NumPy array, not {type(value).__name__}; "
            "convert it with jnp.asarray"
        )
    if shape is not None and (
        len(value.shape) != len(shape)
        or any(not isinstance(n, str) and n != m for n, m in zip(shape, value.shape, strict=True))
    ):
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} has shape {list(value.shape)}; expected [{expected}]")


def check_floats(name: str, value: Shaped, shape: ShapePattern | None = None) -> None:
    """Requires an array in a dtype that jmoe computes in. `shape` is as in `check_array`."""
    check_array(name, value, shape)
    check_float_dtype(name, value.dtype)


def check_integers(name: str, value: Shaped, shape: ShapePattern | None = None) -> None:
    """Requires an array of integers. `shape` is as in `check_array`."""
    check_array(name, value, shape)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {value.dtype}; use an integer dtype such as int32")


def known_values(value: object) -> np.ndarray | None:
    """Returns an array's values in NumPy, or `None` if it is abstract or partly elsewhere."""
    is_abstract = isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct)
    if is_abstract or not getattr(value, "is_fully_addressable", True):
        return None
    with jax.transfer_guard_device_to_host("allow"):
        return np.asarray(value)


def check_expert_ids(name: str, expert_ids: ArrayLike, num_experts: int) -> None:
    """Requires ids from -1 to `num_experts - 1`, unless their values are not known."""
    ids = known_values(expert_ids)
    if ids is not None and (bad := ids[(ids < -1) | (ids >= num_experts)]).size:
        raise ValueError(
            f"{name} holds {bad[0]}, but there are {num_experts} experts; "
            f"use ids from 0 to {num_experts - 1}, or -1 for an empty assignment"
        )
