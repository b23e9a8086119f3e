"""Widening one step of weights in shared memory, to the type of the operand that they multiply.

A wgmma needs both operands in 16 bits or both in FP8. So the consumer loads a step's codes from
their stage, converts and scales them in registers, and writes them to another buffer, from which
the wgmma reads.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Arrays, Ref
from jmoe.pallas_kernels.codes import read_scale

# In this layout each thread holds four neighbouring codes, which it reads as one word.
LAYOUT = plgpu.Layout.WGMMA_UPCAST_2X
_LAYOUT_COLUMNS = 16  # The fewest columns that it can lay out.
# An e2m1 code whose bits are moved into a float16 reads as its value divided by this.
_E2M1_TO_FLOAT16 = 2**14
_FLOAT16_1024 = 0x6400  # The lowest bits of this float16 count in units.


def widen(codes: Ref, element: str | None, scales: Arrays, destination: Ref) -> None:
    """Writes one step's codes, times their scales, to shared memory. The caller must fence.

    Args:
      codes: FP8 codes `[n, 128]` or pairs of 4-bit codes `[n, 64]`, in shared memory.
      element: The type of 4-bit codes, as `Matrix.element` names it.
      scales: What `scales.to_widen` returned.
      destination: `[n, 128]`. Of 4-bit pairs, the even columns fill the first half and the odd ones
        the second, which is the order that `split_pairs` gave the lhs.
    """
    values = plgpu.load(codes, layout=LAYOUT)
    scales = [read_scale(jnp.broadcast_to(s, len(values))) for s in scales]
    sections = [values]
    if element == "int4":
        pairs = values.astype(jnp.uint16)
        sections = [_int4_as_float16(pairs & 15), _int4_as_float16(pairs >> 4)]
    elif element == "e2m1":
        pairs = values.astype(jnp.uint16)
        sections = [_e2m1_as_float16(pairs << 12), _e2m1_as_float16(pairs << 8)]
        scales = [scale * _E2M1_TO_FLOAT16 for scale in scales]
    floats = [section.astype(jnp.float32) for section in sections]
    if scales:
        factors = _spread(scales, floats[0].shape)
        floats = [section * factors for section in floats]
    if destination.dtype.itemsize == 1:  # A store must be a whole slab wide.
        floats = [jnp.concatenate(floats, axis=1)]
    for i, section in enumerate(floats):
        columns = pl.ds(i * section.shape[1], section.shape[1])
        destination[:, columns] = plgpu.layout_cast(section.astype(destination.dtype), LAYOUT)


def _e2m1_as_float16(bits: Array) -> Array:
    """Moves the sign, exponent and mantissa in the top nibble of each uint16 to a float16's."""
    return lax.bitcast_convert_type((bits & 0x8000) | ((bits & 0x7000) >> 3), jnp.float16)


def _int4_as_float16(nibbles: Array) -> Array:
    """Converts codes that are offset by 8, without the slow conversion from integers."""
    return lax.bitcast_convert_type(nibbles | _FLOAT16_1024, jnp.float16) - (1024 + 8)


def _spread(scales: Arrays, shape: tuple[int, ...]) -> Array:
    """Returns a tile in which each of `len(scales)` equal ranges of columns holds its scale."""
    width = shape[1] // len(scales)
    part = shape[0], max(width, _LAYOUT_COLUMNS)
    parts = [lax.broadcast_in_dim(s, part, (0,)) for s in scales]
    if width < _LAYOUT_COLUMNS:
        is_first = plgpu.broadcasted_iota(jnp.int32, part, 1, layout=LAYOUT) < width
        parts = [jnp.where(is_first, *pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
    return jnp.concatenate(parts, axis=1)
