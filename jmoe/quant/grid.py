"""Rounding floats to a *grid*: the values that the scales of a `QuantizedArray` can express.

Quantizing the values of a checkpoint again need not give its scales back, because another tool may
have chosen them by another rule. So floats that came from codes are rounded under the old scales
wherever those still fit.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.quant import blocks
from jmoe.quant.array import (
    QuantizedArray,
    apply_scales,
    centered_codes,
    scale_factors,
    spread_zero_points,
    stored_codes,
)
from jmoe.quant.elements import ELEMENTS
from jmoe.quant.formats import Format, has_global_scale, takes_static_scale
from jmoe.quant.fused import FusedScale, fused_scale, shares_scale
from jmoe.quant.rounding import divide_by_scales, static_scale
from jmoe.utils.tracing import standard_promotion

# Floats that were rounded to bfloat16 may lie this far past the range of their own scale.
_SLACK = 1 + 2**-7


@jax.jit
@standard_promotion()
def straight_through(x: jax.Array, grid: QuantizedArray) -> jax.Array:
    """Rounds `x` to the nearest values of a grid, and passes its gradient through unchanged."""
    exact, grid = jax.lax.stop_gradient((x, grid))
    codes = _nearest_codes(_ratios(exact, grid), grid)
    rounded = blocks.join(apply_scales(codes, _factors(grid), x.dtype), x.shape)
    return rounded + (x - exact)


@functools.partial(jax.jit, static_argnames=("keeps_near", "scale_dtype"))
@standard_promotion()
def requantize(
    matrices: list[jax.Array],
    old: list[QuantizedArray],
    *,
    keeps_near: bool,
    scale_dtype: np.dtype,
    fixed_scale: jax.Array | None = None,
) -> list[QuantizedArray]:
    """Quantizes one fused set, and keeps the old scale of each block whose floats lie on its grid.

    Args:
      matrices: The finite floats `[N, K]` of each matrix of the set.
      old: What they are to replace.
      keeps_near: Whether a block whose floats still round to the old codes is kept too, and an old
        scale of the whole set while it covers the floats.
      scale_dtype: A float dtype that must be able to hold the new float32 scales.
      fixed_scale: The scale of the whole set, if it is also that of matrices that are not here.
    """
    format = old[0].format
    fits = [_fits(x, q, keeps_near) for x, q in zip(matrices, old, strict=True)]
    all_fit = jnp.stack([fit.all() for fit in fits]).all()
    scale = fused_scale(matrices, format)
    if fixed_scale is not None:
        scale = FusedScale(static=fixed_scale)
        fits = [fit & (matrix_scale(q) == fixed_scale) for q, fit in zip(old, fits, strict=True)]
        all_fit = jnp.zeros((), bool)
    elif takes_static_scale(format) and keeps_near:
        scale, fits = _under_old_scale(matrices, old, fits, scale)
    elif shares_scale(format):
        fits = [jnp.zeros_like(fit) for fit in fits]

    def encode(x: jax.Array, q: QuantizedArray, fit: jax.Array) -> QuantizedArray:
        _, scales, global_scale, zero_points = divide_by_scales(x, format, *scale)
        is_kept = fit | all_fit
        if format.scale == "float32":
            scales = _rounded_up(scales, scale_dtype)
        if global_scale is not None:
            global_scale = jnp.where(all_fit, matrix_scale(q), global_scale)
        if zero_points is not None and q.zero_points is not None:
            zero_points = jnp.where(is_kept, q.zero_points, zero_points)
        with_values = functools.partial(
            QuantizedArray,
            scales=jnp.where(is_kept, q.scales, scales),
            format=format,
            global_scale=global_scale,
            zero_points=zero_points,
        )
        codes = _codes(x, with_values(q.values), is_kept)
        return with_values(stored_codes(codes, zero_points, format, x.shape))

    return list(map(encode, matrices, old, fits))


def covering_scale(amax: float, old: float, format: Format) -> jax.Array:
    """Returns the `old` scale of whole matrices if it covers `amax`, and else one that does."""
    needed = static_scale(jnp.float32(amax), format)
    return jnp.where(needed <= old * _SLACK, jnp.float32(old), needed)


def matrix_scale(q: QuantizedArray) -> jax.Array:
    """Returns the scale that covers a whole matrix, in a format that `shares_scale`."""
    return q.scales if q.global_scale is None else q.global_scale


def _factors(grid: QuantizedArray) -> tuple[jax.Array, ...]:
    return scale_factors(grid.scales, grid.global_scale, grid.format)


def _ratios(x: jax.Array, grid: QuantizedArray) -> jax.Array:
    """Divides the blocks of `x` by a grid's scales. Zero stays zero, even under a scale of zero."""
    split = ratios = blocks.split(x.astype(jnp.float32), grid.format.block)
    for factor in reversed(_factors(grid)):
        ratios = ratios * blocks.spread(1 / factor)
    return jnp.where(split == 0, split, ratios)


