"""Multiplies one row by an expert's matrix (a GEMV), in a loop that reads the weights in place.

For a `dot`, XLA:CPU first copies the expert out of the stack, and then repacks the copy. With few
rows, those two passes cost over twice as much as the single pass here.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.quant.array import QuantizedArray, scale_factors
from jmoe.quant.elements import e4m3_over_256
from jmoe.quant.operands import Operand

# Each step adds 8 consecutive runs of up to 32 columns. LLVM unrolls that many runs and
# vectorizes each, and memory is still read in order. With more runs, some shapes take several times
# as long.
_RUNS, _LANES = 8, 32


def accepts(weights: Operand) -> bool:
    """Returns whether `multiply` takes these weights `[..., N, K]`."""
    if not isinstance(weights, QuantizedArray):
        return isinstance(weights, jax.Array) and weights.shape[-1] % 64 == 0
    (rows, columns), format = weights.format.block, weights.format
    is_coarse = columns is None if rows == 1 else weights.shape[-2] % (rows or 1) == 0
    return format.element == "e4m3" and is_coarse and accepts(weights.values)


def multiply(row: jax.Array, weights: Operand) -> jax.Array:
    """Returns `row [1, K] @ weights [N, K].T` in float32."""
    row = row.astype(jnp.float32)
    if not isinstance(weights, QuantizedArray):
        assert isinstance(weights, jax.Array)
        return _sums(row, weights)
    (rows, columns), width = weights.format.block, row.shape[1]
    factors = scale_factors(weights.scales, weights.global_scale, weights.format)
    codes, scales = e4m3_over_256(weights.values), math.prod(factors, start=jnp.float32(256))
    if rows == 1:
        return _sums(row, codes) * scales.T
    # The scales multiply the row, once for each band of blocks, so they cost nothing per weight.
    scaled = row * jnp.repeat(scales, columns or width, axis=1)[:, :width]
    return _sums(lax.optimization_barrier(scaled), codes)


def _sums(rows: jax.Array, weights: jax.Array) -> jax.Array:
    """Cuts `weights [N, K]` into B bands along N, and multiplies band b by row b of `rows [B, K]`.

    Returns the results side by side, `[1, N]`.
    """
    bands = weights.astype(jnp.float32).reshape(len(rows), -1, rows.shape[1])
    lanes = math.gcd(rows.shape[1] // _RUNS, _LANES)
    terms = (bands * rows[:, None]).reshape(*bands.shape[:2], -1, _RUNS, lanes)
    # `a - -b` hides the sum from XLA, which would hand it to a library that copies the weights.
    return lax.reduce(terms, jnp.float32(0), lambda a, b: a - -b, (3,)).sum((2, 3)).reshape(1, -1)
