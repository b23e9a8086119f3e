"""A loop in plain XLA over the tiles that hold rows. A tile is consecutive rows of one expert.

Shapes must be static, so a GEMM is compiled for several tile heights. Each tile then runs at the
lowest height that holds its rows.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.backends.grouped.permute import Permutation, take
from jmoe.utils.meshes import zeros_varying_like
from jmoe.utils.tracing import first_order

Carry = TypeVar("Carry")
Result = TypeVar("Result")
Tree = TypeVar("Tree")

_TALLEST = 512
# An expert with at most this many rows goes through `gemv.py`, one row at a time.
_FEW_ROWS = 2
# If an expert has fewer weights than this, more heights take longer to compile than they save.
_SMALL_EXPERT = 2**17
# A height that is at least this share of the next one saves too few rows to be worth compiling.
_CLOSE = 0.9
# The floats that XLA:CPU can slice and scatter without converting them.
_MOVABLE = [jnp.float32, *[jnp.bfloat16] * (jax.version.__version_info__ >= (0, 12, 1))]


@dataclasses.dataclass(frozen=True)
class Tile:
    """Some consecutive rows of one expert.

    Attributes:
      expert: The expert.
      is_first: Whether the tile starts at the expert's first row.
      rows: `[m]`, the index of each row, or M past the expert's last row.
      tokens: `[m]`, the token of each row, or T past the expert's last row.
      valid: `[m, 1]`, whether each row belongs to the expert.
    """

    expert: jax.Array
    is_first: jax.Array
    rows: jax.Array
    tokens: jax.Array
    valid: jax.Array

    def of_expert(self, tree: Tree) -> Tree:
        """Returns this expert's slice of every array `[E, ...]`."""
        return jax.tree.map(
            lambda x: lax.dynamic_index_in_dim(bits(x), self.expert, 0, False).view(x.dtype), tree
        )


def bits(x: jax.Array) -> jax.Array:
    """Views an array in a dtype that XLA:CPU moves as it is.

    To slice most floats of under 32 bits, XLA:CPU would first upcast the whole array.
    """
    if x.dtype in _MOVABLE:  # A view of a whole array costs a copy, so avoid it if possible.
        return first_order(x)
    return first_order(x).view(f"uint{8 * x.dtype.itemsize}")


def tile_heights(
    perm: Permutation, expert_size: int, multiple: int = 1, *, single_rows: bool = False
) -> tuple[int, ...]:
    """Returns the tile heights to compile a GEMM for, in ascending order.

    Each tile pays for reading its expert's weights, and then for all of its rows, used or not. So
    one height fits nearly every expert under even routing, and the others catch skewed loads.

    Args:
      perm: Gives the number of tokens and the expected rows of an expert.
      expert_size: The number of weights that one tile multiplies by.
      multiple: The tallest height, at which an expert's rows are cut, is a multiple of this.
      single_rows: Whether to add a height of 1, in which experts with few rows go row by row.
    """
    mean = perm.rows_per_expert
    usual = mean + 2 * math.sqrt(mean)
    wanted = [usual]
    if expert_size >= _SMALL_EXPERT:
        eighth = min(mean, _TALLEST) / 8
        wanted += [n * eighth for n in (1, 2, 4, 6, 8) if n > 1 or 8 * eighth == _TALLEST]
        wanted += [1.5 * usual, 3 * usual, 8 * usual]
    *lower, tallest = sorted({_round_up(min(rows, perm.num_tokens, _TALLEST)) for rows in wanted})
    heights = (*lower, multiple * math.ceil(tallest / multiple))
    close = {low for low, high in itertools.pairwise(heights) if low >= _CLOSE * high}
    heights = tuple(height for height in heights if height not in close)
    if not single_rows or expert_size < _SMALL_EXPERT:
        return heights
    if min(perm.num_rows, perm.num_tokens) <= _FEW_ROWS:
        return (1,)
    return (1, *(height for height in heights if height > _FEW_ROWS))


