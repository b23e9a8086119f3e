"""Grouped GEMMs with fused epilogues, written in Pallas. They take arrays and return arrays.

Nothing here is public. Users choose the kernels with `backend=`, and `jmoe.backends.pallas` calls
them.

base.py           what every architecture implements, and the types of its arguments
glue.py           the kernels that an architecture may add for routing and quantizing
api.py            the entry points: describing a GEMM, and running it on one architecture
codes.py          arithmetic on FP8 and FP4 codes and their scales, shared by the architectures
interpret.py      running a kernel on the CPU, in one of Pallas's interpreters
tuning.py         the choices that are measured on a GPU, which `tuned.json` holds
gpu/              what the kernels for all NVIDIA GPUs share
hopper/           the GEMM kernels for Hopper GPUs
ampere/           the GEMM kernels for Ampere, Ada and consumer Blackwell GPUs
blackwell/        the GEMM kernels for Blackwell GPUs
gpu_interpreter/  models of the instructions that the GPU interpreter lacks
tpu/              the kernels for TPUs

To add an architecture, add a folder whose `architecture.py` defines `ARCHITECTURE`, a
`base.Architecture`. `api.Kernels` finds the folder by its name.
"""

__all__: list[str] = []
