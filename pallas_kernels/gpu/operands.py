"""Putting the operands of a GEMM into the form that a GPU kernel reads. XLA runs all of this.

The kernel has these modes, by what the tensor cores multiply:

- `"floats"`: 16-bit floats, as they are stored.
- `"fp8"`: FP8 codes. INT4 weights are first widened to FP8 in shared memory.
- `"dequantize"`: 16-bit floats, to which the weights are first dequantized in shared memory.
- `"scaled"`: codes with their scales. Only Blackwell has it, and puts it in place of `"fp8"`.

Scales that span all of K are applied once, in the epilogue. Others are applied at each step, and
are read as they are stored, because a pass to rearrange them would read those of unused experts.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jmoe.pallas_kernels.base import (
    BLOCK,
    Arrays,
    Gemm,
    Matrix,
    Operands,
    Term,
    TileSchedule,
    gather_rows,
)
from jmoe.pallas_kernels.codes import read_scale, split_pairs
from jmoe.pallas_kernels.gpu.tiles import GRANULE, pad, pad_for_tma

Mode = Literal["floats", "fp8", "dequantize", "scaled"]


def mode_of(operands: Operands[Array]) -> Mode:
    """Returns the kernel's mode for these operands, as they were before `prepare`."""
    lhs, (weight, *_) = operands.terms[0]
    return "fp8" if lhs.scales is not None else "floats" if weight.scales is None else "dequantize"


def prepare(
    gemm: Gemm,
    operands: Operands[Array],
    arrange: Callable[[Term[Array]], Matrix[Array]] | None = None,
) -> tuple[Gemm, Operands[Array]]:
    """Moves the scales that span K to the epilogue, and pads what the kernel cannot read as it is.

    The kernel loads vectors along N without checking their bounds, so those are padded to whole
    chunks of the epilogue. Weights are padded only if their rows are no multiple of 16 bytes.
    `arrange` returns a term's lhs, for a kernel that wants its columns in an order of its own.
    """
    mode = mode_of(operands)
    if _scales_span_k(gemm, operands):
        gemm, operands = _move_scales_to_epilogue(gemm, operands)
    arrange = arrange or functools.partial(_lhs, mode=mode)
    terms = [Term(arrange(term), [_weight(w) for w in term.weights]) for term in operands.terms]
    per_row = [x.astype(jnp.float32) if x.dtype == bool else x for x in operands.per_row]
    per_row = [x if x.ndim == 1 else pad(x, GRANULE) for x in per_row]
    per_expert = [x if x.shape[1] == 1 else pad(x, GRANULE) for x in operands.per_expert]
    experts, first_tiles = operands.schedule
    schedule = TileSchedule(experts.reshape(len(experts), -1), first_tiles)
    return gemm, Operands(schedule, operands.tokens, terms, per_row, per_expert)


def gathered(gemm: Gemm, inputs: Operands[Array]) -> Operands[Array]:
    """Lets XLA gather each row's token. Dense tiles all read the tokens as they lie."""
    tokens = inputs.tokens if gemm.dense_tokens is None else None
    terms = [
        Term(dataclasses.replace(lhs, values=gather_rows(lhs.values, tokens)), weights)
        for lhs, weights in inputs.terms
    ]
    return inputs._replace(terms=terms, tokens=None)


def _scales_span_k(gemm: Gemm, operands: Operands[Array]) -> bool:
    """Returns whether there are scales, and each is constant over the whole sum.

    That is never so with several terms, since each term has scales of its own.
    """
    (lhs, (weight, *_)), *other_terms = operands.terms
    spans_k = lhs.block[1] is None and weight.block[not gemm.transposed] is None
    return weight.scales is not None and spans_k and not other_terms


def _move_scales_to_epilogue(gemm: Gemm, operands: Operands[Array]) -> tuple[Gemm, Operands[Array]]:
    """Makes the scales the first inputs of the epilogue, which multiplies them in."""
    ((lhs, weights),) = operands.terms

    def vector(matrix: Matrix[Array], transposed: bool = gemm.transposed) -> Array:
        assert matrix.scales is not None
        scales = matrix.scales[:, 0] if transposed else matrix.scales[..., 0]
        if matrix.block[transposed] == BLOCK:
            scales = scales.repeat(BLOCK, axis=1)[:, : gemm.n]
        return scales if scales.dtype == jnp.float32 else read_scale(scales)

    row_scales = [] if lhs.scales is None else [vector(lhs, transposed=False)]

    def epilogue(accumulators: Arrays, per_row: Arrays, per_expert: Arrays) -> Arrays:
        scaled = [x * read_scale(s) for x, s in zip(accumulators, per_expert, strict=False)]
        scaled = [x * per_row[0] for x in scaled] if row_scales else scaled
        return gemm.epilogue(scaled, per_row[len(row_scales) :], per_expert[len(weights) :])

    unscaled = [dataclasses.replace(w, scales=None) for w in weights]
    return dataclasses.replace(gemm, epilogue=epilogue), operands._replace(
        terms=[Term(Matrix(lhs.values), unscaled)],
        per_row=row_scales + operands.per_row,
        per_expert=[*map(vector, weights), *operands.per_expert],
    )


def _lhs(term: Term[Array], mode: Mode) -> Matrix[Array]:
    values = term.lhs.values
    if term.weights[0].values.dtype == jnp.uint8:
        values = split_pairs(values, BLOCK)
    # A step of the mode "dequantize" is two slabs wide, so its lhs cannot be ragged.
    values = pad(values, 8, GRANULE) if mode == "dequantize" else pad_for_tma(values)
    return dataclasses.replace(term.lhs, values=values)


def _weight(weight: Matrix[Array]) -> Matrix[Array]:
    scales = weight.scales
    if scales is not None and weight.block[0] == 1:
        scales = pad(scales, GRANULE, 1)
    return dataclasses.replace(weight, values=pad_for_tma(weight.values), scales=scales)
