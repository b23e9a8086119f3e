"""Saves the adapters of MoE layers as the files of a PEFT adapter."""

import collections
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jmoe.interop.families.namings import LLAMA4
from jmoe.interop.family import ROOTS, Naming, block_prefix, layer_place
from jmoe.interop.files import staging
from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.files.locations import Source, expand_home
from jmoe.interop.files.writer import check_apart, save_json, save_shard
from jmoe.interop.lora.attach import adapter_on_host
from jmoe.interop.lora.factors import Factors, Lora, is_matrix, peft_transposes, to_peft
from jmoe.interop.lora.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_ROOT
from jmoe.interop.mapping.find import StoredLayer, layer_indices
from jmoe.interop.mapping.slices import LazyArray, TensorSlice, make_slice
from jmoe.interop.mapping.write import check_layer, to_host
from jmoe.nn.layer import MoE
from jmoe.nn.lora import has_adapter

_Parts = dict[str, dict[str, Any]]  # As `LayerAdapter.parts`.
# Roots of checkpoints that transformers renames as it loads them.
_ROOT_IN_MEMORY = dict.fromkeys(["", "backbone.", "model.llm."], "model.")
_ROOT_IN_MEMORY |= dict.fromkeys(
    ["language_model.", "language_model.model."], "model.language_model."
)
_ROOT_IN_MEMORY |= {"thinker.model.": "thinker.model.language_model."}


@jax.transfer_guard("allow")
def save_adapter(
    source: Source,
    out: Source,
    layers: Mapping[int | Sequence[int], MoE],
    *,
    revision: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes the LoRA adapters of some MoE layers as an adapter that PEFT and `load_moe` read.

    Only the factors are written, in their own dtype. `out` appears whole or not at all.

    Args:
      source: The model that the adapter is for: a folder, or a Hugging Face model id.
      out: The folder to write.
      layers: The layers, each with an adapter, by their index in the model. The key of a stack is
        a tuple or a range of indices.
      revision: For a model id, the branch, tag or commit.
      overwrite: Whether to replace an adapter that is already at `out`. The folder's other files
        stay.

    Example:
      >>> from transformers import MixtralConfig, MixtralForCausalLM
      >>> config = MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=2)
      >>> MixtralForCausalLM(config).save_pretrained("tiny-mixtral")
      >>> layer = jmoe.interop.load_moe("tiny-mixtral", layer=1)
      >>> layer.add_lora(rank=4, rngs=nnx.Rngs(0))
      >>> jmoe.interop.save_adapter("tiny-mixtral", "adapter", layers={1: layer})
      >>> jmoe.interop.load_moe("tiny-mixtral", 1, adapter="adapter").experts.up_lora_b.shape
      (8, 32, 4)
    """
    if not isinstance(layers, Mapping) or not layers:
        found = "an empty one" if isinstance(layers, Mapping) else f"a {type(layers).__name__}"
        raise TypeError(f"layers must be a dict such as {{12: layer}}, not {found}")
    checkpoint, destination = Checkpoint(source, revision), Path(os.path.realpath(expand_home(out)))
    check_apart(checkpoint, destination)
    staging.tidy(destination)
    _check_contents(destination, overwrite)
    layer_indices([index for key in layers for index in layer_indices(key)])  # Each only once.
    loras = [
        pair
        for key, layer in layers.items()
        for stored, parts in _each_layer(checkpoint, key, layer)
        for pair in _loras(stored, parts)
    ]

    def replaces(_: list[str]) -> set[str]:
        _check_contents(destination, overwrite)  # It may have appeared meanwhile.
        return set()

    with staging.staged(destination, replaces) as folder:
        save_shard(
            folder / ADAPTER_WEIGHTS, _tensors([lora for lora, _ in loras]), {"format": "pt"}
        )
        save_json(folder / ADAPTER_CONFIG, _settings(checkpoint, loras))


def _check_contents(out: Path, overwrite: bool) -> None:
    if os.path.lexists(out) and not out.is_dir():
        raise FileExistsError(f"{out} is a file; choose a new folder")
    if not out.exists() or set(out.iterdir()) <= set(staging.work_folders(out)):
        return
    if not overwrite:
        raise FileExistsError(f"{out} is not empty; choose a new folder, or pass overwrite=True")
    if not (out / ADAPTER_CONFIG).is_file():
        raise FileExistsError(
            f"{out} holds no adapter, and overwrite=True replaces only one; choose a new folder"
        )


def _each_layer(
    checkpoint: Checkpoint, key: int | Sequence[int], layer: MoE
) -> Iterator[tuple[StoredLayer, _Parts]]:
    """Checks a layer or a stack, and yields each of its layers in the model with its adapter."""
    stored = [StoredLayer(checkpoint, index) for index in layer_indices(key)]
    for each in stored:
        check_layer(each, layer)
    if not has_adapter(layer):
        raise ValueError(f"layer {key} has no adapter; call its add_lora(), or leave it out")
    expected = (*np.shape(key), *stored[0].arrays["router.weight"].shape)
    if layer.router.weight.shape != expected:
        raise ValueError(
            f"the router of layer {key} has shape {list(layer.router.weight.shape)}, not "
            f"{list(expected)}; give a single layer an index, and a stack a tuple of indices"
        )
    found = adapter_on_host(layer), to_host(layer.router.weight.get_value())
    for position, each in enumerate(stored):
        index = position if np.ndim(key) else ...
        parts, router = jax.tree.map(lambda x, i=index: x[i] if np.ndim(x) else x, found)
        _warn_of_trained_router(each, router)
        yield each, parts


def _warn_of_trained_router(stored: StoredLayer, router: np.ndarray) -> None:
    """The router stands for all the other weights, which are too large to compare."""
    original = stored.arrays["router.weight"]
    assert isinstance(original, LazyArray)
    if not np.array_equal(original.materialize().astype(router.dtype), router):
        warnings.warn(
            f"the router of layer {stored.index} differs from that in {stored.tensors.source}, and "
            "an adapter holds only the experts' factors; train only nnx.LoRAParam, or call "
            "merge_lora() and save_checkpoint",
            stacklevel=2,
        )


def _in_memory(stored: StoredLayer) -> tuple[str, Naming]:
    """Returns the prefix and the naming of a layer in transformers, whose names PEFT uses."""
    layer, namings = layer_place(stored.tensors.hf_config, stored.index)
    stacked = [naming for naming in namings if "{expert}" not in naming.tensors["experts.up"]]
    naming = stacked[-1] if stacked else stored.naming
    root = max(filter(stored.prefix.startswith, ROOTS), key=len)
    if naming not in LLAMA4 and not stored.prefix.startswith(("talker.", "encoder.", "decoder.")):
        root = _ROOT_IN_MEMORY.get(root, root)
        if root == "model." and stored.tensors.hf_config.get("vision_config"):
            root = "model.language_model."
    return root + layer + block_prefix(naming), naming


def _loras(stored: StoredLayer, parts: _Parts) -> Iterator[tuple[Lora, int]]:
    """Yields PEFT's factors and their rank for each adapted tensor, in the order of the module."""
    prefix, naming = _in_memory(stored)
    tensors: dict[str, dict[str, TensorSlice]] = {}
    for path in filter(is_matrix, stored.slices):
        where = make_slice(naming, path, stored.slices[path].shape, prefix)
        # PEFT adapts a tensor that is named "weight" as a linear layer.
        is_one_matrix = where.half is None or where.name.endswith(".weight")
        if path == "experts.gate" and is_one_matrix and not where.is_per_expert:
            raise ValueError(
                f"PEFT cannot tell apart the experts in {where.name!r} of {stored.tensors.source}; "
                "call merge_lora() and save_checkpoint"
            )
        tensors.setdefault(where.name, {})[path] = where
    for slices in tensors.values():
        where = next(iter(slices.values()))
        if factors := _of_tensor(slices, parts):
            a, b = (np.split(x, len(where.names)) for x in (factors.a, factors.b))
            for name, *own in zip(where.names, a, b, strict=True):
                one = Factors(own[0], own[1], factors.scale)
                yield to_peft(name, where, one, peft_transposes(naming, where)), one.a.shape[1]


