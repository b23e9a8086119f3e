"""The fused MLP: both forward GEMMs in one kernel, so that the hidden activation stays in VMEM.

A grid step takes one row tile through gate and up, the activation, and down. Down needs whole rows
of the hidden activation, so each GEMM has a single column tile, and VMEM holds whole experts.
"""

from collections.abc import Sequence

import jax.numpy as jnp

from jmoe.pallas_kernels.base import (
    GemmPair,
    Matrix,
    OperandsPair,
    OutputArrays,
    Ref,
    Requantize,
    Result,
    Target,
)
from jmoe.pallas_kernels.tpu import steps
from jmoe.pallas_kernels.tpu.call import launch, vmem_bytes
from jmoe.pallas_kernels.tpu.chips import chip_of
from jmoe.pallas_kernels.tpu.tiling import Inputs, Tiling


def fits(gemms: GemmPair, operands: OperandsPair, target: Target) -> bool:
    """Returns whether these GEMMs can be fused. VMEM must hold a whole expert, double-buffered."""
    chip, (up, down) = chip_of(target), _tilings(gemms, operands)
    if chip.cores > 1:  # A single column tile would leave the second core idle.
        return False
    if down.operands.terms[0].weights[0].values.dtype == jnp.uint8:
        return False  # 4-bit weights need XLA to reorder the columns of their lhs.
    return vmem_bytes(up) + vmem_bytes(down, with_lhs=False) <= chip.vmem_budget


def run(
    gemms: GemmPair, operands: OperandsPair, target: Target
) -> tuple[list[Result], list[Result]]:
    """Returns the results of the first GEMM, without the hidden activation, and of the second."""
    chip, (up, down) = chip_of(target), _tilings(gemms, operands)
    hidden_output, *residuals = up.gemm.outputs
    stored = [(up, output) for output in residuals]
    stored += [(down, output) for output in down.gemm.outputs]

    def step(
        inputs: list[Inputs[Ref]], outputs: list[OutputArrays[Ref]], scratch: Sequence[Ref]
    ) -> None:
        hidden, *tiles = steps.compute(up, steps.load_lhs(up, inputs[0], scratch), inputs[0], chip)
        lhs = Matrix(hidden)
        if isinstance(hidden_output, Requantize):
            lhs = Matrix(*steps.requantize(hidden, hidden_output), (1, hidden_output.block))
        tiles += steps.compute(down, [lhs], inputs[1], chip)
        for (tiling, output), tile, refs in zip(stored, tiles, outputs, strict=True):
            steps.store(tiling, output, tile, refs)

    outputs = [tiling.output(output) for tiling, output in stored]
    written = launch("jmoe_mlp", step, [up, down], outputs, target)
    results = [
        tiling.result(output, arrays)
        for (tiling, output), arrays in zip(stored, written, strict=True)
    ]
    return results[: len(residuals)], results[len(residuals) :]


def _tilings(gemms: GemmPair, operands: OperandsPair) -> list[Tiling]:
    return [Tiling(gemm, arrays, gemm.n) for gemm, arrays in zip(gemms, operands, strict=True)]
