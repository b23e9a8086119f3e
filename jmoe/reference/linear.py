"""One expert's matrix product under a recipe, forward and backward."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmoe.quant import Format, QuantizedArray, Recipe
from jmoe.quant.recipes import formats_of
from jmoe.reference.rounding import decode, fake_quantize


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b` in full float32 precision."""
    return jnp.matmul(a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")


def as_floats(w: jax.Array | QuantizedArray) -> jax.Array:
    """Weights in float32."""
    if isinstance(w, QuantizedArray):
        return jax.pure_callback(decode, jax.ShapeDtypeStruct(w.shape, jnp.float32), w)
    return w.astype(jnp.float32)


def round_to(x: jax.Array, dtype: Any) -> jax.Array:
    """Rounds float32 values to a dtype, and leaves their gradient alone."""
    exact = lax.stop_gradient(x)
    return x + (exact.astype(dtype).astype(jnp.float32) - exact)


def rounded(x: jax.Array, format: Format | None, scale: jax.Array | None = None) -> jax.Array:
    """A matrix rounded to a format, if there is one."""
    if format is None:
        return x
    function = functools.partial(_on_host, format)
    return jax.pure_callback(function, jax.ShapeDtypeStruct(x.shape, jnp.float32), x, scale)


def _on_host(format: Format, x: np.ndarray, scale: np.ndarray | None) -> np.ndarray:
    return fake_quantize(x, format, scale=scale)


def rounded_rows(x: jax.Array, format: Format | None, scale: jax.Array | None = None) -> jax.Array:
    """Rounds activations or gradients. Without a static scale, NVFP4's global one is per row."""
    if format is not None and format.scale == "e4m3" and scale is None:
        return rounded(x[:, None], format)[:, 0]
    return rounded(x, format, scale)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def round_both_ways(
    forward: Format | None, backward: Format | None, x: jax.Array, scale: jax.Array | None
) -> jax.Array:
    """Rounds rows to one format, and their cotangent to another."""
    return rounded_rows(x, forward, scale)


round_both_ways.defvjp(
    lambda forward, backward, x, scale: (rounded_rows(x, forward, scale), None),
    lambda forward, backward, _, dy: (rounded_rows(dy, backward), None),
)


@dataclasses.dataclass(frozen=True)
class Linear:
    """`factor * (x @ w.T)` for one expert's rows, where rows past its last are zeros.

    Attributes:
      recipe: The recipe.
      dtype: The dtype of the computation.
      is_frozen: Whether `w` was decoded from codes, and so is not rounded again.
      rounds_input: Whether `x` is rounded here. If not, it arrives rounded.
      rounds_cotangent: The same for the cotangent.
    """

    recipe: Recipe
    dtype: np.dtype
    is_frozen: bool
    rounds_input: bool
    rounds_cotangent: bool

    def __call__(
        self, x: jax.Array, w: jax.Array, factor: jax.Array, scale: jax.Array | None = None
    ) -> jax.Array:
        if not formats_of(self.recipe):
            return factor * matmul(x, round_to(w, self.dtype).T)
        return _quantized(self, x, w, factor, scale)


def _turned(format: Format | None) -> Format | None:
    return format and Format(format.element, (format.block[1], format.block[0]), format.scale)


def _forward(
    linear: Linear, x: jax.Array, w: jax.Array, factor: jax.Array, scale: jax.Array | None
) -> tuple[jax.Array, Any]:
    x_seen = rounded_rows(x, linear.recipe.activations if linear.rounds_input else None, scale)
    w_seen = rounded(w, None if linear.is_frozen else linear.recipe.weights)
    return factor * matmul(x_seen, w_seen.T), (x, w, x_seen, w_seen, factor)


def _backward(linear: Linear, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    (x, w, x_seen, w_seen, factor), recipe = saved, linear.recipe
    if recipe.gradients is None:
        pulled_back, x = matmul(dy, w_seen), x_seen
        dw = matmul(dy.T, factor * x)
    else:
        dy_seen = rounded_rows(dy, recipe.gradients if linear.rounds_cotangent else None)
        pulled_back = matmul(
            dy_seen, w if linear.is_frozen else rounded(w, _turned(recipe.weights))
        )
        dw = matmul(rounded(dy.T, recipe.gradients), rounded((factor * x).T, recipe.activations).T)
    return factor * pulled_back, dw, jnp.sum(x * pulled_back, axis=1, keepdims=True), None


_quantized = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0,))
_quantized.defvjp(_forward, _backward)
