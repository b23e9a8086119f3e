"""Both forward products in one kernel, so that the hidden activation never reaches HBM."""

from typing import Any

import jax.numpy as jnp

from jmoe.pallas_kernels.api import Product
from jmoe.pallas_kernels.base import Gemm, Matrix, Operands, Requantize, Target
from jmoe.pallas_kernels.tpu import steps
from jmoe.pallas_kernels.tpu.blocks import Inputs, Tiling
from jmoe.pallas_kernels.tpu.call import over_row_tiles, vmem_bytes
from jmoe.pallas_kernels.tpu.chips import chip_of


def fits(first: Product, second: Product, target: Target) -> bool:
    """Whether VMEM holds a whole expert twice, and down takes the hidden columns in their order.

    The one column tile of this kernel would leave a second core idle.
    """
    if chip_of(target).cores > 1 or second.operands.terms[0].weights[0].values.dtype == jnp.uint8:
        return False
    needed = vmem_bytes(_whole(*first[:2])) + vmem_bytes(_whole(*second[:2]), with_rows=False)
    return needed <= chip_of(target).room


def multiply(
    first: Gemm, second: Gemm, operands: tuple[Operands, Operands], target: Target
) -> tuple[list[Any], list[Any]]:
    """The first product's outputs but the hidden activation, and those of the second."""
    chip, tilings = chip_of(target), (_whole(first, operands[0]), _whole(second, operands[1]))
    stored = [(tilings[0], o) for o in first.outputs[1:]] + [
        (tilings[1], o) for o in second.outputs
    ]

    def step(inputs: list[Inputs], outputs: list[Any], scratch: Any) -> None:
        x = steps.load_rows(inputs[0].terms[0][0], scratch)
        hidden, *tiles = steps.compute(tilings[0], [x], inputs[0], chip)
        kind = first.outputs[0]
        rows = steps.requantize(hidden, kind) if isinstance(kind, Requantize) else Matrix(hidden)
        tiles += steps.compute(tilings[1], [rows], inputs[1], chip)
        for (tiling, output), tile, references in zip(stored, tiles, outputs, strict=True):
            steps.store(tiling, output, tile, *references)

    outputs = [tiling.output(output) for tiling, output in stored]
    arrays = over_row_tiles("jmoe_mlp", step, tilings, outputs, target)
    results = [t.result(output, *pair) for (t, output), pair in zip(stored, arrays, strict=True)]
    return results[: len(first.outputs) - 1], results[len(first.outputs) - 1 :]


def _whole(gemm: Gemm, operands: Operands) -> Tiling:
    return Tiling(gemm, operands, gemm.width)
