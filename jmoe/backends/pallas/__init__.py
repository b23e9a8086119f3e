"""The backends whose grouped GEMMs are the Pallas kernels of `jmoe.pallas_kernels`.

- `gemm.py`: `PallasGemm`, which turns each GEMM into a kernel call, for any architecture.
- `operands.py`: which formats the kernels read as codes, and the conversion to their operands.
- `hopper.py`: the `hopper` backend, with its requirements and its tile sizes.
- `tpu.py`: the `tpu` backend, with its requirements and its tile sizes.
"""
