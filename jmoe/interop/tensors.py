"""A model as named tensors: those that a checkpoint holds, and those that stand for a layer."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jmoe.config import MoEConfig
from jmoe.interop.family import block_prefix, family_of, layer_place
from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.files.hf_config import HFConfig, as_hf_config
from jmoe.interop.files.locations import Source
from jmoe.interop.lora.folder import warn_of_adapter
from jmoe.interop.mapping.find import all_moe_layers, layer_indices, owned_prefixes
from jmoe.interop.mapping.publish import published_tensors
from jmoe.interop.mapping.siblings import check_alone
from jmoe.interop.mapping.slices import array_shapes
from jmoe.interop.mapping.write import differing_field
from jmoe.nn.layer import MoE
from jmoe.nn.lora import has_adapter
from jmoe.nn.placement import by_expert
from jmoe.nn.stack import take_layer
from jmoe.routing import Hash


def load_tensors(
    source: Source, *, skip_moe: bool = False, revision: str | None = None
) -> Mapping[str, np.ndarray]:
    """Opens the tensors of any checkpoint, such as its embeddings, attention and norms.

    Args:
      source: A folder that transformers' `save_pretrained` wrote, or a Hugging Face model id. A
        shard is downloaded when one of its tensors is first read.
      skip_moe: Whether to leave out the tensors of the MoE layers, which `load_moe` reads. The
        model must then be of a known family.
      revision: For a model id, the branch, tag or commit.

    Returns:
      A mapping from each name to the tensor as it is stored, in a read-only, memory-mapped array.

    Example:
      >>> from transformers import MixtralConfig, MixtralForCausalLM
      >>> config = MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=2)
      >>> MixtralForCausalLM(config).save_pretrained("tiny-mixtral")
      >>> tensors = jmoe.interop.load_tensors("tiny-mixtral", skip_moe=True)
      >>> len(tensors), tensors["model.layers.1.self_attn.q_proj.weight"].shape
      (15, (64, 64))
    """
    checkpoint = Checkpoint(source, revision)
    warn_of_adapter(checkpoint, "which these tensors do not include; only load_moe applies it")
    layers = all_moe_layers(checkpoint) if skip_moe else []
    skipped = owned_prefixes(checkpoint, *layers)
    return _StoredTensors(checkpoint, [n for n in checkpoint.names if not n.startswith(skipped)])


class _StoredTensors(Mapping[str, np.ndarray]):
    """Some tensors of a checkpoint, each of which is read when it is asked for."""

    def __init__(self, checkpoint: Checkpoint, names: list[str]) -> None:
        self._checkpoint, self._names = checkpoint, dict.fromkeys(names)
        files = set(checkpoint.files.values()) if checkpoint.is_local else set()
        self._versions = {file: self._version(file) for file in files}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(name)
        file = self._checkpoint.files[name]
        # Under the header of an earlier file, a new one would give wrong values without an error.
        if file in self._versions and self._versions[file] != self._version(file):
            raise ValueError(
                f"{file} of {self._checkpoint.source} has changed since it was opened; "
                "call load_tensors again"
            )
        return self._checkpoint.read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {self._checkpoint.source}>"

    def _version(self, file: str) -> tuple[int, int]:
        status = os.stat(self._checkpoint.path(file))
        return status.st_size, status.st_mtime_ns


def moe_tensors(
    moe: MoE, config: Mapping[str, Any], layer: int | Sequence[int], *, root: str | None = None
) -> Iterator[tuple[str, jax.Array]]:
    """Yields the weights of a layer or a stack as the tensors of a published checkpoint.

    Pass them to `write_checkpoint` or to `quantize_stream`. It also works under `jit`.

    Args:
      moe: A layer with float weights, on any mesh and placement. Its config must be what `load_moe`
        would make of `config`, apart from `capacity_factor` and `input_jitter`.
      config: The content of the model's config.json, whose `model_type` decides the names.
      layer: The layer's index in the model or, for a stack, the index of each of its layers.
      root: What the names start with. The default is the family's, which is mostly `"model."`. A
        multimodal model needs one, such as `"model.language_model."`.

    Returns:
      An iterator over pairs of a name and an array, in the layer's dtypes. Each array is gathered
      from the mesh only when it is asked for, so do not train the layer until the last has come.

    Example:
      >>> config = dict(model_type="mixtral", hidden_size=16, intermediate_size=8)
      >>> config |= dict(num_hidden_layers=4, num_local_experts=2, num_experts_per_tok=2)
      >>> sizes = dict(hidden_size=16, intermediate_size=8, num_experts=2)
      >>> moe = jmoe.MoE(jmoe.MoEConfig(**sizes, routing=jmoe.routing.TopK(2)), rngs=nnx.Rngs(0))
      >>> for name, array in jmoe.interop.moe_tensors(moe, config, layer=3):
      ...     print(name, array.shape)
      model.layers.3.block_sparse_moe.gate.weight (2, 16)
      model.layers.3.block_sparse_moe.experts.0.w1.weight (8, 16)
      ...
    """
    if not isinstance(moe, MoE):
        raise TypeError(f"moe must be a jmoe.MoE, not {type(moe).__name__}")
    hf_config, indices = as_hf_config(config), layer_indices(layer)
    family, is_stack = family_of(hf_config), np.ndim(layer) > 0
    prefixes = [published_prefix(hf_config, index, root) for index in indices]
    for index in indices:
        check_alone(hf_config, index, "moe_tensors", "write them with save_checkpoint")
        _check_config(moe.config, family.config(hf_config, index), index)
    _check_variables(moe, (len(indices),) if is_stack else ())
    moe = jax.tree.map(lambda array: array, moe)  # Later changes to the variables stay out.

    # The generator is an inner function so that a bad argument raises before the first `next`.
    def stream() -> Iterator[tuple[str, jax.Array]]:
        for position, prefix in enumerate(prefixes):
            arrays = _arrays_of(moe, position if is_stack else None)
            naming = layer_place(hf_config, indices[position])[1][0]
            yield from published_tensors(arrays, naming, prefix)
            del arrays  # Before the next layer is taken out.

    return stream()


def published_prefix(hf_config: HFConfig, index: int, root: str | None = None) -> str:
    """Returns what the names of MoE layer `index` start with in a published checkpoint."""
    family = family_of(hf_config)
    flags = family.sparse_layers(hf_config)
    mtp = index - len(flags)
    if not (flags[index] if mtp < 0 else family.mtp_prefix):
        raise ValueError(
            f"layer {index} is not an MoE layer in this config; "
            f"choose from {[i for i, is_sparse in enumerate(flags) if is_sparse]}"
        )
    prefix, namings = layer_place(hf_config, index)
    if root is None and prefix.startswith("mtp."):  # This module stands beside the decoder.
        root = ""
    if root is None and len(hf_config.model_types) > 1:
        raise ValueError(
            "the config is that of a multimodal model; pass root=, the start of its decoder's "
            "names, such as 'model.language_model.'"
        )
    root = family.root if root is None else root
    if not isinstance(root, str) or root[-1:] not in ("", "."):
        raise ValueError(f"root={root!r} must be empty or end in a dot, such as 'model.'")
    return root + prefix + block_prefix(namings[0])


def _check_config(ours: MoEConfig, theirs: MoEConfig, index: int) -> None:
    """Requires that a model with the config `theirs` computes what the layer does."""
    if isinstance(ours.routing, Hash) and isinstance(theirs.routing, Hash):
        theirs = _with_table(theirs, theirs.routing, ours.routing)
    if name := differing_field(ours, theirs):
        raise ValueError(
            f"the layer has {name}={getattr(ours, name)!r}, but the config gives layer {index} "
            f"{getattr(theirs, name)!r}; change the config, or choose a family that can say so"
        )


def _with_table(config: MoEConfig, routing: Hash, source: Hash) -> MoEConfig:
    """Returns `config` with the table of `source`, since config.json gives only a table's shape."""
    if np.shape(routing.table) != np.shape(source.table):
        return config
    return dataclasses.replace(config, routing=dataclasses.replace(routing, table=source.table))


