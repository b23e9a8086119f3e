"""Where a model's files are: in a folder, or in one commit on the Hugging Face Hub.

Both only find and list files by their relative POSIX paths. What those files mean is decided
elsewhere, so that the same files give the same model from either.
"""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

Source = str | os.PathLike[str]  # A folder, or a Hugging Face model id.

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
SINGLE_SHARD, MODELOPT_CONFIG = "model.safetensors", "hf_quant_config.json"
_MODEL_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_COMMIT = re.compile("[0-9a-f]{40}")


class Folder:
    """A model in a folder.

    Attributes:
      folder: Where its files are.
      revision: Always `None`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.revision: str | None = None

    def find(self, file: str, *, is_optional: bool = False) -> Path | None:
        """Returns the path of a file, or `None` if the model has no such file."""
        return self.folder / file if os.path.isfile(self.folder / file) else None

    def list_files(self) -> list[str]:
        """Lists every file outside the hidden folders, such as `.git`."""
        return [path.relative_to(self.folder).as_posix() for path in walk(self.folder)]


class HubModel(Folder):
    """A model on the Hub. A file is downloaded when it is first found.

    Attributes:
      folder: The folder of the model's commit in the Hub's cache.
      revision: The commit that config.json came from. A branch may move between two downloads.
    """

    def __init__(self, model_id: str, revision: str | None, config_file: str = CONFIG) -> None:
        self._model_id, self.revision = model_id, revision
        if (config := self.find(config_file)) is None:
            raise missing_file_error(model_id, config_file)
        self.folder = config.parent
        if _COMMIT.fullmatch(self.folder.name):
            self.revision = self.folder.name

    def find(self, file: str, *, is_optional: bool = False) -> Path | None:
        """See `Folder`. Offline, an optional file that is not in the cache counts as absent."""
        from huggingface_hub import errors, hf_hub_download  # Slow to import.

        try:
            return Path(hf_hub_download(self._model_id, file, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            if is_optional:
                return None
            raise self._unavailable(file) from error
        except errors.EntryNotFoundError:
            return None
        except errors.HfHubHTTPError as error:
            raise self._unavailable(file) from error

    def list_files(self) -> list[str]:
        """Lists the commit's files or, with a warning, those in the cache."""
        import huggingface_hub

        try:
            return huggingface_hub.list_repo_files(self._model_id, revision=self.revision)
        # A failed connection raises the errors of an HTTP client that differs between versions.
        except Exception as error:
            cached = super().list_files()
            others = sorted(file for file in cached if not file.endswith(".safetensors"))
            warnings.warn(
                f"the Hugging Face Hub did not list the files of {self._model_id!r} "
                f"({type(error).__name__}), and its offline cache may lack some, such as the "
                f"tokenizer's. Besides weights, the cache has {others}; go online to be sure",
                stacklevel=2,
            )
            return cached

    def _unavailable(self, file: str) -> FileNotFoundError:
        return FileNotFoundError(
            f"{self._model_id!r} is not a folder, and the Hugging Face Hub did not supply its "
            f"{file}; check the path or model id, the revision, your login and the connection"
        )


def locate(source: Source, revision: str | None, config_file: str = CONFIG) -> Folder:
    """Returns the folder that `source` names or, if there is none, the model of that id.

    `config_file` is the one file that it is sure to have.
    """
    path, name = expand_home(source), os.fspath(source)
    if os.path.isdir(path):
        return Folder(path)
    if os.path.isfile(path):
        raise NotADirectoryError(f"{name} is a file; pass the folder with {config_file}")
    if isinstance(source, str) and _MODEL_ID.fullmatch(source):
        return HubModel(source, revision, config_file)
    raise FileNotFoundError(
        f"there is no folder {name!r}; pass one with {config_file}, or a model id"
    )


def expand_home(path: Source) -> Path:
    """Returns `path` with a leading `~` or `~user` replaced by that home folder."""
    expanded = Path(os.path.expanduser(path))
    first = "".join(expanded.parts[:1])
    if first.startswith("~") and not os.path.exists(first):
        raise FileNotFoundError(
            f"there is no folder {first!r}, and no user of that name; give {path} as a full path"
        )
    return expanded


def missing_file_error(source: str, file: str) -> FileNotFoundError:
    """Returns the error for a model that lacks a file which it needs."""
    if file.startswith("adapter_"):
        return FileNotFoundError(
            f"{source} has no {file}; jmoe reads the adapter that PEFT's save_pretrained writes, "
            "and adapter=False loads none"
        )
    return FileNotFoundError(
        f"{source} has no {file}; jmoe reads what transformers' save_pretrained writes: "
        "config.json and every safetensors shard"
    )


def walk(folder: Path) -> Iterator[Path]:
    """Yields all but the folders under `folder`. It follows links, but not in circles."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(os.path.realpath(parent))
        above = [here, *(Path(os.path.realpath(p)) for p in Path(parent).parents)]
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".")
            and not any(path.is_relative_to(os.path.realpath(here / name)) for path in above)
        ]
        yield from (Path(parent, name) for name in names)
