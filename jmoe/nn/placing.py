"""Which arrays of a model have a row for each slot, and changing what those slots hold."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jmoe import moving
from jmoe.checks import check_count
from jmoe.nn.parts import Experts, SlotTable
from jmoe.parallel.expert_parallel import ExpertParallel, num_ranks, slot_axis
from jmoe.parallel.placement import Placement

Path = tuple[Any, ...]
Layer = Any  # A `jmoe.MoE`, whose module imports this one.


class _Entry(NamedTuple):
    """A variable of a state, which belongs to a variable of a layer."""

    variable: nnx.Variable
    within: Path  # The path of the layer's variable, from the layer.


def by_expert(model: nnx.Module, state: nnx.State) -> nnx.State:
    """A state with each expert once and in order, as a layer on one device has it.

    It is what to save: it restores onto any mesh and placement, through `by_slot`. It also works
    under `jit`, where a norm of the gradients should count each expert once.

    Args:
      model: A layer, or any module that holds layers.
      state: The model's state or a part of it, its gradients, or the state of its optimizer.
    """
    flat = _flat(state)
    for layer, entries in _entries(model, flat):
        if layer.slot_experts is None:
            continue
        table, count = layer.slot_experts.get_value(), layer.config.num_experts
        if not isinstance(table, jax.core.Tracer):
            _check_none_missing(layer, "restore them with set_placement(..., source=) first")
        rows = _slot_rows(layer, entries, table.shape[-1])
        arrays = moving.each_once(layer.parallel, _named(rows), table, count)
        flat |= _replaced(rows, arrays)
        for path, entry in entries.items():
            if entry.within == ("slot_experts",):
                del flat[path]
    return nnx.from_flat_state(flat)


def by_slot(model: nnx.Module, state: nnx.State) -> nnx.State:
    """Undoes `by_expert` for the mesh and placement that each layer has now.

    Pass the result to `nnx.update`. From NumPy arrays, each device reads only its own experts.

    Args:
      model: A layer, or any module that holds layers.
      state: The state of the model or of its optimizer, with each expert once.
    """
    flat = _flat(state)
    for layer, entries in _entries(model, flat):
        if any(entry.within == ("slot_experts",) for entry in entries.values()):
            raise ValueError("this state is by slot already; save jmoe.by_expert(model, state)")
        if (parallel := layer.parallel) is None:
            continue
        rows = _slot_rows(layer, entries, layer.config.num_experts)
        flat |= _replaced(rows, moving.into_slots(parallel, _named(rows), _table(layer)))
        others = {path: entry for path, entry in entries.items() if path not in rows}
        everywhere = NamedSharding(parallel.mesh, PartitionSpec())
        arrays = [moving.put(entry.variable.get_value(), everywhere) for entry in others.values()]
        flat |= _replaced(others, arrays)
    return nnx.from_flat_state(flat)


def current(layer: Layer) -> Placement | tuple[Placement, ...]:
    """The layer's placement, or those of a stack."""
    placements = _placements(layer, _table(layer))
    return placements if _stack_shape(layer) else placements[0]


def move(
    layer: Layer,
    placement: Placement | Sequence[Placement],
    source: nnx.State | None,
    optimizer: nnx.Optimizer | None,
    model: nnx.Module,
) -> None:
    """`MoE.set_placement`."""
    parallel, old, new = _placeable(layer), _table(layer), _checked_table(layer, placement)
    if source is None:
        _check_none_missing(layer, "pass source=, a checkpoint's layer or a host copy")
    elif optimizer is not None:
        _check_none_missing(
            layer, "leave optimizer= out, and restore its saved state with jmoe.by_slot afterwards"
        )
    own = _slot_rows(layer, _entries(layer, _flat(nnx.state(layer)))[0][1], old.shape[-1])
    rows = dict(own)
    if optimizer is not None:
        rows |= _optimizer_rows(layer, optimizer, model)

    arrays = moving.rearranged(parallel, _named(rows), old, new)
    is_lost = (new >= 0) & ~np.any(new[..., None] == old[..., None, :], axis=-1)
    if source is not None and is_lost.any():
        spare = moving.into_slots(parallel, _supplied(layer, source, own), new)
        arrays = list(map(functools.partial(moving.select, is_lost), spare, arrays))
    arrays = [
        jax.device_put(x, entry.variable.get_value().sharding)
        for x, entry in zip(arrays, rows.values(), strict=True)
    ]
    jax.block_until_ready(arrays)
    _set_table(layer, new)
    for entry, x in zip(rows.values(), arrays, strict=True):
        entry.variable.set_value(x)


