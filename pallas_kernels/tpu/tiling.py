"""Cutting the arrays of a GEMM into the windows that each grid step has in VMEM.

The grid is `(column tiles, row tiles)`. Every index map takes `(n, m, experts)`: the column tile,
the row tile, and the prefetched `TileSchedule.tile_experts`. A window always spans all of K.

HBM pads an array `[M, 1]` to 128 times its size. So scales and other vectors along M are stored
with M as their last axis, and the kernel transposes them in VMEM.
"""

import dataclasses
import math
from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from jmoe.pallas_kernels.base import (
    BLOCK,
    Gemm,
    Leaf,
    Matrix,
    Operands,
    Output,
    OutputArrays,
    Result,
    Store,
    SumRows,
    Term,
    gather_rows,
)
from jmoe.pallas_kernels.codes import scale_as_float, split_pairs
from jmoe.pallas_kernels.tpu import gather
from jmoe.pallas_kernels.tpu.chips import LANES


@dataclasses.dataclass(frozen=True)
class Windowed:
    """An input array or the type of an output, with the spec that gives each step its window."""

    array: Array | ShapeDtypeStruct
    spec: pl.BlockSpec

    @property
    def window_bytes(self) -> int:
        """The bytes of one window in VMEM with its lanes padded, or 0 if it lies elsewhere."""
        if self.spec.block_shape is None or self.spec.memory_space is not None:
            return 0
        *others, lanes = (size if isinstance(size, int) else 1 for size in self.spec.block_shape)
        return math.prod(others) * (lanes + -lanes % LANES) * self.array.dtype.itemsize


class TermInputs(NamedTuple, Generic[Leaf]):
    """The inputs of one `Term`. The shapes are those of a window.

    Attributes:
      lhs: The rows `[tile_m, K]`, or `Slabs` if the kernel gathers them. `None` in the second GEMM
        of a fused MLP, whose lhs never leaves VMEM.
      lhs_scales: The scales of a quantized lhs, transposed: `[blocks along K, tile_m]`.
      weights: One expert's weights `[tile_n, K]` or `[K, tile_n]`. Scales that span K are
        `[1, tile_n]`, and other scales have the axes of their weights.
    """

    lhs: Leaf | gather.Slabs[Leaf] | None
    lhs_scales: Leaf | None
    weights: list[Matrix[Leaf]]


