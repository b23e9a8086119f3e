"""Writes a checkpoint whole or not at all, and never over its source."""

import contextlib
import json
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jmoe.interop.files import staging
from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.files.locations import INDEX, Source, expand_home, walk
from jmoe.interop.files.side_files import holds_checkpoint, replaced_files, side_files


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
        save_shard(self._path(file), tensors, self._checkpoint.shard(file).metadata)
        self._record(file, {name: tensor.nbytes for name, tensor in tensors.items()})

    def write_json(self, file: str, content: dict[str, Any]) -> None:
        """Writes a JSON file, which replaces any file of that name in the source."""
        save_json(self._path(file), content)

    def copy(self, file: str) -> None:
        """Copies a file's content. A file in the Hub's cache is a link, which must be followed."""
        shutil.copyfile(self._checkpoint.folder / file, self._path(file))

    def finish(self, others: list[str]) -> None:
        """Writes the index if it has changed, and copies the `others` not yet written."""
        if (index := self._checkpoint.index) is not None:
            shards = self._checkpoint.shards().values()
            before = sum(shard.nbytes(name) for shard in shards for name in shard.names)
            if (self._files, self._size) != (index["weight_map"], before):
                metadata = (index.get("metadata") or {}) | {"total_size": self._size}
                files = dict(sorted(self._files.items()))
                self.write_json(INDEX, index | {"metadata": metadata, "weight_map": files})
        for file in others:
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


def save_shard(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str] | None) -> None:
    """Writes one safetensors file."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    # safetensors leaves a file that only its owner can read, so note the usual mode first.
    path.touch()
    mode = path.stat().st_mode
    # safetensors ignores strides, and would silently write a view's values in the wrong order.
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(f"could not write {path.name}: {error}; check the disk's space") from None
    path.chmod(mode)


def save_json(path: Path, content: dict[str, Any]) -> None:
    """Writes a JSON file, as transformers lays it out."""
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def check_destination(checkpoint: Checkpoint | None, out: Source, overwrite: bool) -> Path:
    """Returns `out` as an absolute path, after checking that writing there is safe.

    `out` may not overlap the source or any file that the source links to. If it is not empty,
    `overwrite` must be set and `out` must hold a checkpoint. What a killed writer left is removed.
    """
    out = Path(os.path.realpath(expand_home(out)))
    if checkpoint is not None:
        check_apart(checkpoint, out)
    if os.path.lexists(out) and not out.is_dir():
        raise FileExistsError(f"{out} is a file; choose a new folder")
    staging.tidy(out)
    _check_contents(out, overwrite)
    return out


def check_apart(checkpoint: Checkpoint, out: Path) -> None:
    """Requires that `out` overlaps neither the source nor a file that the source links to."""
    source = Path(os.path.realpath(checkpoint.folder))
    held = [source, *(Path(os.path.realpath(path)) for path in walk(source))]
    if out.is_relative_to(source) or any(
        path.is_relative_to(out) or path.is_relative_to(staging.work_folders(out)[0])
        for path in held
    ):
        raise ValueError(
            f"{out} overlaps the source {checkpoint.source}, which is never written to; "
            "choose a folder beside it"
        )


def _check_contents(out: Path, overwrite: bool) -> None:
    if not out.exists() or set(out.iterdir()) <= set(staging.work_folders(out)):
        return
    if not overwrite:
        raise FileExistsError(
            f"{out} is not empty; choose a new folder, or pass overwrite=True (--overwrite)"
        )
    if not holds_checkpoint(out):
        raise FileExistsError(
            f"{out} holds something other than a checkpoint, and overwrite=True replaces only a "
            "checkpoint; choose a new folder"
        )


def staged_checkpoint(out: Path, overwrite: bool) -> contextlib.AbstractContextManager[Path]:
    """Gives a hidden folder, whose files appear in `out` once all are written.

    After an error or a kill, `out` holds what it held before or the whole new checkpoint.
    """

    def replaces(new_files: list[str]) -> set[str]:
        _check_contents(out, overwrite)  # `out` may have appeared meanwhile.
        return replaced_files(out, new_files)

    return staging.staged(out, replaces)


@contextlib.contextmanager
def write_atomically(
    checkpoint: Checkpoint, out: Path, overwrite: bool, left_out: Collection[str] = ()
) -> Iterator[CheckpointWriter]:
    """Yields a writer of a copy of `checkpoint`, which appears in `out` whole or not at all."""
    others = [file for file in side_files(checkpoint) if file not in left_out]
    with staged_checkpoint(out, overwrite) as folder:
        writer = CheckpointWriter(checkpoint, folder)
        yield writer
        writer.finish(others)
