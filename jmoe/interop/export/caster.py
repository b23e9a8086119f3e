"""Turns a model's float tensors, one at a time, into those of a checkpoint in bfloat16."""

import sys
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from jmoe.interop.export.converter import (
    NamedTensors,
    check_kind,
    check_unquantized,
    published_naming,
    split,
)
from jmoe.interop.export.exclusions import Exclusions
from jmoe.interop.export.roles import RoleMatcher, TensorRole
from jmoe.interop.export.source import Decoded, as_floats
from jmoe.interop.export.targets import TARGETS
from jmoe.interop.family import FAMILIES, Naming
from jmoe.interop.pytorch.arrays import AnyArray, is_torch
from jmoe.utils.checks import check_choice


class Caster:
    """Rounds to bfloat16 the matrices that a `Converter` would quantize, and has its methods."""

    def __init__(
        self, target: str, model_type: str | None, dense: bool, exclude: str | Iterable[str]
    ) -> None:
        check_choice("target", target, TARGETS)
        self._naming = FAMILIES[model_type].namings[0] if model_type else None
        self._roles = RoleMatcher(model_type)
        self._dense, self._exclusions = dense, Exclusions(exclude)
        self._has_cast = False

    def convert(self, name: str, tensor: AnyArray) -> NamedTensors:
        """Yields the named tensors that replace one tensor, as arrays of the same library."""
        check_kind(name, tensor)
        if role := self._roles.moe_role(name):
            published = published_naming(name, role, self._naming)
            if role.is_matrix:
                tensor = self._cast(name, tensor, role.module_in(published))
            yield from _renamed(name, as_floats(tensor), role, published)
        elif self._dense and (dense := self._roles.dense_role(name)):
            yield name, self._cast(name, tensor, dense.module)
        else:
            yield name, as_floats(tensor)

    def flush(self) -> NamedTensors:
        """Yields nothing, since no tensor waits for another."""
        yield from ()

    def finish(self) -> None:
        """Checks that every exclusion matched, and that some matrix was recognized."""
        self._exclusions.check_all_matched()
        if not self._has_cast:
            raise ValueError(
                "no tensor was rounded; pass a model's experts under their full names, such as "
                "'model.layers.0.mlp.experts.0.up_proj.weight', and do not exclude them all"
            )

    @jax.transfer_guard("allow")
    def _cast(self, name: str, tensor: AnyArray, module: str) -> AnyArray:
        if self._exclusions.match(module):
            return as_floats(tensor)
        check_unquantized(name, tensor)
        self._has_cast = True
        if is_torch(tensor):
            return tensor.detach().to(sys.modules["torch"].bfloat16)
        return (tensor.floats if isinstance(tensor, Decoded) else tensor).astype(jnp.bfloat16)


def _renamed(name: str, tensor: AnyArray, role: TensorRole, published: Naming) -> NamedTensors:
    """Yields a tensor of an MoE layer as the `published` naming has it, in parts if need be."""
    path = role.paths[0]
    if _layout(role.naming, path) == _layout(published, path):
        yield role.name_in(published, path, role.expert), tensor
    elif _layout(published, path) == (True, (path,), False, False):
        for part, expert, matrix in split(name, tensor, role):
            yield role.name_in(published, part, expert), matrix
    else:  # Its experts would have to be joined. Loaders of this family know the name as it is.
        yield name, tensor


def _layout(naming: Naming, path: str) -> tuple[bool, tuple[str, ...], bool, bool]:
    """Returns whether a tensor is per expert, its paths, and if it is transposed or interleaved."""
    name = naming.tensors[path]
    paths = tuple(sorted(other for other, held in naming.tensors.items() if held == name))
    is_interleaved = naming.interleaved and len(paths) > 1
    return "{expert}" in name, paths, path in naming.transposed, is_interleaved
