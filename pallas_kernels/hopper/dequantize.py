"""Dequantizing one step of weights in shared memory, for recipes that quantize only the weights.

A wgmma needs both operands in the same 16-bit type. So the consumer loads a step's codes from their
stage, scales them in registers, and writes floats to another buffer, from which the wgmma reads.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import BLOCK, Arrays, Matrix, Ref
from jmoe.pallas_kernels.codes import scale_as_float

# In this layout each thread holds four neighbouring codes, which it reads as one word.
_LAYOUT = plgpu.Layout.WGMMA_UPCAST_2X
# An e2m1 code whose bits are moved into a float16 reads as its value divided by this.
_E2M1_TO_FLOAT16 = 2**14


def load_scales(weight: Matrix[Ref], expert: Array, n_start: Array, size: int, k: Array) -> Arrays:
    """Loads the scales of one step of a weight from global memory.

    The scales are read as they are stored, because a pass to rearrange them would read those of
    every expert, also the unused ones.

    Args:
      weight: The weights `[E, N, K]`.
      expert: The tile's expert.
      n_start: The tile's first index along N.
      size: The tile's extent along N.
      k: The step, which covers 128 along K.

    Returns:
      For each block that the step covers along K, a scalar or a vector `[size]`. The list is empty
      if the weight has no scales, because the epilogue applies them.
    """
    scales = weight.scales
    if scales is None:
        return []
    block_n, blocks_per_step = weight.block[0], BLOCK // (weight.block[1] or BLOCK)
    # Past the end of K the codes are zeros, so any finite scale will do.
    last = scales.shape[2] - 1
    blocks = [jnp.minimum(k * blocks_per_step + i, last) for i in range(blocks_per_step)]
    if block_n != 1:
        return [scales[expert, lax.div(n_start, BLOCK), block] for block in blocks]
    rows, layout = pl.ds(n_start, size), _LAYOUT.reduce(1)
    return [
        plgpu.load(scales.at[expert, rows, block], layout=layout, optimized=False)
        for block in blocks
    ]


def dequantize(codes: Ref, scales: Arrays, destination: Ref) -> None:
    """Writes one step's codes, times their scales, to shared memory. The caller must fence.

    Args:
      codes: FP8 codes `[n, 128]` or pairs of e2m1 codes `[n, 64]`, in shared memory.
      scales: What `load_scales` returned.
      destination: 16-bit floats `[n, 128]`. Of e2m1 pairs, the even columns fill the first half and
        the odd ones the second, which is the order that `split_pairs` gave the lhs.
    """
    values, scales = plgpu.load(codes, layout=_LAYOUT), [scale_as_float(s) for s in scales]
    sections = [values]
    if values.dtype == jnp.uint8:
        pairs = values.astype(jnp.uint16)
        sections = [_e2m1_as_float16(pairs << 12), _e2m1_as_float16(pairs << 8)]
        scales = [scale * _E2M1_TO_FLOAT16 for scale in scales]
    for i, section in enumerate(sections):
        floats = _apply_scales(section.astype(jnp.float32), scales).astype(destination.dtype)
        destination[:, pl.ds(i * section.shape[1], section.shape[1])] = floats


def _e2m1_as_float16(bits: Array) -> Array:
    """Moves the sign, exponent and mantissa in the top nibble of each uint16 to a float16's."""
    return lax.bitcast_convert_type((bits & 0x8000) | ((bits & 0x7000) >> 3), jnp.float16)


def _apply_scales(codes: Array, scales: Arrays) -> Array:
    """Multiplies each of `len(scales)` equal ranges of columns by its scale."""
    if not scales:
        return codes
    shape = len(codes), codes.shape[1] // len(scales)
    factors = [lax.broadcast_in_dim(s, shape, (0,) * s.ndim) for s in scales]
    return codes * jnp.concatenate(factors, axis=1)
