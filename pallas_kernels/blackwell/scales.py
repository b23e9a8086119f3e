"""Loading an operand's scales from global memory, where they lie as they are stored.

No pass of XLA rearranges them first, since that would read the scales of every expert, used or not.
An index past the last block reads the last one. So a scale that spans an axis serves all of it, the
zeros that pad the codes get a finite scale, and nothing reads the scale of another expert.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import BLOCK, Arrays, Block, Ref
from jmoe.pallas_kernels.blackwell.ring_type import LANES
from jmoe.pallas_kernels.blackwell.scale_tiles import Lines, layout_of

Loaded = TypeVar("Loaded")
Carry = TypeVar("Carry")


@dataclasses.dataclass(frozen=True)
class Scales:
    """The scales of an operand, which has a kept axis and a contracted one, its depth.

    Attributes:
      ref: The scales. If each line of the kept axis has its own, they are padded along that axis to
        a multiple of 64, and for `of_step` to at least 128.
      block: The extent of a block along the last two axes of `ref`.
      depth_first: Whether the depth is the first of those two axes.
      expert: The index along any axis before them.
    """

    ref: Ref
    block: Block
    depth_first: bool = False
    expert: tuple[Array, ...] = ()

    def load(self, start: Array, size: int, depth: Array, layout: object) -> Array:
        """Loads the scales of the `depth`-th block of some lines: one for all, or one for each."""
        num_lines, num_blocks = self._ordered(*self.ref.shape[-2:])
        depth = jnp.minimum(depth, num_blocks - 1)
        if self._ordered(*self.block)[0] != 1:
            line = jnp.minimum(lax.div(start, BLOCK), num_lines - 1)
            return self.ref[*self.expert, *self._ordered(line, depth)]
        vector = self.ref.at[*self.expert, *self._ordered(self._lines(start, size), depth)]
        return plgpu.load(vector, layout=layout, optimized=False)

    def of_step(self, start: Array, k: Array, per_step: int) -> Lines:
        """Loads the scales of 128 lines at step `k`, for `scale_tiles.store`.

        A line has `per_step` scales in a step, unless its blocks are as deep as the step.
        """
        pieces, num_lines = self._pieces(start, k, per_step), self._num_lines
        if self._ordered(*self.block)[0] != 1 or num_lines % LANES == 0:
            return Lines(pieces)
        return Lines(pieces, jnp.maximum(start - (num_lines - LANES), 0))

    @property
    def _num_lines(self) -> int:
        return self._ordered(*self.ref.shape[-2:])[0]

    def _pieces(self, start: Array, k: Array, per_step: int) -> Arrays:
        if self._ordered(*self.block)[1] in (BLOCK, None):
            loaded = self.load(start, LANES, k, layout_of(1))
            return [plgpu.layout_cast(jnp.broadcast_to(loaded, LANES), layout_of(1))]
        num_blocks = self.ref.shape[-1]
        width = 1 if self.depth_first else math.gcd(num_blocks, per_step)
        depths = [k * per_step + i for i in range(0, per_step, width)]
        if width == 1:
            return [self.load(start, LANES, depth, layout_of(1)) for depth in depths]

        def load_neighbours(depth: Array) -> Array:
            depth = pl.multiple_of(jnp.minimum(depth, num_blocks - width), width)
            piece = self.ref.at[*self.expert, self._lines(start, LANES), pl.ds(depth, width)]
            return plgpu.load(piece, layout=layout_of(width), optimized=False)

        return [load_neighbours(depth) for depth in depths]

    def _ordered(self, first: Loaded, second: Loaded) -> tuple[Loaded, Loaded]:
        """Converts between the order of `ref` and that of the kept axis before the depth."""
        return (second, first) if self.depth_first else (first, second)

    def _lines(self, start: Array, size: int) -> object:
        first = jnp.minimum(start, self._num_lines - size)
        return pl.ds(pl.multiple_of(first, math.gcd(size, self._num_lines)), size)


def loop_with_prefetch(
    count: Array | int,
    fetch: Callable[[Array], Loaded],
    body: Callable[[Array, Loaded, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Runs `carry = body(k, fetch(k), carry)` for each k, and fetches each one step ahead.

    That hides the latency of global memory. `fetch(0)` is called even if `count` is zero.
    """

    def step(k: Array, state: tuple[Loaded, Carry]) -> tuple[Loaded, Carry]:
        upcoming = fetch(jnp.minimum(k + 1, count - 1))
        return upcoming, body(k, *state)

    return lax.fori_loop(0, count, step, (fetch(jnp.int32(0)), carry))[1]
