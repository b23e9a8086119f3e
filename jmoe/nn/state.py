"""Finds the variables that belong to each `MoE` layer in an `nnx.State`.

The state may be the model's own, or one that mirrors it, such as its gradients or an optimizer's
moments. A mirror has the model's paths, under a prefix if it is part of an `nnx.Optimizer`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import numpy as np
from flax import nnx

from jmoe.nn.parts import Experts
from jmoe.weights import MATRICES

if TYPE_CHECKING:  # The layer's module imports this one.
    from jmoe.nn.layer import MoE

Path = tuple[Any, ...]  # Flax's keys: attribute names, indices, or any key of a dict.


class Entry(NamedTuple):
    """A variable of a state that is, or mirrors, a variable of a layer.

    Attributes:
      variable: The state's variable.
      layer_path: The path of the layer's variable within the layer, such as `("experts", "up")`.
    """

    variable: nnx.Variable
    layer_path: Path


Entries = dict[Path, Entry]  # By each variable's path in its state.


def is_state(x: object) -> bool:
    return isinstance(x, nnx.State)


def flatten(state: nnx.State) -> dict[Path, nnx.Variable]:
    """Returns a state's variables by their paths, or raises TypeError if it is no state."""
    if not is_state(state):
        raise TypeError(
            f"expected an nnx.State, such as nnx.state(model), not {type(state).__name__}"
        )
    return dict(nnx.to_flat_state(state))


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))


def entries_by_layer(
    model: nnx.Module, flat: Mapping[Path, nnx.Variable]
) -> list[tuple[MoE, Entries]]:
    """Returns each layer of `model`, with its entries in the flattened state `flat`.

    Raises:
      ValueError: If the model holds no layer, or if the state has expert weights that it lacks.
    """
    layers = {
        path: cast("MoE", node)
        for path, node in nnx.iter_graph(model)
        if isinstance(getattr(node, "experts", None), Experts)
    }
    if not layers:
        raise ValueError(f"{type(model).__name__} holds no jmoe.MoE; pass the model that does")
    model_paths = flatten(nnx.state(model)).keys() | {(*path, "slot_experts") for path in layers}
    found: dict[Path, Entries] = {path: {} for path in layers}
    for path, variable in flat.items():
        # Under an optimizer's prefix, look for the longest suffix that is a path of the model.
        starts = range(len(path) if "opt_state" in path else 1)
        suffix = next((path[i:] for i in starts if path[i:] in model_paths), ())
        if enclosing := [suffix[:i] for i in range(len(suffix)) if suffix[:i] in layers]:
            found[enclosing[-1]][path] = Entry(variable, suffix[len(enclosing[-1]) :])
        elif not suffix and any(f".experts.{name}." in f".{_dotted(path)}." for name in MATRICES):
            raise ValueError(
                f"the state has {_dotted(path)}, which the {type(model).__name__} lacks; pass the "
                "module that the state was taken from, with the same recipe and format"
            )
    return [(layers[path], entries) for path, entries in found.items()]


def optimizer_entries(model: nnx.Module, layer: MoE, optimizer: Any) -> Entries:
    """Returns the entries of `layer` in every optimizer and state of a pytree.

    Args:
      model: The module that the optimizers were made for, which is or holds `layer`.
      layer: The layer whose entries to find.
      optimizer: A pytree of `nnx.Optimizer`s and of `nnx.State`s that mirror the model's.

    Returns:
      The entries, whose paths each start with the index of their optimizer or state.
    """

    def is_part(x: object) -> bool:
        return isinstance(x, nnx.State | nnx.Optimizer)

    if not (parts := list(filter(is_part, jax.tree.leaves(optimizer, is_part)))):
        raise TypeError(
            "optimizer must be an nnx.Optimizer, or a pytree that holds nnx.States, not "
            f"{type(optimizer).__name__}"
        )
    model_paths = flatten(nnx.state(model)).keys()
    entries: Entries = {}
    is_inside = any(node is layer for _, node in nnx.iter_graph(model))
    for index, part in enumerate(parts):
        mirrors = filter(is_state, jax.tree.leaves(getattr(part, "opt_state", part), is_state))
        # Under the wrong model, the entries of other layers would pass for this one's.
        if not (is_inside and all(flatten(mirror).keys() <= model_paths for mirror in mirrors)):
            raise ValueError("pass model=, the module that the optimizer was made for")
        flat = flatten(part if is_state(part) else nnx.state(part))
        found = next(rows for each, rows in entries_by_layer(model, flat) if each is layer)
        entries |= {(index, *path): entry for path, entry in found.items()}
    return entries


def expert_entries(entries: Entries, leading: tuple[int, ...]) -> Entries:
    """Returns the entries of the routed experts that have a row for each slot or expert.

    `leading` is the axes that they must start with: those of a stack of layers, and then the number
    of rows. An entry with a single value, which an optimizer may keep, is left out.

    Raises:
      ValueError: If any other entry of the routed experts does not start with `leading`.
    """
    rows = {}
    for path, entry in entries.items():
        shape = np.shape(entry.variable.get_value())
        if entry.layer_path[0] == "experts" and shape[: len(leading)] == leading:
            rows[path] = entry
        elif entry.layer_path[0] == "experts" and np.prod(shape) > 1:
            raise ValueError(
                f"{_dotted(path)} has shape {list(shape)}, which should start with "
                f"{list(leading)}; pass a state of this model, from an optimizer that keeps a row "
                "for each expert"
            )
    return rows


def named_values(entries: Entries) -> list[tuple[str, Any]]:
    """Returns each entry's value, after the name of its field of the experts, such as `up`."""
    return [(entry.layer_path[:2][-1], entry.variable.get_value()) for entry in entries.values()]


def assign(entries: Entries, values: Sequence[Any]) -> None:
    """Sets the entries' variables to `values`, in order."""
    for entry, value in zip(entries.values(), values, strict=True):
        entry.variable.set_value(value)
