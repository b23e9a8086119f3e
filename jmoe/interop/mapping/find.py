"""Finds the tensors of one MoE layer in a model, and checks that every one of them has a use."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jmoe.config import num_choices
from jmoe.interop.families.model_types import SAVED_LAYER_PREFIXES
from jmoe.interop.family import ROOTS, Naming, block_prefix, family_of, layer_place, own_prefixes
from jmoe.interop.files.checkpoint import TensorSource
from jmoe.interop.files.hf_config import MOST_EXPERTS
from jmoe.interop.mapping.derived import DecodedMatrix
from jmoe.interop.mapping.lookup import common_dtype, missing_tensor_error
from jmoe.interop.mapping.quantized import check_not_quantized, find_quantization
from jmoe.interop.mapping.quantizer_config import check_quantizer_config
from jmoe.interop.mapping.scale_values import check_weight_scales
from jmoe.interop.mapping.siblings import own_part
from jmoe.interop.mapping.slices import LazyArray, TensorSlice, array_shapes, make_slice
from jmoe.quant.array import QuantizedArray
from jmoe.quant.formats import Format
from jmoe.routing import Hash
from jmoe.utils.checks import FLOAT_DTYPES, check_array, check_count, check_expert_ids
from jmoe.weights import MATRICES

PROJECTIONS = ("latent_in", "latent_out")
_MAX_MTP_LAYERS = 32  # How many multi-token prediction layers to look for.


def decoder_moe_layers(tensors: TensorSource) -> list[int]:
    """Returns the indices of the decoder layers that have experts, according to config.json."""
    flags = family_of(tensors.hf_config).sparse_layers(tensors.hf_config)
    return [index for index, is_sparse in enumerate(flags) if is_sparse]


def all_moe_layers(tensors: TensorSource) -> list[int]:
    """Returns `decoder_moe_layers`, followed by the indices of multi-token prediction layers.

    The latter are found by their routers, since a config may declare layers that were not saved.
    """
    family, indices = family_of(tensors.hf_config), decoder_moe_layers(tensors)
    if family.mtp_prefix is not None:
        first = len(family.sparse_layers(tensors.hf_config))
        for index in range(first, first + _MAX_MTP_LAYERS):
            candidates = candidate_prefixes(tensors, index)
            routers = (prefix + naming.tensors["router.weight"] for prefix, naming in candidates)
            if any(name in tensors.names for name in routers):
                indices.append(index)
    return indices


def layer_indices(layer: int | Sequence[int]) -> list[int]:
    """Returns the indices in a `layer=` argument, which is one index or those of a stack."""
    indices: list[Any] = list(np.array(layer, object)) if np.ndim(layer) else [layer]
    for index in indices:
        check_count("layer", index, minimum=0)
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(f"layer={layer!r} must name at least one layer, and each only once")
    return list(map(int, indices))


def candidate_prefixes(tensors: TensorSource, index: int) -> list[tuple[str, Naming]]:
    """Returns each prefix that the tensors of MoE layer `index` could have, with its naming."""
    prefix, namings = layer_place(tensors.hf_config, index)
    saved = SAVED_LAYER_PREFIXES.get(str(tensors.hf_config.model_types[0]))
    prefixes = [prefix, saved.format(layer=index)] if saved else [prefix]
    return [(root + p + block_prefix(n), n) for root in ROOTS for p in prefixes for n in namings]


def owned_prefixes(tensors: TensorSource, *indices: int) -> tuple[str, ...]:
    """Returns the starts of all names that belong to the MoE layers `indices`, in any naming."""
    pairs = (pair for index in indices for pair in candidate_prefixes(tensors, index))
    return tuple({prefix for pair in pairs for prefix in own_prefixes(*pair)})


class StoredLayer:
    """One MoE layer as a model stores it.

    Building one checks the tensors' names, shapes and dtypes against the config, and reads none of
    the experts' matrices. The dicts are keyed by path in the layer's state, such as "experts.up".

    Attributes:
      tensors: The model.
      index: The layer's index in the model.
      config: What the layer computes.
      prefix: What the names of its tensors start with, such as "model.layers.3.mlp.".
      naming: The naming that its tensors follow.
      slices: Where each array lies, or would lie if it were not quantized.
      arrays: Each array, as a `LazyArray` or as a `QuantizedArray` whose leaves are `LazyArray`s.
        One of the `PROJECTIONS` that is quantized has a leading axis of 1.
      input_scales: For a quantized matrix, the static scale `[E]` of its input, if one is stored.
      input_elements: The type of the codes that each of those scales is for.
      names: The names of all its tensors.
    """

    def __init__(self, tensors: TensorSource, index: int) -> None:
        check_count("layer", index, minimum=0)
        if index not in decoder_moe_layers(tensors) and index not in all_moe_layers(tensors):
            raise ValueError(
                f"layer {index} of {tensors.source} is not an MoE layer; "
                f"choose from {all_moe_layers(tensors)}"
            )
        family = family_of(tensors.hf_config)
        self.tensors, self.index = tensors, index
        self.config = family.config(tensors.hf_config, index)
        if self.config.num_experts > MOST_EXPERTS:  # A custom family may not have checked.
            raise ValueError(f"config.json is over the limit of {MOST_EXPERTS:,} experts")
        candidates, prefixes = candidate_prefixes(tensors, index), owned_prefixes(tensors, index)
        present = {name for name in tensors.names if name.startswith(prefixes)}
        self.prefix, self.naming = max(candidates, key=lambda pair: _num_matches(present, *pair))
        self.naming = self._oriented(layer_place(tensors.hf_config, index)[1])
        self.slices = {
            path: make_slice(self.naming, path, shape, self.prefix)
            for path, shape in array_shapes(self.config).items()
        }
        self.slices, present = own_part(
            tensors.hf_config, index, self.naming, self.prefix, self.slices, present
        )
        self.arrays: dict[str, LazyArray | QuantizedArray] = {}
        self.input_scales: dict[str, LazyArray] = {}
        self.input_elements: dict[str, str | None] = {}
        self.names: set[str] = set()
        check_quantizer_config(tensors, is_plain=self._is_plain(present))
        self._check_no_extra_experts(present)
        for path, where in self.slices.items():
            self._add_array(path, where)
        if isinstance(self.config.routing, Hash):
            self._add_hash_table(self.config.routing)
        if unused := present - self.names:
            raise self._unused_tensor_error(min(unused))

    @property
    def is_quantized(self) -> bool:
        """Whether any of the layer's matrices is quantized."""
        return any(isinstance(a, QuantizedArray | DecodedMatrix) for a in self.arrays.values())

    def format_of(self, path: str) -> Format | None:
        """Returns the format of the array at `path`, or `None` if it is stored as floats."""
        array = self.arrays[path]
        return array.format if isinstance(array, QuantizedArray) else None

    def check_scales(self) -> None:
        """Reads the scales of the layer's weights, and requires that they can be used."""
        for array in self.arrays.values():
            if isinstance(array, QuantizedArray | DecodedMatrix):
                check_weight_scales(array.codes if isinstance(array, DecodedMatrix) else array)

    def _oriented(self, namings: Sequence[Naming]) -> Naming:
        """Of the namings that have `self.naming`'s names, returns the one that the shapes fit.

        One matrix may be square, but up and down are not both, since up is fused with gate.
        """
        block, names = self.naming.block, self.naming.tensors
        alike = [each for each in namings if (each.block, each.tensors) == (block, names)]
        shapes = array_shapes(self.config)

        def fits(naming: Naming, path: str) -> bool:
            where = make_slice(naming, path, shapes[path], self.prefix)
            name = where.names[0]
            return name in self.tensors.names and where.fits(self.tensors.read(name).shape)

        if len(alike) == 1:
            return self.naming
        return max(alike, key=lambda each: fits(each, "experts.up") + fits(each, "experts.down"))

    def _is_plain(self, present: set[str]) -> bool:
        """Returns whether all tensors in `present` have the names of a float layer's."""
        names = {name for where in self.slices.values() for name in where.names}
        return present <= names | {self.prefix + self.naming.tensors.get("router.table", "")}

    def _add_array(self, path: str, where: TensorSlice) -> None:
        """Checks the tensors of one array, quantized or not, and records them."""
        is_matrix = path.rpartition(".")[2] in MATRICES
        if path in PROJECTIONS:  # Quantizers treat these as any linear layer: as one expert's.
            single = dataclasses.replace(where, shape=(1, *where.shape))
            if find_quantization(self.tensors, single):
                where, is_matrix = single, True
        if is_matrix and (quantization := find_quantization(self.tensors, where)):
            self.arrays[path] = quantization.matrix
            self.names |= quantization.names
            if quantization.input_scale is not None:
                self.input_scales[path] = quantization.input_scale
                self.input_elements[path] = quantization.input_element
            return
        check_not_quantized(self.tensors, where)
        dtype = common_dtype(self.tensors, where)
        if dtype.name not in FLOAT_DTYPES:
            raise ValueError(
                f"{where.names[0]!r} has dtype {dtype.name}"
                + (f" and no scale, such as '{where.names[0]}_scale_inv'" if is_matrix else "")
                + f"; without a scale, jmoe reads {', '.join(FLOAT_DTYPES)}"
            )
        for name in where.names:
            if not where.fits(shape := self.tensors.read(name).shape):
                raise where.shape_error(name, shape)
        # A selection bias that was rounded to 16 bits would choose other experts.
        is_selection_bias = path == "router.selection_bias"
        dtype = np.dtype(np.float32) if is_selection_bias else dtype
        self.arrays[path] = LazyArray(self.tensors, where, dtype, exact=is_selection_bias)
        self.names.update(where.names)

    def _check_no_extra_experts(self, present: set[str]) -> None:
        """Names an expert beyond the config's count, which is clearer than a router's shape."""
        where = self.slices["experts.down"]
        extra = where.name_of(self.config.num_experts)
        if where.is_per_expert and extra in present:
            raise self._unused_tensor_error(extra)

    def _add_hash_table(self, routing: Hash) -> None:
        """Reads the table `[vocabulary, k]` of hash routing into the config."""
        name = make_slice(self.naming, "router.table", (), self.prefix).name
        if name not in self.tensors.names:
            raise missing_tensor_error(self.tensors, name)
        table = self.tensors.read(name)
        if table.dtype.kind not in "iu":
            raise ValueError(f"{name!r} has dtype {table.dtype}; store the table as integers")
        check_array(repr(name), table, np.shape(routing.table))
        check_expert_ids(repr(name), table, num_choices(self.config))
        routing = dataclasses.replace(routing, table=table)
        self.config = dataclasses.replace(self.config, routing=routing)
        self.names.add(name)

    def _unused_tensor_error(self, name: str) -> ValueError:
        return ValueError(
            f"{self.tensors.source} has {name!r} in an MoE layer, and nothing that its config "
            "calls for uses it; jmoe will not leave a tensor out, so remove it or mend the config"
        )


def _num_matches(present: set[str], prefix: str, naming: Naming) -> int:
    """Counts the entries of `naming` that have a tensor in `present`, under `prefix`."""
    names = tuple(prefix + name.replace("{expert}", "0") for name in naming.tensors.values())
    # Only the start of a name must match, since quantized tensors add suffixes or replace "weight".
    names = tuple(name.removesuffix("weight") for name in names)
    matches = [name for name in present if name.startswith(names)]
    return sum(any(match.startswith(name) for match in matches) for name in names)
