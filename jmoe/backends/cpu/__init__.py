"""The `cpu` backend: the C++ kernels of `cpu_kernels/`, called through XLA's FFI.

- `backend.py`: `CpuGemm`, which turns each grouped GEMM into calls, and `create`.
- `calls.py`: the three FFI calls, each with the same GEMM in plain XLA.
- `epilogues.py`: applying an epilogue, in XLA, to a call's results.
- `operands.py`: an operand as the buffers and attributes that the C++ reads.
- `primitive.py`: the choice between a call and plain XLA, made when the program is lowered.
- `library.py`: loading the compiled kernels.
"""

__all__: list[str] = []
