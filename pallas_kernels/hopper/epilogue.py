"""A consumer's work after the mainloop: a tile's epilogue, and storing the results."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels import codes
from jmoe.pallas_kernels.base import (
    Arrays,
    Operands,
    Output,
    OutputArrays,
    Ref,
    Requantize,
    SumRows,
)
from jmoe.pallas_kernels.gpu.fragments import broadcast_vector, load_vector, part_of
from jmoe.pallas_kernels.gpu.launch import Shared, span, warpgroup
from jmoe.pallas_kernels.gpu.lowerable import call_rewritten
from jmoe.pallas_kernels.gpu.staging import Stores
from jmoe.pallas_kernels.gpu.tiles import GRANULE, WGMMA_M
from jmoe.pallas_kernels.hopper.config import KernelConfig, Scratch


class Place(NamedTuple):
    """The position of one consumer's share of a tile, or of one chunk of that.

    Attributes:
      expert: The tile's expert.
      row: The first row, in a matrix `[M, N]`.
      column: The first column.
    """

    expert: Array
    row: Array
    column: Array


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """The epilogue inside the kernel.

    Attributes:
      config: The sizes.
      inputs: The inputs, in global memory.
      outputs: For each of the GEMM's outputs, its arrays in global memory.
      scratch: The buffers in shared memory beside the ring.
      tiles_full: For each consumer, a barrier that completes when its `scratch.epilogue_tiles` have
        landed. `None` if the epilogue reads no matrix.
    """

    config: KernelConfig
    inputs: Operands[Ref]
    outputs: list[OutputArrays[Ref]]
    scratch: Scratch[Shared]
    tiles_full: Ref | None

    def fetch(self, place: Place) -> list[Arrays]:
        """Requests the inputs along M, so that they arrive during the mainloop.

        TMA may overwrite `scratch.epilogue_tiles` now. Only this consumer reads them, it last did
        so before the previous tile's last store, and that store has fenced the reads.

        Returns:
          For each band of 64 rows, its entries of each vector in `per_row`.
        """
        config, per_row = self.config, self.inputs.per_row
        tile = pl.ds(place.row, config.consumer_m), pl.ds(place.column, config.tile_n)
        matrices = (x for x in per_row if x.ndim == 2)
        for source, buffer in zip(matrices, self.scratch.epilogue_tiles, strict=True):
            assert self.tiles_full is not None
            own = warpgroup()
            plgpu.copy_gmem_to_smem(source.at[tile], buffer.at(own).tma, self.tiles_full.at[own])
        return [
            [load_vector(x.at[pl.ds(place.row + row, WGMMA_M)], 0) for x in per_row if x.ndim == 1]
            for row in range(0, config.consumer_m, WGMMA_M)
        ]

    def chunks(
        self, pieces: Arrays, vectors: list[Arrays], place: Place
    ) -> Iterator[tuple[Place, Arrays]]:
        """Applies the epilogue chunk by chunk, and yields each one's place and its outputs.

        Args:
          pieces: The result of the mainloop.
          vectors: What `fetch` returned.
          place: The position of this consumer's share of the tile.
        """
        config, shape = self.config, (WGMMA_M, self.config.chunk_n)
        if self.tiles_full is not None:
            plgpu.barrier_wait(self.tiles_full.at[warpgroup()])
        for band, loaded in enumerate(vectors):
            for offset in range(0, config.tile_n, config.chunk_n):
                chunk = Place(place.expert, place.row + band * WGMMA_M, place.column + offset)
                starts = range(offset, config.num_accumulators * config.tile_n, config.tile_n)
                accumulators = [part_of(pieces, (band * WGMMA_M, i), shape) for i in starts]
                per_row = self._per_row(loaded, band, offset)
                per_expert = [self._per_expert(x, chunk) for x in self.inputs.per_expert]
                yield chunk, call_rewritten(config.gemm.epilogue, accumulators, per_row, per_expert)

    def store(self, chunks: Iterator[tuple[Place, Arrays]]) -> None:
        """Stores all the chunks of one tile."""
        stores = Stores(self.scratch.staging)
        for place, results in chunks:
            for arguments in zip(self.config.gemm.outputs, results, self.outputs, strict=True):
                self._store(stores, place, *arguments)

    def _per_row(self, loaded: Arrays, band: int, offset: int) -> Arrays:
        shape = WGMMA_M, self.config.chunk_n
        vectors, buffers = iter(loaded), iter(self.scratch.epilogue_tiles)
        chunk = warpgroup(), span(band, WGMMA_M), pl.ds(offset, shape[1])
        return [
            broadcast_vector(next(vectors).astype(jnp.float32), shape, 0)
            if x.ndim == 1
            else next(buffers).ref[chunk].astype(jnp.float32)
            for x in self.inputs.per_row
        ]

    def _per_expert(self, vectors: Ref, place: Place) -> Array:
        """Loads one of `per_expert` for a chunk, with zeros past the end of N."""
        shape, n = (WGMMA_M, self.config.chunk_n), vectors.shape[1]
        if n == 1:
            scalar = vectors[place.expert, 0].astype(jnp.float32)
            return plgpu.layout_cast(jnp.full(shape, scalar), plgpu.Layout.WGMMA)

        def load(start: Array, size: int) -> Array:
            columns = pl.ds(pl.multiple_of(jnp.minimum(start, n - size), size), size)
            vector = load_vector(vectors.at[place.expert, columns], 1).astype(jnp.float32)
            if n % self.config.tile_n:
                vector = jnp.where(jnp.full(size, start) < n, vector, 0)
            return broadcast_vector(vector, (WGMMA_M, size), 1)

        size = min(shape[1], GRANULE)
        return jnp.concatenate([load(place.column + i, size) for i in range(0, shape[1], size)], 1)

    def _store(
        self, stores: Stores, place: Place, output: Output, chunk: Array, refs: OutputArrays[Ref]
    ) -> None:
        """Stores a chunk of one output: a matrix by TMA, and row sums and scales directly."""
        config, index = self.config, lax.div(place.column, self.config.chunk_n)
        entries = pl.ds(place.row, WGMMA_M)

        def store_vector(at: tuple[object, object], vector: Array) -> None:
            @pl.when(place.column < config.gemm.n if config.gemm.n % config.tile_n else True)
            def _() -> None:
                refs["vectors"][at] = vector

        if isinstance(output, SumRows):
            store_vector((index, entries), chunk.sum(axis=1))
            return
        if isinstance(output, Requantize):
            chunk = chunk.astype(jnp.float32)
            scales = codes.scale_for(jnp.max(jnp.abs(chunk), axis=1), output)
            store_vector((entries, index), scales)
            chunk = codes.as_e4m3(chunk * broadcast_vector(1 / scales, chunk.shape, 0))
        rows = pl.ds(place.row, min(config.copied_m, WGMMA_M))
        stores.store(
            [chunk], lambda i, size: refs["matrix"].at[rows, pl.ds(place.column + i, size)]
        )
