"""Reads a model's config, index and shards, from a folder or from the Hugging Face Hub."""

import functools
import os
import reprlib
from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import Any, Protocol

import numpy as np

from jmoe.interop.files.hf_config import HFConfig
from jmoe.interop.files.json_text import MB, read_object
from jmoe.interop.files.locations import (
    CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    SINGLE_SHARD,
    HubModel,
    Source,
    locate,
    missing_file_error,
)
from jmoe.interop.files.safetensors import Shard

MOST_CONFIG_BYTES, _MOST_INDEX_BYTES = 32 * MB, 100 * MB
_MOST_SHARDS, _LONGEST_PATH = 10_000, 255


class TensorSource(Protocol):
    """A model's config and its named tensors: a `Checkpoint` on disk, or a `TorchModel` in memory.

    Attributes:
      source: What error messages call the model.
      hf_config: Its config.json.
      names: The names of all its tensors.
      quantization: Its `quantization_config`, which is empty for a float model.
    """

    source: str
    hf_config: HFConfig

    @property
    def names(self) -> Collection[str]: ...

    @property
    def quantization(self) -> dict[str, Any]: ...

    def read(self, name: str) -> np.ndarray: ...


class Checkpoint:
    """A model's files, as a `TensorSource`. A file on the Hub is downloaded when first needed.

    A *shard* is one safetensors file. The *index* is the JSON file that says which shard holds each
    tensor.

    Attributes:
      location: Finds and lists the files.
      folder: Where the files are. For a model id, this is a folder in the Hub's cache.
      raw_config: The content of config.json, exactly as stored.
    """

    def __init__(self, source: Source, revision: str | None = None) -> None:
        self.source, self.location = os.fspath(source), locate(source, revision)
        self.folder = self.location.folder
        self._shards: dict[str, Shard] = {}
        if not os.path.isfile(self.folder / CONFIG):
            raise missing_file_error(self.source, CONFIG)
        self.raw_config = read_object(self.folder / CONFIG, MOST_CONFIG_BYTES)
        self.hf_config = HFConfig(self.raw_config)

    @property
    def is_local(self) -> bool:
        """Whether the source is a folder, so that reading it downloads nothing."""
        return not isinstance(self.location, HubModel)

    @functools.cached_property
    def index(self) -> dict[str, Any] | None:
        """The content of the index, or `None` if all tensors are in one file."""
        if self.location.find(SINGLE_SHARD, is_optional=True):
            return None  # Like transformers, prefer the single shard to a leftover index.
        path = self.location.find(INDEX, is_optional=True)
        return None if path is None else read_index(path)

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The name of the shard that holds each tensor."""
        if self.index is None:
            return dict.fromkeys(self.shard(SINGLE_SHARD).names, SINGLE_SHARD)
        return self.index["weight_map"]

    @property
    def names(self) -> Collection[str]:
        return self.files.keys()

    @functools.cached_property
    def quantization(self) -> dict[str, Any]:
        """The `quantization_config` in config.json, or else the content of ModelOpt's own file."""
        found = self.hf_config.get("quantization_config")
        if found is None:  # Its name in early releases of compressed-tensors.
            found = self.hf_config.get("compression_config")
        if found is None and (path := self.location.find(MODELOPT_CONFIG, is_optional=True)):
            found = read_object(path, MOST_CONFIG_BYTES)
        if not isinstance(found, dict | None):
            raise ValueError(
                f"{self.source} has quantization_config={reprlib.repr(found)}; make it an object"
            )
        return found or {}

    def read(self, name: str) -> np.ndarray:
        """Returns a tensor as a read-only, memory-mapped array."""
        return self.shard(self.files[name]).read(name)

    def shard(self, file: str) -> Shard:
        """Opens one shard, or returns it if it is already open."""
        if file not in self._shards:
            self._shards[file] = Shard(self.path(file))
        return self._shards[file]

    def shards(self) -> dict[str, Shard]:
        """Opens every shard, and checks that each holds exactly what the index says."""
        shards = {file: self.shard(file) for file in sorted(set(self.files.values()))}
        held = {(name, file) for file, shard in shards.items() for name in shard.names}
        if disputed := held ^ self.files.items():
            name, file = min(disputed)
            raise ValueError(
                f"{self.folder / INDEX} and {file} disagree on whether that file holds {name!r}; "
                "download or save the model again"
            )
        return shards

    def path(self, file: str) -> Path:
        """Returns the local path of a required file, after downloading it if need be."""
        if (path := self.location.find(file)) is None:
            raise missing_file_error(self.source, file)
        return path


def read_index(path: Path) -> dict[str, Any]:
    """Returns the content of an index, after checking it."""
    index = read_object(path, _MOST_INDEX_BYTES)
    if not isinstance(index.get("weight_map"), dict):
        raise ValueError(f"{path} has no weight_map; download or save the model again")
    if not isinstance(index.get("metadata") or {}, dict):
        raise ValueError(f"{path} has metadata that is no JSON object; remove it")
    files: set[str] = set()
    for file in index["weight_map"].values():
        if not (isinstance(file, str) and (file in files or _stays_inside(file))):
            raise ValueError(
                f"{path} names {reprlib.repr(file)}, which is not a file within its folder"
            )
        files.add(file)
        if len(files) > _MOST_SHARDS:
            raise ValueError(
                f"{path} is over the limit of {_MOST_SHARDS:,} shards; save larger shards"
            )
    return index


def _stays_inside(file: str) -> bool:
    """Returns whether a path from the index can be a file within the checkpoint's folder."""
    if len(file) > _LONGEST_PATH or not file.isprintable():
        return False
    path = PureWindowsPath(file)  # This class parses both kinds of slash, and drives.
    return bool(path.parts) and not path.anchor and ".." not in path.parts
