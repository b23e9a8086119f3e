"""Storing tiles by TMA, through a few buffers that are reused in turn."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Arrays
from jmoe.pallas_kernels.hopper.mainloops import columns_of
from jmoe.pallas_kernels.hopper.pipeline import warpgroup
from jmoe.pallas_kernels.hopper.tiles import Buffer


def staging_buffers(
    dtypes: Sequence[np.dtype], shape: tuple[int, int, int], width: int
) -> dict[str, Buffer]:
    """Two buffers for each warpgroup if there is a single dtype, and else one for each dtype.

    Args:
      dtypes: Those of the outputs.
      shape: The warpgroups, their rows, and the most columns of one store.
      width: The columns of the outputs.
    """
    (warpgroups, rows, columns), count = shape, 2 if len(set(dtypes)) == 1 else 1
    return {
        dtype.name: Buffer(
            (warpgroups, count, rows, min(columns, 128 // dtype.itemsize)),
            dtype,
            width * dtype.itemsize,
        )
        for dtype in dtypes
    }


class Stores:
    """The stores of one warpgroup for one tile, in the order in which they are traced."""

    def __init__(self, buffers: dict[str, Any]) -> None:
        self._buffers = buffers
        self._counts: collections.Counter[str] = collections.Counter()
        self._last_use: dict[tuple[str, int], int] = {}

    def store(self, pieces: Arrays, destination: Callable[[int, int], Any]) -> None:
        """Starts to copy a tile out, or as many of its first rows as the destination has.

        Args:
          pieces: The tile, from left to right.
          destination: From a first column of the tile and a width to their place in global memory.
        """
        size = self._buffers[pieces[0].dtype.name].shape[-1]
        for start in range(0, len(pieces) * pieces[0].shape[1], size):
            self._copy(columns_of(pieces, start, size), destination(start, size))

    def _copy(self, tile: jax.Array, destination: Any) -> None:
        name, index = tile.dtype.name, self._counts.total()
        turn = self._counts[name] % self._buffers[name].shape[1]
        buffer = self._buffers[name].at[warpgroup(), turn]
        # The last copy from this buffer must have read it. The first store waits for all those of
        # the tile before, which costs little after a mainloop.
        if index == 0 or (name, turn) in self._last_use:
            newer = index - 1 - self._last_use.get((name, turn), -1)
            plgpu.wait_smem_to_gmem(newer, wait_read_only=True)
        buffer[...] = tile
        plgpu.commit_smem()  # TMA reads through the async proxy, which needs this to see the tile.
        plgpu.copy_smem_to_gmem(buffer.at[pl.ds(0, destination.shape[0])], destination)
        self._counts[name] += 1
        self._last_use[name, turn] = index