def mark_dead(layer: Layer, rank: int) -> None:
    """`MoE.mark_dead`."""
    check_count("rank", rank, minimum=0)
    if rank >= (ranks := num_ranks(_placeable(layer))):
        raise ValueError(f"rank={rank}, but the expert axis has ranks 0 to {ranks - 1}")
    table = _table(layer).copy()
    table.reshape(*table.shape[:-1], ranks, -1)[..., rank, :] = -1
    _placements(layer, table)  # Refuses the death of the last rank.
    _set_table(layer, table)


def _placeable(layer: Layer) -> ExpertParallel:
    if layer.parallel is None or slot_axis(layer.parallel) is None:
        raise ValueError(
            "this layer does not divide its experts among ranks; make it with "
            "parallel=jmoe.parallel.ExpertParallel(mesh, num_slots=...)"
        )
    return layer.parallel


def _stack_shape(layer: Layer) -> tuple[int, ...]:
    return layer.router.weight.shape[:-2]


def _table(layer: Layer) -> np.ndarray:
    """`[..., num_slots]` on the host."""
    if layer.slot_experts is None:
        count = layer.config.num_experts
        return np.broadcast_to(np.arange(count, dtype=np.int32), (*_stack_shape(layer), count))
    if isinstance(table := layer.slot_experts.get_value(), jax.core.Tracer):
        raise TypeError("a placement is read and changed on the host; do that outside jit")
    if isinstance(table, jax.ShapeDtypeStruct):
        raise TypeError(
            "this layer is abstract, so it has no placement; "
            "build a layer that has num_slots= outside nnx.eval_shape"
        )
    return np.asarray(table)


def _set_table(layer: Layer, table: np.ndarray) -> None:
    if layer.slot_experts is None:
        everywhere = NamedSharding(layer.parallel.mesh, PartitionSpec())
        layer.slot_experts = SlotTable(moving.put(table, everywhere))
    else:
        layer.slot_experts.set_value(moving.put(table, layer.slot_experts.get_value().sharding))


def _placements(layer: Layer, table: np.ndarray) -> tuple[Placement, ...]:
    sizes = {"num_experts": layer.config.num_experts, "num_ranks": num_ranks(_placeable(layer))}
    return tuple(Placement(row, **sizes) for row in table.reshape(-1, table.shape[-1]))


def _check_none_missing(layer: Layer, remedy: str) -> None:
    for placement in _placements(layer, _table(layer)):
        if placement.missing:
            raise ValueError(f"no live rank holds experts {list(placement.missing)}; {remedy}")


def _checked_table(layer: Layer, placement: Placement | Sequence[Placement]) -> np.ndarray:
    old = _table(layer)
    wanted = _placements(layer, old)
    given = list(placement) if isinstance(placement, Sequence) else [placement]
    if len(given) != len(wanted) or not all(isinstance(each, Placement) for each in given):
        what = f"{len(wanted)} Placements, one for each layer" if old.ndim > 1 else "a Placement"
        raise TypeError(f"placement must be {what}, as jmoe.parallel.plan_placement makes")
    for each in given:
        for size in ("num_experts", "num_ranks", "num_slots"):
            if (found := getattr(each, size)) != (own := getattr(wanted[0], size)):
                raise ValueError(
                    f"the placement has {size}={found}, and this layer has {size}={own}; "
                    "plan one for this layer"
                )
        if each.missing:
            raise ValueError(
                f"the placement omits experts {list(each.missing)}; give every expert a slot"
            )
    return np.stack([each.slot_experts for each in given]).reshape(old.shape)


