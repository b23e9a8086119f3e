"""Turns a model's float tensors, one at a time, into those of a quantized checkpoint."""

import warnings
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.interop.export.exclusions import Exclusions
from jmoe.interop.export.roles import DenseRole, RoleMatcher, TensorRole
from jmoe.interop.export.targets import choose_scheme
from jmoe.interop.family import FAMILIES, Family, Naming
from jmoe.interop.mapping.slices import make_slice
from jmoe.interop.mapping.write import check_finite
from jmoe.interop.pytorch.arrays import AnyArray, as_same_kind, is_torch, replicated, torch_to_jax
from jmoe.quant.fused import fused_set, quantize_fused, shares_scale
from jmoe.utils.checks import FLOAT_DTYPES
from jmoe.weights import MATRICES

NamedTensors = Iterator[tuple[str, AnyArray]]
# One fused set of a model: its module, its routed expert if it has one, and its matrices.
_SetKey = tuple[str, int | None, tuple[str, ...]]


class Converter:
    """A quantizer of one model's tensors, which remembers what it did for the config to list.

    Call `convert` on each tensor, and then `flush` and `finish`. The arguments are those of
    `quantize_stream`. If `names` lists all tensors in advance, `flush` has nothing to yield.

    Attributes:
      scheme: How the target expects the format to be stored.
      quantized: The names of the tensors of codes and scales that were yielded so far.
      kept: The names of the modules whose matrices stayed floats.
    """

    def __init__(
        self,
        format: str,
        target: str,
        model_type: str | None,
        dense: bool,
        exclude: str | Iterable[str],
        names: Iterable[str] = (),
    ) -> None:
        self._format, self.scheme = choose_scheme(format, target, model_type)
        if dense and self.scheme.only_for:
            raise ValueError(f"{target} loads only experts in {format}; leave dense=True out")
        self._family = FAMILIES[model_type] if model_type else None
        self._roles = RoleMatcher([self._family] if self._family else FAMILIES.values())
        self._target, self._dense = target, dense
        self._exclusions = Exclusions(exclude)
        # The named tensors that wait for the rest of their set, by their matrix within that set.
        self._waiting: dict[_SetKey, dict[str, tuple[str, AnyArray]]] = {}
        self._expected: dict[_SetKey, set[str]] = {}
        for role in filter(None, map(self._roles.dense_role, names)):
            self._expected.setdefault(_set_of(role), set()).add(role.matrix)
        self.quantized: set[str] = set()
        self.kept: set[str] = set()

    def convert(self, name: str, tensor: AnyArray) -> NamedTensors:
        """Yields the named tensors that replace one tensor, as arrays of the same library.

        It may yield nothing yet, if an engine fuses the tensor with one that is still to come.
        """
        check_kind(name, tensor)
        if role := self._roles.moe_role(name):
            yield from self._convert_moe_tensor(name, tensor, role)
            return
        dense = self._roles.dense_role(name) if self._dense else None
        if dense is None or self._exclusions.match(dense.module):
            yield self._keep(name, tensor)
            return
        if fused := self._gather(_set_of(dense), dense.matrix, name, tensor):
            yield from self._convert_dense_set(fused)
        # Latent attention without a q_a has a q, and fuses neither that nor its kv_a.
        lone = [_set_of(DenseRole(dense.module, matrix)) for matrix in ("q", "kv_a")]
        if all(key in self._waiting for key in lone):
            for key in lone:
                yield from self._convert_dense_set(self._release(key))

    def flush(self) -> NamedTensors:
        """Yields the projections outside the experts whose fused set never came whole."""
        for key, waiting in list(self._waiting.items()):
            name = next(iter(waiting.values()))[0]
            if self._roles.moe_role(name):
                continue
            if shares_scale(self._format):
                warnings.warn(
                    f"engines keep one scale for {', '.join(key[2])} of {key[0]!r}, but only "
                    f"{', '.join(waiting)} came; pass all of them in one stream",
                    stacklevel=2,
                )
            yield from self._convert_dense_set(self._release(key))

    def finish(self) -> None:
        """Checks that nothing is left waiting, every exclusion matched and something changed."""
        if unpaired := [name for each in self._waiting.values() for name, _ in each.values()]:
            raise ValueError(
                f"{unpaired[0]!r} shares a scale with its expert's other matrix, gate or up, "
                "which never came; pass both"
            )
        self._exclusions.check_all_matched()
        if not self.quantized:
            raise ValueError(
                "no tensor was quantized; pass a model's experts under their full names, such as "
                "'model.layers.0.mlp.experts.0.up_proj.weight', and do not exclude them all"
            )

    def _convert_moe_tensor(self, name: str, tensor: AnyArray, role: TensorRole) -> NamedTensors:
        """Converts a tensor of an MoE layer to the published naming, splitting it if need be."""
        part, _, field = role.paths[0].partition(".")
        published = published_naming(name, role, self._family)
        prefix = f"{role.layer_prefix}{published.block}."
        module = prefix + published.tensors[role.paths[0]].partition(".")[0]
        quantizes = field in MATRICES and not self._exclusions.match(module)
        if field in MATRICES and not quantizes:
            self.kept.add(module)
        if role.is_stacked and self.scheme.only_for:
            # gpt-oss stores floats as `[E, in, out]`, and codes as `[E, out, in]`.
            if quantizes:
                yield from self._quantize({name: tensor.swapaxes(1, 2)})
            else:
                yield name, tensor
            return

        is_fused = shares_scale(self._format) and f"{part}.gate" in published.tensors
        whole = [(role.paths[0], role.expert, tensor)]
        for path, expert, matrix in whole if role.is_plain else split(name, tensor, role):
            renamed = prefix + published.tensors[path].replace("{expert}", str(expert))
            if not quantizes:
                yield self._keep(renamed, matrix)
            elif not is_fused:
                yield from self._quantize({renamed: matrix})
            else:
                member = path.partition(".")[2]
                key = module, expert, fused_set(member)
                if fused := self._gather(key, member, renamed, matrix):
                    yield from self._quantize(fused)

    def _gather(
        self, key: _SetKey, matrix: str, name: str, tensor: AnyArray
    ) -> dict[str, AnyArray]:
        """Returns a fused set's tensors by name if this one completes it, or else holds it back."""
        waiting = self._waiting.setdefault(key, {})
        if {*waiting, matrix} >= self._expected.get(key, set(key[2])):
            waiting[matrix] = name, tensor
            return self._release(key)
        # Copy it, since a trainer may reuse one buffer for every tensor that it gathers.
        waiting[matrix] = name, tensor.detach().clone() if is_torch(tensor) else tensor.copy()
        return {}

    def _release(self, key: _SetKey) -> dict[str, AnyArray]:
        """Stops holding a set's tensors, and returns them in the order in which they are fused."""
        waiting = self._waiting.pop(key)
        return dict(waiting[matrix] for matrix in key[2] if matrix in waiting)

    def _convert_dense_set(self, tensors: dict[str, AnyArray]) -> NamedTensors:
        """Quantizes all of a fused set outside the experts, or none, since it has one format."""
        *others, last = (tensor.shape for tensor in tensors.values())
        # A partial block of rows would reach into the next matrix.
        fits = all(self._has_whole_blocks(shape, dense=False) for shape in others)
        if fits and self._has_whole_blocks(last, dense=True):
            yield from self._quantize(tensors)
        else:
            yield from (self._keep(name, tensor) for name, tensor in tensors.items())

    def _keep(self, name: str, tensor: AnyArray) -> tuple[str, AnyArray]:
        """Passes a tensor through, and records a linear layer as one that stayed floats."""
        if name.endswith(".weight") and tensor.ndim == 2:
            self.kept.add(name.removesuffix(".weight"))
        return name, tensor

    @jax.transfer_guard("allow")
    def _quantize(self, matrices: dict[str, AnyArray]) -> list[tuple[str, AnyArray]]:
        """Quantizes the matrices of one fused set, and returns the codes and scales by name."""
        results = []
        floats = [self._as_checked_matrix(name, tensor) for name, tensor in matrices.items()]
        for (name, tensor), q in zip(
            matrices.items(), quantize_fused(floats, self._format), strict=True
        ):
            # Wait for JAX, which may still be reading memory that the caller is free to reuse.
            for suffix, array in jax.block_until_ready(self.scheme.tensors(q)).items():
                self.quantized.add(name + suffix)
                results.append((name + suffix, as_same_kind(array, tensor)))
        return results

    def _as_checked_matrix(self, name: str, tensor: AnyArray) -> jax.Array:
        """Returns a tensor as a JAX array, after checking that it can be quantized."""
        check_unquantized(name, tensor)
        if tensor.ndim != (3 if self.scheme.only_for else 2):
            raise ValueError(f"{name!r} has shape {list(tensor.shape)}; pass the whole matrix")
        is_dense = self._roles.dense_role(name) is not None
        if not self._has_whole_blocks(tensor.shape, dense=is_dense):
            raise ValueError(
                f"{name!r} of shape {list(tensor.shape)} ends in a partial block of format "
                f"'{self._format}', which {self._target} misreads or refuses; choose a format "
                "with smaller blocks, or exclude= the module"
            )
        matrix = torch_to_jax(tensor) if is_torch(tensor) else jnp.asarray(replicated(tensor))
        check_finite(name, matrix)
        return matrix

    def _has_whole_blocks(self, shape: tuple[int, ...], *, dense: bool) -> bool:
        """Returns whether the target accepts a matrix of `shape`. `dense` marks a non-expert."""
        rows, columns = (extent or 1 for extent in self._format.block)
        rows = 1 if dense and self.scheme.partial_rows else rows
        columns = max(columns, self.scheme.column_multiple)
        return len(shape) >= 2 and shape[-2] % rows == 0 and shape[-1] % columns == 0


