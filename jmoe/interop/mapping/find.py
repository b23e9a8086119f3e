"""Finding a layer's MoE block among a model's tensors, and accounting for every one of them."""

import dataclasses
from typing import Any

import numpy as np

from jmoe.config import num_choices
from jmoe.interop.family import ROOTS, Naming, family_of
from jmoe.interop.files.checkpoint import Tensors
from jmoe.interop.mapping.quantized import common_dtype, find_codes, missing
from jmoe.interop.mapping.slices import Piece, Slot, array_shapes, make_slot
from jmoe.quant.array import QuantizedArray
from jmoe.routing import Hash
from jmoe.utils.checks import FLOAT_DTYPES, check_count, check_expert_ids, check_integers
from jmoe.weights import MATRICES

_MOST_MTP_LAYERS = 32


def decoder_moe_layers(tensors: Tensors) -> list[int]:
    """The decoder layers that have an MoE block."""
    flags = family_of(tensors.settings).sparse_layers(tensors.settings)
    return [layer for layer, is_sparse in enumerate(flags) if is_sparse]


def all_moe_layers(tensors: Tensors) -> list[int]:
    """Those, and the multi-token prediction layers, which a config may declare and not have."""
    family, layers = family_of(tensors.settings), decoder_moe_layers(tensors)
    if family.mtp_prefix is not None:
        first = len(family.sparse_layers(tensors.settings))
        for layer in range(first, first + _MOST_MTP_LAYERS):
            routers = (p + n.tensors["router.weight"] for p, n in block_places(tensors, layer))
            if any(name in tensors.names for name in routers):
                layers.append(layer)
    return layers


def block_places(tensors: Tensors, layer: int) -> list[tuple[str, Naming]]:
    """Each prefix that the block's tensors could have, with the naming that goes with it."""
    family = family_of(tensors.settings)
    mtp = layer - len(family.sparse_layers(tensors.settings))
    pattern = family.mtp_prefix if mtp >= 0 and family.mtp_prefix else family.layer_prefix
    prefix = pattern.format(layer=layer, mtp=mtp)
    return [(f"{root}{prefix}{n.block}.", n) for root in ROOTS for n in family.namings]


class Block:
    """One layer's tensors, checked against the config without reading their values.

    Attributes:
      config: What the block computes.
      prefix, naming: How its tensors are named.
      slots: The place of each array as floats, by its path in the layer's state.
      pieces: The arrays, by the same paths: a `Piece`, or a `QuantizedArray` of them.
      input_scales: For a quantized matrix's path, the static scale of its input, if there is one.
      names: All of its tensors.
    """

    def __init__(self, tensors: Tensors, layer: int) -> None:
        check_count("layer", layer, minimum=0)
        if layer not in decoder_moe_layers(tensors) and layer not in all_moe_layers(tensors):
            raise ValueError(
                f"layer {layer} of {tensors.source} is not an MoE layer; "
                f"choose from {all_moe_layers(tensors)}"
            )
        family = family_of(tensors.settings)
        self.tensors, self.layer = tensors, layer
        self.config = family.config(tensors.settings, layer)
        places = block_places(tensors, layer)
        prefixes = tuple({prefix for prefix, _ in places})
        present = {name for name in tensors.names if name.startswith(prefixes)}
        self.prefix, self.naming = max(places, key=lambda place: _num_found(present, *place))
        self.slots = {
            path: make_slot(self.naming, path, shape, self.prefix)
            for path, shape in array_shapes(self.config).items()
        }
        self.pieces: dict[str, Any] = {}
        self.input_scales: dict[str, Piece] = {}
        self.names: set[str] = set()
        self._check_for_further_experts(present)
        for path, slot in self.slots.items():
            self._add(path, slot)
        if isinstance(self.config.routing, Hash):
            self._add_table(self.config.routing)
        if unknown := present - self.names:
            raise self._unknown(min(unknown))

    @property
    def has_codes(self) -> bool:
        """Whether any of its matrices is quantized."""
        return any(isinstance(piece, QuantizedArray) for piece in self.pieces.values())

    def _add(self, path: str, slot: Slot) -> None:
        is_matrix = path.rpartition(".")[2] in MATRICES
        if is_matrix and (found := find_codes(self.tensors, slot)):
            self.pieces[path] = found.matrix
            self.names |= found.names
            if found.input_scale is not None:
                self.input_scales[path] = found.input_scale
            return
        self._check_no_bare_codes(slot)
        dtype = common_dtype(self.tensors, slot)
        if dtype.name not in FLOAT_DTYPES:
            raise ValueError(
                f"{slot.names[0]!r} has dtype {dtype.name}"
                + (f" and no scale, such as '{slot.names[0]}_scale_inv'" if is_matrix else "")
                + f"; without a scale, jmoe reads {', '.join(FLOAT_DTYPES)}"
            )
        for name in slot.names:
            if not slot.fits(shape := self.tensors.read(name).shape):
                raise slot.mismatch(name, shape)
        is_bias = path == "router.selection_bias"  # Rounded to 16 bits, it picks other experts.
        dtype = np.dtype(np.float32) if is_bias else dtype
        self.pieces[path] = Piece(self.tensors, slot, dtype, exact=is_bias)
        self.names.update(slot.names)

    def _check_no_bare_codes(self, slot: Slot) -> None:
        for codes, scales in (("_packed", "_scale"), ("_blocks", "_scales")):
            if (name := slot.names[0]) + codes in self.tensors.names:
                raise missing(self.tensors, name + scales, repr(name + codes))

    def _check_for_further_experts(self, present: set[str]) -> None:
        """Says more of a wrong number of experts than the router's shape would."""
        slot = self.slots["experts.down"]
        further = slot.name.replace("{expert}", str(self.config.num_experts))
        if slot.is_per_expert and further in present:
            raise self._unknown(further)

    def _add_table(self, routing: Hash) -> None:
        name = make_slot(self.naming, "router.table", (), self.prefix).name
        if name not in self.tensors.names:
            raise missing(self.tensors, name)
        table = self.tensors.read(name)
        check_integers(repr(name), table, np.shape(routing.table))
        check_expert_ids(repr(name), table, num_choices(self.config))
        routing = dataclasses.replace(routing, table=table)
        self.config = dataclasses.replace(self.config, routing=routing)
        self.names.add(name)

    def _unknown(self, name: str) -> ValueError:
        return ValueError(
            f"{self.tensors.source} has {name!r} in an MoE block, and nothing that its config "
            "calls for uses it; jmoe will not leave a tensor out, so remove it or mend the config"
        )


def _num_found(present: set[str], prefix: str, naming: Naming) -> int:
    names = tuple(prefix + name.replace("{expert}", "0") for name in naming.tensors.values())
    candidates = [name for name in present if name.startswith(names)]  # Codes add suffixes.
    return sum(any(found.startswith(name) for found in candidates) for name in names)