def _flat(state: nnx.State) -> dict[Path, Any]:
    if not isinstance(state, nnx.State):
        raise TypeError(
            f"expected an nnx.State, such as nnx.state(model), not {type(state).__name__}"
        )
    return dict(nnx.to_flat_state(state))


def _entries(model: nnx.Module, flat: Mapping[Path, Any]) -> list[tuple[Layer, dict[Path, _Entry]]]:
    """Each layer's variables in a state. A path there ends with the model's path of a variable."""
    layers = {
        path: node
        for path, node in nnx.iter_graph(model)
        if isinstance(getattr(node, "experts", None), Experts)
    }
    if not layers:
        raise ValueError(f"{type(model).__name__} holds no jmoe.MoE; pass the model that does")
    own = _flat(nnx.state(model)).keys() | {(*path, "slot_experts") for path in layers}
    found: dict[Path, dict[Path, _Entry]] = {path: {} for path in layers}
    for path, variable in flat.items():
        end = next((path[i:] for i in range(len(path)) if path[i:] in own), ())
        if owner := [end[:i] for i in range(len(end)) if end[:i] in layers]:
            found[owner[-1]][path] = _Entry(variable, end[len(owner[-1]) :])
    return [(layers[path], entries) for path, entries in found.items()]


def _slot_rows(layer: Layer, entries: dict[Path, _Entry], count: int) -> dict[Path, _Entry]:
    """The entries that have `count` rows of experts. An optimizer may also keep scalars."""
    leading, rows = (*_stack_shape(layer), count), {}
    for path, entry in entries.items():
        shape = np.shape(entry.variable.get_value())
        if entry.within[0] == "experts" and shape[: len(leading)] == leading:
            rows[path] = entry
        elif entry.within[0] == "experts" and np.prod(shape) > 1:
            raise ValueError(
                f"{'.'.join(map(str, path))} has shape {list(shape)}, which should start with "
                f"{list(leading)}; pass a state of this model, with a row for each expert"
            )
    return rows


def _optimizer_rows(
    layer: Layer, optimizer: nnx.Optimizer, model: nnx.Module
) -> dict[Path, _Entry]:
    """The optimizer's entries for the layer's experts."""
    parts = jax.tree.leaves(optimizer.opt_state, is_leaf=lambda x: isinstance(x, nnx.State))
    mirrored = {path for part in parts if isinstance(part, nnx.State) for path in _flat(part)}
    found = [rows for each, rows in _entries(model, _flat(nnx.state(optimizer))) if each is layer]
    # Under the wrong model, the entries of other layers would pass for this one's.
    if not found or not mirrored <= _flat(nnx.state(model)).keys():
        raise ValueError("pass model=, the module that the optimizer was made for")
    return _slot_rows(layer, found[0], _table(layer).shape[-1])


def _supplied(layer: Layer, source: nnx.State, own: dict[Path, _Entry]) -> list[tuple[str, Any]]:
    """The source's arrays for the layer's own, checked against them."""
    flat, stack, arrays = _flat(source), _stack_shape(layer), []
    for path, entry in own.items():
        mine = entry.variable.get_value()
        shape = (*stack, layer.config.num_experts, *mine.shape[len(stack) + 1 :])
        theirs = flat[path].get_value() if path in flat else None
        if theirs is None or (theirs.shape, theirs.dtype) != (shape, mine.dtype):
            raise ValueError(
                f"source has no {'.'.join(path)} of {mine.dtype} {list(shape)}; pass a copy of "
                "this layer in the same dtypes and format, with each expert once"
            )
        arrays.append((path[1], theirs))
    return arrays


def _named(rows: dict[Path, _Entry]) -> list[tuple[str, Any]]:
    return [(entry.within[1], entry.variable.get_value()) for entry in rows.values()]


def _replaced(entries: dict[Path, _Entry], arrays: Sequence[Any]) -> dict[Path, nnx.Variable]:
    pairs = zip(entries.items(), arrays, strict=True)
    return {path: entry.variable.replace(x) for (path, entry), x in pairs}
