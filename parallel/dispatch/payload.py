"""Packs a pytree of rows into one array of unsigned integers, for a collective to send."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Rows = TypeVar("Rows")


def pack(rows: Rows) -> tuple[jax.Array, Callable[[jax.Array], Rows]]:
    """Packs a pytree of arrays `[T, ...]` into one payload `[T, W]`.

    One payload takes one collective, which the compiler can overlap with other work as a whole. It
    holds integers because some platforms upcast FP8 and bfloat16 for a collective.

    Returns:
      The payload, whose unsigned integers have the size of the smallest dtype in `rows`, and a
      function that unpacks any number of its rows `[n, W]` into a pytree of arrays `[n, ...]`.
    """
    arrays, tree = jax.tree.flatten(rows)
    word = f"uint{8 * min(x.dtype.itemsize for x in arrays)}"
    parts = [x.reshape(len(x), math.prod(x.shape[1:])).view(word) for x in arrays]
    cuts = np.cumsum([part.shape[1] for part in parts[:-1]], dtype=int)

    def unpack(payload: jax.Array) -> Rows:
        split = zip(jnp.split(payload, cuts, axis=1), arrays, strict=True)
        return jax.tree.unflatten(
            tree, [part.view(x.dtype).reshape(len(payload), *x.shape[1:]) for part, x in split]
        )

    return jnp.concatenate(parts, axis=1), unpack
