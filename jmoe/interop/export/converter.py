"""Turns a model's float tensors, one at a time, into those of a quantized checkpoint."""

import warnings
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.interop.export.exclusions import Exclusions
from jmoe.interop.export.roles import DenseRole, RoleMatcher, TensorRole
from jmoe.interop.export.source import Decoded, FloatSource, as_floats
from jmoe.interop.export.support import choose_scheme, export_naming
from jmoe.interop.family import Naming
from jmoe.interop.mapping.slices import make_slice
from jmoe.interop.mapping.write import check_finite
from jmoe.interop.pytorch.arrays import AnyArray, as_same_kind, is_torch, replicated, torch_to_jax
from jmoe.quant.array import QuantizedArray
from jmoe.quant.fused import fused_set, quantize_fused, shares_scale
from jmoe.quant.grid import matrix_scale
from jmoe.utils.checks import FLOAT_DTYPES

NamedTensors = Iterator[tuple[str, AnyArray]]
# One fused set of a model: its module, its routed expert if it has one, and its matrices.
_SetKey = tuple[str, int | None, tuple[str, ...]]


class Converter:
    """A quantizer of one model's tensors, which remembers what it did for the config to list.

    Call `convert` on each tensor, and then `flush` and `finish`. The arguments are those of
    `quantize_stream`. Given the `source` that all tensors come from, `flush` has nothing to yield.

    Attributes:
      scheme: How the target expects the format to be stored.
      quantized: The names of the tensors of codes and scales that were yielded so far.
      converted: The names of the linear layers that those belong to.
      kept: The names of the modules whose matrices stayed floats.
    """

    def __init__(
        self,
        format: str,
        target: str,
        model_type: str | None,
        dense: bool,
        exclude: str | Iterable[str],
        source: FloatSource | None = None,
    ) -> None:
        self._format, self.scheme = choose_scheme(format, target, model_type)
        if dense and self.scheme.is_stacked:
            raise ValueError(f"{target} loads only experts in {format}; leave dense=True out")
        self._naming = export_naming(model_type, target) if model_type else None
        self._roles = RoleMatcher(model_type, source.namings if source else None)
        self._target, self._dense = target, dense
        self._exclusions = Exclusions(exclude)
        # The named tensors that wait for the rest of their set, by their matrix within that set.
        self._waiting: dict[_SetKey, dict[str, tuple[str, AnyArray]]] = {}
        self._expected: dict[_SetKey, set[str]] = {}
        for role in filter(None, map(self._roles.dense_role, source.names if source else ())):
            self._expected.setdefault(_set_of(role), set()).add(role.matrix)
        # For each layer, the first of its routed and shared experts, and if that is quantized.
        self._first_parts: dict[str, tuple[str, bool]] = {}
        self.quantized: set[str] = set()
        self.converted: set[str] = set()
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
        published = published_naming(name, role, self._naming)
        if role.is_ambiguous and self._naming:
            raise ValueError(
                f"{name!r} may be [experts, in, out] or [experts, out, in] in this family, and "
                "only a config can tell; send a tensor for each expert, or use quantize_checkpoint"
            )
        module, quantizes = role.module_in(published), False
        if role.is_matrix:
            quantizes = not self._exclusions.match(module)
            self._check_one_format(role.layer_prefix, module, quantizes)
            if not quantizes:
                self.kept.add(module)
        if role.is_stacked and self.scheme.is_stacked:
            # gpt-oss stores floats as `[E, in, out]`, and codes as `[E, out, in]`.
            if quantizes:
                yield from self._quantize({name: tensor.swapaxes(1, 2)})
            else:
                yield name, tensor
            return

        part = role.paths[0].partition(".")[0]
        is_fused = shares_scale(self._format) and f"{part}.gate" in published.tensors
        whole = [(role.paths[0], role.expert, tensor)]
        for path, expert, matrix in whole if role.is_plain else split(name, tensor, role):
            renamed = role.name_in(published, path, expert)
            if not quantizes:
                yield self._keep(renamed, matrix)
            elif not is_fused:
                yield from self._quantize({renamed: matrix})
            else:
                member = path.partition(".")[2]
                key = module, expert, fused_set(member)
                if fused := self._gather(key, member, renamed, matrix):
                    yield from self._quantize(fused)

    def _check_one_format(self, layer_prefix: str, module: str, quantizes: bool) -> None:
        """SGLang loads the shared expert as one more routed one, and does not compare formats."""
        other, is_quantized = self._first_parts.setdefault(layer_prefix, (module, quantizes))
        if self._target == "sglang" and is_quantized != quantizes:
            raise ValueError(
                f"exclude= covers only one of {other!r} and {module!r}, but sglang may hold the "
                "two in one array; exclude both, or neither"
            )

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
        return name, as_floats(tensor)

    @jax.transfer_guard("allow")
    def _quantize(self, matrices: dict[str, AnyArray]) -> list[tuple[str, AnyArray]]:
        """Quantizes the matrices of one fused set, and returns the codes and scales by name."""
        results = []
        floats = [self._as_checked_matrix(name, tensor) for name, tensor in matrices.items()]
        codes = self._stored_codes(matrices.values()) or quantize_fused(floats, self._format)
        for (name, tensor), q in zip(matrices.items(), codes, strict=True):
            self.converted.add(name.removesuffix(".weight"))
            tensors = self.scheme.tensors(q)
            if self.scheme.scales_like_weights:
                tensors["_scale"] = _narrowed(name, q.scales, _dtype_name(tensor))
            # Wait for JAX, which may still be reading memory that the caller is free to reuse.
            for suffix, array in jax.block_until_ready(tensors).items():
                self.quantized.add(name + suffix)
                results.append((name + suffix, as_same_kind(array, tensor)))
        return results

    def _stored_codes(self, tensors: Iterable[AnyArray]) -> list[QuantizedArray] | None:
        """Returns the source's own codes of a fused set, if the export can hold them unchanged."""
        codes = []
        for tensor in tensors:
            q = tensor.codes if isinstance(tensor, Decoded) else None
            if q is None or q.format != self._format:
                return None
            codes.append(q)
        if shares_scale(self._format):
            scales = np.concatenate([np.ravel(matrix_scale(q)) for q in codes])
            if len(scales) > len(codes) or np.ptp(scales):
                return None
        return codes

    def _as_checked_matrix(self, name: str, tensor: AnyArray) -> jax.Array:
        """Returns a tensor as a JAX array, after checking that it can be quantized."""
        check_unquantized(name, tensor)
        if tensor.ndim != (3 if self.scheme.is_stacked else 2):
            raise ValueError(f"{name!r} has shape {list(tensor.shape)}; pass the whole matrix")
        is_dense = self._roles.dense_role(name) is not None
        if not self._has_whole_blocks(tensor.shape, dense=is_dense):
            raise ValueError(
                f"{name!r} of shape {list(tensor.shape)} ends in a partial block of format "
                f"'{self._format}', which {self._target} misreads or refuses; choose a format "
                "with smaller blocks, or exclude= the module"
            )
        tensor = tensor.floats if isinstance(tensor, Decoded) else tensor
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


