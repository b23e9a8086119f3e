"""Gives a loaded layer its adapter, and reads it back when the layer is saved."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.lora.factors import LayerAdapter
from jmoe.interop.lora.folder import ADAPTER_WEIGHTS, find_adapter
from jmoe.interop.mapping.find import StoredLayer
from jmoe.interop.mapping.read import PARTS, to_devices
from jmoe.interop.mapping.write import to_host
from jmoe.nn import extras, metadata
from jmoe.nn.layer import MoE
from jmoe.nn.lora import has_adapter, remove_adapter, write_adapter
from jmoe.nn.placement import by_expert
from jmoe.weights import LORA_FACTORS, LORA_SCALES


@jax.transfer_guard("allow")
def attach(layer: MoE, adapter: LayerAdapter, param_dtype: DTypeLike | None) -> None:
    """Copies an adapter in NumPy to the devices of a layer that has just been loaded."""
    for part, fields in adapter.parts.items():
        factors = {
            name: to_devices(f"{part}.{name}", param_dtype, layer.parallel, fields[name])
            for name in LORA_FACTORS
            if name in fields
        }
        write_adapter(getattr(layer, part), fields | factors)
    metadata.annotate(layer)
    for path, change in adapter.changes.items():
        variable = extras.variable_at(layer, path)
        old = np.asarray(variable.get_value())
        new = old.astype(np.float32) + change
        variable.set_value(to_devices(path, old.dtype, layer.parallel, new))
    if adapter.changes:
        warnings.warn(
            f"the adapter also changes {' and '.join(adapter.changes)}, where a layer has no "
            "factors; that change is now part of the weights, and stays under use_lora=False",
            stacklevel=2,
        )


@jax.transfer_guard("allow")
def adapter_on_host(layer: MoE) -> dict[str, dict[str, Any]]:
    """Returns `LayerAdapter.parts` of a layer or a stack in NumPy, with each expert once."""
    state, parts = by_expert(layer, nnx.state(layer, nnx.LoRAParam)), {}
    for part in (part for part in PARTS if part in state):
        found = {name: to_host(variable.get_value()) for name, variable in state[part].items()}
        scales = [name for name in LORA_SCALES if name.replace("scale", "a") in found]
        parts[part] = found | {name: getattr(getattr(layer, part), name) for name in scales}
    return parts


def under_source_adapter(
    checkpoint: Checkpoint, stored: Mapping[int, StoredLayer], layers: Mapping[int, MoE]
) -> Mapping[int, MoE]:
    """Returns the layers to save into a copy of `checkpoint`, which keeps any adapter of its own.

    A layer that still has exactly that adapter comes back as a copy without it.
    """
    is_copied = checkpoint.location.find(ADAPTER_WEIGHTS, is_optional=True)
    if not is_copied or (peft := find_adapter(checkpoint)) is None:
        return layers
    found = dict(layers)
    for index, layer in layers.items():
        if not peft.touches(stored[index]):
            continue
        if has_adapter(layer) and _holds(layer, peft.of_layer(stored[index])):
            found[index] = nnx.clone(layer, variables=False)
            remove_adapter(found[index])
        elif not has_adapter(layer):
            warnings.warn(
                f"the copy keeps the adapter of {checkpoint.source}, which then changes layer "
                f"{index}; if you have merged it, delete the copy's adapter_* files",
                stacklevel=3,
            )
    return found


def _holds(layer: MoE, adapter: LayerAdapter) -> bool:
    """Returns whether a layer has `adapter` apart from its weights, and no other."""
    ours, theirs = (
        {path: np.asarray(x) for path, x in jax.tree.leaves_with_path(parts)}
        for parts in (adapter_on_host(layer), adapter.parts)
    )
    if adapter.changes or ours.keys() != theirs.keys():
        return False
    return all(np.array_equal(x, theirs[path].astype(x.dtype)) for path, x in ours.items())
