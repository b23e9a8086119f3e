"""Says which decoder layers are sparse: they have an MoE layer in place of a dense MLP.

Each rule takes config.json and returns one flag for each decoder layer, as `Family.sparse_layers`
requires. The defaults are those of transformers.
"""

from collections.abc import Callable, Collection

from jmoe.interop.files.hf_config import MOST_LAYERS, HFConfig

Rule = Callable[[HFConfig], list[bool]]


def after_dense(key: str, default: int) -> Rule:
    """Returns the rule for a model whose first `hf_config[key]` layers are dense."""
    return lambda hf: [i >= hf.integer(key, default, minimum=0) for i in _indices(hf)]


def by_layer_type(otherwise: Rule) -> Rule:
    """Returns a rule that reads `mlp_layer_types`, or follows `otherwise` if that is absent."""

    def rule(hf: HFConfig) -> list[bool]:
        kinds = hf.optional_list("mlp_layer_types")
        if kinds is None:
            return otherwise(hf)
        return [kind == "sparse" for kind in kinds[: len(_indices(hf))]]

    return rule


def all_but_first(hf: HFConfig, count: int = 1) -> list[bool]:
    return [i >= count for i in _indices(hf)]


def all_layers(hf: HFConfig) -> list[bool]:
    return all_but_first(hf, 0)


def by_frequency(hf: HFConfig, among: Rule = all_layers) -> list[bool]:
    """Keeps those layers of `among` that `moe_layer_freq` picks: a period, or a flag for each."""
    if isinstance(hf.get("moe_layer_freq"), list | tuple):
        flags = hf.optional_list("moe_layer_freq") or []
        if len(flags) < len(_indices(hf)):
            raise hf.error("moe_layer_freq", "must have an entry for each layer")
    else:
        flags = [i % hf.integer("moe_layer_freq", 1) == 0 for i in _indices(hf)]
    return [bool(flags[i]) and is_sparse for i, is_sparse in enumerate(among(hf))]


def granite(hf: HFConfig) -> list[bool]:
    return [hf.integer("num_experts", minimum=0) > 0 for _ in _indices(hf)]


def qwen(hf: HFConfig, dense: Collection[int] = ()) -> list[bool]:
    """`dense` is the default of `mlp_only_layers`."""
    listed, step = hf.layer_indices("mlp_only_layers"), hf.integer("decoder_sparse_step", 1)
    dense = dense if listed is None else listed
    has_experts = hf.integer("num_experts", minimum=0) > 0
    return [has_experts and i not in dense and (i + 1) % step == 0 for i in _indices(hf)]


def llama4(hf: HFConfig) -> list[bool]:
    listed, step = hf.layer_indices("moe_layers"), hf.integer("interleave_moe_layer_step", 1)
    return [(i + 1) % step == 0 if listed is None else i in listed for i in _indices(hf)]


def ernie(hf: HFConfig) -> list[bool]:
    first = hf.integer("moe_layer_start_index", 1, minimum=0)
    step = hf.integer("moe_layer_interval", 1)
    last = hf.integer("moe_layer_end_index", -1, minimum=-1)
    return [(i + 1) % step == 0 and first <= i and (last < 0 or i <= last) for i in _indices(hf)]


def jamba(hf: HFConfig) -> list[bool]:
    period = hf.integer("expert_layer_period", 2)
    offset = hf.integer("expert_layer_offset", 1, minimum=0)
    return [hf.integer("num_experts") > 1 and i % period == offset for i in _indices(hf)]


def longcat(hf: HFConfig) -> list[bool]:
    # `num_hidden_layers` counts the two attention blocks of each layer.
    return [True] * hf.integer("num_layers", hf.integer("num_hidden_layers", 56) // 2)


def nemotron_h(hf: HFConfig) -> list[bool]:
    kinds = hf.optional_list("layers_block_type") or hf["hybrid_override_pattern"]
    if not isinstance(kinds, str | list) or len(kinds) > MOST_LAYERS:
        raise hf.error("hybrid_override_pattern", f"must be up to {MOST_LAYERS:,} letters")
    return [kind in ("moe", "E") for kind in kinds]


def _indices(hf: HFConfig) -> range:
    return range(hf.integer("num_hidden_layers"))
