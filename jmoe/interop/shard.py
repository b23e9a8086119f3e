"""One safetensors file, memory-mapped. The safetensors package cannot give FP8 to NumPy."""

import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

_DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
}
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # The format's own limit.


class Shard:
    """The tensors of a file. Opening it reads the header alone."""

    def __init__(self, path: Path) -> None:
        self._path, size = path, path.stat().st_size
        with path.open("rb") as file:
            start = file.read(_LENGTH_BYTES)
            if start == b"version ":
                raise ValueError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder")
            length = int.from_bytes(start, "little")
            if length > min(size - _LENGTH_BYTES, _LONGEST_HEADER):
                raise self._damaged(f"its header claims {length} of its {size} bytes")
            try:
                self._entries = dict(json.loads(file.read(length)))
            except (ValueError, TypeError):
                raise self._damaged("its header is no JSON object") from None
        self._entries.pop("__metadata__", None)
        self._data = np.asarray(np.memmap(path, np.uint8, "r"))[_LENGTH_BYTES + length :]

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def read(self, name: str) -> np.ndarray:
        """A read-only view of a tensor."""
        try:
            entry = self._entries[name]
            code, shape, (begin, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        except (KeyError, TypeError, ValueError):
            raise self._damaged(f"it has no usable entry for {name!r}") from None
        if not isinstance(code, str) or code not in _DTYPES:
            raise ValueError(f"{name!r} in {self._path} has dtype {code}, which jmoe cannot read")
        dtype = np.dtype(_DTYPES[code])
        is_sound = all(type(n) is int and n >= 0 for n in (*shape, begin, end))
        if not is_sound or end - begin != math.prod(shape) * dtype.itemsize:
            raise self._damaged(
                f"{name!r} of shape {list(shape)} cannot span bytes {begin} to {end}"
            )
        if end > len(self._data):
            raise self._damaged(f"it ends before {name!r} does")
        return self._data[begin:end].view(dtype).reshape(shape)

    def _damaged(self, cause: str) -> ValueError:
        return ValueError(
            f"{self._path} is not a whole safetensors file: {cause}; download or save it again"
        )
