"""The products over rows on Hopper: gate and up, down, and both gradients of the input.

Tiles of 128 rows are multiplied by two warpgroups. Lower tiles are the form for decoding: one
warpgroup, narrow tiles so that every multiprocessor streams weights, and only the tile's own rows
copied in and out. The wgmma's other rows then hold anything. They are not copied out, and their
sums and scales are sliced off.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels import codes
from jmoe.pallas_kernels.base import (
    BLOCK,
    Arrays,
    Gemm,
    Matrix,
    Operands,
    Output,
    Requantize,
    Store,
    SumRows,
    Target,
)
from jmoe.pallas_kernels.hopper import mainloops, widen
from jmoe.pallas_kernels.hopper.lowerable import call_rewritten
from jmoe.pallas_kernels.hopper.mainloops import Scales, Steps, columns_of, load_vector, spread
from jmoe.pallas_kernels.hopper.operands import arrange, mode_of, scales_by_column
from jmoe.pallas_kernels.hopper.pipeline import Copies, Ring, launch, warpgroup
from jmoe.pallas_kernels.hopper.plan import Plan, make_plan
from jmoe.pallas_kernels.hopper.staging import Stores


def multiply(gemm: Gemm, operands: Operands, target: Target) -> list[Any]:
    """One result for each of `gemm.outputs`."""
    mode, by_column = mode_of(operands), scales_by_column(operands, gemm.transposed)
    gemm, inputs = arrange(gemm, operands)
    plan = make_plan(gemm, inputs, mode, by_column, target)
    assert plan.buffers()[0] or not plan.reads_tiles, "`_fetch_tiles` needs the fence of a store"
    scratch = _Scratch(*plan.buffers(), plan.tile_barriers())
    results = launch(
        f"jmoe_{mode}_rows",
        functools.partial(_Program, plan),
        inputs,
        [_out_types(plan, output) for output in gemm.outputs],
        scratch,
        stage=plan.stage(),
        stages=plan.stages,
        parts=plan.parts,
        warpgroups=plan.warpgroups,
        target=target,
    )
    return [_result(gemm, o, *result) for o, result in zip(gemm.outputs, results, strict=True)]


class _Scratch(NamedTuple):
    staging: dict[str, Any]
    tiles: list[Any]  # The epilogue's inputs `[M, N]`, for each warpgroup.
    widened: Any
    tiles_filled: Any


def _out_types(plan: Plan, output: Output) -> tuple[Any, Any]:
    """A matrix `[M, N]`, and a vector along the rows for each chunk of the epilogue."""
    row_tiles = len(plan.inputs.schedule.tile_experts)
    shape = row_tiles * plan.gemm.tile_rows, plan.width
    chunks = plan.column_tiles * plan.columns // plan.chunk
    vectors = jax.ShapeDtypeStruct((chunks, row_tiles * plan.warpgroups * plan.height), jnp.float32)
    if isinstance(output, Store):
        return jax.ShapeDtypeStruct(shape, output.dtype), None
    if isinstance(output, SumRows):
        return None, vectors
    return jax.ShapeDtypeStruct(shape, jnp.float8_e4m3fn), vectors


def _result(gemm: Gemm, output: Output, matrix: Any, vectors: Any) -> Any:
    if isinstance(output, Store):
        return matrix[:, : gemm.width]
    by_tile = vectors.reshape(len(vectors), -1, max(gemm.tile_rows, 64))
    vectors = by_tile[..., : gemm.tile_rows].reshape(len(vectors), -1)
    if isinstance(output, SumRows):
        return vectors.sum(axis=0)
    return Matrix(matrix[:, : gemm.width], vectors[: -(-gemm.width // BLOCK)].T, (1, BLOCK))


class _Place(NamedTuple):
    """Where one warpgroup's part of a tile lies."""

    expert: jax.Array
    rows: Any  # In a matrix.
    entries: Any  # In a vector along the rows.
    first_column: jax.Array


