"""What a tensor is for, judged from its whole name."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from jmoe.interop.family import ROOTS, Family, Naming

_ATTENTION = "q_proj k_proj v_proj o_proj q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj"
_DENSE = re.compile(
    rf"(?P<unit>self_attn)\.(?:{_ATTENTION.replace(' ', '|')})\.weight"
    r"|(?P<mlp>mlp|feed_forward)\.(?:gate_proj|up_proj|down_proj|w1|w2|w3)\.weight"
)


class Role(NamedTuple):
    """A tensor of an MoE block.

    Attributes:
      layer: The prefix of its decoder layer.
      naming: The naming that it follows.
      paths: The arrays of the layer's state that it holds: one, or gate and up.
      expert: The expert that it belongs to, or `None` if it is not for one alone.
    """

    layer: str
    naming: Naming
    paths: tuple[str, ...]
    expert: int | None

    @property
    def is_stacked(self) -> bool:
        """Whether it holds all routed experts."""
        return self.paths[0].startswith("experts.") and self.expert is None

    @property
    def is_plain(self) -> bool:
        """Whether it is a single array, laid out as in the layer."""
        is_transposed = self.paths[0] in self.naming.transposed
        return not (self.is_stacked or is_transposed or len(self.paths) > 1)


class Roles:
    """Reads the names of some families' tensors."""

    def __init__(self, families: Iterable[Family]) -> None:
        self._tensors: dict[re.Pattern[str], tuple[Naming, tuple[str, ...]]] = {}
        prefixes, self._expert_modules = set(), set()
        for family in families:
            prefixes |= {family.layer_prefix, family.mtp_prefix or family.layer_prefix}
            for naming in family.namings:
                for path, name in naming.tensors.items():
                    paths = tuple(p for p, other in naming.tensors.items() if other == name)
                    pattern = _pattern(f"{naming.block}.{name}")
                    self._tensors.setdefault(re.compile(pattern), (naming, paths))
                    if path.startswith("experts."):
                        self._expert_modules.add(f"{naming.block}.{name.partition('.')[0]}.")
        roots, layers = "|".join(map(re.escape, ROOTS)), "|".join(map(_pattern, sorted(prefixes)))
        self._layer = re.compile(f"(?:{roots})(?:{layers})")

    def in_block(self, name: str) -> Role | None:
        """The role of a tensor that belongs to an MoE block."""
        layer, rest = self._split(name)
        for pattern, (naming, paths) in self._tensors.items():
            if match := pattern.fullmatch(rest):
                return Role(layer, naming, paths, int(match[1]) if match.groups() else None)
        if rest.startswith(tuple(self._expert_modules)):
            raise ValueError(
                f"{name!r} lies among a block's experts, but is none of their float matrices; "
                "pass unquantized weights, under the names of a checkpoint or of a state_dict"
            )
        return None

    def dense_module(self, name: str) -> str | None:
        """For a projection of attention or of a dense MLP, the name of that attention or MLP."""
        layer, rest = self._split(name)
        match = _DENSE.fullmatch(rest)
        return layer + (match["unit"] or match["mlp"]) if match else None

    def _split(self, name: str) -> tuple[str, str]:
        match = self._layer.match(name)
        return (match[0], name[match.end() :]) if match else ("", "")


def _pattern(template: str) -> str:
    escaped = re.escape(template).replace(r"\{expert\}", r"(\d+)")
    return escaped.replace(r"\{layer\}", r"\d+").replace(r"\{mtp\}", r"\d+")
