"""The reference for the formats, in NumPy and with the casts of ml_dtypes."""

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from jmoe.quant import Format, QuantizedArray

_FLOATS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
# The value that a block's largest magnitude is scaled to.
_TARGETS = {"e4m3": 448.0, "e5m2": 57344.0, "e2m1": 6.0, "int4": 7.5, "int8": 127.5}
_SIGNED = {"int4": (-8, 7), "int8": (-128, 127)}  # The least and the greatest code.
_UNSIGNED = {"uint4": 15, "uint8": 255}  # The greatest code of the types that have a zero point.
_ONE = np.float32(1)


def fake_quantize(x: ArrayLike, format: Format, *, scale: ArrayLike | None = None) -> np.ndarray:
    """Rounds `x` to a format and converts it back to floats, in NumPy.

    The result equals `jmoe.quant.quantize(x, format, scale=scale).dequantize()`.

    Args:
      x: Floats `[..., N, K]`.
      format: The format.
      scale: An optional static scale, as in `jmoe.quant.quantize`.

    Returns:
      A float32 NumPy array in the shape of `x`.

    Example:
      >>> jmoe.reference.fake_quantize([[6.0, 2.9, -0.4, 0.1]], jmoe.quant.MXFP4).tolist()
      [[6.0, 3.0, -0.5, 0.0]]
    """
    static = None if scale is None else np.asarray(scale, np.float32)[..., None, None]
    return _round(np.asarray(x).astype(np.float32), format, static)


def round_weights(w: ArrayLike, partner: ArrayLike | None, format: Format) -> np.ndarray:
    """Rounds a float32 matrix of a layer, which an engine may fuse with a `partner`.

    A scale that covers a whole matrix is that of the fused one. A global scale is rounded as a
    checkpoint that stores its reciprocal would round it.
    """
    w = np.asarray(w)
    fused = [w] if partner is None else [w, np.asarray(partner)]
    if format.scale == "e4m3":
        with np.errstate(all="ignore"):
            maxima = np.concatenate([_block_maxima(each, format) for each in fused])
            _, outer = _scales(maxima, format, None)
        return _round(w, format, _ONE / (_ONE / outer))
    if format.block == (None, None):
        return _round(np.concatenate(fused), format, None)[: len(w)]
    return _round(w, format, None)


def _round(values: np.ndarray, format: Format, static: np.ndarray | None) -> np.ndarray:
    if values.size == 0:
        return values
    with np.errstate(all="ignore"):
        amax = _block_maxima(values, format)
        if format.element in _UNSIGNED:
            result = _round_around_zero_points(values, format)
        else:
            codes, scales = values, _scales(amax, format, static)
            for factor in reversed(scales):
                codes = codes * (_ONE / factor)
            result = _nearest(codes, format.element)
            for factor in scales:
                result = result * factor
    limit = np.finfo(np.float32).max
    return np.where(np.isfinite(amax), np.clip(result, -limit, limit), np.nan).astype(np.float32)


def _round_around_zero_points(x: np.ndarray, format: Format) -> np.ndarray:
    """Spreads each block's range, widened to include zero, over all the codes."""
    top = _UNSIGNED[format.element]
    below, above = (_block_maxima(np.maximum(side, 0), format) for side in (-x, x))
    scale = sum(np.maximum(end * np.float32(1 / top), 2.0**-126) for end in (below, above))
    zero_point = np.clip(np.rint(below * (_ONE / scale)), 0, top)
    codes = np.clip(np.rint(x * (_ONE / scale)) + zero_point, 0, top)
    return (codes - zero_point) * scale


def decode(q: QuantizedArray) -> np.ndarray:
    """Returns the values of `q` as a float32 NumPy array, as `q.dequantize()` does."""
    codes, scales = np.asarray(q.values), np.asarray(q.scales).astype(np.float64)
    if (element := q.format.element) in ("e2m1", "int4", "uint4"):
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1)
    codes = codes.view(ml_dtypes.float4_e2m1fn) if element == "e2m1" else codes
    codes = codes[..., : q.shape[-1]].astype(np.float64) - (8 if element == "int4" else 0)
    if q.zero_points is not None:
        codes = codes - _expand(np.asarray(q.zero_points), q.shape, q.format)
    if q.format.scale in ("ue8m0", "ue8m0_floor"):
        scales = np.where(scales == 255, np.nan, 2 ** (scales - 127))
    elif q.format.scale not in ("float32", "e4m3"):
        raise _unknown_scale(q.format)
    if q.global_scale is not None:
        scales = scales * np.asarray(q.global_scale)
    return (codes * _expand(scales, q.shape, q.format)).astype(np.float32)


def _unknown_scale(format: Format) -> ValueError:
    return ValueError(
        f"jmoe.reference has no formula for scale={format.scale!r}; add one to its rounding.py"
    )


def _block_index(shape: tuple[int, ...], format: Format, axis: int) -> np.ndarray:
    """Returns the index of the block that each position along `axis` lies in."""
    return np.arange(shape[axis]) // (format.block[axis] or shape[axis])


def _expand(grid: np.ndarray, shape: tuple[int, ...], format: Format) -> np.ndarray:
    """Repeats one entry for each block into an array of `shape`, with one for each element."""
    for axis in (-2, -1):
        grid = grid.take(_block_index(shape, format, axis), axis)
    return grid


def _block_maxima(x: np.ndarray, format: Format) -> np.ndarray:
    """Returns, for each element, the largest magnitude in its block."""
    amax = np.abs(x)
    for axis in (-1, -2):
        starts = np.arange(0, x.shape[axis], format.block[axis] or x.shape[axis])
        amax = np.maximum.reduceat(amax, starts, axis)
    return _expand(amax, x.shape, format)


def _nearest(x: np.ndarray, element: str) -> np.ndarray:
    """Rounds to the nearest code of an element type, saturating, and returns float32."""
    if element in _SIGNED:
        return np.clip(np.rint(x), *_SIGNED[element])
    return np.clip(x, -_TARGETS[element], _TARGETS[element]).astype(_FLOATS[element]).astype("f4")


def _scales(amax: np.ndarray, format: Format, static: np.ndarray | None) -> list[np.ndarray]:
    """Returns float32 arrays whose product is each element's scale. No factor is subnormal."""
    target = _TARGETS[format.element]
    if format.scale == "float32":
        scale = amax * np.float32(1 / target) if static is None else static
        return [np.maximum(scale, np.float32(2.0**-126))]
    if format.scale == "e4m3":
        top = np.where(np.isfinite(amax), amax, 0).max(axis=(-2, -1), keepdims=True)
        outer = top * np.float32(1 / (448 * target)) if static is None else static
        outer = np.maximum(outer, np.float32(2.0**-117))
        inner = np.maximum(amax * (_ONE / outer) * np.float32(1 / target), 2.0**-9)
        return [_nearest(inner, "e4m3"), outer]
    amax64 = amax.astype(np.float64)
    if format.scale == "ue8m0":
        exponent = np.ceil(np.log2(amax64 / target))
    elif format.scale == "ue8m0_floor":
        exponent = np.floor(np.log2(amax64)) - np.floor(np.log2(target))
    else:
        raise _unknown_scale(format)
    normal = np.maximum(exponent, -126)
    return [np.where(exponent < normal, 0.5, 1).astype("f4"), (2**normal).astype("f4")]
