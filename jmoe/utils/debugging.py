"""Keeps JAX's debugging flags from stopping at what jmoe does on purpose.

`jax.debug_nans` looks at the result of every operation that is run from Python. The experts hold
NaN that no result depends on: the constant that marks a bad token, and the rows that a kernel
leaves unwritten. The helpers here keep those inside an operation, whose results are still checked.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh

Result = TypeVar("Result")


def checks_nans() -> bool:
    """Returns whether `jax.debug_nans` is on."""
    return bool(jax.debug_nans.value)


def must_stay_compiled(arguments: Any, *, holds_nan: bool = True) -> bool:
    """Returns whether `jax.disable_jit` is on, and must be suspended for a function's `arguments`.

    On a mesh it must: JAX would compile each of thousands of operations for all devices, and some
    of them fail outside `jit`. It must also under `debug_nans`, if the function `holds_nan`.
    """
    if not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return False
    leaves = jax.tree.leaves(arguments)
    meshes = [jax.typeof(x).sharding.mesh for x in leaves if isinstance(x, jax.Array)]
    meshes += [x.mesh for x in leaves if isinstance(getattr(x, "mesh", None), AbstractMesh)]
    return (holds_nan and checks_nans()) or not all(mesh.empty for mesh in meshes)


def as_one_operation(
    *static_argnums: int, holds_nan: bool = True
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Decorates a function so that both of its passes are compiled if it `must_stay_compiled`.

    Args:
      *static_argnums: As in `jax.jit`. The function takes positional arguments only.
      holds_nan: Whether the function may hold NaN that its results do not depend on.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        @functools.partial(jax.jit, static_argnums=static_argnums)
        def compiled(*arguments: Any) -> Result:
            # `disable_jit` takes the backward pass of a `jit` apart, but not that of a `cond`.
            branch = functools.partial(function, *arguments)
            return lax.cond(True, branch, branch)

        @functools.wraps(function)
        def call(*arguments: Any) -> Result:
            if not must_stay_compiled(arguments, holds_nan=holds_nan):
                return function(*arguments)
            with jax.disable_jit(False):
                return compiled(*arguments)

        return call

    return decorate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Bits:
    """A float array as unsigned integers."""

    words: jax.Array
    dtype: np.dtype = dataclasses.field(metadata={"static": True})


def floats_as_bits(tree: Any) -> Any:
    """Stores each float array of a pytree as integers, in which `debug_nans` finds no NaN."""

    def convert(x: jax.Array) -> jax.Array | _Bits:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        return _Bits(x.view(f"uint{8 * x.dtype.itemsize}"), x.dtype)

    return jax.tree.map(convert, tree)


def bits_as_floats(tree: Any) -> Any:
    """Undoes `floats_as_bits`, and leaves any other pytree as it is."""

    def is_bits(x: object) -> bool:
        return isinstance(x, _Bits)

    return jax.tree.map(lambda x: x.words.view(x.dtype) if is_bits(x) else x, tree, is_leaf=is_bits)
