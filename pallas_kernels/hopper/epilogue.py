"""How a consumer feeds `gpu.epilogue`: from its registers, with TMA for the matrices."""

import dataclasses
from collections.abc import Iterator

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Arrays, Operands, OutputArrays, Ref
from jmoe.pallas_kernels.gpu import epilogue
from jmoe.pallas_kernels.gpu.epilogue import Chunk, Chunking, Place
from jmoe.pallas_kernels.gpu.fragments import part_of
from jmoe.pallas_kernels.gpu.launch import Shared, warpgroup
from jmoe.pallas_kernels.gpu.staging import Stores
from jmoe.pallas_kernels.gpu.tiles import WGMMA_M
from jmoe.pallas_kernels.hopper.config import KernelConfig, Scratch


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
        return self._shared.load_vectors(place)

    def chunks(self, pieces: Arrays, vectors: list[Arrays], place: Place) -> Iterator[Chunk]:
        """Applies the epilogue chunk by chunk, and yields each one's place and its outputs.

        Args:
          pieces: The result of the mainloop.
          vectors: What `fetch` returned.
          place: The position of this consumer's share of the tile.
        """
        config, shape = self.config, (WGMMA_M, self.config.chunk_n)

        def read_accumulators(row: int, column: int) -> Arrays:
            starts = range(column, config.num_accumulators * config.tile_n, config.tile_n)
            return [part_of(pieces, (row, start), shape) for start in starts]

        def read_matrix(index: int, row: int, column: int) -> Array:
            chunk = warpgroup(), pl.ds(row, shape[0]), pl.ds(column, shape[1])
            return self.scratch.epilogue_tiles[index].ref[chunk]

        if self.tiles_full is not None:
            plgpu.barrier_wait(self.tiles_full.at[warpgroup()])
        yield from self._shared.chunks(place, vectors, read_accumulators, read_matrix)

    def store(self, chunks: Iterator[Chunk]) -> None:
        """Stores all the chunks of one tile, the matrices by TMA."""
        stores, num_rows = Stores(self.scratch.staging), min(self.config.copied_m, WGMMA_M)

        def store_matrix(chunk: Array, matrix: Ref, place: Place) -> None:
            rows = pl.ds(place.row, num_rows)
            stores.store([chunk], lambda i, size: matrix.at[rows, pl.ds(place.column + i, size)])

        self._shared.store(chunks, store_matrix)

    @property
    def _shared(self) -> epilogue.Epilogue:
        config = self.config
        share, chunk = (config.consumer_m, config.tile_n), (WGMMA_M, config.chunk_n)
        chunking = Chunking(share, chunk, plgpu.Layout.WGMMA)
        return epilogue.Epilogue(config.gemm, chunking, self.inputs, self.outputs)
