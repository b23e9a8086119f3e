"""Runs a function over chunks of tokens, so that its memory does not grow with their number."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.quant.array import QuantizedArray

Tokens = TypeVar("Tokens")
Weights = TypeVar("Weights")


def pad_tokens(tokens: Tokens, multiple: int) -> Tokens:
    """Pads every array `[T, n]` in a pytree until T is a multiple of `multiple`.

    Integer arrays are expert ids, and are padded with -1. The others are padded with zeros.
    """
    missing = -len(jax.tree.leaves(tokens)[0]) % multiple

    def pad(a: jax.Array) -> jax.Array:
        fill = -1 if jnp.issubdtype(a.dtype, jnp.integer) else 0
        return jnp.pad(a, ((0, missing), (0, 0)), constant_values=fill)

    return jax.tree.map(pad, tokens) if missing else tokens


def in_chunks(
    run: Callable[[Tokens, Weights], jax.Array],
    tokens: Tokens,
    weights: Weights,
    num_chunks: int,
    chunk_size: int,
) -> jax.Array:
    """Computes `run(tokens, weights)` one chunk at a time. The backward pass recomputes each.

    Args:
      run: Returns an array with a row for each token of its chunk.
      tokens: A pytree of arrays `[T, n]`. They are padded to `num_chunks * chunk_size` rows.
      weights: A pytree that every chunk receives whole.
      num_chunks, chunk_size: The number of chunks, and the tokens in each.
    """
    num_tokens = len(jax.tree.leaves(tokens)[0])
    tokens = pad_tokens(tokens, num_chunks * chunk_size)
    if num_chunks == 1:
        return run(tokens, weights)[:num_tokens]

    # A loop sums a gradient in its variable's dtype, so each 16-bit weight gets a float32 twin.
    leaves, tree = jax.tree.flatten(weights, lambda w: isinstance(w, QuantizedArray))
    halves = jnp.bfloat16, jnp.float16
    twins = [w.astype(jnp.float32) if getattr(w, "dtype", int) in halves else None for w in leaves]

    def run_chunk(chunk: Any) -> jax.Array:
        tied = (
            w if w_f32 is None else _redirect_gradient(lax.stop_gradient(w), w_f32)
            for w, w_f32 in zip(leaves, twins, strict=True)
        )
        return run(chunk, jax.tree.unflatten(tree, tied))

    chunks = jax.tree.map(lambda a: a.reshape(num_chunks, chunk_size, -1), tokens)
    outputs = lax.map(jax.checkpoint(run_chunk), chunks)
    return outputs.reshape(num_chunks * chunk_size, -1)[:num_tokens]


@jax.custom_vjp
def _redirect_gradient(w: jax.Array, w_f32: jax.Array) -> jax.Array:
    """Returns `w`, and sends its gradient to `w_f32`, so that the chunks' sum is float32.

    Nothing reads the value of `w_f32`, so XLA never makes that copy.
    """
    return w


_redirect_gradient.defvjp(lambda w, _: (w, None), lambda _, g: (None, g.astype(jnp.float32)))
