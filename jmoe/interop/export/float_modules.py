"""Lists the modules that an export leaves as floats, under every name that a loader has for them.

A loader builds each linear layer that the config does not list for codes and scales. It looks a
layer up by its own name for it, which need not be the stored one.
"""

import re
from collections.abc import Collection, Iterator

from jmoe.interop.export.roles import RoleMatcher
from jmoe.interop.family import FAMILIES, ROOTS, model_type_of
from jmoe.interop.files.hf_config import HFConfig

# From the first linear layer of a fused set to what engines call the set once it is joined.
_JOINED = {"q_proj": ["qkv_proj"], "gate_proj": ["gate_up_proj"], "w1": ["w13", "gate_up_proj"]}
_JOINED |= {"q_a_proj": ["fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"]}
# From the stored name of a linear layer to the names of what transformers makes of it.
_RENAMED = {"attention.query_key_value": [f"self_attn.{name}_proj" for name in "qkv"]}
_RENAMED |= {"attention.dense": ["self_attn.o_proj"]}


class FloatModules:
    """The float modules of one export.

    Args:
      hf_config: The export's config.
      kept: The stored names of the modules that stay floats.
      quantized: The stored names of the linear layers that do not.
    """

    def __init__(
        self, hf_config: HFConfig, kept: Collection[str], quantized: Collection[str]
    ) -> None:
        model_type = model_type_of(hf_config)
        self._family, self._roles = FAMILIES[model_type], RoleMatcher(model_type)
        self._num_layers = len(self._family.sparse_layers(hf_config))
        # A head that is tied to the embedding has no tensor.
        self._kept = self._all_names(kept) | {"lm_head"}
        self._quantized = self._all_names(quantized)

    def names(self, target: str) -> list[str]:
        """Returns the list for a loader that compares whole names."""
        drafts = self._in_sglangs_draft_model() if target == "sglang" else ()
        return sorted({*self._kept, *drafts})

    def names_and_patterns(self) -> list[str]:
        """Returns the list for compressed-tensors, where "re:" starts a regex.

        transformers matches it against the names in memory, and renames modules in ways that a
        family does not describe. So one pattern covers all that is not named as a quantized layer
        is, and each float layer that is so named gets a pattern for any root.
        """
        tails = {tuple(name.split(".")[-2:]) for name in self._quantized}
        parents = {parent for parent, last in tails if not parent.isdigit() and last != "experts"}
        linears = {linear for parent, linear in tails if parent in parents}
        others = rf"{_any_of(parents)}\.{_any_of(linears)}"
        routed = r"experts(?:\..*)?"
        patterns = [rf"(?!.*\.(?:{routed}|{others})$)" if parents else rf"(?!.*\.{routed}$)"]
        for module in sorted(self._kept):
            if parents and re.fullmatch(rf".*\.{others}", module):
                root = max(filter(module.startswith, ROOTS), key=len)
                patterns.append(f"{_any_of(ROOTS)}{re.escape(module.removeprefix(root))}$")
        return [*sorted(self._kept), *(f"re:{pattern}" for pattern in patterns)]

    def _all_names(self, modules: Collection[str]) -> set[str]:
        """Returns the names of `modules` in every naming, and of the fused sets that they start.

        An engine does not always know which stored matrices a fused one was joined from.
        """
        names = {alias for module in modules for alias in self._aliases(module)}
        for parent, _, linear in [name.rpartition(".") for name in names]:
            if not re.search(r"experts\.\d+$", parent):
                names.update(f"{parent}.{joined}" for joined in _JOINED.get(linear, ()))
        return names

    def _aliases(self, module: str) -> Iterator[str]:
        """Yields a module's name, and those that the family's other namings give it."""
        yield module
        prefix, rest = self._roles.split_prefix(module)
        yield from (prefix + name for name in _RENAMED.get(rest, ()))
        if role := self._roles.moe_role(f"{module}.weight", strict=False):
            for naming in self._family.namings:
                if naming.tensors.get(role.paths[0], "").endswith(".weight"):
                    name = role.name_in(naming, role.paths[0], role.expert)
                    yield name.removesuffix(".weight")
                if role.is_matrix and role.expert is not None:
                    yield role.module_in(naming)

    def _in_sglangs_draft_model(self) -> Iterator[str]:
        """SGLang builds the layer after the last, which predicts a second token, as `decoder`."""
        if self._family.mtp_prefix != self._family.layer_prefix:
            return
        own = "." + self._family.layer_prefix.format(layer=self._num_layers)
        for module in self._kept:
            prefix, rest = self._roles.split_prefix(module)
            if f".{prefix}".endswith(own):
                yield f"model.decoder.{rest}"


def _any_of(names: Collection[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(names)))})"
