"""The products over rows on TPU: gate and up, down, and both gradients of the input.

A grid step multiplies one row tile by one column tile of its expert, over all of K, so there is no
accumulator to carry. Row tiles are the inner axis: an expert's weights stay in VMEM for all of its
tiles, and the grid ends at the last occupied one. Decoding differs only in its low tiles.
"""

from typing import Any

from jmoe.pallas_kernels.base import BLOCK, Gemm, Operands, Target
from jmoe.pallas_kernels.tpu import steps
from jmoe.pallas_kernels.tpu.blocks import Inputs, Tiling
from jmoe.pallas_kernels.tpu.call import over_row_tiles, vmem_bytes
from jmoe.pallas_kernels.tpu.chips import chip_of

_MXU_COLUMNS = 256
_WIDEST = 2048


def multiply(gemm: Gemm, operands: Operands, target: Target) -> list[Any]:
    """One result for each of `gemm.outputs`."""
    tiling = _choose_tiling(gemm, operands, target)

    def step(inputs: list[Inputs], outputs: list[Any], scratch: Any) -> None:
        rows = [steps.load_rows(x, scratch) for x, _ in inputs[0].terms]
        tiles = steps.compute(tiling, rows, inputs[0], chip_of(target))
        for output, tile, references in zip(gemm.outputs, tiles, outputs, strict=True):
            steps.store(tiling, output, tile, *references)

    outputs = [tiling.output(output) for output in gemm.outputs]
    results = over_row_tiles("jmoe_rows", step, [tiling], outputs, target)
    return [tiling.result(o, *arrays) for o, arrays in zip(gemm.outputs, results, strict=True)]


def _choose_tiling(gemm: Gemm, operands: Operands, target: Target) -> Tiling:
    """The fewest column tiles that fit, since each reads all rows again."""
    if target.tile_columns is not None:
        return Tiling(gemm, operands, min(target.tile_columns, gemm.width))
    chip = chip_of(target)
    sizes = {chip.tile_size(gemm.width, most) for most in range(_WIDEST, 0, -_MXU_COLUMNS)}
    tilings = (Tiling(gemm, operands, columns) for columns in sorted(sizes, reverse=True))
    narrowest = Tiling(gemm, operands, min(BLOCK, gemm.width))
    return next((tiling for tiling in tilings if vmem_bytes(tiling) <= chip.room), narrowest)
