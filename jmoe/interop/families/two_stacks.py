"""The families with two series of layers: an encoder's and a decoder's, or text's and images'."""

import copy
import dataclasses

from jmoe.config import MoEConfig
from jmoe.interop.families import keys, namings, shared_expert, sparse_layers
from jmoe.interop.families.namings import CORRECTION, SHARED_EXPERTS
from jmoe.interop.family import Naming, TwoStacks
from jmoe.interop.files.hf_config import MOST_LAYERS, HFConfig
from jmoe.routing import TopK


def switch(hf: HFConfig, layer: int) -> MoEConfig:
    _check_router_dtype(hf)
    return keys.moe_config(
        hf,
        TopK(1, normalize=False),
        "d_ff",
        activation=keys.choose(hf, "dense_act_fn", "relu", keys.UNGATED_ACTIVATIONS),
        router_bias=hf.flag("router_bias", False),
        input_jitter=hf.number("router_jitter_noise", 0.01, or_zero=True),
        sequence_capacity=hf.integer("expert_capacity", 64),
    )


def nllb(hf: HFConfig, layer: int) -> MoEConfig:
    """Reads a layer as it is in evaluation, where an expert has room for every token."""
    _check_router_dtype(hf)
    keys.choose(hf, "second_expert_policy", "all", {"all": None})
    if hf.number(key := "moe_eval_capacity_token_fraction", 1.0) < 1:
        raise hf.error(key, "drops tokens in an order that jmoe lacks; set it to 1.0 to drop none")
    if (dropout := hf.number("moe_token_dropout", 0.2, or_zero=True)) >= 1:
        raise hf.error("moe_token_dropout", "must be below 1")
    return keys.moe_config(
        hf,
        TopK(2, scale=1 - dropout),
        "encoder_ffn_dim" if layer < _nllb_encoder(hf) else "decoder_ffn_dim",
        activation=keys.choose(hf, "activation_function", "relu", keys.UNGATED_ACTIVATIONS),
        router_bias=hf.flag("router_bias", False),
        expert_bias=True,
    )


def ernie_vl(hf: HFConfig, layer: int) -> MoEConfig:
    """Reads the block as it is for text or, in the second series, as it is for images."""
    if len(sizes := hf.optional_list(keys.MOE_SIZE) or [1536, 512]) != 2:
        raise hf.error(keys.MOE_SIZE, "must list two sizes, for text and for images")
    text, own = copy.copy(hf), copy.copy(hf)
    text[keys.MOE_SIZE], own[keys.MOE_SIZE] = sizes[0], sizes[layer >= _num_layers(hf)]
    config = shared_expert.ernie(text, layer)
    return dataclasses.replace(config, intermediate_size=own.integer(keys.MOE_SIZE))


def _check_router_dtype(hf: HFConfig) -> None:
    keys.choose(hf, "router_dtype", "float32", {"float32": None})


def _count(hf: HFConfig, key: str, default: int = 12) -> int:
    if (count := hf.integer(key, default)) > MOST_LAYERS:
        raise hf.error(key, f"is over the limit of {MOST_LAYERS:,} layers")
    return count


def _num_layers(hf: HFConfig) -> int:
    return hf.integer("num_hidden_layers")


def _switch_encoder(hf: HFConfig) -> int:
    return _count(hf, "num_layers", hf.integer("num_hidden_layers", 12))


def _nllb_encoder(hf: HFConfig) -> int:
    return _count(hf, "encoder_layers", hf.integer("num_hidden_layers", 12))


def _switch_layers(hf: HFConfig) -> list[bool]:
    flags, encoder = [], _switch_encoder(hf)
    is_null = hf.get("num_decoder_layers", 12) is None
    decoder = encoder if is_null else _count(hf, "num_decoder_layers")
    for stack, count in {"encoder": encoder, "decoder": decoder}.items():
        step = count // (hf.integer(f"num_sparse_{stack}_layers", 3, minimum=0) or 1)
        step = hf.integer(f"{stack}_sparse_step", step, minimum=0)
        flags += [step == 1 or (step > 1 and i % step == 1) for i in range(count)]
    return flags


def _nllb_layers(hf: HFConfig) -> list[bool]:
    flags = []
    for stack, count in {
        "encoder": _nllb_encoder(hf),
        "decoder": _count(hf, "decoder_layers"),
    }.items():
        step = hf.integer(f"{stack}_sparse_step", 4, minimum=0)
        flags += [step > 0 and (i + 1) % step == 0 for i in range(count)]
    return flags


def _ernie_vl_layers(hf: HFConfig) -> list[bool]:
    return 2 * sparse_layers.by_layer_type(sparse_layers.all_but_first)(hf)


def _classified(block: str, up: str, down: str) -> list[Naming]:
    """Returns the naming of a block whose router is a `classifier`, and whose experts a dict."""
    tensors = {"router.weight": "router.classifier.weight", "router.bias": "router.classifier.bias"}
    for matrix, linear in {"up": up, "down": down}.items():
        tensors[f"experts.{matrix}"] = f"experts.expert_{{expert}}.{linear}.weight"
        tensors[f"experts.{matrix}_bias"] = f"experts.expert_{{expert}}.{linear}.bias"
    return [Naming(block, tensors)]


def _ernie_vl_namings(router: str, module: str) -> list[Naming]:
    bias = f"moe_statics.{CORRECTION}"
    published = namings.router(router, bias) | namings.PROJ_EXPERTS
    own = namings.router("gate.weight", f"gate.{bias}") | namings.FUSED_EXPERTS
    return [
        Naming("mlp", published | SHARED_EXPERTS, transposed=("router.weight",)),
        Naming("mlp", {path: f"{module}.{name}" for path, name in own.items()} | SHARED_EXPERTS),
    ]


_SWITCH, _NLLB = _classified("mlp", "wi", "wo"), _classified("ffn", "fc1", "fc2")

FAMILIES = {
    "ernie4_5_vl_moe": TwoStacks(
        config=ernie_vl,
        sparse_layers=_ernie_vl_layers,
        num_first=_num_layers,
        namings=_ernie_vl_namings("gate.weight", "text_moe"),
        second_prefix="layers.{layer}.",
        second_namings=_ernie_vl_namings("gate.weight_1", "vision_moe"),
    ),
    "nllb_moe": TwoStacks(
        config=nllb,
        sparse_layers=_nllb_layers,
        num_first=_nllb_encoder,
        layer_prefix="encoder.layers.{layer}.",
        namings=_NLLB,
        second_prefix="decoder.layers.{layer}.",
        second_namings=_NLLB,
    ),
    "switch_transformers": TwoStacks(
        config=switch,
        sparse_layers=_switch_layers,
        num_first=_switch_encoder,
        root="",
        layer_prefix="encoder.block.{layer}.layer.1.",
        namings=_SWITCH,
        second_prefix="decoder.block.{layer}.layer.2.",
        second_namings=_SWITCH,
    ),
}
