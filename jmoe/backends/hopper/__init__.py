"""The `hopper` backend, on the kernels of `jmoe.pallas_kernels.hopper`.

- `backend.py`: `HopperGemm`, with what it needs, its tile sizes, and the kernel for each step.
- `formats.py`: which formats the kernels multiply, and in which type.
- `operands.py`: the operands of each GEMM in that type, quantized by kernels where there are any.
- `decoding.py`: dense tiles, with which up to 64 tokens need no sorting, gathering or combining.
"""
