"""Putting the operands of a GEMM into the form that the Hopper kernel reads. XLA runs all of this.

The kernel has three modes, by what is quantized:

- `"floats"`: nothing. Both operands are 16-bit floats.
- `"fp8"`: both operands. The tensor cores multiply the codes.
- `"dequantize"`: only the weights, which the kernel dequantizes in shared memory.

Scales that span all of K are applied once, in the epilogue. Others are applied at each step.
"""

import dataclasses
from typing import Generic, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

from jmoe.pallas_kernels.base import (
    BLOCK,
    Arrays,
    Gemm,
    Leaf,
    Matrix,
    Operands,
    Term,
    TileSchedule,
    gather_rows,
)
from jmoe.pallas_kernels.codes import scale_as_float, split_pairs
from jmoe.pallas_kernels.hopper.tiles import GRANULE, MAX_TILE_N, WGMMA_M

Mode = Literal["floats", "fp8", "dequantize"]


class Inputs(NamedTuple, Generic[Leaf]):
    """The inputs of the GEMM kernel, whose matrices are padded to multiples of 64 along K and N.

    The kernel loads vectors without checking their bounds. So a vector along M has at least 64
    entries for each row tile, which is the rows of a wgmma, and a vector along N is padded to a
    multiple of the widest tile.

    Attributes:
      schedule: The expert of each row tile.
      lhs: For each term, its gathered rows `[M, K]`.
      weights: For each term, its weights. They keep their scales only in the mode `"dequantize"`.
      row_scales: The scales of the lhs, `[steps + 1, M]`, if FP8 is scaled at each step.
      column_scales: In the same case, for each accumulator the scales of its weights. They are
        `[E, steps + 1, N / 128]`, or `[E, steps + 1, N]` with a scale for each column.
      per_row: The epilogue's vectors along M, and its matrices `[M, N]`.
      per_expert: The epilogue's vectors along N, one for each expert.
    """

    schedule: TileSchedule[Leaf]
    lhs: list[Leaf]
    weights: list[list[Matrix[Leaf]]]
    row_scales: Leaf | None
    column_scales: list[Leaf]
    per_row: list[Leaf]
    per_expert: list[Leaf]


def mode_of(operands: Operands) -> Mode:
    """Returns the kernel's mode for these operands."""
    lhs, (weight, *_) = operands.terms[0]
    return "fp8" if lhs.scales is not None else "floats" if weight.scales is None else "dequantize"


def scales_by_column(operands: Operands, transposed: bool) -> bool:
    """Returns whether each FP8 step needs a scale for every column, and not one for every 128."""
    block_n = operands.terms[0].weights[0].block[transposed]
    return mode_of(operands) == "fp8" and block_n == 1 and not _scales_span_k(operands, transposed)


def pad(x: Array, *multiples: int) -> Array:
    """Pads each of the last `len(multiples)` axes with zeros, up to its multiple."""
    widths = [(0, -size % n) for size, n in zip(x.shape[-len(multiples) :], multiples, strict=True)]
    return jnp.pad(x, [(0, 0)] * (x.ndim - len(multiples)) + widths)


def transpose_codes(matrix: Matrix[Array]) -> Matrix[Array]:
    """Transposes FP8 codes in global memory, since wgmma can transpose only 16-bit operands.

    The codes' layout is pinned first. Otherwise XLA moves the transpose up to the float32 values
    that the codes were rounded from, which are four times as large.
    """
    row_major = Layout(tuple(range(matrix.values.ndim)))
    scales = None if matrix.scales is None else matrix.scales.mT
    values = with_layout_constraint(matrix.values, row_major).mT
    return Matrix(values, scales, (matrix.block[1], matrix.block[0]))


def prepare(gemm: Gemm, operands: Operands) -> tuple[Gemm, Inputs[Array]]:
    """Gathers the rows, which Hopper's TMA cannot do, pads the arrays, and arranges the scales.

    Returns:
      The GEMM that the kernel is to run, and its inputs. This GEMM's FP8 weights are never
      transposed, and its epilogue first applies the scales that span K.
    """
    mode, terms = mode_of(operands), operands.terms
    scales_span_k = _scales_span_k(operands, gemm.transposed)
    if mode == "fp8" and gemm.transposed:
        terms = [Term(lhs, [transpose_codes(w) for w in weights]) for lhs, weights in terms]
        gemm = dataclasses.replace(gemm, transposed=False)
    operands = operands._replace(terms=terms)
    if scales_span_k:
        gemm, operands = _move_scales_to_epilogue(gemm, operands)

    row_scales = None
    column_scales: Arrays = []
    if mode == "fp8" and not scales_span_k:
        row_scales, column_scales = _scales_by_step(terms, gemm.n)
        row_scales = _pad_tiles(row_scales, gemm.tile_m)
    return gemm, Inputs(
        operands.schedule,
        [_lhs(term, operands.tokens) for term in terms],
        [[_weight(w, mode == "dequantize") for w in term.weights] for term in operands.terms],
        row_scales,
        column_scales,
        [_pad_tiles(x, gemm.tile_m) if x.ndim == 1 else pad(x, GRANULE) for x in operands.per_row],
        [pad(x, MAX_TILE_N) for x in operands.per_expert],
    )


