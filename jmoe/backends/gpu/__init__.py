"""The backends for NVIDIA GPUs, on the Mosaic GPU kernels of `jmoe.pallas_kernels`.

- `gemm.py`: `GpuGemm`, which they share: what they need, and the kernel for each step.
- `formats.py`: which formats the kernels multiply, and in which type.
- `operands.py`: the operands of each GEMM in that type, quantized by kernels where there are any.
- `decoding.py`: dense tiles, with which up to 64 tokens need no sorting, gathering or combining.
- `hopper.py`: the `hopper` backend.
- `ampere.py`: the `ampere` backend.
- `blackwell.py`: the `blackwell` backend.
"""
