"""The choices of a GPU kernel that only a measurement can make, and the table of measured ones.

A kernel's name spells out its formats and sizes, so it is the key of its choices. `tuned.json` maps
each `device_kind` to the names of kernels, and each name to fields of `Choices`. It is written by
`python -m benchmarks.gpu`, which enters a choice only after it has given right results there.
"""

import dataclasses
import functools
import importlib.resources
import json

EVERY_KERNEL = "*"  # The name whose choices hold for each kernel that has none of its own.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choices:
    """How to build one kernel. A kernel ignores a choice that does not fit it.

    Attributes:
      tile_n: The columns of a tile: 64, 128 or 256. `None` leaves them to the kernel.
      max_stages: The most stages of the ring, at least 2.
      raster_m: The row tiles that run at the same time, and so find each other's weights in L2.
      gather: Whether the kernel gathers each row's token as it loads it. Otherwise XLA does.
        On Blackwell the kernel always does, except in pairs.
      multicast: Whether pairs of thread blocks share the loads of their rows. On Blackwell they
        share the weights, and each instruction.
      ping_pong: Whether the two consumers take turns at whole tiles, so that one multiplies during
        the other's epilogue. Otherwise each takes half the rows of every tile.
    """

    tile_n: int | None = None
    max_stages: int = 8
    raster_m: int = 8
    gather: bool = False
    multicast: bool = False
    ping_pong: bool = False


Tuning = tuple[tuple[str, Choices], ...]  # Kernels' names with their choices. It can be hashed.


@functools.cache
def tuned(device_kind: str) -> Tuning:
    """Returns the choices that were measured on this kind of device, if any were."""
    table = json.loads((importlib.resources.files(__package__) / "tuned.json").read_bytes())
    return tuple((name, Choices(**fields)) for name, fields in table.get(device_kind, {}).items())


def choices_for(name: str, tuning: Tuning) -> Choices:
    """Returns the choices of the kernel with this name."""
    by_name = dict(tuning)
    return by_name.get(name) or by_name.get(EVERY_KERNEL) or Choices()
