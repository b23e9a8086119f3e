"""Tells from a tensor's full name what the tensor is for.

A stream hands over one tensor at a time and no config, so the name is all there is to go by.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from jmoe.interop.family import ROOTS, Family, Naming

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
    """

    layer_prefix: str
    naming: Naming
    paths: tuple[str, ...]
    expert: int | None

    @property
    def is_stacked(self) -> bool:
        """Whether the tensor holds all routed experts."""
        return self.paths[0].startswith("experts.") and self.expert is None

    @property
    def is_plain(self) -> bool:
        """Whether the tensor needs neither splitting nor transposing to be one matrix or vector."""
        is_transposed = self.paths[0] in self.naming.transposed
        return not (self.is_stacked or is_transposed or len(self.paths) > 1)


class RoleMatcher:
    """The patterns of every tensor name that the given families use."""

    def __init__(self, families: Iterable[Family]) -> None:
        self._tensors: dict[re.Pattern[str], tuple[Naming, tuple[str, ...]]] = {}
        prefixes, self._expert_modules = set(), set()
        for family in families:
            prefixes |= {family.layer_prefix, family.mtp_prefix or family.layer_prefix}
            for naming in family.namings:
                for path, name in naming.tensors.items():
                    paths = tuple(p for p, other in naming.tensors.items() if other == name)
                    pattern = _as_regex(f"{naming.block}.{name}")
                    self._tensors.setdefault(re.compile(pattern), (naming, paths))
                    if path.startswith("experts.") and "." in name:  # Else they have no module.
                        self._expert_modules.add(f"{naming.block}.{name.partition('.')[0]}.")
        roots, layers = "|".join(map(re.escape, ROOTS)), "|".join(map(_as_regex, sorted(prefixes)))
        self._layer_prefix = re.compile(f"(?:{roots})(?:{layers})")

    def moe_role(self, name: str) -> TensorRole | None:
        """Returns the role of a tensor of an MoE layer, or `None` for any other tensor."""
        layer_prefix, rest = self._split_prefix(name)
        for pattern, (naming, paths) in self._tensors.items():
            if match := pattern.fullmatch(rest):
                return TensorRole(
                    layer_prefix, naming, paths, int(match[1]) if match.groups() else None
                )
        if rest.startswith(tuple(self._expert_modules)):
            raise ValueError(
                f"{name!r} lies among a layer's experts, but is none of their float matrices; "
                "pass unquantized weights, under the names of a checkpoint or of a state_dict"
            )
        return None

    def dense_role(self, name: str) -> DenseRole | None:
        """Returns the role of a projection of attention or of a dense MLP, or else `None`."""
        layer_prefix, rest = self._split_prefix(name)
        match rest.split("."):
            case [module, linear, "weight"] if linear in _DENSE_MODULES.get(module, ()):
                return DenseRole(layer_prefix + module, _DENSE_MODULES[module][linear])
        return None

    def _split_prefix(self, name: str) -> tuple[str, str]:
        """Splits a name after its decoder layer. Outside those layers, both parts are empty."""
        match = self._layer_prefix.match(name)
        return (match[0], name[match.end() :]) if match else ("", "")


def _as_regex(template: str) -> str:
    """Turns a name with placeholders into a regex, whose one group captures `{expert}`."""
    escaped = re.escape(template).replace(r"\{expert\}", r"(\d+)")
    return escaped.replace(r"\{layer\}", r"\d+").replace(r"\{mtp\}", r"\d+")
