"""Reads a model's files from a folder or from the Hugging Face Hub."""

import fnmatch
import functools
import json
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Protocol

import numpy as np

from jmoe.interop.files.hf_config import HFConfig
from jmoe.interop.files.safetensors import Shard

Source = str | os.PathLike[str]  # A folder, or a Hugging Face model id.

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
_SINGLE_SHARD, _MODELOPT_CONFIG = "model.safetensors", "hf_quant_config.json"
_MODEL_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# A copy of a checkpoint leaves out bookkeeping, and the same weights in other formats, which would
# be stale after a change.
_NOT_COPIED = [".git/*", ".cache/*", "original/*", "metal/*", "onnx/*", "*.gguf"]
_NOT_COPIED += ["pytorch_model*", "tf_model*", "flax_model*", "consolidated*"]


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
      folder: Where the files are. For a model id, this is a folder in the Hub's cache.
      raw_config: The content of config.json, exactly as stored.
    """

    def __init__(self, source: Source, revision: str | None = None) -> None:
        self.source, self._revision = os.fspath(source), revision
        self._local_folder: Path | None = Path(source).expanduser()
        self._shards: dict[str, Shard] = {}
        if self._local_folder.is_file():
            raise NotADirectoryError(f"{self.source} is a file; pass the folder with config.json")
        if not self._local_folder.is_dir():
            if not (isinstance(source, str) and _MODEL_ID.fullmatch(source)):
                raise FileNotFoundError(
                    f"there is no folder {self.source!r}; pass one with config.json, or a model id"
                )
            self._local_folder = None
        config = self.path(CONFIG)
        self.folder, self.raw_config = config.parent, _read_json(config)
        self.hf_config = HFConfig(self.raw_config)

    @property
    def is_local(self) -> bool:
        """Whether the source is a folder, so that reading it downloads nothing."""
        return self._local_folder is not None

    @functools.cached_property
    def index(self) -> dict[str, Any] | None:
        """The content of the index, or `None` if all tensors are in one file."""
        if self._local_folder is not None and self._find(_SINGLE_SHARD):
            return None  # Like transformers, prefer the single shard to a leftover index.
        if (path := self._find(INDEX)) is None:
            return None
        index = _read_json(path)
        if not isinstance(index.get("weight_map"), dict):
            raise ValueError(f"{path} has no weight_map; download or save the model again")
        for file in index["weight_map"].values():
            if not (isinstance(file, str) and _stays_inside(file)):
                raise ValueError(f"{path} names {file!r}, which is not a file within its folder")
        return index

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The name of the shard that holds each tensor."""
        if self.index is None:
            return dict.fromkeys(self.shard(_SINGLE_SHARD).names, _SINGLE_SHARD)
        return self.index["weight_map"]

    @property
    def names(self) -> Collection[str]:
        return self.files.keys()

    @functools.cached_property
    def quantization(self) -> dict[str, Any]:
        """The `quantization_config` in config.json, or else the content of ModelOpt's own file."""
        found = self.hf_config.get("quantization_config")
        if found is None and (path := self._find(_MODELOPT_CONFIG)):
            found = _read_json(path)
        if not isinstance(found, dict | None):
            raise ValueError(f"{self.source} has quantization_config={found!r}; make it an object")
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

    def side_files(self) -> list[str]:
        """Lists the files besides the shards that belong in a copy, such as the tokenizer's.

        For a model id, this downloads every file that belongs in a copy.
        """
        if self._local_folder is None:
            import huggingface_hub  # Slow to import.

            huggingface_hub.snapshot_download(
                self.source, revision=self._revision, ignore_patterns=_NOT_COPIED
            )
        found = {
            (Path(folder) / name).relative_to(self.folder).as_posix()
            for folder, _, names in os.walk(self.folder, followlinks=True)
            for name in names
        }
        found -= {PurePosixPath(file).as_posix() for file in set(self.files.values())}
        return sorted(f for f in found if not any(fnmatch.fnmatch(f, p) for p in _NOT_COPIED))

    def path(self, file: str) -> Path:
        """Returns the local path of a required file, after downloading it if need be."""
        if (path := self._find(file)) is None:
            raise FileNotFoundError(
                f"{self.source} has no {file}; jmoe reads what transformers' save_pretrained "
                "writes: config.json and every safetensors shard"
            )
        return path

    def _find(self, file: str) -> Path | None:
        """Returns the local path of a file, or `None` if the model has no such file."""
        if self._local_folder is not None:
            return self._local_folder / file if (self._local_folder / file).is_file() else None
        from huggingface_hub import errors, hf_hub_download  # Slow to import.

        try:
            return Path(hf_hub_download(self.source, file, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            # Offline, an optional file that was never cached looks like one that cannot be reached.
            if file in (INDEX, _MODELOPT_CONFIG):
                return None
            raise self._unavailable(file) from error
        except errors.EntryNotFoundError:
            return None
        except errors.HfHubHTTPError as error:
            raise self._unavailable(file) from error

    def _unavailable(self, file: str) -> FileNotFoundError:
        return FileNotFoundError(
            f"{self.source!r} is not a folder, and the Hugging Face Hub did not supply its {file}; "
            "check the path or model id, the revision, your login and the connection"
        )


@functools.lru_cache(maxsize=1024)  # An index repeats a few names a hundred thousand times.
def _stays_inside(file: str) -> bool:
    """Returns whether a path from the index stays within the checkpoint's folder."""
    path = PureWindowsPath(file)  # This class parses both kinds of slash, and drives.
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def _read_json(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    if data.startswith(b"version "):
        raise ValueError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); download or save it again") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds no JSON object; download or save it again")
    return content
