"""The sizes that both Hopper kernels share: the budget of shared memory, and the choice of tile."""

import dataclasses
import math

import numpy as np

from jmoe.pallas_kernels.base import Target

WGMMA_M = 64  # The rows of one wgmma instruction.
GRANULE = 64  # K and N are padded to multiples of this. TMA zero-fills and clips past those edges.
MAX_TILE_N = 256  # An accumulator `[64, 256]` takes 128 registers in each thread of a warpgroup.

# A thread block may have 227 KiB. The rest is left to the barriers and the compiler's scratch.
_SHARED_MEMORY = 224 * 2**10
_MAX_STAGES = 8
_ENOUGH_STAGES = 3
_H100_SMS = 132


@dataclasses.dataclass(frozen=True)
class Buffer:
    """The type of a matrix in swizzled shared memory.

    Attributes:
      shape: Any leading axes, and then the rows and the columns.
      dtype: The type of the elements.
      row_bytes: The length of a row of the array in global memory that TMA copies from or to.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    row_bytes: int = 128

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def swizzle(self) -> int:
        """The swizzle in bytes, which must divide a row both here and in global memory."""
        return math.gcd(128, self.shape[-1] * self.dtype.itemsize, self.row_bytes)

    def repeated(self, count: int) -> "Buffer":
        """Returns the type of `count` such buffers, stacked along a new first axis."""
        return dataclasses.replace(self, shape=(count, *self.shape))


def num_thread_blocks(target: Target) -> int:
    """Returns the size of a persistent kernel's grid: one thread block for each SM."""
    return target.num_cores or _H100_SMS


def num_stages(stage: list[Buffer], others: list[Buffer]) -> int:
    """Returns how many copies of the buffers in `stage` fit in shared memory beside `others`."""
    free = _SHARED_MEMORY - sum(buffer.nbytes for buffer in others)
    return min(free // sum(buffer.nbytes for buffer in stage), _MAX_STAGES)


def choose_tile_n(stages: dict[int, int], n: int, m_tiles: int, target: Target) -> int:
    """Chooses the columns of a tile.

    Wider tiles read the lhs less often. But they waste more at the edge of N, and there may be too
    few of them to occupy every SM.

    Args:
      stages: For each `tile_n` that the registers can hold, the number of stages that fit with it.
      n: The columns of the output.
      m_tiles: An estimate of the number of occupied row tiles.
      target: The device. Its `tile_n`, if set, overrides the choice.
    """
    if target.tile_n is not None:
        if stages.get(target.tile_n, 0) < 2:
            raise ValueError(f"tile_n={target.tile_n} does not fit this GEMM")
        return target.tile_n

    def cost(tile_n: int) -> float:
        waves = math.ceil(m_tiles * math.ceil(n / tile_n) / num_thread_blocks(target))
        return waves * (tile_n + GRANULE)  # Each tile also pays for its lhs and its epilogue.

    enough = min(_ENOUGH_STAGES, max(stages.values()))
    return min((tile_n for tile_n, count in stages.items() if count >= enough), key=cost)
