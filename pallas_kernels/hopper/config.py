"""The tile sizes and the shared memory of the Hopper GEMM kernel.

A thread block computes a tile `[tile_m, tile_n]` of each accumulator, in steps of `tile_k`. Its
consumers split the tile's rows between them. Along N, the accumulators of gate and up lie side by
side. They are multiplied in pieces of `piece_n` columns, and pass through the epilogue in chunks of
`chunk_n` columns.
"""

import dataclasses
import math
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jmoe.pallas_kernels.base import BLOCK, Gemm, Leaf, Requantize, Store, SumRows, Target
from jmoe.pallas_kernels.hopper.operands import Inputs, Mode
from jmoe.pallas_kernels.hopper.staging import staging_buffers
from jmoe.pallas_kernels.hopper.tiles import (
    GRANULE,
    MAX_TILE_N,
    WGMMA_M,
    Buffer,
    choose_tile_n,
    num_stages,
)


class Scratch(NamedTuple, Generic[Leaf]):
    """The buffers in shared memory that are not part of the ring.

    Attributes:
      staging: The buffers that results are stored through, by the name of their dtype.
      epilogue_tiles: For each matrix `[M, N]` that the epilogue reads, each consumer's rows of the
        current tile: `[consumers, consumer_m, tile_n]`.
      dequantized: In the mode `"dequantize"`, two steps' weights as floats: `[2, columns, 128]`.
    """

    staging: dict[str, Leaf]
    epilogue_tiles: list[Leaf]
    dequantized: Leaf | None


