"""The `hopper` backend: its chips and its tile sizes."""

import dataclasses

from jmoe.backends.base import Backend, BackendContext, ExpertsSpec
from jmoe.backends.gpu.gemm import GpuGemm
from jmoe.backends.grouped.mlp import GroupedMlp
from jmoe.backends.pallas.gemm import make_kernels
from jmoe.pallas_kernels.base import BLOCK


@dataclasses.dataclass(frozen=True)
class HopperGemm(GpuGemm):
    """The grouped GEMMs on NVIDIA Hopper GPUs (sm_90a), such as the H100 and the H200."""

    capabilities = (90,)
    hardware = "a Hopper GPU"

    def tile_m(self, spec: ExpertsSpec) -> int:
        if spec.training and spec.recipe.gradients:  # A scale of a wgrad spans 128 rows.
            return BLOCK
        # A tile of 128 rows keeps two consumer warpgroups busy. An expert that usually fits in 64
        # rows would leave the second with nothing but padding, and widened weights allow only one.
        weights = spec.weight_formats[0]
        widens_to_fp8 = spec.recipe.activations and weights and weights.element == "int4"
        is_short = spec.num_tokens <= 64 or spec.rows_per_expert <= 48 or widens_to_fp8
        return 64 if is_short else BLOCK


def create(context: BackendContext) -> Backend:
    """Creates the `hopper` backend."""
    return GroupedMlp(HopperGemm(make_kernels("hopper", context)))
