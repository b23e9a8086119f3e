"""The baseline layer, which is built around another library's grouped matmul."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

import jmoe


def sorted_layer(
    matmul: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    routing: jmoe.Routing,
    weights: list[jax.Array],
) -> jax.Array:
    """Returns the output `[T, H]` of the usual MoE layer: sort, gather, three GEMMs, and unsort.

    Args:
      matmul: A grouped matmul, called as `matmul(rows, w, group_sizes)`.
      x: The tokens `[T, H]`.
      routing: Each token's experts and weights `[T, k]`.
      weights: The gate, up and down matrices, each `[E, in, out]`.
    """
    (gate, up, down), ids = weights, routing.expert_ids
    order = jnp.argsort(ids.reshape(-1))
    sizes = jnp.bincount(ids.reshape(-1), length=len(up))
    rows = x[order // ids.shape[1]]
    hidden = jax.nn.silu(matmul(rows, gate, sizes)) * matmul(rows, up, sizes)
    outputs = matmul(hidden, down, sizes)[jnp.argsort(order)].reshape(*ids.shape, -1)
    return jnp.sum(outputs * routing.weights[..., None], axis=1).astype(x.dtype)
