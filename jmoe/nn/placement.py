"""Changing what a layer's slots hold, and converting states between slots and experts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jmoe.nn.parts import SlotTable
from jmoe.nn.state import (
    Entries,
    Layer,
    Path,
    assign,
    companions,
    entries_by_layer,
    flatten,
    is_state,
    named,
    slot_rows,
)
from jmoe.parallel.expert_parallel import ExpertParallel, num_ranks, slot_axis
from jmoe.parallel.placement import Placement
from jmoe.sharding import migration as moving
from jmoe.utils.checks import check_count

Tree = TypeVar("Tree")


def by_expert(model: nnx.Module, state: Tree) -> Tree:
    """A new state with each expert once and in order, as a layer on one device has it.

    It is what to save: it restores onto any mesh and placement, through `by_slot`. It also works
    under `jit`, where a norm of the gradients should count each expert once.

    Args:
      model: A layer, or any module that holds layers.
      state: An `nnx.State` of that model's variables, its gradients or its `nnx.Optimizer`, or any
        pytree of such states, as Optax makes.
    """
    return _for_each_state(_by_expert, model, state)


def by_slot(model: nnx.Module, state: Tree) -> Tree:
    """Undoes `by_expert` for the mesh and placement that each layer has now.

    Pass the result to `nnx.update`. From NumPy arrays, each device reads only its own experts.

    Args:
      model: A layer, or any module that holds layers.
      state: As for `by_expert`, with each expert once.
    """
    return _for_each_state(_by_slot, model, state)


def _for_each_state(convert: Callable[..., None], model: nnx.Module, tree: Any) -> Any:
    def visit(state: Any) -> Any:
        if not is_state(state):
            return state
        # New variables, since the given ones may be a live layer's, which go on changing.
        flat = flatten(jax.tree.map(lambda x: x, state))
        for layer, entries in entries_by_layer(model, flat):
            convert(layer, entries, flat)
        return nnx.from_flat_state(flat)

    if not any(map(is_state, jax.tree.leaves(tree, is_state))):
        raise TypeError(
            f"expected an nnx.State, such as nnx.state(model), not {type(tree).__name__}"
        )
    return jax.tree.map(visit, tree, is_leaf=is_state)


def _by_expert(layer: Layer, entries: Entries, flat: dict[Path, Any]) -> None:
    if layer.slot_experts is None:
        return
    table, count = layer.slot_experts.get_value(), layer.config.num_experts
    if not isinstance(table, jax.core.Tracer):
        _check_none_missing(layer, "restore them with set_placement(..., source=) first")
    rows = slot_rows(entries, (*_stack_shape(layer), table.shape[-1]))
    assign(rows, moving.each_once(layer.parallel, named(rows), table, count))
    for path, entry in entries.items():
        if entry.within == ("slot_experts",):
            del flat[path]


def _by_slot(layer: Layer, entries: Entries, flat: dict[Path, Any]) -> None:
    if any(entry.within == ("slot_experts",) for entry in entries.values()):
        raise ValueError("this state is by slot already; save jmoe.by_expert(model, state)")
    if (parallel := layer.parallel) is None:
        return
    rows = slot_rows(entries, (*_stack_shape(layer), layer.config.num_experts))
    assign(rows, moving.into_slots(parallel, named(rows), _table(layer)))
    others = {path: entry for path, entry in entries.items() if path not in rows}
    put = functools.partial(moving.put, placement=NamedSharding(parallel.mesh, PartitionSpec()))
    assign(others, [jax.tree.map(put, value) for _, value in named(others)])


def current(layer: Layer) -> Placement | tuple[Placement, ...] | None:
    """`MoE.placement`."""
    if layer.parallel is None or slot_axis(layer.parallel) is None:
        return None
    placements = _placements(layer, _table(layer))
    return placements if _stack_shape(layer) else placements[0]


def move(
    layer: Layer,
    placement: Placement | Sequence[Placement],
    source: nnx.State | None,
    optimizer: Any,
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
    own = slot_rows(entries_by_layer(layer, flatten(nnx.state(layer)))[0][1], old.shape)
    rows = dict(own)
    if optimizer is not None:
        rows |= slot_rows(companions(model, layer, optimizer), old.shape)
    is_lost = (new >= 0) & ~np.any(new[..., None] == old[..., None, :], axis=-1)
    spares = _supplied(layer, source, own) if source is not None and is_lost.any() else []
    moving.check_hosts_agree(parallel, new)

    arrays = moving.rearranged(parallel, named(rows), old, new)
    for index, spare in enumerate(spares):
        (filled,) = moving.into_slots(parallel, [spare], new)
        arrays[index] = moving.select(is_lost, filled, arrays[index])
    arrays = [
        jax.device_put(x, before.sharding) if getattr(before, "committed", False) else x
        for x, (_, before) in zip(arrays, named(rows), strict=True)
    ]
    jax.block_until_ready(arrays)
    _set_table(layer, new)
    assign(rows, arrays)


def mark_dead(layer: Layer, rank: int) -> None:
    """`MoE.mark_dead`."""
    check_count("rank", rank, minimum=0)
    if rank >= (ranks := num_ranks(_placeable(layer))):
        raise ValueError(f"rank={rank}, but the expert axis has ranks 0 to {ranks - 1}")
    table = _table(layer).copy()
    table.reshape(*table.shape[:-1], ranks, -1)[..., rank, :] = -1
    _placements(layer, table)  # Refuses the death of the last rank.
    moving.check_hosts_agree(layer.parallel, table)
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
    everywhere = NamedSharding(layer.parallel.mesh, PartitionSpec())
    if layer.slot_experts is None:
        layer.slot_experts = SlotTable(moving.put(table, everywhere))
    else:
        held = getattr(layer.slot_experts.get_value(), "sharding", everywhere)
        layer.slot_experts.set_value(moving.put(table, held))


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


def _supplied(layer: Layer, source: nnx.State, own: Entries) -> list[tuple[str, Any]]:
    """The source's arrays for the layer's own, checked against them."""
    flat, stack, arrays = flatten(source), _stack_shape(layer), []
    if ("slot_experts",) in flat:
        raise ValueError("source is a state by slot; keep jmoe.by_expert(layer, state) instead")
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
