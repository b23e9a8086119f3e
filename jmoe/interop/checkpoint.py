"""A model's files, in a folder or on the Hugging Face Hub."""

import functools
import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from jmoe.interop.shard import Shard

Source = str | os.PathLike[str]

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MODEL_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Checkpoint:
    """A config and named tensors. From the Hub, a file is downloaded when it is first needed."""

    def __init__(self, source: Source, revision: str | None = None) -> None:
        self.source, self._revision = os.fspath(source), revision
        self._folder: Path | None = Path(source).expanduser()
        self._shards: dict[str, Shard] = {}
        if self._folder.is_file():
            raise NotADirectoryError(f"{self.source} is a file; pass the folder with config.json")
        if not self._folder.is_dir():
            if not (isinstance(source, str) and _MODEL_ID.fullmatch(source)):
                raise FileNotFoundError(
                    f"there is no folder {self.source!r}; pass one with config.json, or a model id"
                )
            self._folder = None
        self.config = _read_json(self._require("config.json"))

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The file that holds each tensor."""
        if (index := self._find(_INDEX)) is None:
            return dict.fromkeys(self._shard(_SINGLE).names, _SINGLE)
        files = _read_json(index).get("weight_map")
        if not isinstance(files, dict):
            raise ValueError(f"{index} has no weight_map; download or save the model again")
        for file in files.values():
            path = PurePosixPath(str(file).replace("\\", "/"))
            if not isinstance(file, str) or path.is_absolute() or ".." in path.parts:
                raise ValueError(f"{index} names {file!r}, which is not a file within its folder")
        return files

    def read(self, name: str) -> np.ndarray:
        """A read-only, memory-mapped tensor."""
        if name not in self.files:
            raise ValueError(f"{self.source} has no tensor {name!r}, which its config calls for")
        return self._shard(self.files[name]).read(name)

    def _shard(self, file: str) -> Shard:
        if file not in self._shards:
            self._shards[file] = Shard(self._require(file))
        return self._shards[file]

    def _require(self, file: str) -> Path:
        if (path := self._find(file)) is None:
            raise FileNotFoundError(
                f"{self.source} has no {file}; jmoe reads what transformers' save_pretrained "
                "writes: config.json and every safetensors shard"
            )
        return path

    def _find(self, file: str) -> Path | None:
        if self._folder is not None:
            return self._folder / file if (self._folder / file).is_file() else None
        from huggingface_hub import errors, hf_hub_download  # Slow to import.

        try:
            return Path(hf_hub_download(self.source, file, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            # Offline, an index that was never cached looks like one that cannot be reached.
            if file == _INDEX:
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


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); download or save it again") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds no JSON object; download or save it again")
    return content
