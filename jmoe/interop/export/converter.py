"""Turning a model's float tensors, one at a time, into those of a quantized checkpoint."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.interop.export.roles import Role, Roles
from jmoe.interop.export.targets import choose_spelling
from jmoe.interop.family import FAMILIES
from jmoe.interop.mapping.slices import make_slot
from jmoe.interop.mapping.write import check_finite, quantize_together
from jmoe.interop.pytorch.arrays import gathered, is_torch, like, torch_to_jax
from jmoe.quant.formats import takes_static_scale
from jmoe.utils.checks import FLOAT_DTYPES
from jmoe.weights import MATRICES

Named = Iterator[tuple[str, Any]]


class Converter:
    """Quantizes tensors by their role, and remembers what it left alone.

    Attributes:
      spelling: How the target wants the format.
      quantized: The names of the tensors of codes and scales so far.
      kept: The names of the modules whose matrices stayed floats.
    """

    def __init__(
        self,
        format: str,
        target: str,
        model_type: str | None,
        dense: bool,
        exclude: str | Iterable[str],
    ) -> None:
        self._format, self.spelling = choose_spelling(format, target, model_type)
        if dense and self.spelling.only_for:
            raise ValueError(f"{target} loads only experts in {format}; leave dense=True out")
        self._family = FAMILIES[model_type] if model_type else None
        self._roles = Roles([self._family] if self._family else FAMILIES.values())
        self._target, self._dense = target, dense
        self._exclude = {
            p: _compile(p) for p in ([exclude] if isinstance(exclude, str) else exclude)
        }
        self._unmatched = set(self._exclude)
        self._waiting: dict[tuple[str, int | None], dict[str, Any]] = {}
        self.quantized: set[str] = set()
        self.kept: set[str] = set()

    def convert(self, name: str, tensor: Any) -> Named:
        """The tensors that take the place of one, as the same kind of array."""
        if not (is_torch(tensor) or isinstance(tensor, np.ndarray | jax.Array)):
            raise TypeError(
                f"{name!r} is a {type(tensor).__name__}; pass NumPy, JAX or torch arrays"
            )
        if role := self._roles.in_block(name):
            yield from self._convert_in_block(name, tensor, role)
            return
        module = self._roles.dense_module(name) if self._dense else None
        if module and not self._is_excluded(module) and self._fits(tensor.shape, dense=True):
            yield from self._quantize({name: tensor})
        else:
            yield self._keep(name, tensor)

    def finish(self) -> None:
        """Requires that the tensors made up a model that the caller's choices apply to."""
        if lonely := [name for group in self._waiting.values() for name in group]:
            raise ValueError(
                f"{lonely[0]!r} shares a scale with its expert's other matrix, gate or up, "
                "which never came; pass both"
            )
        if self._unmatched:
            raise ValueError(
                f"exclude={min(self._unmatched)!r} matches nothing that would be quantized; name a "
                "layer such as 'model.layers.0', or all its experts: 'model.layers.0.mlp.experts'"
            )
        if not self.quantized:
            raise ValueError(
                "no tensor was quantized; pass a model's experts under their full names, such as "
                "'model.layers.0.mlp.experts.0.up_proj.weight', and do not exclude them all"
            )

    def _convert_in_block(self, name: str, tensor: Any, role: Role) -> Named:
        """Also gives the tensor its published name, and splits one that holds all experts."""
        part, _, array = role.paths[0].partition(".")
        if not role.is_plain and self._family is None:
            raise ValueError(
                f"{name!r} is fused or transposed, in an order that differs between families; "
                "pass model_type=model.config.model_type"
            )
        published = self._family.namings[0] if self._family else role.naming
        block = f"{role.layer}{published.block}."
        module = block + published.tensors[role.paths[0]].partition(".")[0]
        wanted = array in MATRICES and not self._is_excluded(module)
        if array in MATRICES and not wanted:
            self.kept.add(module)
        if role.is_stacked and self.spelling.only_for:
            yield from self._quantize({name: tensor.swapaxes(1, 2)}) if wanted else [(name, tensor)]
            return

        is_paired = array != "down" and f"{part}.gate" in published.tensors
        whole = [(role.paths[0], role.expert, tensor)]
        for path, expert, matrix in whole if role.is_plain else _split(name, tensor, role):
            renamed = block + published.tensors[path].replace("{expert}", str(expert))
            if not wanted:
                yield self._keep(renamed, matrix)
            elif is_paired and takes_static_scale(self._format):
                yield from self._quantize_in_pairs((module, expert), renamed, matrix)
            else:
                yield from self._quantize({renamed: matrix})

    def _quantize_in_pairs(self, key: tuple[str, int | None], name: str, tensor: Any) -> Named:
        """Holds an expert's gate or up back until the other has come."""
        if key in self._waiting:
            yield from self._quantize(self._waiting.pop(key) | {name: tensor})
        else:  # A copy, since a trainer may reuse one buffer for every tensor that it gathers.
            copy = tensor.detach().clone() if is_torch(tensor) else tensor.copy()
            self._waiting[key] = {name: copy}

    def _keep(self, name: str, tensor: Any) -> tuple[str, Any]:
        if name.endswith(".weight") and tensor.ndim == 2:
            self.kept.add(name.removesuffix(".weight"))
        return name, tensor

    def _quantize(self, matrices: dict[str, Any]) -> Named:
        floats = [self._checked(name, tensor) for name, tensor in matrices.items()]
        for (name, tensor), q in zip(
            matrices.items(), quantize_together(floats, self._format), strict=True
        ):
            # The caller may change a tensor that JAX shares as soon as it has control again.
            for suffix, array in jax.block_until_ready(self.spelling.tensors(q)).items():
                self.quantized.add(name + suffix)
                yield name + suffix, like(array, tensor)

    def _checked(self, name: str, tensor: Any) -> jax.Array:
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype not in FLOAT_DTYPES:
            raise ValueError(
                f"{name!r} has dtype {dtype}, and codes are never quantized again; "
                f"pass weights in one of {', '.join(FLOAT_DTYPES)}"
            )
        if tensor.ndim != (3 if self.spelling.only_for else 2):
            raise ValueError(f"{name!r} has shape {list(tensor.shape)}; pass the whole matrix")
        if not self._fits(tensor.shape, dense=self._roles.dense_module(name) is not None):
            raise ValueError(
                f"{name!r} of shape {list(tensor.shape)} ends in a partial block of format "
                f"'{self._format}', which {self._target} misreads or refuses; choose a format "
                "with smaller blocks, or exclude= the module"
            )
        matrix = torch_to_jax(tensor) if is_torch(tensor) else jnp.asarray(gathered(tensor))
        check_finite(name, matrix)
        return matrix

    def _fits(self, shape: tuple[int, ...], *, dense: bool) -> bool:
        rows, columns = (extent or 1 for extent in self._format.block)
        rows = 1 if dense and self.spelling.partial_rows else rows
        columns = max(columns, self.spelling.column_multiple)
        return len(shape) >= 2 and shape[-2] % rows == 0 and shape[-1] % columns == 0

    def _is_excluded(self, module: str) -> bool:
        parts = module.split(".")
        enclosing = [".".join(parts[: i + 1]) for i in range(len(parts))]
        matched = {p for p, regex in self._exclude.items() if any(map(regex.fullmatch, enclosing))}
        self._unmatched -= matched
        return bool(matched)


