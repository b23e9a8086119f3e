"""The grouped products that every architecture implements.

Rows come sorted by expert, with each expert starting on a row tile, so no tile holds two experts
and no store is ragged. Tiles past the last expert's are skipped, and their rows left unwritten.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

BLOCK = 128  # The edge of an FP8 scale block.

Arrays = list[jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """Floats, or codes with one scale for each block of the last two axes.

    Attributes:
      values: Floats, FP8 codes, or uint8 pairs of e2m1 codes (even column in the low nibble).
      scales: float32, or uint8 exponents with a bias of 127.
      block: The extent of a block. `None` spans the axis.
    """

    values: jax.Array
    scales: jax.Array | None = None
    block: tuple[int | None, int | None] = dataclasses.field(
        default=(None, None), metadata={"static": True}
    )


class Schedule(NamedTuple):
    """Which row tiles are whose, in int32."""

    tile_experts: jax.Array  # [M / tile_rows]. An idle tile names the last expert.
    first_tiles: jax.Array  # [E + 1]. The last entry is the number of occupied tiles.


class Term(NamedTuple):
    """A left operand and its weights, all of one shape and format.

    If `x` is codes, both are FP8 with float32 scales for each 128 along K or for all of it. If only
    the weights are codes, they are `[E, N, K]`, with blocks of 32, 128 or all of K.
    """

    x: Matrix
    weights: list[Matrix]


class Operands(NamedTuple):
    """The arrays of a product over rows. Product j is the sum of each term's `x @ weights[j]`.

    Attributes:
      tokens: If given, `x.values` is `[T, K]`, and row m reads `x.values[tokens[m]]`, or zeros for
        the token T. `x.scales` is always by row.
      per_row: float32 `[M]`, or floats `[M, N]`.
      per_expert: float32 `[E, N]`.
    """

    schedule: Schedule
    tokens: jax.Array | None
    terms: list[Term]
    per_row: Arrays
    per_expert: Arrays


@dataclasses.dataclass(frozen=True)
class Store:
    """An output `[M, N]`."""

    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class SumRows:
    """A float32 output `[M]`. The epilogue must give zeros where its products are zero."""


@dataclasses.dataclass(frozen=True)
class Requantize:
    """An output that is a `Matrix` of e4m3 codes `[M, N]` with float32 scales.

    Attributes:
      block: The columns under one scale: 128, or `None` for all.
      power_of_two: Whether scales are rounded up to powers of two.
    """

    block: int | None
    power_of_two: bool


Output = Store | SumRows | Requantize


@dataclasses.dataclass(frozen=True)
class Gemm:
    """The static part of a product over rows.

    Attributes:
      tile_rows: The height of a row tile.
      width: N.
      transposed: Whether weights are `[E, K, N]`, and not `[E, N, K]`.
      epilogue: From float32 tiles of the products, of `per_row` and of `per_expert`, all of one
        shape, to a tile for each output.
      outputs: What becomes of each of those tiles.
    """

    tile_rows: int
    width: int
    transposed: bool
    epilogue: Callable[[Arrays, Arrays, Arrays], Arrays]
    outputs: tuple[Output, ...]


class Factors(NamedTuple):
    """The arrays of a weight gradient: each expert's `left.T @ right` over its rows.

    Both are `[M, *]` with zeros in the padding of occupied tiles, and tiles are a multiple of 128
    rows high. Both or neither are FP8, with float32 scales `[M / 128, *]` for each column. Under
    the block `(None, 1)` those are equal within an expert.

    Attributes:
      tokens: For each of the two, as in `Operands`. Only floats may be read by token.
    """

    schedule: Schedule
    left: Matrix
    right: Matrix
    tokens: tuple[jax.Array | None, jax.Array | None]


def gathered(values: jax.Array, tokens: jax.Array | None) -> jax.Array:
    """An operand's rows, for a kernel that leaves the gather to XLA."""
    return values if tokens is None else values.at[tokens].get(mode="fill", fill_value=0)


@dataclasses.dataclass(frozen=True)
class Target:
    """What a kernel is built for.

    Attributes:
      device_kind: As `jax.Device.device_kind` names it.
      num_cores: A GPU's streaming multiprocessors, if known.
      tile_columns: A tile's width in place of the kernel's own choice, for tuning.
      interpret: The interpreter's parameters, or `None` to be compiled.
    """

    device_kind: str
    num_cores: int | None = None
    tile_columns: int | None = None
    interpret: Any = None
