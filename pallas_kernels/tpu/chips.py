"""What differs between TPU generations."""

import re
from typing import NamedTuple

from jmoe.pallas_kernels.contract import Target

LANES = 128
_MIB = 2**20


class Chip(NamedTuple):
    """One core.

    Attributes:
      vmem: The bytes of VMEM that a kernel asks for, a little less than there are.
      has_e4m3fn: Whether the hardware has that type. For the others the compiler converts it.
    """

    vmem: int
    has_e4m3fn: bool

    @property
    def room(self) -> int:
        """The bytes for buffers and tiles. The rest is left to the compiler's spills."""
        return self.vmem * 3 // 4


def chip_of(target: Target) -> Chip:
    """An unknown device, such as the interpreter's CPU, counts as the smallest kind."""
    found = re.match(r"TPU ?v?(\d+)", target.device_kind)
    is_lite = re.search(r"lite|\de\b", target.device_kind) is not None
    return Chip((120 if is_lite else 60) * _MIB, found is not None and int(found[1]) >= 7)