@dataclasses.dataclass(frozen=True)
class _Program:
    """Implements `pipeline.Program`."""

    plan: Plan
    inputs: Any  # An `Arranged` of references.
    outputs: list[tuple[Any, Any]]
    scratch: _Scratch

    def num_tiles(self) -> tuple[Any, int]:
        first_tiles = self.inputs.schedule.first_tiles
        return first_tiles[first_tiles.shape[0] - 1], self.plan.column_tiles

    def load(self, ring: Ring, step: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
        plan, expert = self.plan, self.inputs.schedule.tile_experts[row]
        rows, columns = _block(row, plan.gemm.tile_rows), _block(column, plan.columns)

        def copies(x: Any, weights: list[Any], k: jax.Array, left: Any, right: Any) -> Copies:
            found = [(x.at[rows, _block(k, plan.depth)], left.at[_block(0, rows.size)])]
            if plan.gemm.transposed:
                (w,) = weights
                return [*found, (w.values.at[expert, _block(k, plan.depth), columns], right)]
            pieces = [
                w.values.at[expert, pl.ds(columns.start + i, plan.piece), _block(k, right.shape[1])]
                for w in weights
                for i in range(0, plan.columns, plan.piece)
            ]
            return found + [(x, right.at[_block(i, plan.piece)]) for i, x in enumerate(pieces)]

        def load_term(first: jax.Array, x: Any, weights: list[Any]) -> None:
            # Adds zero. A short loop of known length is unrolled, and then the loader spills.
            @pl.loop(0, plan.term_steps + jnp.minimum(expert, 0))
            def _(k: jax.Array) -> None:
                ring.fill(first + k, functools.partial(copies, x, weights, k))

        for i, term in enumerate(zip(self.inputs.xs, self.inputs.weights, strict=True)):
            load_term(step + i * plan.term_steps, *term)
        return step + plan.steps

    def compute(self, ring: Ring, step: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
        plan, part = self.plan, row * self.plan.warpgroups + warpgroup()
        place = _Place(
            self.inputs.schedule.tile_experts[row],
            _block(part, plan.gemm.tile_rows // plan.warpgroups),
            _block(part, plan.height),
            column * plan.columns,
        )
        self._fetch_tiles(place)
        vectors = [load_vector(x.at[place.entries], 0) for x in self.inputs.per_row if x.ndim == 1]
        pieces = self._multiply(Steps(ring, step, plan.steps), place)
        if self.scratch.tiles:
            plgpu.barrier_wait(self.scratch.tiles_filled.at[warpgroup()])
        stores = Stores(self.scratch.staging)
        for offset in range(0, plan.columns, plan.chunk):
            tiles = self._epilogue(pieces, vectors, place, offset)
            for output, tile, refs in zip(plan.gemm.outputs, tiles, self.outputs, strict=True):
                self._store(stores, output, tile, refs, place, place.first_column + offset)
        return step + plan.steps

    def _fetch_tiles(self, place: _Place) -> None:
        """The last tile's epilogue read these buffers before its last store, and so its fence."""
        sources = [x for x in self.inputs.per_row if x.ndim == 2]
        for source, buffer in zip(sources, self.scratch.tiles, strict=True):
            plgpu.copy_gmem_to_smem(
                source.at[place.rows, pl.ds(place.first_column, self.plan.columns)],
                buffer.at[warpgroup(), _block(0, place.rows.size)],
                self.scratch.tiles_filled.at[warpgroup()],
            )

    def _multiply(self, steps: Steps, place: _Place) -> Arrays:
        plan, own = self.plan, _block(warpgroup(), self.plan.height)
        shape = plan.height, plan.num_weights * plan.columns
        if plan.mode == "fp8":
            scales = functools.partial(self._step_scales, place)
            return mainloops.promote(
                steps,
                (plan.height, plan.piece),
                lambda left, right: (left.at[own], right),
                None if self.inputs.row_scales is None else scales,
            )

        def operands(k: jax.Array, left: Any, right: Any) -> tuple[Any, Any]:
            right = self._widened(place, k, right) if plan.mode == "widen" else right
            return left.at[own], right if plan.gemm.transposed else right.transpose((1, 0))

        return mainloops.accumulate(steps, shape, operands)

    def _step_scales(self, place: _Place, k: jax.Array) -> Scales:
        piece = self.plan.piece

        def of_piece(scales: Any, start: jax.Array) -> jax.Array:
            if self.plan.scales_by_column:
                return load_vector(scales.at[place.expert, k, pl.ds(start, piece)], 1)
            return scales[place.expert, k, jax.lax.div(start, BLOCK)]

        starts = [place.first_column + i for i in range(0, self.plan.columns, piece)]
        columns = [of_piece(s, start) for s in self.inputs.column_scales for start in starts]
        return Scales(load_vector(self.inputs.row_scales.at[k, place.entries], 0), columns)

    def _widened(self, place: _Place, k: jax.Array, stored: Any) -> Any:
        """Widens a step's codes into one of two buffers, while the wgmma before reads the other.

        The wgmma that last read this buffer is two steps back, and every warp has waited for it
        before the barrier that Pallas puts ahead of a store to shared memory.
        """
        buffer, rows = self.scratch.widened.at[k & 1], pl.ds(place.first_column, self.plan.columns)
        for i, weight in enumerate(self.inputs.weights[0]):
            own = _block(i, self.plan.columns)
            scales = widen.load_scales(weight, place.expert, rows, k)
            widen.widen(stored.at[own], scales, buffer.at[own])
        # Shows these stores to the wgmma, and orders the reads of the codes before their refill.
        plgpu.commit_smem()
        return buffer

    def _epilogue(self, pieces: Arrays, vectors: Arrays, place: _Place, offset: int) -> Arrays:
        plan, shape = self.plan, (self.plan.height, self.plan.chunk)
        starts = range(offset, plan.num_weights * plan.columns, plan.columns)
        loaded, buffers = iter(vectors), iter(self.scratch.tiles)
        per_row = [
            spread(next(loaded), shape, 0)
            if x.ndim == 1
            else next(buffers)[warpgroup(), :, pl.ds(offset, plan.chunk)].astype(jnp.float32)
            for x in self.inputs.per_row
        ]
        columns = pl.ds(place.first_column + offset, plan.chunk)
        per_expert = [
            spread(load_vector(x.at[place.expert, columns], 1), shape, 1)
            for x in self.inputs.per_expert
        ]
        products = [columns_of(pieces, start, plan.chunk) for start in starts]
        return call_rewritten(plan.gemm.epilogue, products, per_row, per_expert)

    def _store(
        self,
        stores: Stores,
        output: Output,
        tile: jax.Array,
        references: tuple[Any, Any],
        place: _Place,
        start: jax.Array,
    ) -> None:
        (matrix, vectors), chunk = references, jax.lax.div(start, self.plan.chunk)
        if isinstance(output, SumRows):
            vectors[chunk, place.entries] = tile.sum(axis=1)
            return
        if isinstance(output, Requantize):
            tile = tile.astype(jnp.float32)
            scales = codes.scale_for(jnp.max(jnp.abs(tile), axis=1), output)
            vectors[chunk, place.entries] = scales
            tile = codes.as_e4m3(tile * spread(1 / scales, tile.shape, 0))
        stores.store([tile], lambda i, size: matrix.at[place.rows, pl.ds(start + i, size)])


def _block(index: Any, size: int) -> Any:
    return pl.ds(index * size, size)
