"""Tells which files, besides its shards, belong to a model and so to a copy of it.

Other weights do not: after a change they would be stale, and a program might load them instead.
"""

import fnmatch
import warnings
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from jmoe.interop.files.checkpoint import MOST_CONFIG_BYTES, Checkpoint, read_index
from jmoe.interop.files.json_text import read_object
from jmoe.interop.files.locations import CONFIG, INDEX, MODELOPT_CONFIG, SINGLE_SHARD

ASCEND_CONFIG = "quant_model_description.json"
_SHARDS = [SINGLE_SHARD, "model-*-of-*.safetensors"]
_WEIGHTS = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.distcp", "*.h5", "*.msgpack"]
_WEIGHTS += ["*.gguf", "*.onnx", "*.onnx_data", "*.npz"]
_TOKENIZER = ["tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json"]
_TOKENIZER += ["chat_template.j*"]
# The same weights in other formats, and a trainer's state. These are left out without a word.
_KNOWN_FOLDERS = [
    ".*",
    "original",
    "metal",
    "onnx",
    "checkpoint-*",
    "global_step*",
    "runs",
    "wandb",
]
_KNOWN_FILES = [*_SHARDS, INDEX, "*.gguf", "pytorch_model*", "tf_model*", "flax_model*", ".git"]
_KNOWN_FILES += [
    "consolidated*",
    "optimizer.pt",
    "optimizer.bin",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*.pth",
]
_KNOWN_FILES += ["trainer_state.json", "training_args.bin"]


def side_files(checkpoint: Checkpoint) -> list[str]:
    """Lists the files besides the shards that belong in a copy, and downloads them if need be.

    A warning names whatever else is left out, unless its name shows that it is not the model's.
    """
    shards = {PurePosixPath(file).as_posix() for file in set(checkpoint.files.values())}
    files = [f for f in checkpoint.location.list_files() if f not in shards and not _is_known(f)]
    weights = [file for file in files if _is_weights(file)]
    own_folders = {parent for shard in shards for parent in PurePosixPath(shard).parents}
    folders = {PurePosixPath(file).parent for file in weights} - own_folders
    nested = {folder for folder in folders if not _is_component(checkpoint, folder)}
    beside = [file for file in weights if PurePosixPath(file).parent in own_folders]
    left_out = {file for file in beside if not _adds_tensors(checkpoint, file)}
    files = [f for f in files if f not in left_out and nested.isdisjoint(PurePosixPath(f).parents)]
    unreadable = {file for file in files if checkpoint.location.find(file) is None}
    if names := sorted(left_out | unreadable | {f"{folder}/" for folder in nested}):
        warnings.warn(
            f"the copy of {checkpoint.source} leaves out {names}, as other weights than the "
            "model's or as no regular file; copy by hand any that you need",
            stacklevel=2,
        )
    return sorted({*files, *([] if checkpoint.index is None else [INDEX])} - unreadable)


def holds_checkpoint(folder: Path) -> bool:
    """Returns whether `folder` has a config and weights, however damaged."""
    return (folder / CONFIG).is_file() and any(folder.glob("*.safetensors*"))


def replaced_files(folder: Path, new_files: Iterable[str]) -> set[str]:
    """Lists the files of the checkpoint in `folder` that must not outlive it.

    Those are its configs and weights, and its tokenizer if `new_files` bring another.
    """
    patterns = [CONFIG, INDEX, MODELOPT_CONFIG, ASCEND_CONFIG, *_SHARDS]
    if any(_matches(file, ["tokenizer*"]) for file in new_files if "/" not in file):
        patterns += _TOKENIZER
    files = {path.name for path in folder.iterdir() if _matches(path.name, patterns)}
    try:
        listed = set(read_index(folder / INDEX)["weight_map"].values())
    except (OSError, ValueError):  # Without an index, nothing more is known to be a shard.
        listed = set()
    files |= {PurePosixPath(file).as_posix() for file in listed if file.endswith(".safetensors")}
    return {file for file in files if not (folder / file).is_dir()}


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _is_known(file: str) -> bool:
    """Returns whether a file's name shows that it is no part of the model."""
    *folders, name = file.split("/")
    if folders:
        return _matches(folders[0], _KNOWN_FOLDERS) or any(f.startswith(".") for f in folders)
    return _matches(name, _KNOWN_FILES)


def _is_weights(file: str) -> bool:
    name = PurePosixPath(file).name
    return _matches(name, _WEIGHTS) and not _matches(name, _TOKENIZER)


def _is_component(checkpoint: Checkpoint, folder: PurePosixPath) -> bool:
    """Returns whether a subfolder with weights is another kind of model, such as an encoder."""
    if (path := checkpoint.location.find(f"{folder}/{CONFIG}", is_optional=True)) is None:
        return False
    try:
        model_type = read_object(path, MOST_CONFIG_BYTES).get("model_type")
    except ValueError:
        return False
    return model_type not in checkpoint.hf_config.model_types


def _adds_tensors(checkpoint: Checkpoint, file: str) -> bool:
    """Returns whether a file beside the shards holds only tensors that they lack, as a head may."""
    try:
        return file.endswith(".safetensors") and checkpoint.files.keys().isdisjoint(
            checkpoint.shard(file).names
        )
    except (OSError, ValueError):
        return False
