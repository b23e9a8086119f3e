"""How the consumer feeds `gpu.epilogue`: from tensor memory, and with TMA for the stores.

The matrices that an epilogue reads come straight from global memory. The multiplier works on the
next tile meanwhile, and the stages keep the shared memory that those tiles would take.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import BLOCK, Arrays, Operands, OutputArrays, Ref
from jmoe.pallas_kernels.blackwell.config import KernelConfig
from jmoe.pallas_kernels.blackwell.ring_type import LANES
from jmoe.pallas_kernels.blackwell.sums import CHUNK_N, LAYOUT
from jmoe.pallas_kernels.gpu import epilogue
from jmoe.pallas_kernels.gpu.epilogue import Chunk, Chunking, Place
from jmoe.pallas_kernels.gpu.launch import Shared
from jmoe.pallas_kernels.gpu.staging import Stores


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """The epilogue inside the kernel.

    Attributes:
      config: The sizes.
      inputs: The inputs, in global memory.
      outputs: For each of the GEMM's outputs, its arrays in global memory.
      staging: The buffers that the matrices are stored through.
    """

    config: KernelConfig
    inputs: Operands[Ref]
    outputs: list[OutputArrays[Ref]]
    staging: dict[str, Shared]

    def load_vectors(self, place: Place) -> list[Arrays]:
        """Loads a tile's part of each vector in `per_row`."""
        return self._shared().load_vectors(place)

    def chunks(
        self, place: Place, vectors: list[Arrays], read: Callable[[int], Arrays]
    ) -> Iterator[Chunk]:
        """Applies the epilogue to one pass. `read` maps a chunk's offset to its accumulators."""
        matrices, shared = [x for x in self.inputs.per_row if x.ndim == 2], self._shared()

        def read_matrix(index: int, _: int, offset: int) -> Array:
            # A chunk past the end of N reads the last one. Its accumulators are zero.
            start = jnp.minimum(place.column + offset, matrices[index].shape[1] - CHUNK_N)
            at = pl.ds(place.row, LANES), pl.ds(pl.multiple_of(start, CHUNK_N), CHUNK_N)
            return plgpu.load(matrices[index].at[at], layout=LAYOUT, optimized=False)

        return shared.chunks(place, vectors, lambda _, offset: read(offset), read_matrix)

    def store(self, chunks: Iterable[Chunk]) -> None:
        """Stores all the chunks of one pass."""
        stores = Stores(self.staging)

        def store_matrix(chunk: Array, matrix: Ref, place: Place) -> None:
            rows = pl.ds(place.row, self.config.copied_m)
            stores.store([chunk], lambda i, size: matrix.at[rows, pl.ds(place.column + i, size)])

        if not self.config.requantizes:
            self._shared().store(chunks, store_matrix)
            return
        # Quantizing needs a whole block of columns, so the first output's chunks are collected.
        firsts = []
        for place, (first, *others) in chunks:
            self._shared(slice(1, None)).store([(place, others)], store_matrix)
            firsts.append((place, first))
        block = jnp.concatenate([chunk for _, chunk in firsts], axis=1)
        self._shared(slice(1), BLOCK).store([(firsts[0][0], [block])], store_matrix)

    def _shared(self, outputs: slice = slice(None), chunk_n: int = CHUNK_N) -> epilogue.Epilogue:
        gemm = dataclasses.replace(self.config.gemm, outputs=self.config.gemm.outputs[outputs])
        chunking = Chunking((LANES, self.config.pass_n), (LANES, chunk_n), LAYOUT)
        return epilogue.Epilogue(gemm, chunking, self.inputs, self.outputs[outputs])
