"""Converts between PEFT's factors, which belong to stored tensors, and those of a layer.

For a tensor that holds E experts, PEFT keeps one A `[E * r, in]` and one B `[out, r * E]`. The
expert is the slow index of A and the fast index of B. The conversion runs in NumPy or in JAX.
"""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jmoe.interop.families.namings import LLAMA4
from jmoe.interop.family import Naming
from jmoe.interop.mapping.slices import TensorSlice
from jmoe.weights import MATRICES

Slices = Mapping[str, TensorSlice]  # By path in the layer's state.
# The matrices outside the experts. A layer has no factors for them, so their change is added.
ROUTERS: tuple[str, ...] = ("router.weight", "shared_gate", "latent_in", "latent_out")
ROUTERS += tuple(f"router.{name}_weight" for name in ("state", "mlp_1", "mlp_2"))


class Lora(NamedTuple):
    """PEFT's factors for one tensor, each of whose matrices they change by `scale * B @ A`.

    Attributes:
      name: The tensor's name.
      is_transposed: Whether the tensor changes by the transpose of that product.
    """

    name: str
    a: Any
    b: Any
    scale: float
    is_transposed: bool = False


class Factors(NamedTuple):
    """A `[E, r, in]`, B `[E, out, r]` and their scale, in the order of axes that a layer has."""

    a: Any
    b: Any
    scale: float


class LayerAdapter(NamedTuple):
    """An adapter as a layer takes it.

    Attributes:
      parts: For "experts" and "shared", the factors and scales that `write_adapter` stores.
      changes: What to add to each of the `ROUTERS`, in float32.
    """

    parts: dict[str, dict[str, Any]]
    changes: dict[str, Any]


def peft_transposes(naming: Naming, where: TensorSlice) -> bool:
    """Returns `Lora.is_transposed` for a tensor. Llama 4 does not tell PEFT of its layout."""
    return where.transposed and naming not in LLAMA4


def is_matrix(path: str) -> bool:
    """Returns whether a path in a layer's state is that of a routed or shared expert's matrix."""
    return path.rpartition(".")[2] in MATRICES


def to_layer(slices: Slices, loras: Sequence[Lora], xp: ModuleType) -> LayerAdapter:
    """Converts the `loras` of a layer's tensors. `xp` is `numpy` or `jax.numpy`."""
    paths = [path for path in slices if is_matrix(path) or path in ROUTERS]
    places = {name: slices[path] for path in paths for name in slices[path].names}
    by_tensor: dict[str, list[Factors]] = {}
    for lora in loras:
        if lora.name not in places:
            raise ValueError(
                f"the adapter changes {lora.name!r}, and jmoe adapts only an MoE layer's matrices; "
                "merge it with PEFT's merge_and_unload()"
            )
        by_tensor.setdefault(lora.name, []).append(_by_expert(lora, places[lora.name]))
    joined = {name: _summed(terms, xp) for name, terms in by_tensor.items()}
    found = {path: each for path in paths if (each := _of_matrix(slices[path], joined, xp))}

    adapter = LayerAdapter({}, {})
    for path in ROUTERS:
        if each := found.get(path):
            a, b = (x[0].astype(np.float32) for x in (each.a, each.b))
            adapter.changes[path] = each.scale * (b @ a)
    for part in ("experts", "shared"):
        fields: dict[str, Any] = {}
        for owner, names in (("gate_up", ("gate", "up")), ("down", ("down",))):
            if fused := {name: found[p] for name in names if (p := f"{part}.{name}") in found}:
                fields |= _fields(owner, fused, xp)
        if fields:
            adapter.parts[part] = fields
    return adapter


def to_peft(name: str, where: TensorSlice, factors: Factors, is_transposed: bool) -> Lora:
    """Returns PEFT's factors for the tensor `name`. B must have the rows of the whole tensor."""
    a, b, scale = factors
    if is_transposed != where.transposed:
        a, b = b.swapaxes(1, 2), a.swapaxes(1, 2)
    flat_b = b.transpose(1, 2, 0).reshape(b.shape[1], -1)
    return Lora(name, a.reshape(-1, a.shape[2]), flat_b, scale, is_transposed)