def _compile(pattern: str) -> re.Pattern[str]:
    if not isinstance(pattern, str):
        raise TypeError(f"exclude holds {pattern!r}; pass names, globs or regexes, as strings")
    try:
        return re.compile(pattern[3:] if pattern.startswith("re:") else fnmatch.translate(pattern))
    except re.error as error:
        raise ValueError(f"exclude={pattern!r} is not a valid regex: {error}") from None


def _split(name: str, tensor: Any, role: Role) -> Iterator[tuple[str, int | None, Any]]:
    """The path, the expert and the array of each part of a fused or transposed tensor."""
    stack = tensor if role.is_stacked else tensor[None]
    shape, count = list(stack.shape), len(role.paths)
    if role.paths[0] in role.naming.transposed:
        shape[-2:] = shape[:-3:-1]
    if len(shape) != (2 if role.paths[0].endswith("_bias") else 3) or shape[1] % count:
        raise ValueError(
            f"{name!r} has shape {list(tensor.shape)}, which is not that of "
            f"{' and '.join(role.paths)}; pass the whole tensor"
        )
    slots = [
        make_slot(role.naming, path, (1, shape[1] // count, *shape[2:])) for path in role.paths
    ]
    for index in range(shape[0]):
        row = gathered(stack, index)
        for path, slot in zip(role.paths, slots, strict=True):
            yield path, index if role.is_stacked else role.expert, slot.window(row)[0]
