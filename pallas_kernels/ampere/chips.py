"""What the chips differ in, as far as these kernels care."""

from jmoe.pallas_kernels.base import Target
from jmoe.pallas_kernels.gpu.chips import CHIPS, Chip, chip_of


def chip_for(target: Target) -> Chip:
    """Returns the chip that kernels are built for. The interpreter takes a CPU for an A100."""
    return chip_of(target.device_kind) or CHIPS[80]


def multiplies_fp8(chip: Chip) -> bool:
    return chip.capability >= 89