def _dtype_name(tensor: AnyArray) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _narrowed(name: str, scales: jax.Array, dtype: str) -> jax.Array:
    """Rounds scales to a model's 16-bit dtype. The codes stay those that a recipe trains with."""
    if dtype not in ("bfloat16", "float16"):
        return scales
    narrow, tiny = scales.astype(dtype), np.array(jnp.finfo(dtype).smallest_subnormal, dtype)
    check_finite(f"{name}_scale", narrow)
    return jnp.where((narrow == 0) & (scales > 0), tiny, narrow)


def check_kind(name: str, tensor: object) -> None:
    """Requires an array of a library that a stream can return."""
    if not (is_torch(tensor) or isinstance(tensor, np.ndarray | jax.Array | Decoded)):
        raise TypeError(f"{name!r} is a {type(tensor).__name__}; pass NumPy, JAX or torch arrays")


def check_unquantized(name: str, tensor: AnyArray) -> None:
    """Requires floats, and not codes."""
    if (dtype := _dtype_name(tensor)) not in FLOAT_DTYPES:
        raise ValueError(
            f"{name!r} has dtype {dtype}, and codes mean nothing without their scales; "
            f"pass weights in one of {', '.join(FLOAT_DTYPES)}"
        )


def published_naming(name: str, role: TensorRole, naming: Naming | None) -> Naming:
    """Returns the family's `naming`. Without one, a plain tensor keeps its own."""
    if not role.is_plain and naming is None:
        raise ValueError(
            f"{name!r} is fused or transposed, in an order that differs between families; "
            "pass model_type=model.config.model_type"
        )
    return naming or role.naming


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
