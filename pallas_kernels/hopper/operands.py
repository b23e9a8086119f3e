"""Putting the arrays of a product into the form that the Hopper kernel reads. XLA runs this."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from jmoe.pallas_kernels.base import (
    BLOCK,
    Arrays,
    Gemm,
    Matrix,
    Operands,
    Schedule,
    Term,
    gathered,
)
from jmoe.pallas_kernels.codes import scale_as_float, split_pairs
from jmoe.pallas_kernels.hopper.tiles import GRANULE, WGMMA_ROWS

Mode = Literal["floats", "fp8", "widen"]
WIDEST = 256


class Arranged(NamedTuple):
    """The kernel's inputs.

    A vector along the rows has at least 64 entries for each tile, as many as a wgmma has rows. One
    along the columns is padded to the widest tile.

    Attributes:
      xs, weights: For each term, its rows and its weights. Only weights to widen keep their scales.
      row_scales: `[steps, rows]`, if FP8 products are scaled at each step.
      column_scales: Then for each weight `[E, steps, N / 128]` or `[E, steps, N]`.
    """

    schedule: Schedule
    xs: Arrays
    weights: list[list[Matrix]]
    row_scales: Any
    column_scales: list[Any]
    per_row: list[Any]
    per_expert: list[Any]


def mode_of(operands: Operands) -> Mode:
    x, (weight, *_) = operands.terms[0]
    return "fp8" if x.scales is not None else "floats" if weight.scales is None else "widen"


def scales_by_column(operands: Operands, transposed: bool) -> bool:
    """Whether an FP8 step needs a scale for each column, and not one for each 128."""
    block = operands.terms[0].weights[0].block[transposed]
    return mode_of(operands) == "fp8" and block == 1 and not _scales_last(operands, transposed)


def pad(x: jax.Array, *multiples: int) -> jax.Array:
    """Fills the last axes with zeros up to multiples."""
    widths = [(0, -size % n) for size, n in zip(x.shape[-len(multiples) :], multiples, strict=True)]
    return jnp.pad(x, [(0, 0)] * (x.ndim - len(multiples)) + widths)


def turned(matrix: Matrix) -> Matrix:
    """The transpose of FP8 codes, since wgmma transposes only 16-bit operands.

    Their layout is pinned, or XLA transposes the float32 values that they are rounded from.
    """
    row_major = Layout(tuple(range(matrix.values.ndim)))
    scales = None if matrix.scales is None else matrix.scales.mT
    values = with_layout_constraint(matrix.values, row_major).mT
    return Matrix(values, scales, (matrix.block[1], matrix.block[0]))


def arrange(gemm: Gemm, operands: Operands) -> tuple[Gemm, Arranged]:
    """Gathers the rows, which TMA cannot, and moves each scale to where it is cheapest."""
    mode, terms = mode_of(operands), operands.terms
    scales_last = _scales_last(operands, gemm.transposed)
    if mode == "fp8" and gemm.transposed:
        terms = [Term(x, [turned(w) for w in weights]) for x, weights in terms]
        gemm = dataclasses.replace(gemm, transposed=False)
    operands = operands._replace(terms=terms)
    if scales_last:
        gemm, operands = _scale_in_epilogue(gemm, operands)

    row_scales = None
    column_scales: Arrays = []
    if mode == "fp8" and not scales_last:
        row_scales, column_scales = _step_scales(terms, gemm.width)
        row_scales = _by_tile(row_scales, gemm.tile_rows)
    return gemm, Arranged(
        operands.schedule,
        [_rows(term, operands.tokens) for term in terms],
        [[_weight(w, mode == "widen") for w in term.weights] for term in operands.terms],
        row_scales,
        column_scales,
        [_by_tile(x, gemm.tile_rows) if x.ndim == 1 else pad(x, GRANULE) for x in operands.per_row],
        [pad(x, WIDEST) for x in operands.per_expert],
    )


def _scales_last(operands: Operands, transposed: bool) -> bool:
    """Whether there are scales and all span K, so that the epilogue can apply them."""
    (x, (weight, *_)), *others = operands.terms
    spans = x.block[1] is None and weight.block[not transposed] is None
    return weight.scales is not None and spans and not others


def _scale_in_epilogue(gemm: Gemm, operands: Operands) -> tuple[Gemm, Operands]:
    ((x, weights),) = operands.terms
    rows = [] if x.scales is None else [x.scales[:, 0]]
    columns = [_for_each_column(w, gemm.width)[..., 0] for w in weights]

    def epilogue(products: Arrays, per_row: Arrays, per_expert: Arrays) -> Arrays:
        products = [p * scale for p, scale in zip(products, per_expert, strict=False)]
        products = [p * per_row[0] for p in products] if rows else products
        return gemm.epilogue(products, per_row[len(rows) :], per_expert[len(columns) :])

    return dataclasses.replace(gemm, epilogue=epilogue), operands._replace(
        terms=[Term(x, [Matrix(w.values) for w in weights])],
        per_row=rows + operands.per_row,
        per_expert=columns + operands.per_expert,
    )


def _for_each_column(weight: Any, width: int) -> jax.Array:
    return scale_as_float(weight.scales).repeat(weight.block[0] or width, axis=1)[:, :width]


def _step_scales(terms: list[Any], width: int) -> tuple[jax.Array, Arrays]:
    steps = -(-terms[0].x.values.shape[1] // BLOCK)

    def over_steps(parts: Arrays) -> jax.Array:
        """Adds a step at the end, which is loaded and never used."""
        whole = [jnp.broadcast_to(s, (*s.shape[:-1], steps)) for s in parts]
        return jnp.concatenate([*whole, whole[0][..., :1]], axis=-1).mT

    def of_weight(weight: Any) -> jax.Array:
        if weight.block[0] == 1:
            return jnp.pad(weight.scales, ((0, 0), (0, -width % WIDEST), (0, 0)))
        blocks = jnp.arange((width + -width % WIDEST) // BLOCK)
        return weight.scales[:, jnp.minimum(blocks, weight.scales.shape[1] - 1)]

    by_weight = zip(*(term.weights for term in terms), strict=True)
    columns = [over_steps([of_weight(w) for w in weights]) for weights in by_weight]
    return over_steps([term.x.scales for term in terms]), columns


def _by_tile(x: jax.Array, tile_rows: int) -> jax.Array:
    return pad(x.reshape(*x.shape[:-1], -1, tile_rows), WGMMA_ROWS).reshape(*x.shape[:-1], -1)


def _rows(term: Term, tokens: jax.Array | None) -> jax.Array:
    values = pad(term.x.values, GRANULE)
    if term.weights[0].values.dtype == jnp.uint8:
        values = split_pairs(values, BLOCK)
    return gathered(values, tokens)


def _weight(weight: Matrix, keep_scales: bool) -> Matrix:
    per_byte = 2 if weight.values.dtype == jnp.uint8 else 1
    values = pad(weight.values, GRANULE, GRANULE // per_byte)
    if not keep_scales or weight.scales is None:
        return Matrix(values)
    scales = pad(weight.scales, GRANULE, 1) if weight.block[0] == 1 else weight.scales
    return Matrix(values, scales, weight.block)
