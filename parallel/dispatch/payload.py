"""Packing rows for a collective."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Rows = TypeVar("Rows")


def pack(rows: Rows) -> tuple[jax.Array, Callable[[jax.Array], Rows]]:
    """A pytree of arrays `[T, ...]` as one payload `[T, W]`, and a function to unpack any rows.

    The payload is unsigned integers as wide as the narrowest array's elements. Sent in their own
    dtype, FP8 and bfloat16 are widened for the collective on some platforms. And one payload is one
    collective, which the compiler can overlap with other work as a whole.
    """
    arrays, tree = jax.tree.flatten(rows)
    word = f"uint{8 * min(x.dtype.itemsize for x in arrays)}"
    parts = [x.reshape(len(x), math.prod(x.shape[1:])).view(word) for x in arrays]
    cuts = np.cumsum([part.shape[1] for part in parts[:-1]], dtype=int)

    def unpack(payload: jax.Array) -> Rows:
        pairs = zip(jnp.split(payload, cuts, axis=1), arrays, strict=True)
        return jax.tree.unflatten(
            tree, [part.view(x.dtype).reshape(len(payload), *x.shape[1:]) for part, x in pairs]
        )

    return jnp.concatenate(parts, axis=1), unpack
