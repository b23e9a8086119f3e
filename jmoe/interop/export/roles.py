"""Tells from a tensor's full name what the tensor is for.

A stream hands over one tensor at a time and no config, so the name is all there is to go by.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from jmoe.interop.family import ROOTS, Family, Naming

_ATTENTION = "q_proj|k_proj|v_proj|o_proj|q_a_proj|q_b_proj|kv_a_proj_with_mqa|kv_b_proj"
_DENSE_PROJECTION = re.compile(
    rf"(?P<attention>self_attn)\.(?:{_ATTENTION})\.weight"
    r"|(?P<mlp>mlp|feed_forward)\.(?:gate_proj|up_proj|down_proj|w1|w2|w3)\.weight"
)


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
                    if path.startswith("experts."):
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

    def dense_module(self, name: str) -> str | None:
        """Returns the name of the attention or dense MLP that `name` is a projection of, if any."""
        layer_prefix, rest = self._split_prefix(name)
        match = _DENSE_PROJECTION.fullmatch(rest)
        return layer_prefix + (match["attention"] or match["mlp"]) if match else None

    def _split_prefix(self, name: str) -> tuple[str, str]:
        """Splits a name after its decoder layer. Outside those layers, both parts are empty."""
        match = self._layer_prefix.match(name)
        return (match[0], name[match.end() :]) if match else ("", "")


def _as_regex(template: str) -> str:
    """Turns a name with placeholders into a regex, whose one group captures `{expert}`."""
    escaped = re.escape(template).replace(r"\{expert\}", r"(\d+)")
    return escaped.replace(r"\{layer\}", r"\d+").replace(r"\{mtp\}", r"\d+")
