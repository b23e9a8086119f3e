"""A tiny random model of every family: saved by transformers, loaded, trained and saved again."""

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, normal, rare
from tiny_models import QUICK, SETTINGS, make_model, moe_modules, reload, state_of
from tiny_settings import H
from torch_helpers import to_torch, torch, transformers

from jmoe import interop
from jmoe.interop.families.builtin import BUILTIN_FAMILIES
from jmoe.interop.family import family_of
from jmoe.interop.files.hf_config import HFConfig
from jmoe.testing import relative_error

X, COTANGENT, TOKEN_IDS = normal(2, 9, H), normal(2, 9, H, seed=7), np.arange(18).reshape(2, 9)
LAYERS = [rare(family, 1, unless=family in QUICK) for family in SETTINGS] + [("deepseek_v4", 0)]


@nnx.jit
def run_jmoe(layer):
    """Returns the output, the gradients of the parameters, and the gradient of the input."""

    def loss(layer, x):
        y, _ = layer(x, token_ids=TOKEN_IDS)
        return jnp.sum(y * COTANGENT), y

    gradients, y = nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, X)
    return y, *gradients


def run_torch(module):
    """Returns the output and the input's gradient. The module keeps its parameters' gradients."""
    x = to_torch(X).requires_grad_()
    y = module(x, to_torch(TOKEN_IDS)) if hasattr(module, "is_hash") else module(x)
    y = (y[0] if isinstance(y, tuple) else y).reshape(X.shape)
    y.backward(to_torch(COTANGENT))
    return y.detach().numpy(), x.grad.numpy()


def with_parameters(layer, parameters):
    changed = nnx.clone(layer)
    nnx.update(changed, parameters)
    return changed


def weights_of(folder):
    return (folder / "model.safetensors").read_bytes()


def test_every_family_is_tested():
    assert {family.removesuffix("_text") for family in SETTINGS} == set(BUILTIN_FAMILIES)


@pytest.mark.parametrize(("family", "index"), LAYERS)
def test_load_train_and_save(family, index, tmp_path):
    model, source = make_model(family), tmp_path / "source"
    model.save_pretrained(source)
    assert interop.moe_layers(source) == list(moe_modules(model))
    layer, module = interop.load_moe(source, index), moe_modules(model)[index]

    y, gradients, dx = jax.device_get(run_jmoe(layer))
    # Writing the gradients into a copy of the model gives them the layout of transformers.
    holder = copy.deepcopy(model)
    interop.to_torch(with_parameters(layer, gradients), holder, index)
    expected = dict(zip(("output", "x"), run_torch(module), strict=True))
    expected |= {name: p.grad.numpy() for name, p in module.named_parameters() if p.requires_grad}
    actual = {"output": y, "x": dx} | moe_modules(holder)[index].state_dict()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    print(f"{family}: output {errors['output']:.1e}, worst {max(errors.values()):.1e}")
    assert all(error <= 1e-5 for error in errors.values()), errors

    interop.save_checkpoint(source, tmp_path / "same", {index: layer})
    assert weights_of(tmp_path / "same") == weights_of(source)

    parameters = jax.device_get(nnx.state(layer, nnx.Param))
    trained = with_parameters(layer, jax.tree.map(lambda w, g: w - 0.01 * g, parameters, gradients))
    if layer.config.selection_bias:
        trained.update_selection_bias(np.arange(8), rate=0.1)
    interop.save_checkpoint(source, tmp_path / "trained", {index: trained})
    after = run_jmoe(trained)[0]
    assert_close(after, run_torch(moe_modules(reload(tmp_path / "trained"))[index])[0])
    assert relative_error(after, y) > 0.01

    interop.save_checkpoint(tmp_path / "trained", tmp_path / "undone", {index: layer})
    assert weights_of(tmp_path / "undone") == weights_of(source)

    model.save_pretrained(tmp_path / "fused", save_original_format=False, max_shard_size="20KB")
    for other in (interop.load_moe(tmp_path / "fused", index), interop.from_torch(model, index)):
        assert (other.config, state_of(other)) == (layer.config, state_of(layer))


@pytest.mark.parametrize("family", SETTINGS)
def test_absent_keys_have_the_defaults_of_transformers(family):
    sizes = {"hidden_size": 64, "num_hidden_layers": 6, "vocab_size": 50}
    for key, value in SETTINGS[family].items():
        if "intermediate_size" in key or key in ("ffn_config", "layers_block_type", "moe_k"):
            sizes[key] = value
        elif key.endswith("_experts") and "shared" not in key:
            sizes[key] = 64
        elif key in ("num_experts_per_tok", "moe_topk"):
            sizes[key] = 2
    sizes |= {"dots1": {"n_shared_experts": 1}, "dbrx": {"d_model": 64}}.get(family, {})
    full = json.loads(transformers.AutoConfig.for_model(family, **sizes).to_json_string(False))

    def read(content):
        hf_config = HFConfig(content | {"model_type": family})
        flags = family_of(hf_config).sparse_layers(hf_config)
        return [flag and family_of(hf_config).config(hf_config, i) for i, flag in enumerate(flags)]

    assert any(read(full))
    assert read(sizes) == read(full)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "dbrx",
            {"ffn_config": SETTINGS["dbrx"]["ffn_config"] | {"moe_normalize_expert_weights": p}},
        )
        for p in (None, 1.0)
    ]
    + [
        ("lfm2_moe", {"norm_topk_prob": False, "use_expert_bias": False}),
        ("deepseek_v2", {"topk_method": "greedy", "norm_topk_prob": True}),
        ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}),
        ("ernie4_5_moe", {"moe_num_shared_experts": 0}),
    ],
)
def test_other_settings(family, settings):
    model = make_model(family, **settings)
    y, _ = interop.from_torch(model, 1)(X)
    assert_close(y, run_torch(moe_modules(model)[1])[0])


@pytest.mark.parametrize("family", ["qwen3_5_moe", "llama4"])
def test_the_text_model_within_a_multimodal_one(family, tmp_path):
    text = make_model(f"{family}_text").config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_hidden_layers": 1}
    vision |= {"num_heads": 1, "num_attention_heads": 1, "out_hidden_size": 8}
    vision |= dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 8)
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    y = run_jmoe(interop.load_moe(tmp_path, 1))[0]
    assert_close(y, run_torch(moe_modules(model)[1])[0])


def test_stored_dtypes_are_kept_but_for_the_selection_bias(tmp_path):
    make_model("minimax_m2").to(torch.bfloat16).save_pretrained(tmp_path)
    for param_dtype, expected in ((None, jnp.bfloat16), (jnp.float16, jnp.float16)):
        layer = interop.load_moe(tmp_path, 0, param_dtype=param_dtype)
        assert (layer.experts.up.dtype, layer.router.weight.dtype) == (expected, expected)
        assert layer.router.selection_bias.dtype == jnp.float32
