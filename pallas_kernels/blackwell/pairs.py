"""The row tiles that a pair of thread blocks multiplies with one instruction.

Both blocks use the same weights, so a pair takes two neighbouring row tiles of one expert. If an
expert has an odd number of tiles, the second block of its last pair multiplies whatever rows come
next, and stores nothing. So the rows need no more padding than they have for single blocks.
"""

from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax import Array

from jmoe.pallas_kernels.base import Leaf, TileSchedule


class Pairs(NamedTuple, Generic[Leaf]):
    """The assignment of row tiles to pairs.

    Attributes:
      first_tiles: int32, the first row tile of each pair. Those of no pair are not read.
      num_pairs: int32 `[1]`, the number of pairs.
    """

    first_tiles: Leaf
    num_pairs: Leaf


def pairs_of(schedule: TileSchedule[Array]) -> Pairs[Array]:
    """Pairs up the occupied tiles. XLA runs this."""
    sizes = jnp.diff(schedule.first_tiles)
    ends = jnp.cumsum((sizes + 1) // 2, dtype=jnp.int32)
    pairs = jnp.arange(len(schedule.tile_experts), dtype=jnp.int32)
    # Each earlier pair has two tiles, but for the last of each expert with an odd number.
    missing = jnp.sum((pairs[:, None] >= ends) * (sizes % 2), axis=1, dtype=jnp.int32)
    return Pairs(2 * pairs - missing, ends[-1:])
