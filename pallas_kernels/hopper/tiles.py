"""Tile sizes on Hopper, as a function of the problem."""

import dataclasses
import math

import numpy as np

from jmoe.pallas_kernels.base import Target

WGMMA_ROWS = 64
GRANULE = 64  # K and N are padded to multiples of it. TMA fills and clips the rest of a tile.

_SHARED_MEMORY = 224 * 2**10  # 227 KiB a block, less the barriers and the compiler's scratch.
_MOST_STAGES = 8
_ENOUGH_STAGES = 3
_H100_MULTIPROCESSORS = 132


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A matrix in swizzled shared memory.

    Attributes:
      shape: Any leading axes, then rows and columns.
      dtype: Its dtype.
      row_bytes: The length of a row of the array in global memory that it is copied from or to.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    row_bytes: int = 128

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def swizzle(self) -> int:
        """TMA cuts both arrays' rows into pieces of this many bytes."""
        return math.gcd(128, self.shape[-1] * self.dtype.itemsize, self.row_bytes)

    def repeated(self, *counts: int) -> "Buffer":
        return dataclasses.replace(self, shape=(*counts, *self.shape))


def num_blocks(target: Target) -> int:
    """The thread blocks of a persistent kernel: one for each multiprocessor."""
    return target.num_cores or _H100_MULTIPROCESSORS


def num_stages(stage: list[Buffer], others: list[Buffer]) -> int:
    """How many stages of a pipeline fit beside the other buffers."""
    room = _SHARED_MEMORY - sum(buffer.nbytes for buffer in others)
    return min(room // sum(buffer.nbytes for buffer in stage), _MOST_STAGES)


def choose_columns(stages: dict[int, int], width: int, row_tiles: int, target: Target) -> int:
    """The width of a tile.

    Wider tiles read their rows less often, but waste more at the edge of N, and may be too few to
    occupy every multiprocessor.

    Args:
      stages: For each width that the registers can hold, the stages that fit with it.
      width: N.
      row_tiles: An estimate of the occupied row tiles.
      target: The device.
    """
    if target.tile_columns is not None:
        if stages.get(target.tile_columns, 0) < 2:
            raise ValueError(f"tile_columns={target.tile_columns} does not fit this product")
        return target.tile_columns

    def cost(columns: int) -> float:
        waves = math.ceil(row_tiles * math.ceil(width / columns) / num_blocks(target))
        return waves * (columns + GRANULE)  # Each tile also pays for its rows and its epilogue.

    enough = min(_ENOUGH_STAGES, max(stages.values()))
    return min((columns for columns, count in stages.items() if count >= enough), key=cost)
