"""Reads one safetensors file through a memory map.

The safetensors package cannot return FP8 tensors as NumPy arrays, so jmoe parses the format itself.
A file is 8 bytes that give the length of the header, a JSON header, and then the tensors' bytes.
"""

import math
import mmap
import reprlib
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from jmoe.interop.files.json_text import MB, parse_object

_DTYPES: dict[str, DTypeLike] = {
    "BOOL": np.bool_,
    "C64": np.complex64,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100 * MB  # The format's own limit.
_MOST_AXES, _MOST_ELEMENTS, _LONGEST_NAME = 32, 2**48, 1024


def check_storable(name: str, dtype: np.dtype) -> None:
    """Requires a name and a dtype that a shard can hold, and that `Shard` reads back."""
    if name == "__metadata__" or not 0 < len(name) <= _LONGEST_NAME:
        raise ValueError(f"{reprlib.repr(name)} cannot be a tensor's name; choose another")
    if dtype not in [np.dtype(each) for each in _DTYPES.values()]:
        raise TypeError(f"{name!r} has dtype {dtype}, which a shard cannot hold; cast it first")


class _Entry(NamedTuple):
    """One tensor in the header. `begin` and `end` count bytes from the end of the header."""

    begin: int
    end: int
    dtype_name: str
    shape: tuple[int, ...]


class Shard:
    """One safetensors file. Opening it reads and checks only the header.

    Attributes:
      path: Where the file is.
      metadata: The header's `__metadata__`, or `None`.
    """

    def __init__(self, path: Path) -> None:
        self.path, size = path, path.stat().st_size
        with path.open("rb") as file:
            start = file.read(_LENGTH_BYTES)
            if start == b"version ":
                raise ValueError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder")
            length = int.from_bytes(start, "little")
            if length > size - _LENGTH_BYTES:
                raise self._damaged(f"its header claims {length} of its {size} bytes")
            if length > _LONGEST_HEADER:
                raise self._damaged(f"its header of {length} bytes is over the limit of 100 MB")
            try:
                header = parse_object(file.read(length))
            except ValueError as error:
                raise self._damaged(f"its header {error}") from None
        self.metadata = header.pop("__metadata__", None)
        metadata = {} if self.metadata is None else self.metadata
        if not (isinstance(metadata, dict) and all(type(v) is str for v in metadata.values())):
            raise self._damaged("its metadata is no JSON object of strings")
        self._entries = {name: self._parse(name, entry) for name, entry in header.items()}
        self._start = _LENGTH_BYTES + length
        self._check_spans(size - self._start)
        self._mapping: Callable[[], mmap.mmap | None] = lambda: None

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def nbytes(self, name: str) -> int:
        """Returns the size of a tensor in bytes."""
        return self._entries[name].end - self._entries[name].begin

    def read(self, name: str) -> np.ndarray:
        """Returns a tensor as a read-only view of the file."""
        if (entry := self._entries.get(name)) is None:
            raise self._damaged(f"it lacks {name!r}, which the index places in it")
        if entry.dtype_name not in _DTYPES:
            raise ValueError(
                f"{name!r} in {self.path} has dtype {entry.dtype_name:.40}, which jmoe cannot "
                "read; save it as bytes, with dtype U8"
            )
        # The mapping is held by a weak reference, so it closes with the last view. Its pages then
        # stop counting towards the memory of the process.
        if (mapping := self._mapping()) is None:
            with self.path.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._mapping = weakref.ref(mapping)
        data = np.frombuffer(mapping, np.uint8, entry.end - entry.begin, self._start + entry.begin)
        return data.view(_DTYPES[entry.dtype_name]).reshape(entry.shape)

    def _parse(self, name: str, entry: Any) -> _Entry:
        """Checks the header's JSON `entry` for one tensor."""
        if len(name) > _LONGEST_NAME:
            raise self._damaged(f"a name is over the limit of {_LONGEST_NAME:,} characters")
        match entry:
            case {"dtype": str(dtype_name), "shape": list(shape), "data_offsets": [begin, end]}:
                pass
            case _:
                raise self._damaged(f"it has no usable entry for {name!r}")
        if len(shape) > _MOST_AXES:
            raise self._damaged(f"{name!r} has {len(shape)} axes, over the limit of {_MOST_AXES}")
        is_sound = all(type(n) is int and 0 <= n <= _MOST_ELEMENTS for n in (*shape, begin, end))
        # An axis of size 0 must not hide that the others are more than NumPy can index.
        is_sound = is_sound and begin <= end and math.prod(filter(None, shape)) <= _MOST_ELEMENTS
        dtype = _DTYPES.get(dtype_name)
        if not is_sound or (dtype and end - begin != math.prod(shape) * np.dtype(dtype).itemsize):
            raise self._damaged(
                f"{name!r} of shape {reprlib.repr(shape)} cannot span bytes {reprlib.repr(begin)} "
                f"to {reprlib.repr(end)}"
            )
        return _Entry(begin, end, dtype_name, tuple(shape))

    def _check_spans(self, size: int) -> None:
        """Checks that the tensors follow each other without a gap, within `size` bytes."""
        position = 0
        for name, entry in sorted(self._entries.items(), key=lambda item: item[1][:2]):
            if entry.begin != position:
                raise self._damaged(f"{name!r} starts at byte {entry.begin}, not {position}")
            if (position := entry.end) > size:
                raise self._damaged(f"it ends before {name!r} does")

    def _damaged(self, cause: str) -> ValueError:
        return ValueError(
            f"{self.path} is not a whole safetensors file: {cause}; download or save it again"
        )
