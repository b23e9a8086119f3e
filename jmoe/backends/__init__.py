"""The implementations of one rank's experts, and the choice among them.

- `base.py`: the contract, `Backend` and `ExpertsSpec`. Start here.
- `registry.py`: the one list of backends, and `select`.
- `self_check.py`: the trial on a real device that `backend="auto"` runs before it trusts a kernel.
- `fallback_warning.py`: the warning that `backend="auto"` has fallen to `xla` on a GPU.
- `grouped/`: `GroupedMlp`, which makes a `Backend` out of grouped GEMMs.
- `xla/`: grouped GEMMs as loops in plain XLA, for any device.
- `pallas/`: grouped GEMMs as Pallas kernels, and the backend for TPUs.
- `gpu/`: the backends for NVIDIA GPUs, on `pallas/`.
- `cpu/`: grouped GEMMs as C++ kernels, for CPUs.
"""

__all__: list[str] = []
