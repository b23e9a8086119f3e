"""Storing a chunk of a tile: from registers to shared memory, and from there to global memory.

In an accumulator, a warp holds only 16 bytes of a row side by side. The detour regroups them into
whole rows. Pallas puts a barrier for the four warps before and after each store. The one before
keeps a buffer until every warp has read the previous chunk, and the one after shows each warp what
the others wrote.
"""

from collections.abc import Iterable

import numpy as np
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.ampere import layouts
from jmoe.pallas_kernels.base import Ref
from jmoe.pallas_kernels.gpu.launch import Shared
from jmoe.pallas_kernels.gpu.tiles import PIECE_BYTES, SLAB_BYTES, Buffer

CHUNK_M = 32  # The most rows of a chunk. Few rows leave the shared memory to the stages.


def staging_buffers(dtypes: Iterable[np.dtype], chunk: tuple[int, int]) -> dict[str, Buffer]:
    """Returns a buffer for one chunk of each type, by the type's name."""
    # A warp writes 8 columns of float32 at once, which would share banks under a wider swizzle.
    return {
        x.name: Buffer(chunk, x, max_swizzle=32 if x.itemsize == 4 else SLAB_BYTES) for x in dtypes
    }


def store(chunk: Array, staging: dict[str, Shared], destination: Ref) -> None:
    """Stores a chunk in global memory, where all of it must lie within its array."""
    buffer = staging[chunk.dtype.name].ref
    neighbours = min(PIECE_BYTES // chunk.dtype.itemsize, chunk.size // layouts.THREADS)
    buffer[...] = chunk
    layout = layouts.by_rows(chunk.shape[1], neighbours)
    destination[...] = plgpu.load(buffer, layout=layout, optimized=False)