@dataclasses.dataclass(frozen=True)
class KernelConfig:
    """A GEMM with its `tile_n` chosen, from which every other size of the kernel follows.

    Attributes:
      gemm: The GEMM, as `operands.prepare` returned it.
      inputs: The kernel's inputs, of which only the shapes and dtypes are read.
      mode: Which operands are quantized.
      scales_by_column: Whether each FP8 step loads a scale for every column.
      tile_n: The columns of a tile of each accumulator.
    """

    gemm: Gemm
    inputs: Inputs[Array]
    mode: Mode
    scales_by_column: bool
    tile_n: int

    @property
    def num_consumers(self) -> int:
        """The consumer warpgroups. Two would need a barrier to share dequantized weights."""
        return 2 if self.gemm.tile_m > WGMMA_M and self.mode != "dequantize" else 1

    @property
    def consumer_m(self) -> int:
        """The rows that one consumer multiplies, which are never fewer than a wgmma's."""
        return max(self.gemm.tile_m // self.num_consumers, WGMMA_M)

    @property
    def tile_k(self) -> int:
        """The extent of a step along K. Tall tiles of floats take half, so that more stages fit."""
        return GRANULE if self.mode == "floats" and self.num_consumers == 2 else BLOCK

    @property
    def piece_n(self) -> int:
        """The columns of a weight in one TMA copy, and in FP8 also the columns of one wgmma."""
        return min(self.tile_n, BLOCK) if self.mode == "fp8" else self.tile_n

    @property
    def chunk_n(self) -> int:
        """The columns that pass through the epilogue at once.

        Quantizing needs a whole block of columns. A derivative needs many registers, so it is given
        few columns.
        """
        if isinstance(self.gemm.outputs[0], Requantize):
            return BLOCK
        return GRANULE // 2 if self.has_epilogue_tiles else GRANULE

    @property
    def has_epilogue_tiles(self) -> bool:
        """Whether the epilogue reads matrices `[M, N]`, as an activation's derivative does."""
        return any(x.ndim == 2 for x in self.inputs.per_row)

    @property
    def num_accumulators(self) -> int:
        return len(self.inputs.weights[0])

    @property
    def padded_n(self) -> int:
        return self.inputs.weights[0][0].values.shape[2 if self.gemm.transposed else 1]

    @property
    def n_tiles(self) -> int:
        return math.ceil(self.padded_n / self.tile_n)

    @property
    def steps_per_term(self) -> int:
        return math.ceil(self.inputs.lhs[0].shape[1] / self.tile_k)

    @property
    def steps_per_tile(self) -> int:
        """The steps of all terms, which run one after another as if K were that much longer."""
        return len(self.inputs.lhs) * self.steps_per_term

    @property
    def copies_per_part(self) -> tuple[int, ...]:
        """The TMA copies in each part of a stage.

        In FP8 each piece of the weights is a part, and the lhs arrives with the first. Otherwise
        the whole stage is one part.
        """
        num_pieces = self.num_accumulators * self.tile_n // self.piece_n
        return (2, *[1] * (num_pieces - 1)) if self.mode == "fp8" else (1 + num_pieces,)

    @property
    def num_stages(self) -> int:
        return num_stages(self.stage(), jax.tree.leaves(self.scratch()))

    def stage(self) -> list[Buffer]:
        """Returns the buffers of one stage: the lhs, and the weights side by side along N."""
        lhs, weight = self.inputs.lhs[0], self.inputs.weights[0][0].values
        stored_k = self.tile_k // (2 if weight.dtype == jnp.uint8 else 1)
        shape = self.num_accumulators * self.tile_n, stored_k
        return [
            Buffer((self.num_consumers * self.consumer_m, self.tile_k), lhs.dtype, _row_bytes(lhs)),
            Buffer(
                shape[::-1] if self.gemm.transposed else shape, weight.dtype, _row_bytes(weight)
            ),
        ]

    def scratch(self) -> Scratch[Buffer]:
        """Returns the buffers that a thread block needs beside its stages."""
        stored_dtypes = [
            output.dtype if isinstance(output, Store) else jnp.dtype(jnp.float8_e4m3fn)
            for output in self.gemm.outputs
            if not isinstance(output, SumRows)
        ]
        rows = self.num_consumers, self.consumer_m
        dequantized_shape = 2, self.num_accumulators * self.tile_n, BLOCK
        dequantized = Buffer(dequantized_shape, self.inputs.lhs[0].dtype)
        return Scratch(
            staging_buffers(stored_dtypes, (*rows, self.chunk_n), self.padded_n),
            [
                Buffer((*rows, self.tile_n), x.dtype, self.chunk_n * x.dtype.itemsize)
                for x in self.inputs.per_row
                if x.ndim == 2
            ],
            dequantized if self.mode == "dequantize" else None,
        )

    def fits_registers(self) -> bool:
        """Returns whether a consumer can hold its accumulators without spilling.

        They may take 256 columns, or half as many if the registers must also hold a scale for each
        column, the weights that are being dequantized, or a derivative.
        """
        is_crowded = self.scales_by_column or self.mode == "dequantize" or self.has_epilogue_tiles
        return self.num_accumulators * self.tile_n <= (BLOCK if is_crowded else MAX_TILE_N)


def choose_config(
    gemm: Gemm, inputs: Inputs[Array], mode: Mode, scales_by_column: bool, target: Target
) -> KernelConfig:
    """Chooses `tile_n`. The other arguments are the fields of `KernelConfig`, and the device."""
    configs = {
        tile_n: KernelConfig(gemm, inputs, mode, scales_by_column, tile_n)
        for tile_n in (MAX_TILE_N, BLOCK, GRANULE)
    }
    n = configs[BLOCK].padded_n
    stages = {
        tile_n: config.num_stages
        for tile_n, config in configs.items()
        if config.fits_registers()
        and tile_n >= config.chunk_n
        # Dequantizing loads scales that are not padded to whole tiles, so the tiles must end at N.
        and (mode != "dequantize" or n % tile_n == 0)
    }
    return configs[choose_tile_n(stages, n, len(inputs.schedule.tile_experts), target)]


def _row_bytes(x: Array) -> int:
    return x.shape[-1] * x.dtype.itemsize
