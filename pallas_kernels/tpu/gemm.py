"""The TPU GEMM kernel, which runs gate and up, down, and the gradients of their inputs.

A grid step multiplies one row tile by one column tile of its expert, over all of K, so no
accumulator is carried between steps. The row tiles are the inner axis of the grid. An expert's
weights therefore stay in VMEM for all of its row tiles, and the grid can end at the last occupied
one. Decoding uses the same kernel with a smaller `tile_m`.
"""

from collections.abc import Sequence

from jax import Array

from jmoe.pallas_kernels.base import BLOCK, Gemm, Operands, OutputArrays, Ref, Result, Target
from jmoe.pallas_kernels.tpu import steps
from jmoe.pallas_kernels.tpu.call import launch, vmem_bytes
from jmoe.pallas_kernels.tpu.chips import chip_of
from jmoe.pallas_kernels.tpu.tiling import Inputs, Tiling

_MXU_COLUMNS = 256
_MAX_TILE_N = 2048


def run(gemm: Gemm, operands: Operands[Array], target: Target) -> list[Result]:
    """Runs a GEMM, and returns one result for each of `gemm.outputs`."""
    tiling = _choose_tiling(gemm, operands, target)

    def step(
        inputs: list[Inputs[Ref]], outputs: list[OutputArrays[Ref]], scratch: Sequence[Ref]
    ) -> None:
        lhs = steps.load_lhs(tiling, inputs[0], scratch)
        tiles = steps.compute(tiling, lhs, inputs[0], chip_of(target))
        for output, tile, refs in zip(gemm.outputs, tiles, outputs, strict=True):
            steps.store(tiling, output, tile, refs)

    outputs = [tiling.output(output) for output in gemm.outputs]
    written = launch("jmoe_rows", step, [tiling], outputs, target)
    return [tiling.result(*pair) for pair in zip(gemm.outputs, written, strict=True)]


def _choose_tiling(gemm: Gemm, operands: Operands[Array], target: Target) -> Tiling:
    """Chooses the widest tile that fits in VMEM, since each column tile reads all rows again."""
    chip = chip_of(target)
    sizes = {chip.tile_size(gemm.n, limit) for limit in range(_MAX_TILE_N, 0, -_MXU_COLUMNS)}
    tilings = (Tiling(gemm, operands, tile_n) for tile_n in sorted(sizes, reverse=True))
    narrowest = Tiling(gemm, operands, min(BLOCK, gemm.n))
    return next((tiling for tiling in tilings if vmem_bytes(tiling) <= chip.vmem_budget), narrowest)
