"""The `cpu` backend: the C++ kernels of `cpu_kernels/`, called through XLA's FFI."""

__all__: list[str] = []
