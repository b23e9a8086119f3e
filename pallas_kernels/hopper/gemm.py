"""The Hopper GEMM kernel, which runs gate and up, down, and the gradients of their inputs.

A row tile of 128 rows is usually split between two consumers. Shorter tiles, as in decoding, have
one consumer, and are narrow enough that every SM streams weights. A wgmma always has 64 rows, but
only the tile's own rows are copied in and out. The other rows hold garbage. They are not stored,
and `_result` slices off their row sums and scales.

`pipeline.py` explains the ring. Three more kinds of buffer in shared memory need synchronising:

- The staging buffers of the outputs: see `staging.py`.
- The tiles that the epilogue reads: see `_Program._fetch_epilogue_tiles`.
- The dequantized weights: see `_Program._dequantize`.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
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
    OutputArrays,
    Ref,
    Requantize,
    Result,
    Store,
    SumRows,
    Target,
)
from jmoe.pallas_kernels.hopper import dequantize, mainloops
from jmoe.pallas_kernels.hopper.config import KernelConfig, Scratch, choose_config
from jmoe.pallas_kernels.hopper.lowerable import call_rewritten
from jmoe.pallas_kernels.hopper.mainloops import Scales, Steps, broadcast_vector, load_vector
from jmoe.pallas_kernels.hopper.operands import Inputs, mode_of, prepare, scales_by_column
from jmoe.pallas_kernels.hopper.pipeline import Copies, Ring, Span, launch, warpgroup
from jmoe.pallas_kernels.hopper.staging import Stores
from jmoe.pallas_kernels.hopper.tiles import WGMMA_M

_PROFILE_NAMES = {
    "floats": "jmoe_floats_rows",
    "fp8": "jmoe_fp8_rows",
    "dequantize": "jmoe_widen_rows",
}


def run(gemm: Gemm, operands: Operands, target: Target) -> list[Result]:
    """Runs a GEMM, and returns one result for each of `gemm.outputs`."""
    mode, by_column = mode_of(operands), scales_by_column(operands, gemm.transposed)
    gemm, inputs = prepare(gemm, operands)
    config = choose_config(gemm, inputs, mode, by_column, target)
    scratch, tiles_full = config.scratch(), None
    if scratch.epilogue_tiles:
        assert scratch.staging, "`_fetch_epilogue_tiles` needs the fence of a store"
        tiles_full = plgpu.Barrier(
            num_arrivals=len(scratch.epilogue_tiles), num_barriers=config.num_consumers
        )
    results = launch(
        _PROFILE_NAMES[mode],
        lambda inputs, outputs, scratch: _Program(config, inputs, outputs, *scratch),
        inputs,
        [_output_types(config, output) for output in gemm.outputs],
        (scratch, tiles_full),
        stage=config.stage(),
        num_stages=config.num_stages,
        copies_per_part=config.copies_per_part,
        num_consumers=config.num_consumers,
        target=target,
    )
    return [_result(gemm, *pair) for pair in zip(gemm.outputs, results, strict=True)]


def _output_types(config: KernelConfig, output: Output) -> OutputArrays[ShapeDtypeStruct]:
    """Returns the types of what the kernel writes for one output.

    The matrix is `[M, N]`. The vectors are `[chunks, M]`, with one row for each chunk of the
    epilogue, and M padded to 64 entries for each tile.
    """
    m_tiles = len(config.inputs.schedule.tile_experts)
    shape = m_tiles * config.gemm.tile_m, config.padded_n
    num_chunks = config.n_tiles * config.tile_n // config.chunk_n
    padded_m = m_tiles * config.num_consumers * config.consumer_m
    vectors = ShapeDtypeStruct((num_chunks, padded_m), jnp.float32)
    if isinstance(output, Store):
        return {"matrix": ShapeDtypeStruct(shape, output.dtype)}
    if isinstance(output, SumRows):
        return {"vectors": vectors}
    return {"matrix": ShapeDtypeStruct(shape, jnp.float8_e4m3fn), "vectors": vectors}


def _result(gemm: Gemm, output: Output, arrays: OutputArrays[Array]) -> Result:
    """Strips the padding from what the kernel wrote, and adds up the chunks' row sums."""
    if isinstance(output, Store):
        return arrays["matrix"][:, : gemm.n]
    num_chunks = len(arrays["vectors"])
    by_tile = arrays["vectors"].reshape(num_chunks, -1, max(gemm.tile_m, WGMMA_M))
    vectors = by_tile[..., : gemm.tile_m].reshape(num_chunks, -1)
    if isinstance(output, SumRows):
        return vectors.sum(axis=0)
    return Matrix(arrays["matrix"][:, : gemm.n], vectors[: -(-gemm.n // BLOCK)].T, (1, BLOCK))


class _Place(NamedTuple):
    """The position of one consumer's share of a tile.

    Attributes:
      expert: The tile's expert.
      rows: The consumer's rows in a matrix `[M, N]`.
      entries: The same rows in a vector along M, where each tile is padded to 64 entries.
      n_start: The tile's first column.
    """

    expert: Array
    rows: Span
    entries: Span
    n_start: Array


@dataclasses.dataclass(frozen=True)
class _Program:
    """The GEMM's `pipeline.Program`. Its methods run inside the kernel.

    Attributes:
      config: The sizes.
      inputs: The inputs, in global memory.
      outputs: For each of the GEMM's outputs, its arrays in global memory.
      scratch: The buffers in shared memory beside the ring.
      tiles_full: For each consumer, a barrier that completes when its `scratch.epilogue_tiles` have
        landed. `None` if the epilogue reads no matrix.
    """

    config: KernelConfig
    inputs: Inputs[Ref]
    outputs: list[OutputArrays[Ref]]
    scratch: Scratch[Ref]
    tiles_full: Ref | None

    def num_tiles(self) -> tuple[Array, int]:
        first_tiles = self.inputs.schedule.first_tiles  # Its last entry counts the occupied tiles.
        return first_tiles[first_tiles.shape[0] - 1], self.config.n_tiles

    def produce(self, ring: Ring, step: Array, m_index: Array, n_index: Array) -> Array:
        config, expert = self.config, self.inputs.schedule.tile_experts[m_index]
        tile_m, tile_k, piece_n = config.gemm.tile_m, config.tile_k, config.piece_n
        rows, n_start = _span(m_index, tile_m), n_index * config.tile_n

        def copies(lhs: Ref, weights: list[Ref], k: Array, to_lhs: Ref, to_rhs: Ref) -> Copies:
            lhs_copy = lhs.at[rows, _span(k, tile_k)], to_lhs.at[_span(0, tile_m)]
            if config.gemm.transposed:
                (w,), columns = weights, pl.ds(n_start, config.tile_n)
                return [lhs_copy, (w.at[expert, _span(k, tile_k), columns], to_rhs)]
            stored_k = to_rhs.shape[1]  # This is half of `tile_k` for pairs of 4-bit codes.
            pieces = [
                w.at[expert, pl.ds(n_start + offset, piece_n), _span(k, stored_k)]
                for w in weights
                for offset in range(0, config.tile_n, piece_n)
            ]
            return [lhs_copy, *((x, to_rhs.at[_span(i, piece_n)]) for i, x in enumerate(pieces))]

        def produce_term(first_step: Array, lhs: Ref, weights: list[Ref]) -> None:
            # The minimum is zero, and only hides the loop's length from the compiler. A short loop
            # of known length is unrolled, and then the producer spills its 24 registers.
            @pl.loop(0, config.steps_per_term + jnp.minimum(expert, 0))
            def _(k: Array) -> None:
                ring.fill(first_step + k, functools.partial(copies, lhs, weights, k))

        for i, (lhs, weights) in enumerate(zip(self.inputs.lhs, self.inputs.weights, strict=True)):
            produce_term(step + i * config.steps_per_term, lhs, [w.values for w in weights])
        return step + config.steps_per_tile

    def consume(self, ring: Ring, step: Array, m_index: Array, n_index: Array) -> Array:
        config = self.config
        share = m_index * config.num_consumers + warpgroup()
        place = _Place(
            expert=self.inputs.schedule.tile_experts[m_index],
            rows=_span(share, config.gemm.tile_m // config.num_consumers),
            entries=_span(share, config.consumer_m),
            n_start=n_index * config.tile_n,
        )
        # The epilogue's inputs are requested first, so that they arrive during the mainloop.
        self._fetch_epilogue_tiles(place)
        vectors = [load_vector(x.at[place.entries], 0) for x in self.inputs.per_row if x.ndim == 1]
        pieces = self._mainloop(Steps(ring, step, config.steps_per_tile), place)
        if self.tiles_full is not None:
            plgpu.barrier_wait(self.tiles_full.at[warpgroup()])
        stores = Stores(self.scratch.staging)
        for offset in range(0, config.tile_n, config.chunk_n):
            chunks = self._epilogue(pieces, vectors, place, offset)
            for output, chunk, refs in zip(config.gemm.outputs, chunks, self.outputs, strict=True):
                self._store(stores, output, chunk, refs, place, place.n_start + offset)
        return step + config.steps_per_tile

    def _fetch_epilogue_tiles(self, place: _Place) -> None:
        """Starts to copy this consumer's rows of the epilogue's matrices into shared memory.

        TMA may overwrite the buffers now. Only this consumer reads them, it last did so before the
        previous tile's last store, and that store has fenced the reads.
        """
        if self.tiles_full is None:
            return
        sources = [x for x in self.inputs.per_row if x.ndim == 2]
        num_rows = self.config.gemm.tile_m // self.config.num_consumers
        for source, buffer in zip(sources, self.scratch.epilogue_tiles, strict=True):
            plgpu.copy_gmem_to_smem(
                source.at[place.rows, pl.ds(place.n_start, self.config.tile_n)],
                buffer.at[warpgroup(), _span(0, num_rows)],
                self.tiles_full.at[warpgroup()],
            )

    def _mainloop(self, steps: Steps, place: _Place) -> Arrays:
        """Returns this consumer's rows of all accumulators, in pieces that lie side by side."""
        config, own_rows = self.config, _span(warpgroup(), self.config.consumer_m)
        if config.mode == "fp8":
            row_scales = self.inputs.row_scales
            return mainloops.accumulate_fp8(
                steps,
                (config.consumer_m, config.piece_n),
                lambda lhs, rhs: (lhs.at[own_rows], rhs),
                None if row_scales is None else functools.partial(self._scales, row_scales, place),
            )

        def operands(k: Array, lhs: Ref, rhs: Ref) -> tuple[Ref, Ref]:
            if self.scratch.dequantized is not None:
                rhs = self._dequantize(self.scratch.dequantized, place, k, rhs)
            return lhs.at[own_rows], rhs if config.gemm.transposed else rhs.transpose((1, 0))

        shape = config.consumer_m, config.num_accumulators * config.tile_n
        return mainloops.accumulate_16bit(steps, shape, operands)

    def _scales(self, row_scales: Ref, place: _Place, k: Array) -> Scales:
        """Loads the FP8 scales of step `k` from global memory."""
        piece_n = self.config.piece_n

        def of_piece(scales: Ref, start: Array) -> Array:
            if self.config.scales_by_column:
                return load_vector(scales.at[place.expert, k, pl.ds(start, piece_n)], 1)
            return scales[place.expert, k, lax.div(start, BLOCK)]

        starts = [place.n_start + offset for offset in range(0, self.config.tile_n, piece_n)]
        columns = [of_piece(s, start) for s in self.inputs.column_scales for start in starts]
        return Scales(load_vector(row_scales.at[k, place.entries], 0), columns)

    def _dequantize(self, buffers: Ref, place: _Place, k: Array, rhs: Ref) -> Ref:
        """Dequantizes step `k`'s codes `rhs` into one of the two `buffers`, and returns that one.

        The wgmma of step k - 1 may still be reading the other buffer. This buffer was last read by
        the wgmma of step k - 2 or by an earlier tile. Each warp has waited for that wgmma, and the
        barrier that Pallas puts before a store to shared memory waits for all four warps.
        """
        buffer, tile_n = buffers.at[k & 1], self.config.tile_n
        for i, weight in enumerate(self.inputs.weights[0]):
            own = _span(i, tile_n)
            scales = dequantize.load_scales(weight, place.expert, place.n_start, tile_n, k)
            dequantize.dequantize(rhs.at[own], scales, buffer.at[own])
        # This fence shows the floats to the wgmma. It also orders the loads of the codes before the
        # stage's release, and so before TMA refills the stage.
        plgpu.commit_smem()
        return buffer

    def _epilogue(self, pieces: Arrays, vectors: Arrays, place: _Place, offset: int) -> Arrays:
        """Applies the epilogue to one chunk of columns, and returns the chunk of each output.

        Args:
          pieces: The result of the mainloop.
          vectors: This consumer's entries of each vector in `per_row`.
          place: The position of the tile.
          offset: The chunk's first column within the tile.
        """
        config = self.config
        shape = config.consumer_m, config.chunk_n
        loaded, buffers = iter(vectors), iter(self.scratch.epilogue_tiles)
        per_row = [
            broadcast_vector(next(loaded), shape, 0)
            if x.ndim == 1
            else next(buffers)[warpgroup(), :, pl.ds(offset, config.chunk_n)].astype(jnp.float32)
            for x in self.inputs.per_row
        ]
        columns = pl.ds(place.n_start + offset, config.chunk_n)
        per_expert = [
            broadcast_vector(load_vector(x.at[place.expert, columns], 1), shape, 1)
            for x in self.inputs.per_expert
        ]
        starts = range(offset, config.num_accumulators * config.tile_n, config.tile_n)
        accumulators = [mainloops.columns_of(pieces, start, config.chunk_n) for start in starts]
        return call_rewritten(config.gemm.epilogue, accumulators, per_row, per_expert)

    def _store(
        self,
        stores: Stores,
        output: Output,
        chunk: Array,
        refs: OutputArrays[Ref],
        place: _Place,
        start: Array,
    ) -> None:
        """Stores the chunk of one output that begins at column `start`.

        Row sums and scales go straight from registers to global memory. Matrices go by TMA.
        """
        index = lax.div(start, self.config.chunk_n)
        if isinstance(output, SumRows):
            refs["vectors"][index, place.entries] = chunk.sum(axis=1)
            return
        if isinstance(output, Requantize):
            chunk = chunk.astype(jnp.float32)
            scales = codes.scale_for(jnp.max(jnp.abs(chunk), axis=1), output)
            refs["vectors"][index, place.entries] = scales
            chunk = codes.as_e4m3(chunk * broadcast_vector(1 / scales, chunk.shape, 0))
        matrix = refs["matrix"]
        stores.store([chunk], lambda i, size: matrix.at[place.rows, pl.ds(start + i, size)])


def _span(index: Array | int, size: int) -> Span:
    """Returns the range of the `index`-th group of `size` rows or columns."""
    return pl.ds(index * size, size)
