"""The families whose blocks have more than a router and experts: norms, projections or a bias."""

import dataclasses
from functools import partial
from typing import Any

from jmoe.config import MoEConfig
from jmoe.interop.families import after_deepseek, keys, like_deepseek, namings, sparse_layers
from jmoe.interop.families.functions import SoftCappedSwiGLU, WithSkip
from jmoe.interop.families.namings import CORRECTION, FUSED_EXPERTS, Names
from jmoe.interop.family import Family, Naming
from jmoe.interop.files.hf_config import HFConfig
from jmoe.norms import Norm


def kimi_k3(hf: HFConfig, layer: int) -> MoEConfig:
    hf = after_deepseek.with_kimi_keys(hf)
    keys.choose(hf, "moe_router_activation_func", "sigmoid", {"sigmoid": None})
    fields: dict[str, Any] = {}
    if hf.get("hidden_act") == "situ":
        up_key = "activation_situ_linear_beta"
        up_cap = None if hf.get(up_key) is None else hf.number(up_key, 1.0)
        fields["activation"] = SoftCappedSwiGLU(hf.number("activation_situ_beta", 1.0), up_cap)
    latent_size = hf.integer("routed_expert_hidden_size", 0, minimum=0)
    has_norm = latent_size and hf.flag("latent_moe_use_norm", False)
    return keys.moe_config(
        hf,
        like_deepseek.deepseek_v3_routing(hf),
        selection_bias=True,
        shared_intermediate_size=keys.shared_size(hf, "n_shared_experts", 0),
        latent_size=latent_size,
        norms=[Norm("routed_output", epsilon=_epsilon(hf, 1e-6))] if has_norm else [],
        **fields,
    )


def muse_spark(hf: HFConfig, layer: int) -> MoEConfig:
    after = hf.number("post_norm_eps", 1e-8)
    return keys.moe_config(
        hf,
        keys.top_k(hf, score="sigmoid", scale=hf.number("routed_scaling_factor", 1.0)),
        selection_bias=True,
        logit_scale=hf.number("output_multiplier", 0.1767766952966369),
        latent_size=hf.integer("moe_hidden_size", 4096),
        norms=[
            Norm("routed_input", epsilon=_epsilon(hf, 1e-5), offset=1.0),
            Norm("expert_output", epsilon=after, offset=1.0, weigh_first=True),
        ],
    )


def ergo(hf: HFConfig, layer: int) -> MoEConfig:
    norm = partial(Norm, epsilon=_epsilon(hf, 1e-12))
    return keys.moe_config(
        hf,
        keys.top_k(hf, score="sigmoid", scale=hf.number("moe_routed_scaling_factor", 8**0.5)),
        activation="relu2",
        selection_bias=True,
        shared_intermediate_size=hf.integer("shared_intermediate_size"),
        norms=[norm("expert_output", per_expert=True), norm("shared_output")],
    )


def gemma4(hf: HFConfig, layer: int) -> MoEConfig:
    """The layer is the whole branch beside the dense MLP, so it reads the residual stream."""
    hf = hf.with_aliases(("num_experts_per_tok", "top_k_experts"))
    norm = partial(Norm, epsilon=_epsilon(hf, 1e-6))
    activation = keys.choose(hf, "hidden_activation", "gelu_pytorch_tanh", keys.GATED_ACTIVATIONS)
    return keys.moe_config(
        hf,
        keys.top_k(hf),
        activation=activation,
        logit_scale=hf.integer("hidden_size") ** -0.5,
        routing_scale="per_expert",
        norms=[norm("router_input"), norm("routed_input"), norm("routed_output")],
    )


def axk1(hf: HFConfig, layer: int) -> MoEConfig:
    config = like_deepseek.deepseek_v3(hf, layer, scale=2.5, groups=(8, 4), normalize=True)
    return dataclasses.replace(config, norms=(Norm("output", epsilon=_epsilon(hf, 1e-6)),))


def jetmoe(hf: HFConfig, layer: int) -> MoEConfig:
    activation = keys.choose(hf, "activation_function", "silu", keys.GATED_ACTIVATIONS)
    return keys.moe_config(
        hf, keys.top_k(hf), "intermediate_size", activation=activation, output_bias=True
    )


def zaya(hf: HFConfig, layer: int) -> MoEConfig:
    return keys.moe_config(
        hf,
        WithSkip(keys.top_k(hf, normalize=False)),
        num_zero_experts=1,
        selection_bias=True,
        router_mlp_size=hf.integer("router_hidden_size", 256),
        carries_router_state=layer > 0,
        norms=[Norm("router_input", epsilon=_epsilon(hf, 1e-5))],
    )


def _epsilon(hf: HFConfig, default: float) -> float:
    return hf.number("rms_norm_eps", default)


def _gemma4_layers(hf: HFConfig) -> list[bool]:
    return [hf.flag("enable_moe_block", False) for _ in sparse_layers.all_layers(hf)]