def _by_expert(lora: Lora, where: TensorSlice) -> Factors:
    """Returns the factors of each matrix in a tensor, after checking their shapes."""
    count, *sizes = where.stored_shape if len(where.shape) == 3 else (1, *where.shape)
    out_size, in_size = reversed(sizes) if lora.is_transposed else sizes
    rank = lora.a.shape[0] // count if lora.a.ndim else 0
    if not rank or (lora.a.shape, lora.b.shape) != (
        (count * rank, in_size),
        (out_size, rank * count),
    ):
        raise ValueError(
            f"the adapter of {lora.name!r} has A {list(lora.a.shape)} and B {list(lora.b.shape)}, "
            f"and the model calls for [{count} * r, {in_size}] and [{out_size}, r * {count}]; "
            "check that the adapter was made for this model"
        )
    a = lora.a.reshape(count, rank, in_size)
    b = lora.b.reshape(out_size, rank, count).transpose(2, 0, 1)
    if lora.is_transposed != where.transposed:
        a, b = b.swapaxes(1, 2), a.swapaxes(1, 2)
    return Factors(a, b, lora.scale)


def _rescaled(factors: Factors, scale: float) -> Any:
    """Returns the B that gives the same product under another `scale`."""
    if factors.scale == scale:
        return factors.b
    return factors.b.astype(np.float32) * (factors.scale / scale)


def _common_scale(terms: Sequence[Factors]) -> float:
    return max((term.scale for term in terms), key=abs) or 1.0


def _summed(terms: Sequence[Factors], xp: ModuleType) -> Factors:
    """Returns factors whose product is the sum of the terms' products. The ranks add up."""
    if len(terms) == 1:
        return terms[0]
    scale = _common_scale(terms)
    a = xp.concatenate([term.a for term in terms], 1)
    return Factors(a, xp.concatenate([_rescaled(term, scale) for term in terms], 2), scale)


def _of_matrix(where: TensorSlice, by_tensor: dict[str, Factors], xp: ModuleType) -> Factors | None:
    """Collects one matrix of all experts. Zeros fill in for a missing expert or a lower rank."""
    each = [by_tensor.get(name) for name in where.names]
    if not (present := [factors for factors in each if factors]):
        return None
    a, b, scale = present[0]
    if len(each) > 1:
        rank, scale = max(factors.a.shape[1] for factors in present), _common_scale(present)
        terms = [factors or Factors(a[:, :0], b[..., :0], scale) for factors in each]
        lacks = [(0, rank - term.a.shape[1]) for term in terms]
        pairs, none = list(zip(terms, lacks, strict=True)), (0, 0)
        a = xp.concatenate([xp.pad(term.a, (none, n, none)) for term, n in pairs])
        b = xp.concatenate([xp.pad(_rescaled(term, scale), (none, none, n)) for term, n in pairs])
    rows = where.rows
    return Factors(a, b if rows is None else b[:, rows.start : rows.stop : rows.step], scale)


def _fields(owner: str, fused: dict[str, Factors], xp: ModuleType) -> dict[str, Any]:
    """Gives the matrices of a fused set one A. If they have two, each B skips the other's rows."""
    first, *others = fused.values()
    scale = _common_scale(list(fused.values()))
    a, bs = first.a, [_rescaled(factors, scale) for factors in fused.values()]
    if others and others[0].a is not a and not (xp is np and np.array_equal(others[0].a, a)):
        paddings = (0, others[0].a.shape[1]), (a.shape[1], 0)
        bs = [xp.pad(b, ((0, 0), (0, 0), n)) for b, n in zip(bs, paddings, strict=True)]
        a = xp.concatenate([a, others[0].a], 1)
    fields = {f"{name}_lora_b": b for name, b in zip(fused, bs, strict=True)}
    return fields | {f"{owner}_lora_a": a, f"{owner}_lora_scale": scale}
