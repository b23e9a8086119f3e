"""A single grouped product, with its VJP."""

import functools
from typing import Any

import jax

from jmoe.backends.grouped.base import Epilogue
from jmoe.backends.grouped.permute import take_or_zero
from jmoe.backends.grouped.quantizer import Products, primal_values
from jmoe.quant.operands import MaybeQuantized
from jmoe.utils.tracing import first_order, standard_promotion


def _multiply(
    products: Products, x: jax.Array, w: MaybeQuantized, groups: jax.Array
) -> tuple[jax.Array, Any]:
    layout = products.layout(groups[:, None], w.shape[0])
    rounded = products.quantize_tokens(x, products.recipe.activations, groups >= 0)
    cast = Epilogue(lambda tiles, *_: tiles[0].astype(products.dtype))
    rows = products.backend.to_rows(rounded, [products.forward_weight(w)], layout, cast)
    return take_or_zero(rows, layout.rows[:, 0]), (rounded, w, layout)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_matmul(products: Products, x: jax.Array, w: MaybeQuantized, groups: jax.Array) -> jax.Array:
    """`x[m] @ w[groups[m]].T` for `x [M, K]` and `w [E, N, K]`, and zeros where the group is -1."""
    return _multiply(products, x, w, groups)[0]


@standard_promotion()
def _forward(products: Products, *arguments: Any) -> tuple[jax.Array, Any]:
    x, w, groups = primal_values(arguments)
    return _multiply(products, first_order(x), w, groups)


@standard_promotion()
def _backward(products: Products, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    x, w, layout = saved
    dy = take_or_zero(first_order(cotangent), layout.tokens)
    dx = products.backend.tokens_gradient(
        [products.quantize_rows(dy, products.recipe.gradients, layout)],
        [products.backward_weight(w)],
        layout,
        products.dtype,
    )
    dw = products.weight_gradient(w, dy, x, layout, cotangent_by_token=False)
    return dx.astype(products.dtype), dw, None


run_matmul.defvjp(_forward, _backward, symbolic_zeros=True)