def _weights(**modules: str) -> Names:
    """Names the `weight` of each module. A keyword is a path, or the place of a norm."""
    return {
        path if path.startswith("latent") else f"norms.{path}": f"{module}.weight"
        for path, module in modules.items()
    }


_BIASED_GATE = namings.router("gate.weight", f"gate.{CORRECTION}")

_KIMI_LATENT = _weights(
    latent_in="routed_expert_down_proj",
    routed_output="routed_expert_norm",
    latent_out="routed_expert_up_proj",
)
_KIMI_K3 = [Naming(n.block, {**n.tensors, **_KIMI_LATENT}) for n in namings.KIMI_LINEAR]

_MUSE = _BIASED_GATE | _weights(
    latent_in="pre_expert_proj",
    routed_input="pre_expert_norm",
    expert_output="experts.post_expert_norm",
    latent_out="post_expert_proj",
)

_UP_AND_DOWN = ("experts.up", "experts.down")
_ERGO_PUBLISHED = {
    **namings.router("gate_kernel", "router_bias"),
    **{f"experts.{matrix}": f"{matrix}_proj" for matrix in ("up", "down")},
    **{f"shared.{matrix}": f"shared_{matrix}_proj" for matrix in ("up", "down")},
    "norms.expert_output": "expert_output_norm.scale",
    "norms.shared_output": "shared_expert_output_norm.scale",
}
_ERGO_IN_MEMORY = {
    **namings.router("gate.linear.weight", f"gate.{CORRECTION}"),
    **{f"experts.{matrix}": f"experts.{matrix}_proj" for matrix in ("up", "down")},
    **{f"shared.{matrix}": f"shared_experts.{matrix}_proj.weight" for matrix in ("up", "down")},
    **_weights(expert_output="experts.post_expert_norm", shared_output="shared_experts.norm"),
}
_ERGO = [
    Naming(
        "feed_forward",
        _ERGO_PUBLISHED,
        transposed=("router.weight", *_UP_AND_DOWN, "shared.up", "shared.down"),
    ),
    Naming("mlp", _ERGO_IN_MEMORY, transposed=_UP_AND_DOWN),
]

_GEMMA4 = {
    "router.weight": "router.proj.weight",
    "router.scale": "router.per_expert_scale",
    "norms.router_input": "router.scale",
    **_weights(
        routed_input="pre_feedforward_layernorm_2", routed_output="post_feedforward_layernorm_2"
    ),
}
# Quantizers give each expert tensors of its own.
_GEMMA4_NAMINGS = namings.per_expert_or_fused(_GEMMA4, "")[::-1]

_AXK1_NORM = _weights(output="post_mlp_layernorm")
_AXK1 = [
    Naming(
        "", {path: f"mlp.{name}" for path, name in namings.DEEPSEEK[0].tensors.items()} | _AXK1_NORM
    ),
    Naming("mlp", {**namings.DEEPSEEK[1].tensors, **_AXK1_NORM}),
]

_ZAYA_LINEARS = {"state": "down_proj", "mlp_1": "router_mlp.fc1", "mlp_2": "router_mlp.fc2"}
_ZAYA = {
    **namings.router("gate.router_mlp.out_proj.weight", "gate.balancing_biases"),
    **{
        f"router.{name}_{kind}": f"gate.{module}.{kind}"
        for name, module in _ZAYA_LINEARS.items()
        for kind in ("weight", "bias")
    },
    "router.state_scale": "gate.router_states_scale",
    **_weights(router_input="gate.router_mlp.norm"),
}

_FIRST_K = sparse_layers.after_dense("first_k_dense_replace", 1)
_BY_FREQUENCY = partial(sparse_layers.by_frequency, among=_FIRST_K)

FAMILIES = {
    "axk1": Family(
        config=axk1, namings=_AXK1, sparse_layers=sparse_layers.by_layer_type(_BY_FREQUENCY)
    ),
    "diffusion_gemma": Family(config=gemma4, namings=_GEMMA4_NAMINGS, root="model.decoder."),
    "ergo": Family(
        config=ergo,
        namings=_ERGO,
        root="",
        sparse_layers=sparse_layers.by_layer_type(sparse_layers.after_dense("num_dense_blocks", 1)),
    ),
    "gemma4": Family(config=gemma4, namings=_GEMMA4_NAMINGS, sparse_layers=_gemma4_layers),
    "jetmoe": Family(
        config=jetmoe,
        namings=[Naming("mlp", {**namings.GRANITE[0].tensors, "output_bias": "bias"})],
    ),
    "kimi_k3": Family(config=kimi_k3, namings=_KIMI_K3, sparse_layers=_BY_FREQUENCY),
    "muse_spark": Family(
        config=muse_spark,
        namings=namings.per_expert_or_fused(_MUSE)[::-1],
        sparse_layers=sparse_layers.by_layer_type(sparse_layers.all_layers),
    ),
    "zaya": Family(config=zaya, namings=[Naming("mlp", _ZAYA | FUSED_EXPERTS)]),
}
