"""The configs in the table of docs/routing.md describe the transformers models that they name.

`test_families.py` shows that the config that jmoe reads from each tiny model gives the same output
and gradients as transformers. So a row need only equal that config.
"""

import dataclasses
import re

import numpy as np
import pytest
from flax import nnx
from helpers import ROOT, assert_close, normal
from tiny_models import make_model
from tiny_settings import WIDTH, E, H
from torch_helpers import to_torch, torch

import jmoe
from jmoe.activations import as_function

# The values of the table's symbols in the tiny models, unless a model below says otherwise.
SYMBOLS = {"k": 2, "G": 4, "g": 2, "c": 2.5, "S": 2 * WIDTH, "I": WIDTH, "L": 1.5, "eps": 0.3}
# From a name in the table's first column to a family, a layer, and its own values for symbols.
MODELS = {
    "Mixtral": ("mixtral", 1, {}),
    "Qwen3-MoE": ("qwen3_moe", 1, {}),
    "Granite": ("granitemoe", 1, {}),
    "OLMoE": ("olmoe", 1, {}),
    "Jamba": ("jamba", 1, {}),
    "Qwen2-MoE": ("qwen2_moe", 1, {}),
    "Qwen3-Next": ("qwen3_next", 1, {}),
    "Qwen3.5": ("qwen3_5_moe_text", 1, {}),
    "DeepSeek-V2": ("deepseek_v2", 1, {}),
    "DeepSeek-V3": ("deepseek_v3", 1, {}),
    "GLM-4 MoE": ("glm4_moe", 1, {}),
    "DeepSeek-V4": ("deepseek_v4", 1, {"c": 1.5}),
    "DeepSeek-V4's hash layers": ("deepseek_v4", 0, {"c": 1.5}),
    "MiniMax-M2": ("minimax_m2", 1, {}),
    "Llama 4": ("llama4_text", 1, {}),
    "gpt-oss": ("gpt_oss", 1, {}),
    "Phi-3.5-MoE": ("phimoe", 1, {}),
    "LongCat-Flash": ("longcat_flash", 1, {"c": 6.0, "Z": 4}),
    "Nemotron-H": ("nemotron_h", 1, {"S": 40}),
}
# The table describes the published models, from which two tiny ones differ.
PUBLISHED = {"gpt_oss": {"swiglu_limit": 7.0}, "qwen3_moe": {"norm_topk_prob": True}}


def documented_config(name, **symbols):
    """Evaluates the row of the table whose first cell lists `name`."""
    text = (ROOT / "docs/routing.md").read_text()
    row = rf"^\| (?:[^|]*, )?{re.escape(name)}(?:, [^|]*)? \| `(.*)` \|$"
    names = SYMBOLS | symbols | {"GLU": jmoe.GLU} | vars(jmoe.routing)
    keywords = eval(f"dict({re.search(row, text, re.M)[1]})", names)
    return jmoe.MoEConfig(hidden_size=H, intermediate_size=WIDTH, num_experts=E, **keywords)


def comparable(config):
    """Resolves a named activation, and drops the jitter, which only training uses."""
    return dataclasses.replace(config, activation=as_function(config.activation), input_jitter=0.0)


@pytest.mark.parametrize("name", MODELS)
def test_a_documented_config_is_that_of_its_family(name):
    family, index, symbols = MODELS[name]
    model = make_model(family, **PUBLISHED.get(family, {}))
    config = jmoe.interop.from_torch(model, index).config
    documented = documented_config(name, table=getattr(config.routing, "table", None), **symbols)
    assert comparable(documented) == comparable(config)


def test_balance_loss_is_transformers_divided_by_k():
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    layer = jmoe.MoE(documented_config("Mixtral"), rngs=nnx.Rngs(0))
    x, mask = normal(2, 15, H), np.arange(15) < np.array([[15], [6]])
    router = to_torch(layer.router.weight[...]).requires_grad_()
    loss = (
        load_balancing_loss_func((to_torch(x).reshape(-1, H) @ router.T,), E, 2, to_torch(mask)) / 2
    )
    step = nnx.jit(nnx.value_and_grad(lambda layer: layer(x, mask=mask)[1].balance_loss))
    value, gradients = step(layer)
    expected = loss.item(), torch.autograd.grad(loss, router)[0].numpy()
    assert_close((value, gradients.router.weight[...]), expected)
