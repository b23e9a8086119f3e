"""Running a function over chunks of rows, so that memory does not grow with their number."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.quant.array import QuantizedArray

Rows = TypeVar("Rows")


def padded(rows: Rows, multiple: int) -> Rows:
    """Adds rows of zeros to a pytree of matrices."""
    missing = -len(jax.tree.leaves(rows)[0]) % multiple
    return jax.tree.map(lambda a: jnp.pad(a, ((0, missing), (0, 0))), rows) if missing else rows


def in_chunks(
    run: Callable[..., jax.Array], rows: Any, weights: tuple[Any, ...], count: int, size: int
) -> jax.Array:
    """`run(rows, *weights)`, on `count` chunks of `size` rows, each recomputed for gradients."""
    num_rows, rows = len(jax.tree.leaves(rows)[0]), padded(rows, count * size)
    if count == 1:
        return run(rows, *weights)[:num_rows]

    # A loop adds up a gradient in its variable's dtype, so narrow weights get a float32 stand-in.
    leaves, tree = jax.tree.flatten(weights, lambda w: isinstance(w, QuantizedArray))
    narrow = jnp.bfloat16, jnp.float16
    wide = [w.astype(jnp.float32) if getattr(w, "dtype", int) in narrow else None for w in leaves]

    def run_chunk(chunk: Any) -> jax.Array:
        tied = (
            w if stand_in is None else _credited_to(lax.stop_gradient(w), stand_in)
            for w, stand_in in zip(leaves, wide, strict=True)
        )
        return run(chunk, *jax.tree.unflatten(tree, tied))

    chunks = jax.tree.map(lambda a: a.reshape(count, size, -1), rows)
    return lax.map(jax.checkpoint(run_chunk), chunks).reshape(count * size, -1)[:num_rows]


@jax.custom_vjp
def _credited_to(w: jax.Array, stand_in: jax.Array) -> jax.Array:
    """`w`, whose gradient goes to `stand_in`. That is never read, and so never computed."""
    return w


_credited_to.defvjp(lambda w, _: (w, None), lambda _, g: (None, g.astype(jnp.float32)))