def _set_of(role: DenseRole) -> _SetKey:
    return role.module, None, fused_set(role.matrix)


def check_kind(name: str, tensor: object) -> None:
    """Requires an array of a library that a stream can return."""
    if not (is_torch(tensor) or isinstance(tensor, np.ndarray | jax.Array)):
        raise TypeError(f"{name!r} is a {type(tensor).__name__}; pass NumPy, JAX or torch arrays")


def check_unquantized(name: str, tensor: AnyArray) -> None:
    """Requires floats, and not codes."""
    if (dtype := str(tensor.dtype).removeprefix("torch.")) not in FLOAT_DTYPES:
        raise ValueError(
            f"{name!r} has dtype {dtype}, and codes are never quantized again; "
            f"pass weights in one of {', '.join(FLOAT_DTYPES)}"
        )


def published_naming(name: str, role: TensorRole, family: Family | None) -> Naming:
    """Returns the naming that a tensor is exported under. Only a plain one needs no `family`."""
    if not role.is_plain and family is None:
        raise ValueError(
            f"{name!r} is fused or transposed, in an order that differs between families; "
            "pass model_type=model.config.model_type"
        )
    return family.namings[0] if family else role.naming


def split(
    name: str, tensor: AnyArray, role: TensorRole
) -> Iterator[tuple[str, int | None, AnyArray]]:
    """Yields the path, the expert and the array of each part of a tensor that is not plain."""
    stack = tensor if role.is_stacked else tensor[None]
    shape, count = list(stack.shape), len(role.paths)
    if role.paths[0] in role.naming.transposed:
        shape[-2:] = reversed(shape[-2:])
    if len(shape) != (2 if role.paths[0].endswith("_bias") else 3) or shape[1] % count:
        raise ValueError(
            f"{name!r} has shape {list(tensor.shape)}, which is not that of "
            f"{' and '.join(role.paths)}; pass the whole tensor"
        )
    slices = [
        make_slice(role.naming, path, (1, shape[1] // count, *shape[2:])) for path in role.paths
    ]
    for index in range(shape[0]):
        row = replicated(stack, index)
        for path, where in zip(role.paths, slices, strict=True):
            yield path, index if role.is_stacked else role.expert, where.select(row)[0]
