"""Widening one step of quantized weights to the dtype of the rows, for weight-only recipes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import BLOCK, Arrays, Matrix
from jmoe.pallas_kernels.codes import scale_as_float

# Each thread holds four neighbouring codes, which it reads as one word.
_LAYOUT = plgpu.Layout.WGMMA_UPCAST_2X
_E2M1_IN_HALF = 2**14  # The bits of an e2m1 code, read as float16, give its value over this.


def load_scales(weight: Matrix, expert: jax.Array, rows: Any, k: jax.Array) -> Arrays:
    """The scales of step k for some rows of a weight in global memory: scalars or vectors.

    They are read as they are stored, because a pass to rearrange them would read every expert's.
    """
    scales: Any = weight.scales
    if scales is None:
        return []
    block_rows, count = weight.block[0], BLOCK // (weight.block[1] or BLOCK)
    # Past the end of K the codes are zeros, and any finite scale will do.
    indices = [jnp.minimum(k * count + i, scales.shape[2] - 1) for i in range(count)]
    if block_rows != 1:
        return [scales[expert, lax.div(rows.start, BLOCK), index] for index in indices]
    layout = _LAYOUT.reduce(1)
    return [
        plgpu.load(scales.at[expert, rows, index], layout=layout, optimized=False)
        for index in indices
    ]


def widen(codes: Any, scales: Arrays, destination: Any) -> None:
    """Writes `[N, 128]` floats to shared memory. Of 4-bit pairs, the even columns come first."""
    values, scales = plgpu.load(codes, layout=_LAYOUT), [scale_as_float(s) for s in scales]
    halves = [values]
    if values.dtype == jnp.uint8:
        pairs = values.astype(jnp.uint16)
        halves = [_as_half(pairs << 12), _as_half(pairs << 8)]
        scales = [scale * _E2M1_IN_HALF for scale in scales]
    for i, half in enumerate(halves):
        floats = _scaled(half.astype(jnp.float32), scales).astype(destination.dtype)
        destination[:, pl.ds(i * half.shape[1], half.shape[1])] = floats


def _as_half(bits: jax.Array) -> jax.Array:
    """The top nibbles, with their exponent and mantissa moved to those of float16."""
    return lax.bitcast_convert_type((bits & 0x8000) | ((bits & 0x7000) >> 3), jnp.float16)


def _scaled(codes: jax.Array, scales: Arrays) -> jax.Array:
    if not scales:
        return codes
    shape = len(codes), codes.shape[1] // len(scales)
    factors = [lax.broadcast_in_dim(s, shape, (0,) * s.ndim) for s in scales]
    return codes * jnp.concatenate(factors, axis=1)