def _nearest_codes(ratios: jax.Array, grid: QuantizedArray) -> jax.Array:
    """Rounds `_ratios` to codes, and returns those less any zero points."""
    return ELEMENTS[grid.format.element].round(ratios, spread_zero_points(grid.zero_points))


def _codes(x: jax.Array, grid: QuantizedArray, is_kept: jax.Array) -> jax.Array:
    """Rounds the blocks of `x` to codes. A kept block keeps its own spelling of zero."""
    new, old = _nearest_codes(_ratios(x, grid), grid), centered_codes(grid)
    is_void = functools.reduce(jnp.logical_or, [factor == 0 for factor in _factors(grid)])
    is_same = (new == old) | blocks.spread(is_void)
    return jnp.where(is_same & blocks.spread(is_kept), old, new)


def _fits(x: jax.Array, q: QuantizedArray, keeps_near: bool) -> jax.Array:
    """Returns whether each block of `x` lies on the grid of `q` or, if asked, near its values."""
    element, ratios = ELEMENTS[q.format.element], _ratios(x, q)
    codes, split = _nearest_codes(ratios, q), blocks.split(x, q.format.block)
    # Bits are compared, since XLA may leave out a rounding to 16 bits that a comparison follows.
    bits = f"uint{8 * x.dtype.itemsize}"
    is_equal = apply_scales(codes, _factors(q), x.dtype).view(bits) == split.view(bits)
    is_on_grid = jnp.all(is_equal | (split == 0), blocks.WITHIN_BLOCK)
    for factor in _factors(q):  # Zeros would otherwise keep a scale of NaN.
        is_on_grid &= jnp.isfinite(factor)
    if not keeps_near:
        return is_on_grid
    widest_step = max(element.step, 2.0 ** (int(np.log2(element.highest)) - element.mantissa_bits))
    is_near = (codes == centered_codes(q)) & (jnp.abs(ratios - codes) <= widest_step / 2)
    # A block of zeros may have any scale, under which small floats would round to zero too.
    uses_range = jnp.abs(codes).max(blocks.WITHIN_BLOCK) >= element.highest / 4
    return is_on_grid | (jnp.all(is_near, blocks.WITHIN_BLOCK) & uses_range)


def _under_old_scale(
    matrices: list[jax.Array], old: list[QuantizedArray], fits: list[jax.Array], new: FusedScale
) -> tuple[FusedScale, list[jax.Array]]:
    """Keeps a set's old scale if it covers the floats, and some block that is not zero fits it.

    Returns:
      The scale of the set, and which blocks still fit under it.
    """
    format = old[0].format
    needed = new.static if has_global_scale(format) else static_scale(jnp.asarray(new.amax), format)
    needed, stored = jnp.squeeze(jnp.asarray(needed)), jnp.stack(list(map(matrix_scale, old))).max()
    is_in_use = [
        jnp.any(fit & jnp.any(blocks.split(x, format.block) != 0, blocks.WITHIN_BLOCK))
        for x, fit in zip(matrices, fits, strict=True)
    ]
    is_kept = jnp.stack(is_in_use).any() & (needed <= stored * _SLACK)
    fits = [fit & is_kept & (matrix_scale(q) == stored) for q, fit in zip(old, fits, strict=True)]
    return FusedScale(static=jnp.where(is_kept, stored, needed)), fits


def _rounded_up(scales: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds float32 scales up to values of `dtype`, so that nothing clips that did not."""
    info = jnp.finfo(dtype)
    dropped = 2 ** (jnp.finfo(jnp.float32).nmant - info.nmant) - 1
    normal = ((scales.view(jnp.int32) + dropped) & ~dropped).view(jnp.float32)
    if dtype != jnp.float16:  # Only its subnormal numbers are normal ones in float32.
        return normal
    tiny = float(info.smallest_subnormal)
    return jnp.where(scales < float(info.smallest_normal), jnp.ceil(scales / tiny) * tiny, normal)
