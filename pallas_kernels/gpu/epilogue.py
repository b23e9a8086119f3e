"""A warpgroup's work after the mainloop: a tile's epilogue, and storing the results.

The tile passes through in chunks, so that few registers hold it at a time. Each architecture says
where a chunk of the accumulators comes from, how it reads a chunk of a matrix in `per_row`, and how
it stores a chunk.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels import codes
from jmoe.pallas_kernels.base import (
    Arrays,
    Gemm,
    Operands,
    Output,
    OutputArrays,
    Ref,
    Requantize,
    SumRows,
)
from jmoe.pallas_kernels.gpu.fragments import broadcast_vector, load_vector
from jmoe.pallas_kernels.gpu.lowerable import call_rewritten
from jmoe.pallas_kernels.gpu.tiles import GRANULE


class Place(NamedTuple):
    """The position of one warpgroup's share of a tile, or of one chunk of that.

    Attributes:
      expert: The tile's expert.
      row: The first row, in a matrix `[M, N]`.
      column: The first column.
    """

    expert: Array
    row: Array
    column: Array


class Chunking(NamedTuple):
    """How a warpgroup's share of a tile is cut into chunks.

    Attributes:
      share: The rows and columns of the share. Its rows are cut into bands.
      chunk: The rows of a band, and the columns of a chunk.
      layout: The layout of a chunk in registers.
    """

    share: tuple[int, int]
    chunk: tuple[int, int]
    layout: Any


Chunk = tuple[Place, Arrays]  # A chunk's position, and its part of each output.
StoreMatrix = Callable[[Array, Ref, Place], None]  # Stores a chunk at its place in a matrix.


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """The epilogue inside a kernel.

    Attributes:
      gemm: The GEMM, as `operands.prepare` returned it.
      chunking: The sizes.
      inputs: The inputs, in global memory.
      outputs: For each of the GEMM's outputs, its arrays in global memory.
    """

    gemm: Gemm
    chunking: Chunking
    inputs: Operands[Ref]
    outputs: list[OutputArrays[Ref]]

    def load_vectors(self, place: Place) -> list[Arrays]:
        """Returns, for each band of the share at `place`, its part of each vector in `per_row`."""
        (num_rows, _), (band_m, _), layout = self.chunking
        vectors = [x for x in self.inputs.per_row if x.ndim == 1]
        return [
            [load_vector(x.at[pl.ds(place.row + row, band_m)], 0, layout) for x in vectors]
            for row in range(0, num_rows, band_m)
        ]

    def chunks(
        self,
        place: Place,
        vectors: list[Arrays],
        read_accumulators: Callable[[int, int], Arrays],
        read_matrix: Callable[[int, int, int], Array],
    ) -> Iterator[Chunk]:
        """Applies the epilogue chunk by chunk.

        Args:
          place: The position of this warpgroup's share of the tile.
          vectors: What `load_vectors` returned.
          read_accumulators: Maps a chunk's first row and column within the share to its part of
            each accumulator.
          read_matrix: Maps an index among the matrices of `per_row`, and such a row and column, to
            the chunk's part of that matrix.
        """
        (_, tile_n), (band_m, chunk_n), _ = self.chunking
        for band, loaded in enumerate(vectors):
            for offset in range(0, tile_n, chunk_n):
                start = band * band_m, offset
                chunk = Place(place.expert, place.row + start[0], place.column + offset)
                accumulators = read_accumulators(*start)
                per_row = self._per_row(loaded, read_matrix, start)
                per_expert = [self._per_expert(x, chunk) for x in self.inputs.per_expert]
                yield chunk, call_rewritten(self.gemm.epilogue, accumulators, per_row, per_expert)

    def store(self, chunks: Iterable[Chunk], store_matrix: StoreMatrix) -> None:
        """Stores all the chunks of one tile. `store_matrix` must clip a chunk to its matrix."""
        for place, results in chunks:
            for arguments in zip(self.gemm.outputs, results, self.outputs, strict=True):
                self._store(store_matrix, place, *arguments)

    def broadcast(self, vector: Array, shape: tuple[int, ...], axis: int) -> Array:
        """Broadcasts a vector to a chunk. A kernel that must name each layout overrides this."""
        return broadcast_vector(vector, shape, axis)

    def _per_row(
        self, loaded: Arrays, read_matrix: Callable[[int, int, int], Array], start: tuple[int, int]
    ) -> Arrays:
        vectors, matrices = iter(loaded), iter(range(len(self.inputs.per_row)))
        return [
            self.broadcast(next(vectors).astype(jnp.float32), self.chunking.chunk, 0)
            if x.ndim == 1
            else read_matrix(next(matrices), *start).astype(jnp.float32)
            for x in self.inputs.per_row
        ]

    def _per_expert(self, vectors: Ref, place: Place) -> Array:
        """Loads one of `per_expert` for a chunk, with zeros past the end of N."""
        ((_, tile_n), shape, layout), n = self.chunking, vectors.shape[1]
        if n == 1:
            scalar = vectors[place.expert, 0].astype(jnp.float32)
            return plgpu.layout_cast(jnp.full(shape, scalar), layout)

        def load(start: Array, size: int) -> Array:
            columns = pl.ds(pl.multiple_of(jnp.minimum(start, n - size), size), size)
            vector = load_vector(vectors.at[place.expert, columns], 1, layout).astype(jnp.float32)
            if n % tile_n:
                vector = jnp.where(jnp.full(size, start) < n, vector, 0)
            return self.broadcast(vector, (shape[0], size), 1)

        size = min(shape[1], GRANULE)
        return jnp.concatenate([load(place.column + i, size) for i in range(0, shape[1], size)], 1)

    def _store(
        self,
        store_matrix: StoreMatrix,
        place: Place,
        output: Output,
        chunk: Array,
        refs: OutputArrays[Ref],
    ) -> None:
        """Stores a chunk of one output. Row sums and scales go straight to global memory."""
        ((_, tile_n), (band_m, chunk_n), _), n = self.chunking, self.gemm.n
        index, entries = lax.div(place.column, chunk_n), pl.ds(place.row, band_m)

        def store_vector(at: tuple[object, object], vector: Array) -> None:
            @pl.when(place.column < n if n % tile_n else True)
            def _() -> None:
                refs["vectors"][at] = vector

        if isinstance(output, SumRows):
            store_vector((index, entries), chunk.sum(axis=1))
            return
        if isinstance(output, Requantize):
            chunk = chunk.astype(jnp.float32)
            amax, inverses = jnp.max(jnp.abs(chunk), axis=1), None
            if output.as_exponents:
                scales, inverses = codes.exponent_for(amax)
            else:
                scales = codes.scale_for(amax, output)
            store_vector((entries, index), scales)
            inverses = 1 / scales if inverses is None else inverses
            chunk = codes.as_e4m3(chunk * self.broadcast(inverses, chunk.shape, 0))
        store_matrix(chunk, refs["matrix"], place)
