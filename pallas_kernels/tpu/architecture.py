"""The kernels that TPUs offer."""

from jmoe.pallas_kernels import interpret
from jmoe.pallas_kernels.base import Architecture, FusedMlp
from jmoe.pallas_kernels.tpu import gemm, mlp, wgrad

ARCHITECTURE = Architecture(
    gemm=gemm.run,
    wgrad=wgrad.run,
    fused_mlp=FusedMlp(mlp.fits, mlp.run),
    interpreter=interpret.mosaic_tpu,
)