class Inputs(NamedTuple, Generic[Leaf]):
    """The inputs of one GEMM: `Windowed` outside the kernel, and `Ref`s inside.

    Attributes:
      terms: The operands.
      per_row: Windows `[1, tile_m]` of the epilogue's vectors, or `[tile_m, tile_n]` of matrices.
      per_expert: Windows `[1, tile_n]`.
    """

    terms: list[TermInputs[Leaf]]
    per_row: list[Leaf]
    per_expert: list[Leaf]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A GEMM with the columns of its tiles, `tile_n`, chosen."""

    gemm: Gemm
    operands: Operands[Array]
    tile_n: int

    @property
    def n_tiles(self) -> int:
        return math.ceil(self.gemm.n / self.tile_n)

    @property
    def m_tiles(self) -> int:
        """The row tiles, including the idle ones."""
        return len(self.operands.schedule.tile_experts)

    @property
    def m(self) -> int:
        return self.m_tiles * self.gemm.tile_m

    def inputs(self, *, with_lhs: bool = True) -> Inputs[Windowed]:
        """Lays out the operands for the kernel, and leaves out the lhs unless `with_lhs`."""
        terms = [self._term(term, with_lhs) for term in self.operands.terms]
        per_row = [
            self._along_m(x[:, None]) if x.ndim == 1 else Windowed(x, self._tile_spec())
            for x in self.operands.per_row
        ]
        return Inputs(terms, per_row, [self._along_n(x) for x in self.operands.per_expert])

    def output(self, output: Output) -> OutputArrays[Windowed]:
        """Returns the types of what the kernel writes for one output.

        The matrix is `[M, N]`. The vectors are `[n_tiles, m_tiles, count, tile_m]`: each tile
        writes one vector of row sums, or one vector of scales for each of its blocks.
        """
        tile_m = self.gemm.tile_m
        dtype = output.dtype if isinstance(output, Store) else jnp.float8_e4m3fn
        matrix = Windowed(ShapeDtypeStruct((self.m, self.gemm.n), dtype), self._tile_spec())
        if isinstance(output, Store):
            return {"matrix": matrix}
        count = 1 if isinstance(output, SumRows) else -(-self.tile_n // BLOCK)
        vectors = Windowed(
            ShapeDtypeStruct((self.n_tiles, self.m_tiles, count, tile_m), jnp.float32),
            pl.BlockSpec((None, None, count, tile_m), lambda n, m, _: (n, m, 0, 0)),
        )
        if isinstance(output, SumRows):
            return {"vectors": vectors}
        return {"matrix": matrix, "vectors": vectors}

    def result(self, output: Output, arrays: OutputArrays[Array]) -> Result:
        """Turns what the kernel wrote for one output into the result that `base.py` promises."""
        if isinstance(output, Store):
            return arrays["matrix"]
        by_row = arrays["vectors"].transpose(1, 3, 0, 2).reshape(self.m, -1)
        if isinstance(output, SumRows):
            return by_row.sum(axis=1)
        return Matrix(arrays["matrix"], by_row[:, : -(-self.gemm.n // BLOCK)], (1, BLOCK))

    def _tile_spec(self) -> pl.BlockSpec:
        """Returns the spec of an array `[M, N]`."""
        return pl.BlockSpec((self.gemm.tile_m, self.tile_n), lambda n, m, _: (m, n))

    def _along_m(self, x: Array) -> Windowed:
        """Lays out `x [M, count]` so that a step sees its own rows as `[count, tile_m]`."""
        by_tile = x.reshape(self.m_tiles, self.gemm.tile_m, -1).mT
        spec = pl.BlockSpec((None, *by_tile.shape[1:]), lambda n, m, _: (m, 0, 0))
        return Windowed(by_tile, spec)

    def _along_n(self, x: Array) -> Windowed:
        """Lays out `x [E, N]` so that a step sees its expert's columns as `[1, tile_n]`."""
        spec = pl.BlockSpec((None, 1, self.tile_n), lambda n, m, experts: (experts[m], 0, n))
        return Windowed(x[:, None], spec)

    def _term(self, term: Term[Array], with_lhs: bool) -> TermInputs[Windowed]:
        lhs, scales = None, None
        if with_lhs:
            lhs = self._lhs(term)
            scales = None if term.lhs.scales is None else self._along_m(term.lhs.scales)
        return TermInputs(lhs, scales, [self._weight(w) for w in term.weights])

    def _lhs(self, term: Term[Array]) -> Windowed | gather.Slabs[Windowed]:
        """Lays out the rows for a gather in the kernel or, if that is cheaper, gathers them now."""
        values, tokens, tile_m = term.lhs.values, self.operands.tokens, self.gemm.tile_m
        if term.weights[0].values.dtype == jnp.uint8:
            # All even columns come first. The padding makes the odd ones start on a whole register.
            values = split_pairs(values, values.shape[1] + -values.shape[1] % (2 * LANES))
        if tokens is not None and gather.moves_fewer_bytes(values, len(tokens), self.n_tiles):
            slabs = gather.as_slabs(values, tokens, tile_m)
            return gather.Slabs(*map(Windowed, slabs, gather.specs(slabs)))
        values = gather_rows(values, tokens)
        return Windowed(values, pl.BlockSpec((tile_m, values.shape[1]), lambda n, m, _: (m, 0)))

    def _weight(self, weight: Matrix[Array]) -> Matrix[Windowed]:
        transposed, n = self.gemm.transposed, self.gemm.n
        values = self._like_weights(weight.values)
        if weight.scales is None:
            return Matrix(values)
        block_k, block_n = weight.block if transposed else weight.block[::-1]
        if block_k is None:
            flat = scale_as_float(weight.scales).reshape(len(weight.scales), -1)
            scales = self._along_n(flat.repeat(block_n or n, axis=1)[:, :n])
        elif block_n == 1:
            scales = self._like_weights(weight.scales)
        else:
            scales = self._square_block_scales(weight.scales.mT if transposed else weight.scales)
        return Matrix(values, scales, weight.block)

    def _like_weights(self, x: Array) -> Windowed:
        """Gives a step its expert's `tile_n` of `x [E, N, *]`, or of `[E, *, N]` if transposed."""
        size = self.tile_n
        if self.gemm.transposed:
            spec = pl.BlockSpec((None, x.shape[1], size), lambda n, m, experts: (experts[m], 0, n))
        else:
            spec = pl.BlockSpec((None, size, x.shape[2]), lambda n, m, experts: (experts[m], n, 0))
        return Windowed(x, spec)

    def _square_block_scales(self, scales: Array) -> Windowed:
        """Lays out the scales `[E, N / 128, K / 128]` of square blocks, with an axis for the tiles.

        The last two sizes of a window must be multiples of 8 and 128, or span their axes. A column
        tile has too few scales for the former.
        """
        blocks = jnp.arange(self.n_tiles * -(-self.tile_n // BLOCK))
        by_tile = scales[:, jnp.minimum(blocks, scales.shape[1] - 1).reshape(self.n_tiles, -1)]
        by_tile = by_tile.mT if self.gemm.transposed else by_tile
        shape = None, None, *by_tile.shape[2:]
        return Windowed(by_tile, pl.BlockSpec(shape, lambda n, m, experts: (experts[m], n, 0, 0)))
