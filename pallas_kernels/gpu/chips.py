"""Which NVIDIA GPU a device is.

A program may be compiled for a device that is not there, of which JAX knows only the name. So the
name decides.
"""

import re
from typing import NamedTuple


class Chip(NamedTuple):
    """The GPUs of one compute capability.

    Attributes:
      capability: The compute capability, such as 90 for sm_90.
      shared_memory: The most bytes of shared memory that one thread block may have.
      device_kinds: A pattern that is found in the `device_kind` of each.
    """

    capability: int
    shared_memory: int
    device_kinds: str


CHIPS = {
    chip.capability: chip
    for chip in (
        Chip(80, 163 * 2**10, r"\bA(100X?|800|30X?)\b"),
        Chip(86, 99 * 2**10, r"\bA(10[GM]?|16|2|40)\b|\bRTX (A\d{3,4}|30[5-9]0)\b"),
        Chip(89, 99 * 2**10, r"\bL(2|4|20|40S?)\b|\bRTX 40[5-9]0D?\b|\bAda\b"),
        Chip(90, 227 * 2**10, r"\bG?H(100|200|800|20)\b"),
        Chip(100, 227 * 2**10, r"\bG?B[12]00\b"),
        Chip(120, 99 * 2**10, r"\bRTX (50[5-9]0D?|PRO \d{3,4}D?)\b"),
    )
}


def chip_of(device_kind: str) -> Chip | None:
    """Returns the chip of a device, or `None` if it is no GPU that the kernels know."""
    return next((x for x in CHIPS.values() if re.search(x.device_kinds, device_kind)), None)