def _scales_span_k(operands: Operands, transposed: bool) -> bool:
    """Returns whether there are scales, and each is constant over the whole sum.

    That is never so with several terms, since each term has scales of its own.
    """
    (lhs, (weight, *_)), *other_terms = operands.terms
    spans_k = lhs.block[1] is None and weight.block[not transposed] is None
    return weight.scales is not None and spans_k and not other_terms


def _move_scales_to_epilogue(gemm: Gemm, operands: Operands) -> tuple[Gemm, Operands]:
    """Makes the scales the first inputs of the epilogue, which multiplies them in."""
    ((lhs, weights),) = operands.terms
    row_scales = [] if lhs.scales is None else [lhs.scales[:, 0]]
    column_scales = [
        scale_as_float(_scales(w)).repeat(w.block[0] or gemm.n, axis=1)[:, : gemm.n][..., 0]
        for w in weights
    ]

    def epilogue(accumulators: Arrays, per_row: Arrays, per_expert: Arrays) -> Arrays:
        scaled = [x * scale for x, scale in zip(accumulators, per_expert, strict=False)]
        scaled = [x * per_row[0] for x in scaled] if row_scales else scaled
        return gemm.epilogue(scaled, per_row[len(row_scales) :], per_expert[len(column_scales) :])

    return dataclasses.replace(gemm, epilogue=epilogue), operands._replace(
        terms=[Term(lhs, [Matrix(w.values) for w in weights])],
        per_row=row_scales + operands.per_row,
        per_expert=column_scales + operands.per_expert,
    )


def _scales_by_step(terms: list[Term[Array]], n: int) -> tuple[Array, Arrays]:
    """Returns the `row_scales` and the `column_scales` of `Inputs`."""
    steps_per_term = -(-terms[0].lhs.values.shape[1] // BLOCK)

    def join(of_terms: Arrays) -> Array:
        """Lines up the terms' steps, and adds the one that the mainloop loads and never uses."""
        by_step = [jnp.broadcast_to(s, (*s.shape[:-1], steps_per_term)) for s in of_terms]
        return jnp.concatenate([*by_step, by_step[0][..., :1]], axis=-1).mT

    def pad_along_n(weight: Matrix[Array]) -> Array:
        scales = _scales(weight)
        if weight.block[0] == 1:
            return jnp.pad(scales, ((0, 0), (0, -n % MAX_TILE_N), (0, 0)))
        blocks = jnp.arange((n + -n % MAX_TILE_N) // BLOCK)
        return scales[:, jnp.minimum(blocks, scales.shape[1] - 1)]

    by_accumulator = zip(*(term.weights for term in terms), strict=True)
    column_scales = [join([pad_along_n(w) for w in weights]) for weights in by_accumulator]
    return join([_scales(term.lhs) for term in terms]), column_scales


def _scales(matrix: Matrix[Array]) -> Array:
    assert matrix.scales is not None, "the matrix must be quantized"
    return matrix.scales


def _pad_tiles(x: Array, tile_m: int) -> Array:
    """Pads each row tile of `x [..., M]` to the 64 rows of a wgmma."""
    return pad(x.reshape(*x.shape[:-1], -1, tile_m), WGMMA_M).reshape(*x.shape[:-1], -1)


def _lhs(term: Term[Array], tokens: Array | None) -> Array:
    values = pad(term.lhs.values, GRANULE)
    if term.weights[0].values.dtype == jnp.uint8:
        values = split_pairs(values, BLOCK)
    return gather_rows(values, tokens)


def _weight(weight: Matrix[Array], keep_scales: bool) -> Matrix[Array]:
    codes_per_element = 2 if weight.values.dtype == jnp.uint8 else 1
    values = pad(weight.values, GRANULE, GRANULE // codes_per_element)
    if not keep_scales or weight.scales is None:
        return Matrix(values)
    scales = pad(weight.scales, GRANULE, 1) if weight.block[0] == 1 else weight.scales
    return Matrix(values, scales, weight.block)
