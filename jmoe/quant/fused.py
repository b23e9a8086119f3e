"""The matrices that inference engines fuse, and the scale that they must share.

An engine multiplies an input by several matrices in one GEMM, and keeps one format for that *fused
set*. It also keeps only one per-tensor scale, or one NVFP4 global scale. Whatever rounds weights
takes such a scale from `fused_scale`, so that the weights that train are those that are served.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.quant import blocks
from jmoe.quant.array import QuantizedArray
from jmoe.quant.formats import Format, has_global_scale, is_per_tensor
from jmoe.quant.rounding import encode, static_scale
from jmoe.utils.meshes import sharded_alike
from jmoe.utils.tracing import standard_promotion, without_gradient

# Each set is in the order of its rows in the fused matrix. The last is that of latent attention.
FUSED_SETS = (("gate", "up"), ("q", "k", "v"), ("q_a", "kv_a"))


class FusedScale(NamedTuple):
    """The arguments of `encode` that give a matrix the scale of its fused set."""

    static: jax.Array | None = None
    amax: jax.Array | None = None


def fused_set(name: str) -> tuple[str, ...]:
    """Returns the set that the matrix `name` belongs to, which may be that matrix alone."""
    return next((names for names in FUSED_SETS if name in names), (name,))


def shares_scale(format: Format) -> bool:
    """Returns whether a format has a scale for a whole matrix, which a fused set then shares."""
    return has_global_scale(format) or is_per_tensor(format)


def fused_scale(matrices: Sequence[jax.Array], format: Format) -> FusedScale:
    """Returns the scale that covers all of a fused set's `matrices`, each `[..., N, K]`."""
    if has_global_scale(format):
        amax = functools.reduce(jnp.maximum, [_largest_finite(w, format) for w in matrices])
        # Some checkpoints store the reciprocal of this scale. Not every float32 survives that, but
        # the reciprocal of one does. The barrier keeps XLA from cancelling the two divisions.
        return FusedScale(static=1 / lax.optimization_barrier(1 / static_scale(amax, format)))
    if is_per_tensor(format):
        maxima = jnp.stack([blocks.largest_magnitude(w, (-2, -1)) for w in matrices])
        return FusedScale(amax=blocks.largest_magnitude(maxima, 0)[..., None, None])
    return FusedScale()


def quantize_fused(matrices: Sequence[jax.Array], format: Format) -> list[QuantizedArray]:
    """Quantizes the float `matrices` of one fused set, each `[..., N, K]`. They shard alike."""
    return sharded_alike(lambda ws: _quantize_jit(ws, format), list(matrices))


def _largest_finite(w: jax.Array, format: Format) -> jax.Array:
    """Returns each matrix's largest magnitude, leaving out the blocks that hold NaN or inf."""
    amax = blocks.largest_magnitude(blocks.split(w, format.block), blocks.WITHIN_BLOCK)
    return jnp.max(amax, (-2, -1), where=jnp.isfinite(amax), initial=0)


@standard_promotion()
def _quantize(matrices: list[jax.Array], format: Format) -> list[QuantizedArray]:
    scale = fused_scale(matrices, format)
    return [encode(w, format, *scale) for w in matrices]


_quantize_jit = jax.jit(
    without_gradient(
        _quantize,
        "quantizing weights has no gradient; give the layer a recipe, which trains the floats",
        (1,),
    ),
    static_argnums=1,
)
