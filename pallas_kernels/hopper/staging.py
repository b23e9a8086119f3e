"""Storing a consumer's results: from registers to a staging buffer, and from there out by TMA.

Each consumer has its own few staging buffers in shared memory, and uses them in turn. One store is:

1. Wait until the last TMA copy out of the buffer has read it.
2. Write the registers to the buffer.
3. Fence, so that TMA sees what was written.
4. Start the TMA copy to global memory, and go on without waiting for it.

`plgpu.wait_smem_to_gmem(n)` waits for all but the n latest copies of the calling warpgroup. The
stores of a tile are unrolled, so n is counted while the kernel is traced.
"""

import collections
from collections.abc import Callable, Sequence

import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Arrays, Ref
from jmoe.pallas_kernels.hopper.mainloops import columns_of
from jmoe.pallas_kernels.hopper.pipeline import warpgroup
from jmoe.pallas_kernels.hopper.tiles import Buffer


def staging_buffers(
    dtypes: Sequence[np.dtype], shape: tuple[int, int, int], n: int
) -> dict[str, Buffer]:
    """Returns the staging buffers `[consumers, count, rows, columns]`, by the name of their dtype.

    A consumer has two buffers if all outputs share a dtype, and otherwise one for each dtype. A
    buffer's rows are at most 128 bytes long, which is the largest swizzle.

    Args:
      dtypes: The dtypes of the outputs.
      shape: The number of consumers, the rows of each, and the most columns of one store.
      n: The columns of the outputs in global memory.
    """
    num_consumers, rows, columns = shape
    count = 2 if len(set(dtypes)) == 1 else 1
    return {
        dtype.name: Buffer(
            (num_consumers, count, rows, min(columns, 128 // dtype.itemsize)),
            dtype,
            n * dtype.itemsize,
        )
        for dtype in dtypes
    }


class Stores:
    """The stores of one consumer for one tile. Make a new instance for each tile."""

    def __init__(self, buffers: dict[str, Ref]) -> None:
        self._buffers = buffers
        self._num_copies: collections.Counter[str] = collections.Counter()  # By dtype.
        self._last_copy: dict[tuple[str, int], int] = {}  # The latest copy out of each buffer.

    def store(self, pieces: Arrays, destination: Callable[[int, int], Ref]) -> None:
        """Starts to copy some columns of a tile to global memory.

        Args:
          pieces: The values, in pieces that lie side by side along N.
          destination: Maps a first column within `pieces`, and a number of columns, to their place
            in global memory. If that has fewer rows than the pieces, only its rows are copied.
        """
        size = self._buffers[pieces[0].dtype.name].shape[-1]
        for start in range(0, len(pieces) * pieces[0].shape[1], size):
            self._copy(columns_of(pieces, start, size), destination(start, size))

    def _copy(self, values: Array, destination: Ref) -> None:
        name, index = values.dtype.name, self._num_copies.total()
        turn = self._num_copies[name] % self._buffers[name].shape[1]
        buffer = self._buffers[name].at[warpgroup(), turn]
        # A tile's first store waits for every copy of the previous tile, which costs little after a
        # mainloop. From then on, only a buffer that this tile has already used needs a wait.
        if index == 0 or (name, turn) in self._last_copy:
            later_copies = index - 1 - self._last_copy.get((name, turn), -1)
            plgpu.wait_smem_to_gmem(later_copies, wait_read_only=True)
        buffer[...] = values
        plgpu.commit_smem()  # TMA reads through the async proxy, and would not see the write above.
        plgpu.copy_smem_to_gmem(buffer.at[pl.ds(0, destination.shape[0])], destination)
        self._num_copies[name] += 1
        self._last_copy[name, turn] = index
