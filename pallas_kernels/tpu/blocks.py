"""A product's arrays cut into blocks, for a grid over column tiles and, within those, row tiles.

Whatever lies along the rows is stored with the rows in the lanes and turned in VMEM, since HBM pads
an array `[M, 1]` to 128 times its size.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jmoe.pallas_kernels.base import (
    BLOCK,
    Gemm,
    Matrix,
    Operands,
    Output,
    Store,
    SumRows,
    gathered,
)
from jmoe.pallas_kernels.codes import scale_as_float, split_pairs
from jmoe.pallas_kernels.tpu import gather
from jmoe.pallas_kernels.tpu.chips import LANES


@dataclasses.dataclass(frozen=True)
class Blocked:
    """An array, or the type of a result, and how the grid walks over it."""

    array: Any
    spec: Any  # A `pl.BlockSpec` whose sizes are integers.

    @property
    def block_bytes(self) -> int:
        """The VMEM of one block, with its lanes padded."""
        if self.spec.block_shape is None or self.spec.memory_space is not None:
            return 0
        *others, lanes = (size or 1 for size in self.spec.block_shape)
        return math.prod(others) * (lanes + -lanes % LANES) * self.array.dtype.itemsize


class Inputs(NamedTuple):
    """`Operands` as `Blocked` arrays, or as references. A left operand's values may be `Slabs`."""

    terms: list[tuple[Any, list[Any]]]
    per_row: list[Any]
    per_expert: list[Any]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A product with its tile width chosen."""

    gemm: Gemm
    operands: Operands
    columns: int

    @property
    def column_tiles(self) -> int:
        return math.ceil(self.gemm.width / self.columns)

    @property
    def row_tiles(self) -> int:
        return len(self.operands.schedule.tile_experts)

    def inputs(self, *, with_rows: bool = True) -> Inputs:
        terms = [
            (self._left(x, weights[0]) if with_rows else None, [self._weight(w) for w in weights])
            for x, weights in self.operands.terms
        ]
        per_row = [
            self._along_rows(x[:, None]) if x.ndim == 1 else Blocked(x, self._tile_spec())
            for x in self.operands.per_row
        ]
        return Inputs(terms, per_row, [self._along_columns(x) for x in self.operands.per_expert])

    def output(self, output: Output) -> tuple[Any, Any]:
        """A matrix `[M, N]`, and vectors along the rows for each column tile."""
        rows = self.gemm.tile_rows
        count = 1 if isinstance(output, Store | SumRows) else -(-self.columns // BLOCK)
        vectors = Blocked(
            jax.ShapeDtypeStruct((self.column_tiles, self.row_tiles, count, rows), jnp.float32),
            pl.BlockSpec((None, None, count, rows), lambda n, m, _: (n, m, 0, 0)),
        )
        if isinstance(output, SumRows):
            return None, vectors
        dtype = output.dtype if isinstance(output, Store) else jnp.float8_e4m3fn
        matrix = jax.ShapeDtypeStruct((self.row_tiles * rows, self.gemm.width), dtype)
        return Blocked(matrix, self._tile_spec()), None if isinstance(output, Store) else vectors

    def result(self, output: Output, matrix: Any, vectors: Any) -> Any:
        """What the contract asks for, from the arrays that `output` described."""
        if isinstance(output, Store):
            return matrix
        by_row = vectors.transpose(1, 3, 0, 2).reshape(self.row_tiles * self.gemm.tile_rows, -1)
        if isinstance(output, SumRows):
            return by_row.sum(axis=1)
        return Matrix(matrix, by_row[:, : -(-self.gemm.width // BLOCK)], (1, BLOCK))

    def _tile_spec(self) -> pl.BlockSpec:
        return pl.BlockSpec((self.gemm.tile_rows, self.columns), lambda n, m, _: (m, n))

    def _along_rows(self, x: jax.Array) -> Blocked:
        turned = x.reshape(self.row_tiles, self.gemm.tile_rows, -1).mT
        return Blocked(turned, pl.BlockSpec((None, *turned.shape[1:]), lambda n, m, _: (m, 0, 0)))

    def _along_columns(self, x: jax.Array) -> Blocked:
        spec = pl.BlockSpec((None, 1, self.columns), lambda n, m, experts: (experts[m], 0, n))
        return Blocked(x[:, None], spec)

    def _left(self, x: Matrix, weight: Matrix) -> Any:
        values, tokens, rows = x.values, self.operands.tokens, self.gemm.tile_rows
        if weight.values.dtype == jnp.uint8:
            values = split_pairs(values, values.shape[1] + -values.shape[1] % (2 * LANES))
        blocked: Any
        if tokens is not None and gather.moves_fewer_bytes(values, len(tokens), self.column_tiles):
            slabs = gather.as_slabs(values, tokens, rows)
            blocked = gather.Slabs(*map(Blocked, slabs, gather.specs(slabs)))
        else:
            values = gathered(values, tokens)
            blocked = Blocked(values, pl.BlockSpec((rows, values.shape[1]), lambda n, m, _: (m, 0)))
        scales: Any = None if x.scales is None else self._along_rows(x.scales)
        return Matrix(blocked, scales, x.block)

    def _weight(self, weight: Matrix) -> Any:
        transposed = self.gemm.transposed
        values: Any = self._by_column(weight.values, self.columns)
        if weight.scales is None:
            return Matrix(values)
        along_k, along_n = weight.block if transposed else weight.block[::-1]
        scales: Any
        if along_k is None:
            flat = scale_as_float(weight.scales).reshape(len(weight.scales), -1)
            spread = flat.repeat(along_n or self.gemm.width, axis=1)[:, : self.gemm.width]
            scales = self._along_columns(spread)
        elif along_n == 1:
            scales = self._by_column(weight.scales, self.columns)
        else:
            scales = self._by_block(weight.scales.mT if transposed else weight.scales)
        return Matrix(values, scales, weight.block)

    def _by_column(self, x: jax.Array, size: int) -> Blocked:
        if self.gemm.transposed:
            spec = pl.BlockSpec((None, x.shape[1], size), lambda n, m, experts: (experts[m], 0, n))
        else:
            spec = pl.BlockSpec((None, size, x.shape[2]), lambda n, m, experts: (experts[m], n, 0))
        return Blocked(x, spec)

    def _by_block(self, scales: jax.Array) -> Blocked:
        """A column tile has too few scales to be a block of its own, so each gets its own axis."""
        blocks = jnp.arange(self.column_tiles * -(-self.columns // BLOCK))
        tiles = scales[:, jnp.minimum(blocks, scales.shape[1] - 1).reshape(self.column_tiles, -1)]
        tiles = tiles.mT if self.gemm.transposed else tiles
        block = None, None, *tiles.shape[2:]
        return Blocked(tiles, pl.BlockSpec(block, lambda n, m, experts: (experts[m], n, 0, 0)))
