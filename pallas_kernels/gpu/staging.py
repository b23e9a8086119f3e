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
import dataclasses
from collections.abc import Callable, Sequence

from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Arrays, Ref
from jmoe.pallas_kernels.gpu.fragments import part_of
from jmoe.pallas_kernels.gpu.launch import Shared, warpgroup
from jmoe.pallas_kernels.gpu.tiles import SLAB_BYTES, WGMMA_M, Buffer, buffer_for


def staging_buffers(
    outputs: Sequence[ShapeDtypeStruct], num_consumers: int, columns: int, rows: int = WGMMA_M
) -> dict[str, Buffer]:
    """Returns the staging buffers `[consumers, count, rows, columns]`, by the name of their dtype.

    A consumer has two buffers if all outputs share a dtype, and otherwise one for each dtype. A
    buffer is at most one slab wide.

    Args:
      outputs: The matrices in global memory.
      num_consumers: The number of warpgroups that store.
      columns: The most columns of one store.
      rows: The rows of one store.
    """
    count = 2 if len({x.dtype for x in outputs}) == 1 else 1
    buffers: dict[str, Buffer] = {}
    for x in outputs:
        width = min(columns, SLAB_BYTES // x.dtype.itemsize)
        buffer = buffer_for(x, num_consumers, count, rows, width)
        # For an array of one column of tiles, Mosaic drops the index of that column. A store past
        # its edge would then land on the array, and not be clipped.
        if buffer.is_ragged or x.shape[-1] == width:
            buffers[x.dtype.name] = dataclasses.replace(buffer, is_ragged=True)
        buffers.setdefault(x.dtype.name, buffer)  # A ragged buffer serves any other output too.
    return buffers


class Stores:
    """The stores of one consumer for one tile. Make a new one for each pass of a loop."""

    def __init__(self, buffers: dict[str, Shared]) -> None:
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
        num_rows, size = self._buffers[pieces[0].dtype.name].ref.shape[-2:]
        for start in range(0, len(pieces) * pieces[0].shape[1], size):
            self._copy(part_of(pieces, (0, start), (num_rows, size)), destination(start, size))

    def _copy(self, values: Array, destination: Ref) -> None:
        name, index = values.dtype.name, self._num_copies.total()
        turn = self._num_copies[name] % self._buffers[name].ref.shape[1]
        buffer = self._buffers[name].at(warpgroup(), turn)
        # A tile's first store waits for every copy of the previous tile, which costs little after a
        # mainloop. From then on, only a buffer that this tile has already used needs a wait.
        if index == 0 or (name, turn) in self._last_copy:
            later_copies = index - 1 - self._last_copy.get((name, turn), -1)
            plgpu.wait_smem_to_gmem(later_copies, wait_read_only=True)
        buffer.ref[...] = values
        plgpu.commit_smem()  # TMA reads through the async proxy, and would not see the write above.
        plgpu.copy_smem_to_gmem(buffer.tma.at[pl.ds(0, destination.shape[0])], destination)
        self._num_copies[name] += 1
        self._last_copy[name, turn] = index
