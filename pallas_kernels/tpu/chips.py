"""What differs between TPU generations."""

import math
import re
from typing import NamedTuple

from jmoe.pallas_kernels.base import Target

LANES = 128
_MIB = 2**20


class Chip(NamedTuple):
    """One device.

    Attributes:
      vmem: The bytes of VMEM that a kernel asks of a core, a little less than there are.
      has_e4m3fn: Whether the hardware has that type. For the others the compiler converts it.
      cores: The cores that share out a kernel's column tiles: two on v5p.
    """

    vmem: int
    has_e4m3fn: bool
    cores: int

    @property
    def room(self) -> int:
        """The bytes for buffers and tiles. The rest is left to the compiler's spills."""
        return self.vmem * 3 // 4

    def tile_size(self, size: int, most: int) -> int:
        """Splits an axis evenly over the cores, into tiles of whole MXU widths up to `most`."""
        width = 2 * LANES // self.cores  # v5p's MXU is half as wide.
        count = self.cores * math.ceil(size / (most - most % width) / self.cores)
        return min(width * math.ceil(size / count / width), size)


def chip_of(target: Target) -> Chip:
    """An unknown device, such as the interpreter's CPU, counts as the smallest kind."""
    found = re.match(r"TPU ?v?(\d+)", target.device_kind)
    is_lite = re.search(r"lite|\de\b", target.device_kind) is not None
    generation = int(found[1]) if found else 0
    cores = 2 if generation == 5 and not is_lite else 1
    return Chip((120 if is_lite else 60) * _MIB, generation >= 7, cores)
