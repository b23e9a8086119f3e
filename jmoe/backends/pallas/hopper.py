"""The `hopper` backend: what it needs, and how many rows its tiles have."""

import dataclasses
import re

import jax

from jmoe.backends.base import Backend, BackendContext, ExpertsSpec
from jmoe.backends.grouped.mlp import GroupedMlp
from jmoe.backends.pallas.gemm import PallasGemm, decoding_tile_m, make_kernels
from jmoe.pallas_kernels.hopper import MINIMUM_JAX


@dataclasses.dataclass(frozen=True)
class HopperGemm(PallasGemm):
    """The grouped GEMMs on NVIDIA Hopper GPUs (sm_90a), such as the H100 and the H200."""

    dtypes = ("bfloat16", "float16")
    device_kinds = r"\bG?H(100|200|800|20)\b"

    def unsupported_hardware(self, spec: ExpertsSpec) -> str | None:
        if not (self.kernels.interpreter or re.search(self.device_kinds, spec.device.device_kind)):
            return f"it needs a Hopper GPU, and the device is {spec.device.device_kind!r}"
        if jax.version.__version_info__ < MINIMUM_JAX:
            needed = ".".join(map(str, MINIMUM_JAX))
            return f"it needs jax {needed} or later, and this is jax {jax.__version__}"
        return None

    def tile_m(self, spec: ExpertsSpec) -> int:
        # A tile of 128 rows keeps two consumer warpgroups busy. An expert that usually fits in 64
        # rows would leave the second with nothing but padding.
        return decoding_tile_m(spec, (16, 32, 64)) or (64 if spec.rows_per_expert <= 48 else 128)


def create(context: BackendContext) -> Backend:
    """Creates the `hopper` backend."""
    return GroupedMlp(HopperGemm(make_kernels("hopper", context)))
