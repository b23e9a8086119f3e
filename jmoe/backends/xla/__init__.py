"""The `xla` backend: grouped GEMMs in plain XLA, for any device.

- `backend.py`: `create`, which the registry calls.
- `gemm.py`: each GEMM as a loop over tiles of rows.
- `gemv.py`: one row times one expert, for decoding.
- `tile_loop.py`: the loop, and the heights of its tiles.
"""