def _of_tensor(slices: dict[str, TensorSlice], parts: _Parts) -> Factors | None:
    """Returns the factors of a tensor that holds one matrix, or gate and up, if it is adapted."""
    found = None
    for path, where in slices.items():
        part, _, matrix = path.partition(".")
        fields, owner = parts.get(part, {}), "down" if matrix == "down" else "gate_up"
        if (b := fields.get(f"{matrix}_lora_b")) is not None:
            whole = np.zeros((len(b), len(slices) * b.shape[1], b.shape[2]), b.dtype)
            found = found or Factors(
                fields[f"{owner}_lora_a"], whole, fields[f"{owner}_lora_scale"]
            )
            found.b[:, where.rows or slice(None)] = b
    return found


def _tensors(loras: list[Lora]) -> dict[str, np.ndarray]:
    """Names the factors. A module's last parameter has the outermost of its nested wrappers."""
    tensors: dict[str, np.ndarray] = {}
    depths: collections.Counter[str] = collections.Counter()
    for lora in reversed(loras):
        module = lora.name.rpartition(".")[0]
        path = f"{PEFT_ROOT}{module}{'.base_layer' * depths[module]}"
        tensors |= {f"{path}.lora_A.weight": lora.a, f"{path}.lora_B.weight": lora.b}
        depths[module] += 1
    return tensors


def _settings(checkpoint: Checkpoint, loras: list[tuple[Lora, int]]) -> dict[str, Any]:
    """Returns the adapter's config. Ranks and alphas other than the first go into its patterns."""
    names, ranks, alphas = [lora.name for lora, _ in loras], {}, {}
    for lora, rank in loras:
        target = lora.name.removesuffix(".weight")
        alpha = float(f"{lora.scale * rank:.15g}")
        ranks[re.escape(target)] = rank
        alphas[re.escape(target)] = int(alpha) if alpha.is_integer() else alpha
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    is_classifier = "Classification" in str(checkpoint.hf_config.get("architectures"))
    is_seq2seq = checkpoint.hf_config.get("is_encoder_decoder")
    return {
        "peft_type": "LORA",
        "task_type": None if is_classifier or is_seq2seq else "CAUSAL_LM",
        "base_model_name_or_path": checkpoint.source,
        "revision": checkpoint.location.revision,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": [n.removesuffix(".weight") for n in names if n.endswith(".weight")],
        "target_parameters": [name for name in names if not name.endswith(".weight")],
        "rank_pattern": {key: value for key, value in ranks.items() if value != rank},
        "alpha_pattern": {key: value for key, value in alphas.items() if value != alpha},
    }
