"""Calls one Pallas kernel directly, without the layer around it."""

import jax
import jax.numpy as jnp

from jmoe.backends.pallas.operands import as_matrix
from jmoe.pallas_kernels.api import Kernels, make_product, make_schedule
from jmoe.pallas_kernels.base import Term
from jmoe.quant.operands import deferred
from jmoe.quant.recipes import RecipeLike, as_recipe


def kernel_term(x: jax.Array, w: jax.Array, recipe: RecipeLike) -> Term:
    """Rows `[M, K]` and weights `[E, N, K]`, rounded and in the form that kernels read."""
    recipe = as_recipe(recipe)
    rows = as_matrix(deferred(x, recipe.activations))
    weights = as_matrix(deferred(w, recipe.weights), keep_exponents=rows.scales is None)
    return Term(rows, [weights])


def kernel_product(
    kernels: Kernels, tile_rows: int, term: Term, sizes: jax.Array, tokens: jax.Array | None = None
) -> jax.Array:
    """One bare kernel, on rows whose groups are padded to whole tiles."""
    num_rows = len(term.x.values if tokens is None else tokens)
    product = make_product(
        [term],
        make_schedule(sizes, num_rows, tile_rows),
        tile_rows=tile_rows,
        epilogue=lambda tiles, *_: tiles[0].astype(jnp.bfloat16),
        tokens=tokens,
    )
    return kernels.multiply(product)
