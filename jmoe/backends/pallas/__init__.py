"""What the backends on `jmoe.pallas_kernels` share, and the `tpu` backend. The GPUs' are in `gpu/`.

- `gemm.py`: `PallasGemm`, which turns each GEMM into a kernel call, for any architecture.
- `operands.py`: which formats the kernels read as codes, and the conversion to their operands.
- `tpu.py`: the `tpu` backend, with its requirements and its tile sizes.
"""
