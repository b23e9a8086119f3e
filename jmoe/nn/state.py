"""Finding a layer's variables in a state: the model's own, or one that mirrors it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jmoe.nn.parts import Experts
from jmoe.weights import MATRICES

Path = tuple[Any, ...]
Layer = Any  # A `jmoe.MoE`, whose module imports this one.


class Entry(NamedTuple):
    """A variable of a state, which belongs to a variable of a layer."""

    variable: nnx.Variable
    within: Path  # The path of the layer's variable, from the layer.


Entries = dict[Path, Entry]


def is_state(x: Any) -> bool:
    return isinstance(x, nnx.State)


def flatten(state: nnx.State) -> dict[Path, Any]:
    """A state's variables by their paths."""
    if not is_state(state):
        raise TypeError(
            f"expected an nnx.State, such as nnx.state(model), not {type(state).__name__}"
        )
    return dict(nnx.to_flat_state(state))


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))


def entries_by_layer(model: nnx.Module, flat: Mapping[Path, Any]) -> list[tuple[Layer, Entries]]:
    """Each layer's variables in a state. An optimizer's paths end with the model's."""
    layers = {
        path: node
        for path, node in nnx.iter_graph(model)
        if isinstance(getattr(node, "experts", None), Experts)
    }
    if not layers:
        raise ValueError(f"{type(model).__name__} holds no jmoe.MoE; pass the model that does")
    own = flatten(nnx.state(model)).keys() | {(*path, "slot_experts") for path in layers}
    found: dict[Path, Entries] = {path: {} for path in layers}
    for path, variable in flat.items():
        starts = range(len(path) if "opt_state" in path else 1)
        end = next((path[i:] for i in starts if path[i:] in own), ())
        if owner := [end[:i] for i in range(len(end)) if end[:i] in layers]:
            found[owner[-1]][path] = Entry(variable, end[len(owner[-1]) :])
        elif not end and any(f".experts.{name}." in f".{_dotted(path)}." for name in MATRICES):
            raise ValueError(
                f"the state has {_dotted(path)}, which the {type(model).__name__} lacks; pass the "
                "module that the state was taken from, with the same recipe and format"
            )
    return [(layers[path], entries) for path, entries in found.items()]


def companions(model: nnx.Module, layer: Layer, optimizer: Any) -> Entries:
    """The layer's entries in a pytree of optimizers and of states that mirror the model's."""

    def is_part(x: Any) -> bool:
        return isinstance(x, nnx.State | nnx.Optimizer)

    if not (parts := list(filter(is_part, jax.tree.leaves(optimizer, is_part)))):
        raise TypeError(
            "optimizer must be an nnx.Optimizer, or a pytree that holds nnx.States, not "
            f"{type(optimizer).__name__}"
        )
    own = flatten(nnx.state(model)).keys()
    entries: Entries = {}
    is_inside = any(node is layer for _, node in nnx.iter_graph(model))
    for index, part in enumerate(parts):
        mirrors = filter(is_state, jax.tree.leaves(getattr(part, "opt_state", part), is_state))
        # Under the wrong model, the entries of other layers would pass for this one's.
        if not (is_inside and all(flatten(mirror).keys() <= own for mirror in mirrors)):
            raise ValueError("pass model=, the module that the optimizer was made for")
        flat = flatten(part if is_state(part) else nnx.state(part))
        found = next(rows for each, rows in entries_by_layer(model, flat) if each is layer)
        entries |= {(index, *path): entry for path, entry in found.items()}
    return entries


def slot_rows(entries: Entries, leading: tuple[int, ...]) -> Entries:
    """The entries whose first axes are `leading`. An optimizer may also keep scalars."""
    rows = {}
    for path, entry in entries.items():
        shape = np.shape(entry.variable.get_value())
        if entry.within[0] == "experts" and shape[: len(leading)] == leading:
            rows[path] = entry
        elif entry.within[0] == "experts" and np.prod(shape) > 1:
            raise ValueError(
                f"{_dotted(path)} has shape {list(shape)}, which should start with "
                f"{list(leading)}; pass a state of this model, from an optimizer that keeps a row "
                "for each expert"
            )
    return rows


def named(entries: Entries) -> list[tuple[str, Any]]:
    """Each entry's value, with the field of the experts that it belongs to."""
    return [(entry.within[:2][-1], entry.variable.get_value()) for entry in entries.values()]


def assign(entries: Entries, values: Sequence[Any]) -> None:
    for entry, value in zip(entries.values(), values, strict=True):
        entry.variable.set_value(value)
