"""The families of other makers that have DeepSeek's layers, with small changes."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

from jmoe.activations import GLU
from jmoe.config import MoEConfig
from jmoe.interop.families import keys, like_deepseek, namings, sparse_layers
from jmoe.interop.family import Family, Naming
from jmoe.interop.files.hf_config import HFConfig

_SHARED_COUNT = ("n_shared_experts", "num_shared_experts")


def like_v3(hf: HFConfig, layer: int, *, scale: float = 1.0, num_shared: int = 1) -> MoEConfig:
    """Reads a DeepSeek-V3 layer under either name of its count of shared experts."""
    size = keys.shared_size(hf.with_aliases(_SHARED_COUNT), "n_shared_experts", num_shared)
    routing = like_deepseek.deepseek_v3_routing(hf, scale)
    return keys.moe_config(hf, routing, selection_bias=True, shared_intermediate_size=size)


def beam(hf: HFConfig, layer: int) -> MoEConfig:
    routing = like_deepseek.deepseek_v3_routing(hf, scale=2.5, groups=(8, 4))
    return keys.moe_config(hf, routing, selection_bias=True)


def mimo(hf: HFConfig, layer: int) -> MoEConfig:
    if hf.get("routed_scaling_factor") is None:  # It is published as null.
        hf = copy.copy(hf)
        hf["routed_scaling_factor"] = 1.0
    return keys.moe_config(hf, like_deepseek.deepseek_v3_routing(hf), selection_bias=True)


def dots3(hf: HFConfig, layer: int) -> MoEConfig:
    size = hf.integer("shared_experts_intermediate_size", 1536)
    size = hf.integer("moe_shared_expert_intermediate_size", size)
    size *= hf.integer("n_shared_experts", 1, minimum=0)
    return dataclasses.replace(like_v3(hf, layer), shared_intermediate_size=size)


def hy_v3(hf: HFConfig, layer: int) -> MoEConfig:
    keys.refuse(hf, "mlp_bias", "biases in the shared expert alone")
    routing = keys.top_k(hf, score="sigmoid", scale=hf.number("router_scaling_factor", 2.826))
    size = keys.shared_size(hf, "num_shared_experts", 1)
    return keys.moe_config(hf, routing, selection_bias=True, shared_intermediate_size=size)


def kimi_linear(hf: HFConfig, layer: int) -> MoEConfig:
    if hf.get("routed_expert_hidden_size"):  # transformers would ignore it.
        raise hf.error("routed_expert_hidden_size", "is Kimi K3's; set model_type to 'kimi_k3'")
    return like_v3(with_kimi_keys(hf), layer, scale=2.446)


def with_kimi_keys(hf: HFConfig) -> HFConfig:
    """Makes the keys of a Kimi Linear config readable under DeepSeek's names."""
    return hf.with_aliases(
        ("num_experts_per_tok", "num_experts_per_token"),
        ("norm_topk_prob", "moe_renormalize"),
        ("n_group", "num_expert_group"),
        _SHARED_COUNT,
    )


def glm5_next(hf: HFConfig, layer: int) -> MoEConfig:
    keys.require_silu(hf)
    activation = GLU(limit=keys.limit(hf, 10.0))
    return dataclasses.replace(like_v3(hf, layer, scale=2.5), activation=activation)


def mistral4(hf: HFConfig, layer: int, *, always_normalizes: bool = False) -> MoEConfig:
    top_k = like_deepseek.deepseek_v3_routing(hf)
    routing = dataclasses.replace(
        top_k, score="softmax", normalize=top_k.normalize or always_normalizes
    )
    size = keys.shared_size(hf, "n_shared_experts", 1)
    return keys.moe_config(hf, routing, shared_intermediate_size=size)


def _family(
    config: Callable[[HFConfig, int], MoEConfig],
    rule: sparse_layers.Rule,
    names: Sequence[Naming] = tuple(namings.DEEPSEEK),
) -> Family:
    return Family(config=config, namings=names, sparse_layers=rule, mtp_prefix="layers.{layer}.")


_FIRST_K = sparse_layers.after_dense("first_k_dense_replace", 1)
# Most of these families list `mlp_layer_types`, and differ in what stands for an absent list.
_OR_FIRST_K = sparse_layers.by_layer_type(_FIRST_K)
_OR_FREQUENCY = sparse_layers.by_layer_type(partial(sparse_layers.by_frequency, among=_FIRST_K))
_OR_FIRST = sparse_layers.by_layer_type(sparse_layers.all_but_first)
_OR_FIRST_THREE = sparse_layers.by_layer_type(partial(sparse_layers.all_but_first, count=3))
_SCALED = partial(like_v3, scale=2.5)
_OCR = Family(config=like_deepseek.deepseek_v2, namings=namings.DEEPSEEK, sparse_layers=_OR_FIRST_K)

FAMILIES = {
    "axk2": _family(_SCALED, _OR_FREQUENCY),
    "beam": _family(beam, _OR_FIRST_THREE),
    "deepseek_ocr2": _OCR,
    "dots3_note": _family(dots3, _OR_FREQUENCY),
    "exaone_moe": dataclasses.replace(
        _family(_SCALED, _OR_FIRST_K, namings.EXAONE), mtp_prefix="mtp.layers.{mtp}."
    ),
    "glm4v_moe": _family(like_v3, _FIRST_K),
    "glm5_next": _family(glm5_next, _OR_FIRST_THREE),
    "hy_v3": _family(hy_v3, _OR_FIRST, namings.HY_V3),
    "kimi_linear": _family(kimi_linear, _OR_FIRST_K, namings.KIMI_LINEAR),
    "mimo_v2_flash": _family(mimo, _OR_FIRST),
    "minicpm5_moe": _family(partial(like_v3, scale=3.66), _OR_FIRST_K),
    "mistral4": _family(
        mistral4, sparse_layers.after_dense("first_k_dense_replace", 0), namings.MISTRAL4
    ),
    "mistral_large4": _family(
        partial(mistral4, always_normalizes=True), _OR_FIRST_K, namings.MISTRAL_LARGE4
    ),
    "param2moe": _family(partial(like_v3, scale=2.5, num_shared=2), _FIRST_K, namings.SARVAM),
    "sarvam_mla": _family(_SCALED, _FIRST_K),
    "sarvam_moe": _family(_SCALED, _FIRST_K, namings.SARVAM),
    "solar_open": _family(like_v3, sparse_layers.all_layers),
    "unlimited_ocr": _OCR,
}
