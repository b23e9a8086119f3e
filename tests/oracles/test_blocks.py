"""The configs in docs/routing.md against the transformers blocks that they claim to state."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, normal
from torch_helpers import jax_results, to_torch, torch, torch_results, transformers

import jmoe

H, WIDTH, E = 24, 20, 8
TABLE = np.argsort(normal(50, E))[:, :2]
TOKEN_IDS = np.arange(30).reshape(2, 15)
GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2}
V4 = {"routed_scaling_factor": 2.5, "swiglu_limit": 1.5, "num_hidden_layers": 2}
V4 |= {"mlp_layer_types": ["hash_moe", "moe"], "vocab_size": 50}

# The row in the docs: (model_type, class, its arguments, settings).
BLOCKS = {
    "Mixtral": ("mixtral", "MixtralSparseMoeBlock", (), {"intermediate_size": WIDTH}),
    "OLMoE": ("olmoe", "OlmoeSparseMoeBlock", (), {"intermediate_size": WIDTH}),
    "Qwen2-MoE": (
        "qwen2_moe",
        "Qwen2MoeSparseMoeBlock",
        (),
        {"shared_expert_intermediate_size": 40},
    ),
    "DeepSeek-V2": (
        "deepseek_v2",
        "DeepseekV2Moe",
        (),
        GROUPS | {"topk_method": "group_limited_greedy"},
    ),
    "DeepSeek-V3": ("deepseek_v3", "DeepseekV3MoE", (), GROUPS),
    "DeepSeek-V4": ("deepseek_v4", "DeepseekV4SparseMoeBlock", (1,), V4),
    "DeepSeek-V4's hash layers": ("deepseek_v4", "DeepseekV4SparseMoeBlock", (0,), V4),
    "MiniMax-M2": ("minimax_m2", "MiniMaxM2SparseMoeBlock", (), {"intermediate_size": WIDTH}),
    "Llama 4": ("llama4_text", "Llama4TextMoe", (), {"intermediate_size": WIDTH}),
    "gpt-oss": ("gpt_oss", "GptOssMLP", (), {"intermediate_size": WIDTH}),
    "Phi-3.5-MoE": (
        "phimoe",
        "PhimoeSparseMoeBlock",
        (),
        {"intermediate_size": WIDTH, "router_jitter_noise": 0.3},
    ),
    "Nemotron-H": (
        "nemotron_h",
        "NemotronHMoE",
        (),
        GROUPS | {"moe_shared_expert_intermediate_size": 40},
    ),
    "LongCat-Flash": (
        "longcat_flash",
        "LongcatFlashMoE",
        (),
        {
            "zero_expert_num": 4,
            "moe_topk": 2,
            "expert_ffn_hidden_size": WIDTH,
            "routed_scaling_factor": 2.5,
        },
    ),
}


def documented_config(row):
    text = (Path(__file__).parents[2] / "docs/routing.md").read_text()
    arguments = re.search(rf"^\| {re.escape(row)}(?:, [^|]*)? \| `(.*)` \|$", text, re.M)[1]
    names = {"k": 2, "G": 4, "g": 2, "c": 2.5, "S": 40, "I": WIDTH, "L": 1.5, "Z": 4, "eps": 0.3}
    names |= {"table": TABLE, "GLU": jmoe.GLU} | vars(jmoe.routing)
    keywords = eval(f"dict({arguments})", names)
    return jmoe.MoEConfig(hidden_size=H, intermediate_size=WIDTH, num_experts=E, **keywords)


def make_block(model_type, name, arguments, settings):
    config = transformers.AutoConfig.for_model(model_type)
    sizes = {"hidden_size": H, "moe_intermediate_size": WIDTH, "num_experts_per_tok": 2}
    sizes |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), E)
    for key, value in (sizes | settings).items():
        setattr(config, key, value)
    config._experts_implementation = "eager"
    family = model_type.removesuffix("_text")
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    block = getattr(module, name)(config, *arguments).eval()
    for seed, (key, tensor) in enumerate(block.state_dict().items()):
        drawn = TABLE if key.endswith("tid2eid") else normal(*tensor.shape, seed=seed, scale=0.3)
        tensor.copy_(to_torch(drawn))
    return block


def renamed(block, read):
    """A block's parameters or gradients under jmoe's paths."""
    arrays = {}
    for name, parameter in block.named_parameters():
        value = read(parameter).detach().numpy()
        part, *rest = name.split(".")
        if part in ("gate", "router"):
            arrays[f"router.{rest[-1]}"] = value
        elif part == "shared_expert_gate":
            arrays["shared_gate"] = value
        elif part.startswith("shared"):
            arrays[f"shared.{rest[0].removesuffix('_proj')}"] = value[None]
        else:
            kind = type(block).__name__
            if value.ndim == 3 and kind in ("GptOssMLP", "Llama4TextMoe"):
                value = value.swapaxes(1, 2)
            matrix, suffix = rest[0].split("_proj")
            if matrix != "gate_up":
                arrays[f"experts.{matrix}{suffix}"] = value
                continue
            halves = (
                (value[:, ::2], value[:, 1::2]) if kind == "GptOssMLP" else np.split(value, 2, 1)
            )
            arrays[f"experts.gate{suffix}"], arrays[f"experts.up{suffix}"] = halves
    return arrays


@pytest.mark.parametrize("row", BLOCKS)
def test_documented_config_matches_in_output_and_gradients(row):
    block = make_block(*BLOCKS[row])
    layer = nnx.eval_shape(lambda: jmoe.MoE(documented_config(row), rngs=nnx.Rngs(0)))
    layer.eval()
    layer.rngs = None
    arrays = renamed(block, lambda parameter: parameter)
    for name, buffer in block.named_buffers():
        if name.endswith("e_score_correction_bias"):
            arrays["router.selection_bias"] = buffer.numpy()
    for path, variable in nnx.to_flat_state(nnx.state(layer)):
        variable.set_value(arrays.pop(".".join(path)))
    assert not arrays

    # Large enough for gpt-oss's clamps to bite.
    x = normal(2, 15, H, scale=3 if row == "gpt-oss" else 1)
    arguments = (to_torch(TOKEN_IDS),) if "V4" in row else ()
    expected = torch_results(block, x, *arguments, arrays=renamed)
    assert_close(jax_results(layer, x, token_ids=TOKEN_IDS), expected)


def test_balance_loss_is_transformers_divided_by_k():
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    layer = jmoe.MoE(documented_config("Mixtral"), rngs=nnx.Rngs(0))
    x, mask = normal(2, 15, H), np.arange(15) < np.array([[15], [6]])
    router = to_torch(layer.router.weight[...]).requires_grad_()
    loss = (
        load_balancing_loss_func((to_torch(x).reshape(-1, H) @ router.T,), E, 2, to_torch(mask)) / 2
    )
    value, gradients = nnx.value_and_grad(lambda m: m(x, mask=mask)[1].balance_loss)(layer)
    expected = loss.item(), torch.autograd.grad(loss, router)[0].numpy()
    assert_close((value, gradients.router.weight[...]), expected)
