"""What differs between TPU generations."""

import math
import re
from typing import NamedTuple

from jmoe.pallas_kernels.base import Target

LANES = 128  # The width of a vector register. Memory pads an array's last axis to a multiple of it.
_MIB = 2**20


class Chip(NamedTuple):
    """The properties of one TPU device that the kernels depend on.

    Attributes:
      vmem_limit: The bytes of VMEM that a kernel asks of a core, a little less than the core has.
      has_e4m3fn: Whether the hardware has that FP8 type. On other chips the compiler converts it.
      cores: The cores that share a kernel's column tiles between them: two on v5p, otherwise one.
    """

    vmem_limit: int
    has_e4m3fn: bool
    cores: int

    @property
    def vmem_budget(self) -> int:
        """The bytes that a kernel may plan to use. The rest is left to the compiler's spills."""
        return self.vmem_limit * 3 // 4

    def tile_size(self, size: int, limit: int) -> int:
        """Returns a tile size up to `limit` that splits an axis of `size` evenly over the cores.

        The tile is a whole number of MXU widths, unless it covers the whole axis.
        """
        mxu = 2 * LANES // self.cores  # The MXU of v5p, the chip with two cores, is half as wide.
        num_tiles = self.cores * math.ceil(size / (limit - limit % mxu) / self.cores)
        return min(mxu * math.ceil(size / num_tiles / mxu), size)


def chip_of(target: Target) -> Chip:
    """Looks up a device by its kind. An unknown one, such as a CPU, gets the smallest limits."""
    found = re.match(r"TPU ?v?(\d+)", target.device_kind)
    is_lite = re.search(r"lite|\de\b", target.device_kind) is not None
    generation = int(found[1]) if found else 0
    cores = 2 if generation == 5 and not is_lite else 1
    return Chip((120 if is_lite else 60) * _MIB, generation >= 7, cores)
