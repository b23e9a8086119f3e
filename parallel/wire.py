"""Packing rows for a collective."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Rows = TypeVar("Rows")


def as_one_payload(move: Callable[[jax.Array], jax.Array], rows: Rows) -> Rows:
    """Applies `move`, a map `[T, W] -> [T', W]`, to a pytree of arrays `[T, ...]` all at once.

    The payload is unsigned integers as wide as the narrowest array's elements. Sent in their own
    dtype, FP8 and bfloat16 are widened for the collective on some platforms. And one payload is one
    collective, which the compiler can overlap with other work as a whole.
    """
    arrays, tree = jax.tree.flatten(rows)
    word = f"uint{8 * min(x.dtype.itemsize for x in arrays)}"
    parts = [x.reshape(len(x), math.prod(x.shape[1:])).view(word) for x in arrays]
    moved = move(jnp.concatenate(parts, axis=1))
    parts = jnp.split(moved, np.cumsum([part.shape[1] for part in parts[:-1]], dtype=int), axis=1)
    return jax.tree.unflatten(
        tree,
        [
            part.view(x.dtype).reshape(len(moved), *x.shape[1:])
            for part, x in zip(parts, arrays, strict=True)
        ],
    )
