"""Makes a new checkpoint from a config and named tensors."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jmoe.interop.family import block_prefix, family_of
from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.files.hf_config import HFConfig, as_hf_config
from jmoe.interop.files.locations import CONFIG, INDEX, MODELOPT_CONFIG, SINGLE_SHARD, Source
from jmoe.interop.files.safetensors import check_storable
from jmoe.interop.files.side_files import ASCEND_CONFIG, side_files
from jmoe.interop.files.writer import (
    CheckpointWriter,
    check_destination,
    save_json,
    save_shard,
    staged_checkpoint,
)
from jmoe.interop.lora.folder import warn_of_adapter
from jmoe.interop.mapping.find import StoredLayer, all_moe_layers, candidate_prefixes
from jmoe.interop.pytorch.arrays import AnyArray, is_torch, torch_to_numpy
from jmoe.utils.checks import check_count

# These files describe the source's own weights.
_NOT_COPIED = (CONFIG, INDEX, MODELOPT_CONFIG, ASCEND_CONFIG)


def write_checkpoint(
    out: Source,
    config: Mapping[str, Any],
    tensors: Iterable[tuple[str, AnyArray]] | Mapping[str, AnyArray],
    *,
    source: Source | None = None,
    revision: str | None = None,
    max_shard_size: int = 5 * 10**9,
    overwrite: bool = False,
) -> None:
    """Writes a new checkpoint that transformers can load, one shard at a time.

    Every MoE layer is checked against the config, as `load_moe` would check it. jmoe knows nothing
    of the other tensors, and writes them as they come. `out` appears whole or not at all.

    Args:
      out: The folder to write.
      config: The content of config.json, with the `model_type` of a known family.
      tensors: Pairs of a name and a NumPy, JAX or torch array, or a dict of them. Each keeps its
        dtype. `moe_tensors` gives those of the MoE layers.
      source: A folder or a Hugging Face model id whose tokenizer and other such files to copy.
      revision: For a model id, the branch, tag or commit.
      max_shard_size: The most bytes of tensors in a shard, and so in the host's memory. A larger
        tensor gets a shard of its own.
      overwrite: Whether to replace a checkpoint that is already at `out`. The folder's other
        files stay.

    Example:
      >>> from transformers import MixtralConfig, MixtralForCausalLM
      >>> config = MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=2)
      >>> MixtralForCausalLM(config).save_pretrained("tiny-mixtral")
      >>> stack = jmoe.interop.load_moe("tiny-mixtral", layer=[0, 1])
      >>> tensors = dict(jmoe.interop.load_tensors("tiny-mixtral", skip_moe=True))
      >>> tensors.update(jmoe.interop.moe_tensors(stack, config.to_dict(), layer=[0, 1]))
      >>> jmoe.interop.write_checkpoint("new", config.to_dict(), tensors)
      >>> model = MixtralForCausalLM.from_pretrained("new")
    """
    check_count("max_shard_size", max_shard_size)
    _check_config(as_hf_config(config))
    original = None if source is None else Checkpoint(source, revision)
    destination = check_destination(original, out, overwrite)
    others = [] if original is None else side_files(original)
    if original is not None:
        warn_of_adapter(original, "which is copied; if it does not suit the new weights, delete it")
    pairs = tensors.items() if isinstance(tensors, Mapping) else tensors
    with staged_checkpoint(destination, overwrite) as folder:
        save_json(folder / CONFIG, dict(config))
        _write_shards(folder, _as_numpy(pairs), max_shard_size)
        _check_layers(folder)
        if original is not None:
            writer = CheckpointWriter(original, folder)
            for file in others:
                if file not in _NOT_COPIED and not (folder / file).exists():
                    writer.copy(file)


def _check_config(hf_config: HFConfig) -> None:
    """Finds the faults of a config before any tensor is written."""
    try:
        json.dumps(hf_config)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"config cannot be written as JSON ({error}); use only Python's numbers, strings, "
            "lists and dicts"
        ) from None
    family = family_of(hf_config)
    for index in np.flatnonzero(family.sparse_layers(hf_config)).tolist():
        family.config(hf_config, index)


def _as_numpy(pairs: Iterable[tuple[str, AnyArray]]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each tensor on the host, after checking that it can be stored under its name."""
    seen = set()
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(f"tensors holds {pair!r:.80}; pass pairs of a name and an array")
        name, tensor = pair
        if name in seen:
            raise ValueError(
                f"{name!r} comes twice; pass each tensor once, and open a source's other tensors "
                "with skip_moe=True"
            )
        seen.add(name)
        array = _on_host(name, tensor)
        check_storable(name, array.dtype)
        yield name, array


@jax.transfer_guard("allow")
def _on_host(name: str, tensor: AnyArray) -> np.ndarray:
    if is_torch(tensor):
        return torch_to_numpy(tensor)
    if not isinstance(tensor, np.ndarray | np.generic | jax.Array):
        raise TypeError(f"{name!r} is a {type(tensor).__name__}; pass NumPy, JAX or torch arrays")
    if isinstance(tensor, jax.Array) and not (
        tensor.is_fully_addressable or tensor.is_fully_replicated
    ):
        raise ValueError(f"{name!r} lies partly on other hosts; replicate it with jax.device_put")
    return np.asarray(tensor)


def _write_shards(folder: Path, pairs: Iterable[tuple[str, np.ndarray]], most_bytes: int) -> None:
    """Writes the tensors in order, under the file names that transformers would give them."""
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    held_bytes = total = 0

    def write() -> None:
        save_shard(folder / f"{len(shards)}.safetensors", held, {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, array in pairs:
        if held and held_bytes + array.nbytes > most_bytes:
            write()
            held_bytes = 0
        # Copy it, since a trainer may reuse one buffer for every tensor that it gathers.
        held[name] = np.array(array, order="C")
        held_bytes, total = held_bytes + array.nbytes, total + array.nbytes
    write()

    count = len(shards)
    files: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = SINGLE_SHARD if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
        (folder / f"{index}.safetensors").rename(folder / file)
        files |= dict.fromkeys(names, file)
    if count > 1:
        weight_map = dict(sorted(files.items()))
        save_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _check_layers(folder: Path) -> None:
    """Reads back the MoE layers of a new checkpoint, and requires that they fit its config."""
    checkpoint = Checkpoint(folder)
    checkpoint.source = "the new checkpoint"
    is_quantized = False
    for index in all_moe_layers(checkpoint):
        stored = StoredLayer(checkpoint, index)
        stored.check_scales()
        _check_root(stored)
        is_quantized |= stored.is_quantized
    if checkpoint.quantization and not is_quantized:
        raise ValueError(
            "config has a quantization_config, but the experts are floats; remove that key, and "
            "quantize the new checkpoint with quantize_checkpoint"
        )


def _check_root(stored: StoredLayer) -> None:
    """Requires that an MoE layer's names start as those of its attention and norms do."""
    own = stored.prefix.removesuffix(block_prefix(stored.naming))
    candidates = candidate_prefixes(stored.tensors, stored.index)
    starts = tuple({prefix.removesuffix(block_prefix(naming)) for prefix, naming in candidates})
    others = [n for n in stored.tensors.names if n.startswith(starts) and n not in stored.names]
    if others and not any(name.startswith(own) for name in others):
        raise ValueError(
            f"layer {stored.index} has its experts under {own!r}, but also has {others[0]!r}; "
            "give moe_tensors the root= of the other tensors"
        )
