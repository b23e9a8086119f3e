"""The reference for one expert's GEMM under a recipe, forward and backward."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jmoe.quant import Format, QuantizedArray, Recipe
from jmoe.quant.recipes import formats_of
from jmoe.reference.rounding import decode, fake_quantize, round_weights


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `a @ b` in full float32 precision."""
    return jnp.matmul(a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")


def as_floats(w: jax.Array | QuantizedArray) -> jax.Array:
    """Returns weights as float32, decoding them in NumPy if they are codes."""
    if isinstance(w, QuantizedArray):
        return jax.pure_callback(decode, jax.ShapeDtypeStruct(w.shape, jnp.float32), w)
    return w.astype(jnp.float32)


def round_to(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds float32 values to a dtype, and leaves their gradient alone."""
    exact = lax.stop_gradient(x)
    return x + (exact.astype(dtype).astype(jnp.float32) - exact)


def rounded(x: jax.Array, format: Format | None, scale: jax.Array | None = None) -> jax.Array:
    """Rounds a matrix to a format, if there is one. `scale` is an optional static scale."""
    if format is None:
        return x
    function = functools.partial(_on_host, format)
    return jax.pure_callback(function, jax.ShapeDtypeStruct(x.shape, jnp.float32), x, scale)


def _on_host(format: Format, x: np.ndarray, scale: np.ndarray | None) -> np.ndarray:
    return fake_quantize(x, format, scale=scale)


def rounded_weights(w: jax.Array, partner: jax.Array | None, format: Format | None) -> jax.Array:
    """Rounds a matrix of weights to a format, if there is one, as `round_weights` does."""
    if format is None:
        return w

    function = functools.partial(round_weights, format=format)
    return jax.pure_callback(function, jax.ShapeDtypeStruct(w.shape, jnp.float32), w, partner)


def rounded_rows(x: jax.Array, format: Format | None, scale: jax.Array | None = None) -> jax.Array:
    """Rounds activations or gradients `[M, K]` to a format, if there is one.

    Unless `scale` fixes it, NVFP4's global scale is computed for each row.
    """
    if format is not None and format.scale == "e4m3" and scale is None:
        return rounded(x[:, None], format)[:, 0]
    return rounded(x, format, scale)


def round_both_ways(
    forward: Format | None, backward: Format | None, x: jax.Array, scale: jax.Array | None
) -> jax.Array:
    """Rounds the rows of `x` to the format `forward`, and those of its cotangent to `backward`."""
    if forward is None and backward is None:  # A custom VJP would rule out forward mode.
        return x
    return _round_both_ways(forward, backward, x, scale)


_round_both_ways = jax.custom_vjp(
    lambda forward, backward, x, scale: rounded_rows(x, forward, scale), nondiff_argnums=(0, 1)
)
_round_both_ways.defvjp(
    lambda forward, backward, x, scale: (rounded_rows(x, forward, scale), None),
    lambda forward, backward, _, dy: (rounded_rows(dy, backward), None),
)


@dataclasses.dataclass(frozen=True)
class Linear:
    """One GEMM of one expert, with the rounding that a recipe prescribes for both passes.

    Attributes:
      recipe: The formats.
      dtype: The dtype that unquantized weights are rounded to.
      is_frozen: Whether `w` was decoded from codes, and so is not rounded again.
      rounds_input: Whether this GEMM rounds `x`. If not, the caller has rounded it.
      rounds_cotangent: Whether this GEMM rounds its output's cotangent. If not, the caller does.
    """

    recipe: Recipe
    dtype: np.dtype
    is_frozen: bool
    rounds_input: bool
    rounds_cotangent: bool

    def __call__(
        self,
        x: jax.Array,
        w: jax.Array,
        factor: jax.Array,
        scale: jax.Array | None = None,
        partner: jax.Array | None = None,
    ) -> jax.Array:
        """Returns `factor * (x @ w.T)` as `[M, N]`.

        Args:
          x: The expert's rows `[M, K]`, padded with rows of zeros.
          w: The expert's matrix, `[N, K]`.
          factor: `[M, 1]`, the routing weights or ones.
          scale: The static scale of `x`, if it has one.
          partner: The float matrix that an engine fuses with `w`, if there is one.
        """
        if not formats_of(self.recipe):
            return factor * matmul(x, round_to(w, self.dtype).T)
        return _quantized(self, x, w, factor, scale, partner)


class _Residuals(NamedTuple):
    """The operands of the forward GEMM, before and after rounding."""

    x: jax.Array
    w: jax.Array
    x_rounded: jax.Array
    w_rounded: jax.Array
    factor: jax.Array
    partner: jax.Array | None


def _transposed(format: Format | None) -> Format | None:
    return format and Format(format.element, (format.block[1], format.block[0]), format.scale)


def _forward(
    linear: Linear,
    x: jax.Array,
    w: jax.Array,
    factor: jax.Array,
    scale: jax.Array | None,
    partner: jax.Array | None,
) -> tuple[jax.Array, _Residuals]:
    x_rounded = rounded_rows(x, linear.recipe.activations if linear.rounds_input else None, scale)
    w_rounded = rounded_weights(w, partner, None if linear.is_frozen else linear.recipe.weights)
    residuals = _Residuals(x, w, x_rounded, w_rounded, factor, partner)
    return factor * matmul(x_rounded, w_rounded.T), residuals


def _backward(
    linear: Linear, residuals: _Residuals, dy: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, None, None]:
    """Returns the gradients of `x`, `w` and `factor`. `scale` and `partner` have none."""
    (x, w, x_rounded, w_rounded, factor, partner), recipe = residuals, linear.recipe
    if recipe.gradients is None:  # The straight-through estimator.
        unweighted_dx, x = matmul(dy, w_rounded), x_rounded
        dw = matmul(dy.T, factor * x)
    else:  # Each operand is rounded with its blocks along the contraction axis of its GEMM.
        dy_rounded = rounded_rows(dy, recipe.gradients if linear.rounds_cotangent else None)
        w_by_column = rounded_weights(
            w, partner, None if linear.is_frozen else _transposed(recipe.weights)
        )
        unweighted_dx = matmul(dy_rounded, w_by_column)
        dw = matmul(rounded(dy.T, recipe.gradients), rounded((factor * x).T, recipe.activations).T)
    d_factor = jnp.sum(x * unweighted_dx, axis=1, keepdims=True)
    return factor * unweighted_dx, dw, d_factor, None, None


_quantized = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0,))
_quantized.defvjp(_forward, _backward)
