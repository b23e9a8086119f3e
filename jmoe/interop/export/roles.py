"""Tells from a tensor's full name what the tensor is for.

A stream hands over one tensor at a time and no config, so the name is all there is to go by.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from jmoe.interop.family import FAMILIES, ROOTS, Naming, block_prefix
from jmoe.weights import MATRICES

# From the name of a linear layer outside the experts to its name in `FUSED_SETS`.
_ATTENTION = {f"{name}_proj": name for name in ("q", "k", "v", "o", "q_a", "q_b", "kv_b")}
_ATTENTION |= {"kv_a_proj_with_mqa": "kv_a"}
_MLP = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_MLP |= {"w1": "gate", "w3": "up", "w2": "down"}
_DENSE_MODULES = {"self_attn": _ATTENTION, "mlp": _MLP, "feed_forward": _MLP}


class DenseRole(NamedTuple):
    """A projection of attention or of a dense MLP: that module's full name, and which matrix."""

    module: str
    matrix: str


class TensorRole(NamedTuple):
    """What one tensor of an MoE layer holds.

    Attributes:
      layer_prefix: The start of its name, up to the decoder layer, such as "model.layers.3.".
      naming: The naming that it follows.
      paths: The paths of the layer's arrays that it holds: one, or gate and up.
      expert: The routed expert that it belongs to, or `None` if it is not one expert's own.
      is_ambiguous: Whether the family also has a tensor of this name with its axes swapped.
    """

    layer_prefix: str
    naming: Naming
    paths: tuple[str, ...]
    expert: int | None
    is_ambiguous: bool = False

    @property
    def is_stacked(self) -> bool:
        """Whether the tensor holds all routed experts."""
        return self.paths[0].startswith("experts.") and self.expert is None

    @property
    def is_plain(self) -> bool:
        """Whether the tensor needs neither splitting nor transposing to be one matrix or vector."""
        is_transposed = self.paths[0] in self.naming.transposed
        return not (self.is_stacked or is_transposed or len(self.paths) > 1)

    @property
    def is_matrix(self) -> bool:
        """Whether the tensor holds matrices of routed or shared experts, which are quantized."""
        part, _, field = self.paths[0].partition(".")
        return part in ("experts", "shared") and field in MATRICES

    def name_in(self, naming: Naming, path: str, expert: int | None) -> str:
        """Returns the full name that `naming` gives to an array of the same layer."""
        name = naming.tensors[path].replace("{expert}", str(expert))
        return self.layer_prefix + block_prefix(naming) + name

    def module_in(self, naming: Naming) -> str:
        """Returns the full name in `naming` of the routed or shared experts that this is of."""
        return self.layer_prefix + _module(naming, self.paths[0])


class RoleMatcher:
    """The patterns of every tensor name that one family uses or, for `None`, that any does.

    `stored` gives the naming of each layer whose naming is known, by the layer's prefix.
    """

    def __init__(self, model_type: str | None, stored: Mapping[str, Naming] | None = None) -> None:
        self._stored = stored or {}
        self._tensors: dict[re.Pattern[str], list[tuple[Naming, tuple[str, ...]]]] = {}
        prefixes, self._expert_modules = set(), set()
        for family in [FAMILIES[model_type]] if model_type else FAMILIES.values():
            prefixes |= {family.layer_prefix, family.mtp_prefix or family.layer_prefix}
            # Without a module of their own, one family's experts can be named as another's MLP.
            for naming in (n for n in family.namings if n.block or model_type):
                for name in naming.tensors.values():
                    paths = tuple(p for p, other in naming.tensors.items() if other == name)
                    pattern = _as_regex(block_prefix(naming) + name)
                    self._tensors.setdefault(re.compile(pattern), []).append((naming, paths))
                if "." in naming.tensors["experts.up"]:  # Otherwise they are in no module.
                    self._expert_modules.add(_module(naming, "experts.up") + ".")
        roots, layers = "|".join(map(re.escape, ROOTS)), "|".join(map(_as_regex, sorted(prefixes)))
        known = map(re.escape, self._stored)
        self._layer_prefix = re.compile("|".join([f"(?:{roots})(?:{layers})", *known]))

    def moe_role(self, name: str, *, strict: bool = True) -> TensorRole | None:
        """Returns the role of a tensor of an MoE layer, or `None` for any other tensor.

        With `strict`, an unknown name among the routed experts is an error.
        """
        layer_prefix, rest = self.split_prefix(name)
        for pattern, uses in self._tensors.items():
            if match := pattern.fullmatch(rest):
                uses = [use for use in uses if use[0] is self._stored.get(layer_prefix)] or uses
                layouts = {paths[0] in naming.transposed for naming, paths in uses}
                expert = int(match[1]) if match.groups() else None
                return TensorRole(layer_prefix, *uses[0], expert, len(layouts) > 1)
        if strict and rest.startswith(tuple(self._expert_modules)):
            raise ValueError(
                f"{name!r} lies among a layer's experts, but is none of their float matrices; "
                "pass unquantized weights, under the names of a checkpoint or of a state_dict"
            )
        return None

    def dense_role(self, name: str) -> DenseRole | None:
        """Returns the role of a projection of attention or of a dense MLP, or else `None`."""
        layer_prefix, rest = self.split_prefix(name)
        match rest.split("."):
            case [module, linear, "weight"] if linear in _DENSE_MODULES.get(module, ()):
                return DenseRole(layer_prefix + module, _DENSE_MODULES[module][linear])
        return None

    def split_prefix(self, name: str) -> tuple[str, str]:
        """Splits a name after its decoder layer. Outside those layers, both parts are empty."""
        match = self._layer_prefix.match(name)
        return (match[0], name[match.end() :]) if match else ("", "")


def _module(naming: Naming, path: str) -> str:
    """Returns the name, within a decoder layer, of the experts whose matrix is at `path`."""
    parts = naming.tensors[path].split(".")
    last = next((i for i, part in enumerate(parts[:-1]) if "expert" in part), 0)
    return block_prefix(naming) + ".".join(parts[: max(1, last + ("{" not in parts[last]))])


def _as_regex(template: str) -> str:
    """Turns a name with placeholders into a regex, whose one group captures `{expert}`."""
    escaped = re.escape(template).replace(r"\{expert\}", r"(\d+)")
    return escaped.replace(r"\{layer\}", r"\d+").replace(r"\{mtp\}", r"\d+")
