"""Writing a checkpoint's folder: whole or not at all, and never over its source."""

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


class Output:
    """A copy of a checkpoint in the making."""

    def __init__(self, checkpoint: Checkpoint, folder: Path) -> None:
        self._checkpoint, self._folder = checkpoint, folder
        self._files: dict[str, str] = {}
        self._size = 0

    def copy_shard(self, file: str) -> None:
        """Takes a shard over byte for byte."""
        shard = self._checkpoint.shard(file)
        self._count(file, {name: shard.nbytes(name) for name in shard.names})
        self.copy(file)

    def write_shard(self, file: str, tensors: dict[str, np.ndarray]) -> None:
        """Writes tensors in place of a shard, with its metadata."""
        from safetensors import SafetensorError
        from safetensors.numpy import save_file

        path = self._path(file)
        path.touch()
        mode = path.stat().st_mode
        # safetensors writes the memory of a strided view as it lies, without an error.
        tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
        try:
            save_file(tensors, path, self._checkpoint.shard(file).metadata)
        except SafetensorError as error:
            raise OSError(f"could not write {file}: {error}; check the disk's space") from None
        path.chmod(mode)  # safetensors leaves a file that only its owner can read.
        self._count(file, {name: tensor.nbytes for name, tensor in tensors.items()})

    def write_json(self, file: str, content: dict[str, Any]) -> None:
        """Writes a side file, in place of any of the same name in the source."""
        text = json.dumps(content, indent=2, ensure_ascii=False)
        self._path(file).write_text(text + "\n", encoding="utf-8")

    def copy(self, file: str) -> None:
        """Copies a file's content, since in the Hub's cache a file is a link."""
        shutil.copyfile(self._checkpoint.folder / file, self._path(file))

    def finish(self, side_files: list[str]) -> None:
        """Writes the index if it has changed, and copies every file that was not written."""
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

    def _count(self, file: str, sizes: dict[str, int]) -> None:
        self._files |= dict.fromkeys(sizes, file)
        self._size += sum(sizes.values())

    def _path(self, file: str) -> Path:
        path = self._folder / file
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def check_destination(checkpoint: Checkpoint, out: Source, overwrite: bool) -> Path:
    """The folder to write, if writing it would destroy nothing unasked."""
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
def writing(checkpoint: Checkpoint, out: Path, overwrite: bool) -> Iterator[Output]:
    """Builds the copy in a hidden folder beside `out`, and renames it once it is whole."""
    side_files = checkpoint.side_files()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.partial-", dir=out.parent) as staging:
        new, old = Path(staging, "new"), Path(staging, "old")
        new.mkdir()
        output = Output(checkpoint, new)
        yield output
        output.finish(side_files)
        for path in new.rglob("*"):
            if path.is_file():  # Or a crash could leave the new name on files that are not whole.
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        check_destination(checkpoint, out, overwrite)  # It may have appeared meanwhile.
        try:
            if out.exists():
                out.rename(old)
            new.rename(out)
        finally:
            if old.exists() and not out.exists():
                old.rename(out)