def _round_up(rows: float) -> int:
    """Rounds up to a height that XLA:CPU multiplies well. For one row it upcasts all weights."""
    step = 4 if rows <= 4 else 16
    return step * math.ceil(rows / step)


def for_each_tile(
    perm: Permutation,
    heights: tuple[int, ...],
    compute: Callable[[Tile], Result],
    store: Callable[[Tile, Result, Carry], Carry],
    init: Carry,
) -> Carry:
    """Runs `carry = store(tile, compute(tile), carry)` for each tile, in one loop for each height.

    Returns the last carry. The first is `init`.
    """
    table = _Table(perm, heights)

    def visit(index: int, steps: jax.Array, i: jax.Array, carry: Carry) -> Carry:
        tile = table.tile(steps[i], heights[index])
        run = functools.partial(compute, tile)
        zeros = jax.tree.map(
            lambda x: zeros_varying_like(steps, x.shape, x.dtype), jax.eval_shape(run)
        )
        # The condition is always true. Without it, XLA converts all experts to slice one out.
        return store(tile, lax.cond(tile.valid[0, 0], run, lambda: zeros), carry)

    for index in range(len(heights)):
        chosen = table.height_index == index
        (steps,) = jnp.nonzero(chosen, size=len(chosen))
        init = lax.fori_loop(0, chosen.sum(), functools.partial(visit, index, steps), init)
    return init


def for_each_tile_in_order(
    perm: Permutation,
    heights: tuple[int, ...],
    compute: Callable[[Tile], Result],
    store: Callable[[Tile, Result, Carry], Carry],
    init: Carry,
) -> Carry:
    """Does what `for_each_tile` does, but in one loop that visits the tiles in the order of rows.

    The shape of `compute`'s result must not depend on the tile's height.
    """
    table = _Table(perm, heights)
    branches = [lambda i, height=height: compute(table.tile(i, height)) for height in heights]

    def visit(i: jax.Array, carry: Carry) -> Carry:
        result = lax.switch(table.height_index[i], branches, i)
        return store(table.tile(i, heights[0]), result, carry)

    return lax.fori_loop(0, table.count, visit, init)


class _Table:
    """Lists the tiles: each one's expert, first row, number of rows and index into `heights`.

    An expert's rows are cut at the tallest height or, if there are very few, into single rows.
    """

    def __init__(self, perm: Permutation, heights: tuple[int, ...]) -> None:
        tallest, few = heights[-1], _FEW_ROWS if heights[0] == 1 else 1
        cuts = jnp.where(perm.sizes <= few, 1, tallest)
        counts = -(-perm.sizes // cuts)
        ends = jnp.cumsum(counts)
        steps = jnp.arange(min(perm.num_rows // tallest + few * perm.num_experts, perm.num_rows))
        self.perm, self.tokens, self.count = perm, perm.tokens, ends[-1]
        self.experts = jnp.sum(steps[:, None] >= ends, axis=1, dtype=jnp.int32)
        firsts, sizes, cuts = take((ends - counts, perm.sizes, cuts), self.experts)
        self.offsets = (steps - firsts) * cuts
        self.sizes = jnp.minimum(sizes - self.offsets, cuts)
        # The index is -1 past the last tile, where the size is not positive.
        self.height_index = jnp.sum(self.sizes[:, None] > jnp.array([0, *heights[:-1]]), 1) - 1

    def tile(self, step: jax.Array, height: int) -> Tile:
        perm, expert, offset = self.perm, self.experts[step], self.offsets[step]
        position = jnp.arange(height, dtype=jnp.int32)
        valid = position < self.sizes[step]
        rows = jnp.where(valid, perm.starts[expert] + offset + position, perm.num_rows)
        tokens = jnp.where(valid, take(self.tokens, rows), perm.num_tokens)
        return Tile(expert, offset == 0, rows, tokens, valid[:, None])
