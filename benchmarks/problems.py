"""The shapes of real models, and the two ways in which the benchmarks state their work."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

import jmoe
from jmoe.backends.pallas.operands import as_matrix
from jmoe.pallas_kernels.api import Kernels, make_product, make_schedule
from jmoe.pallas_kernels.base import Term
from jmoe.quant.operands import deferred
from jmoe.quant.recipes import RecipeLike, as_recipe
from jmoe.routing import TopK


def _config(h: int, i: int, e: int, routing: TopK, **others: object) -> jmoe.MoEConfig:
    return jmoe.MoEConfig(
        hidden_size=h, intermediate_size=i, num_experts=e, routing=routing, **others
    )


SHAPES = {
    "qwen3": _config(2048, 768, 128, TopK(8)),  # Qwen3-30B-A3B
    "deepseek": _config(  # DeepSeek-V3, without its shared expert
        7168, 2048, 256, TopK(8, score="sigmoid", num_groups=8, top_groups=4, group_score="top2")
    ),
    "mixtral": _config(4096, 14336, 8, TopK(2)),  # Mixtral-8x7B
    "gpt_oss": _config(2880, 2880, 32, TopK(4), activation="gpt_oss", expert_bias=True),  # 20b
    "granite": _config(1024, 512, 32, TopK(8)),  # granite-3.1-1b-a400m
    "tiny": _config(128, 64, 4, TopK(2)),
}


def sorted_layer(
    matmul: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    routing: jmoe.Routing,
    weights: list[jax.Array],
) -> jax.Array:
    """The usual layer: sort, gather, three of a peer's `matmul(rows, w, sizes)`, and unsort.

    The weights are gate, up and down, each `[E, in, out]`.
    """
    (gate, up, down), ids = weights, routing.expert_ids
    order = jnp.argsort(ids.reshape(-1))
    sizes = jnp.bincount(ids.reshape(-1), length=len(up))
    rows = x[order // ids.shape[1]]
    hidden = jax.nn.silu(matmul(rows, gate, sizes)) * matmul(rows, up, sizes)
    outputs = matmul(hidden, down, sizes)[jnp.argsort(order)].reshape(*ids.shape, -1)
    return jnp.sum(outputs * routing.weights[..., None], axis=1).astype(x.dtype)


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
