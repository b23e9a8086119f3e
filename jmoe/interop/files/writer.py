"""Writes a copy of a checkpoint whole or not at all, and never over its source."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jmoe.interop.files.checkpoint import CONFIG, INDEX, Checkpoint, Source


class CheckpointWriter:
    """A writer that fills `folder` with a copy of `checkpoint`, file by file."""

    def __init__(self, checkpoint: Checkpoint, folder: Path) -> None:
        self._checkpoint, self._folder = checkpoint, folder
        self._files: dict[str, str] = {}
        self._size = 0

    def copy_shard(self, file: str) -> None:
        """Copies a shard byte for byte."""
        shard = self._checkpoint.shard(file)
        self._record(file, {name: shard.nbytes(name) for name in shard.names})
        self.copy(file)

    def write_shard(self, file: str, tensors: dict[str, np.ndarray]) -> None:
        """Writes `tensors` in place of the source's shard `file`, with that shard's metadata."""
        from safetensors import SafetensorError
        from safetensors.numpy import save_file

        path = self._path(file)
        # safetensors leaves a file that only its owner can read, so note the usual mode first.
        path.touch()
        mode = path.stat().st_mode
        # safetensors ignores strides, and would silently write a view's values in the wrong order.
        tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
        try:
            save_file(tensors, path, self._checkpoint.shard(file).metadata)
        except SafetensorError as error:
            raise OSError(f"could not write {file}: {error}; check the disk's space") from None
        path.chmod(mode)
        self._record(file, {name: tensor.nbytes for name, tensor in tensors.items()})

    def write_json(self, file: str, content: dict[str, Any]) -> None:
        """Writes a JSON file, which replaces any file of that name in the source."""
        text = json.dumps(content, indent=2, ensure_ascii=False)
        self._path(file).write_text(text + "\n", encoding="utf-8")

    def copy(self, file: str) -> None:
        """Copies a file's content. A file in the Hub's cache is a link, which must be followed."""
        shutil.copyfile(self._checkpoint.folder / file, self._path(file))

    def finish(self, side_files: list[str]) -> None:
        """Writes the index if it has changed, and copies the `side_files` not yet written."""
        if (index := self._checkpoint.index) is not None:
            shards = self._checkpoint.shards().values()
            before = sum(shard.nbytes(name) for shard in shards for name in shard.names)
            if (self._files, self._size) != (index["weight_map"], before):
                metadata = (index.get("metadata") or {}) | {"total_size": self._size}
                files = dict(sorted(self._files.items()))
                self.write_json(INDEX, index | {"metadata": metadata, "weight_map": files})
        for file in side_files:
            if not (self._folder / file).exists():
                self.copy(file)

    def _record(self, file: str, sizes: dict[str, int]) -> None:
        """Notes for the index that `file` holds tensors of these `sizes`, in bytes."""
        self._files |= dict.fromkeys(sizes, file)
        self._size += sum(sizes.values())

    def _path(self, file: str) -> Path:
        path = self._folder / file
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def check_destination(checkpoint: Checkpoint, out: Source, overwrite: bool) -> Path:
    """Returns `out` as an absolute path, after checking that writing there is safe.

    `out` may not overlap the source or any file that the source links to. If it is not empty,
    `overwrite` must be set and `out` must hold a checkpoint.
    """
    out, source = Path(out).expanduser().resolve(), checkpoint.folder.resolve()
    linked = (path.resolve() for path in source.rglob("*") if path.is_symlink())
    if out.is_relative_to(source) or any(p.is_relative_to(out) for p in (source, *linked)):
        raise ValueError(
            f"{out} overlaps the source {checkpoint.source}, which is never written to; "
            "choose a folder beside it"
        )
    if out.exists() and not out.is_dir():
        raise FileExistsError(f"{out} is a file; choose a new folder")
    if out.exists() and any(out.iterdir()):
        if not overwrite:
            raise FileExistsError(
                f"{out} is not empty; choose a new folder, or pass overwrite=True (--overwrite)"
            )
        if not ((out / CONFIG).is_file() and any(out.glob("*.safetensors*"))):
            raise FileExistsError(
                f"{out} holds something other than a checkpoint, which overwrite=True would "
                "delete; choose a new folder"
            )
    return out


@contextlib.contextmanager
def write_atomically(
    checkpoint: Checkpoint, out: Path, overwrite: bool
) -> Iterator[CheckpointWriter]:
    """Yields a writer for a hidden folder beside `out`, and renames that folder once it is whole.

    After an error or an interrupt, whatever was at `out` is still there.
    """
    side_files = checkpoint.side_files()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.partial-", dir=out.parent) as staging:
        new, old = Path(staging, "new"), Path(staging, "old")
        new.mkdir()
        writer = CheckpointWriter(checkpoint, new)
        yield writer
        writer.finish(side_files)
        # Flush before the rename, or a power cut could leave truncated files under the final name.
        for path in new.rglob("*"):
            if path.is_file():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        check_destination(checkpoint, out, overwrite)  # `out` may have appeared meanwhile.
        try:
            if out.exists():
                out.rename(old)
            new.rename(out)
        finally:
            if old.exists() and not out.exists():
                old.rename(out)
