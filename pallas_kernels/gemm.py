"""The grouped GEMM that every architecture implements, and the preparation that they share.

Rows come sorted by expert, with each expert starting on a row tile, so no tile holds two experts
and no store is ragged. Several weights may share one left operand, as gate and up do. Their float32
products pass through an elementwise epilogue before anything is stored.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jmoe.pallas_kernels.interpret import Interpreter, run_interpreted

BLOCK = 128  # The edge of a scale block. K and N are padded to multiples of it.


class Matrix(NamedTuple):
    """Floats, or FP8 codes with float32 scales.

    The left operand is `[M, K]` with scales `[M, K / 128]`. A weight is `[E, N, K]` with scales
    `[E, N / 128, K / 128]`.
    """

    values: jax.Array
    scales: jax.Array | None = None


class Operands(NamedTuple):
    """The arrays of one call."""

    tile_experts: jax.Array  # int32 [M / tile_rows]
    num_tiles: (
        jax.Array
    )  # int32 [1]. Tiles from here on are skipped, and their rows left unwritten.
    x: Matrix
    weights: list[Matrix]
    per_row: list[jax.Array]  # float32 [M]
    per_expert: list[jax.Array]  # float32 [E, N]


@dataclasses.dataclass(frozen=True)
class Gemm:
    """The static part of one call.

    Attributes:
      tile_rows: The height of a row tile.
      epilogue: From tiles of the products, of `per_row` and of `per_expert`, all of one shape, to a
        tile of each output.
      outputs: The type `[M, N]` of each output.
    """

    tile_rows: int
    epilogue: Callable[[list[jax.Array], list[jax.Array], list[jax.Array]], list[jax.Array]]
    outputs: tuple[jax.ShapeDtypeStruct, ...]


# Takes the interpreter's parameters as its last argument, or None to be compiled.
Kernel = Callable[[Gemm, Operands, Any], Sequence[jax.Array]]


def grouped_gemm(
    kernel: Kernel,
    x: Matrix,
    weights: Sequence[Matrix],
    group_sizes: jax.Array,
    *,
    tile_rows: int,
    epilogue: Callable[[list[jax.Array], Any, Any], Any],
    per_row: Any = None,
    per_expert: Any = None,
    interpreter: Interpreter | None = None,
) -> Any:
    """Returns the epilogue of `x[row] @ w[expert].T` for all weights: a pytree of `[M, N]`.

    Args:
      kernel: An architecture's implementation.
      x: The rows. Each expert's start on a multiple of `tile_rows`, as does their end.
      weights: Of one shape. All have scales if `x` has, and none otherwise.
      group_sizes: `[E]`, each expert's rows without its padding.
      tile_rows: The height of a row tile.
      epilogue: An elementwise function of the list of products, `per_row` and `per_expert`.
      per_row: A pytree of `[M]`.
      per_expert: A pytree of `[E, N]`.
      interpreter: If given, runs the kernel on the CPU.
    """
    num_rows, width = len(x.values), weights[0].values.shape[1]
    row_leaves, row_tree = jax.tree.flatten(per_row)
    expert_leaves, expert_tree = jax.tree.flatten(per_expert)

    def on_trees(products: list[jax.Array], rows: list[jax.Array], experts: list[jax.Array]) -> Any:
        trees = jax.tree.unflatten(row_tree, rows), jax.tree.unflatten(expert_tree, experts)
        return epilogue(products, *trees)

    whole = jax.ShapeDtypeStruct((num_rows, width + -width % BLOCK), jnp.float32)
    counts = len(weights), len(row_leaves), len(expert_leaves)
    types, tree = jax.tree.flatten(jax.eval_shape(on_trees, *([whole] * n for n in counts)))
    outputs = tuple(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types)
    gemm = Gemm(tile_rows, lambda *tiles: jax.tree.leaves(on_trees(*tiles)), outputs)

    ends = jnp.cumsum(-(-group_sizes // tile_rows), dtype=jnp.int32)
    tiles = jnp.arange(num_rows // tile_rows)
    operands = Operands(
        # Leaving out the last end keeps idle tiles on a real expert.
        tile_experts=jnp.sum(tiles[:, None] >= ends[:-1], axis=1, dtype=jnp.int32),
        num_tiles=ends[-1:],
        x=Matrix(_pad(x.values, 1), x.scales),
        weights=[Matrix(_pad(w.values, 2), w.scales) for w in weights],
        per_row=[values.astype(jnp.float32) for values in row_leaves],
        per_expert=[_pad(values.astype(jnp.float32), 1) for values in expert_leaves],
    )
    if interpreter is None:
        results = kernel(gemm, operands, None)
    else:
        results = run_interpreted(interpreter, functools.partial(kernel, gemm), operands, outputs)
    return jax.tree.unflatten(tree, [result[:, :width] for result in results])


def _pad(x: jax.Array, num_axes: int) -> jax.Array:
    """Fills the last axes with zeros up to whole blocks."""
    widths = [(0, -size % BLOCK) for size in x.shape[-num_axes:]]
    return jnp.pad(x, [(0, 0)] * (x.ndim - num_axes) + widths)
