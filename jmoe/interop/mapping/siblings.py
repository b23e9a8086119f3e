"""Separates two MoE layers that one module holds, as ERNIE-VL's holds one for text and for images.

The two share the shared expert. Where their namings agree on another name, the second layer's
experts continue the numbering of the first's, and the selection bias has a row for each layer.
"""

import dataclasses

from jmoe.interop.family import Naming, TwoStacks, family_of, layer_place
from jmoe.interop.files.hf_config import HFConfig
from jmoe.interop.mapping.slices import TensorSlice, make_slice


def sibling_of(hf_config: HFConfig, index: int) -> int | None:
    """Returns the index of the other layer in the module of layer `index`, if there is one."""
    family = family_of(hf_config)
    if not (isinstance(family, TwoStacks) and family.second_prefix == family.layer_prefix):
        return None
    count = family.num_first(hf_config)
    return index + count if index < count else index - count


def check_alone(hf_config: HFConfig, index: int, caller: str, remedy: str) -> None:
    """Requires a layer that has its module to itself."""
    if (sibling := sibling_of(hf_config, index)) is not None:
        raise ValueError(
            f"layers {index} and {sibling} of this model lie in one module, which {caller} cannot "
            f"divide between them; {remedy}"
        )


def own_part(
    hf_config: HFConfig,
    index: int,
    naming: Naming,
    prefix: str,
    slices: dict[str, TensorSlice],
    present: set[str],
) -> tuple[dict[str, TensorSlice], set[str]]:
    """Returns a layer's `slices` and the names `present` in its module, less a sibling's part."""
    if (sibling := sibling_of(hf_config, index)) is None:
        return slices, present
    position = layer_place(hf_config, index)[1].index(naming)
    other = layer_place(hf_config, sibling)[1][position]
    own, theirs = {}, {}
    for path, where in slices.items():
        own[path], theirs[path] = where, make_slice(other, path, where.shape, prefix)
        if where.name == theirs[path].name:
            own[path] = _divided(path, where, is_second=index > sibling)
            theirs[path] = _divided(path, where, is_second=index < sibling)
    names = {name for where in own.values() for name in where.names}
    foreign = {name for where in theirs.values() for name in where.names}
    if unknown := present - names - foreign:
        raise ValueError(
            f"{min(unknown)!r} is no float weight of layer {index} or {sibling}, and jmoe reads "
            "two layers from one module only as floats; use the unquantized checkpoint"
        )
    return own, present & names


def _divided(path: str, where: TensorSlice, *, is_second: bool) -> TensorSlice:
    if where.is_per_expert:
        return dataclasses.replace(where, first_expert=where.shape[0] if is_second else 0)
    if path == "router.selection_bias":
        return dataclasses.replace(where, half=1 if is_second else 0)
    return where
