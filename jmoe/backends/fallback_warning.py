"""The warning that `backend="auto"` leaves GEMMs on a GPU to the loops of `xla`.

Such a loop runs as often as the routing says, so a GPU waits for the host on every trip. Nothing
else tells the user of that.
"""

import warnings

from jax.sharding import AbstractDevice

_given: set[tuple[str, str]] = set()  # The device and the cause of each warning in this process.


def is_gpu(device: AbstractDevice) -> bool:
    """Returns whether a device is a GPU of any make."""
    return device.platform in ("gpu", "cuda", "rocm")


def warn_once(device: AbstractDevice, cause: str) -> None:
    """Warns, unless this process has already done so for the same device and cause."""
    if (device.device_kind, cause) in _given:
        return
    _given.add((device.device_kind, cause))
    warnings.warn(
        f"jmoe runs GEMMs on the {device.device_kind} in loops of XLA, which wait for the host on "
        f"every trip, because {cause}. To choose the loops without this warning, pass "
        "backend='xla'.",
        RuntimeWarning,
        stacklevel=1,
    )