def _variables(state: nnx.State) -> dict[str, Any]:
    flat = nnx.to_flat_state(state)
    return {".".join(map(str, path)): variable.get_value() for path, variable in flat}


def _check_variables(moe: MoE, stack: tuple[int, ...]) -> None:
    """Requires the leading axes `stack`, and that no weight of the layer would be left out."""
    shapes = array_shapes(moe.config)
    if (found := moe.router.weight.shape) != (*stack, *shapes["router.weight"]):
        raise ValueError(
            f"router.weight has shape {list(found)}, and layer= calls for "
            f"{[*stack, *shapes['router.weight']]}; pass one index for a single layer, and a list "
            "for a stack along its first axis"
        )
    if has_adapter(moe):
        raise ValueError(
            "the layer has a LoRA adapter, for which a checkpoint has no tensor; call merge_lora() "
            "on it or on an nnx.clone of it"
        )
    for path in _variables(nnx.state(moe, nnx.Not(nnx.RngState))):
        if path.rpartition(".")[0] in shapes:
            raise ValueError(
                f"the layer's {path.rpartition('.')[0]} is quantized; pass its floats, as after "
                "layer.dequantize(), or keep a checkpoint's codes with save_checkpoint"
            )
        if path not in {*shapes, "slot_experts", "_kept_codes"}:
            raise ValueError(
                f"the layer has the variable {path}, for which the checkpoint has no tensor; "
                "merge it into the weights, or remove it from a copy of the layer"
            )


@jax.transfer_guard("allow")
def _arrays_of(moe: MoE, position: int | None) -> dict[str, jax.Array]:
    """Returns by path the arrays of a layer, or of one in a stack, with each expert once."""
    layer = moe if position is None else take_layer(moe, position)
    variables = _variables(by_expert(layer, nnx.state(layer)))
    arrays = {path: variables[path] for path in array_shapes(layer.config)}
    if isinstance(routing := layer.config.routing, Hash):
        arrays["router.table"] = jnp.asarray(np.asarray(routing.table, np.int32))
    return arrays
