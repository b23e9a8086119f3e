"""A tiny random model of every family: saved by transformers, loaded, trained and saved again."""

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, normal
from tiny_models import SETTINGS, H, blocks_of, make_model, reload, state_of
from torch_helpers import to_torch, torch, transformers

from jmoe import interop
from jmoe.interop.family import FAMILIES, family_of
from jmoe.interop.files.hf_config import HFConfig
from jmoe.testing import relative_error

X, COTANGENT, TOKEN_IDS = normal(2, 9, H), normal(2, 9, H, seed=7), np.arange(18).reshape(2, 9)
LAYERS = [(family, 1) for family in SETTINGS] + [("deepseek_v4", 0)]


@nnx.jit
def run_jmoe(layer):
    """The output, and the gradients of the parameters and the input."""

    def loss(layer, x):
        y, _ = layer(x, token_ids=TOKEN_IDS)
        return jnp.sum(y * COTANGENT), y

    gradients, y = nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, X)
    return y, *gradients


def run_torch(block):
    x = to_torch(X).requires_grad_()
    y = block(x, to_torch(TOKEN_IDS)) if hasattr(block, "is_hash") else block(x)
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
    assert {family.removesuffix("_text") for family in SETTINGS} == set(FAMILIES)


@pytest.mark.parametrize(("family", "index"), LAYERS)
def test_load_train_and_save(family, index, tmp_path):
    model, source = make_model(family), tmp_path / "source"
    model.save_pretrained(source)
    assert interop.moe_layers(source) == list(blocks_of(model))
    layer, block = interop.load_moe(source, index), blocks_of(model)[index]

    y, gradients, dx = jax.device_get(run_jmoe(layer))
    holder = copy.deepcopy(model)  # Takes the gradients, to give them transformers' names.
    interop.to_torch(with_parameters(layer, gradients), holder, index)
    expected = dict(zip(("output", "x"), run_torch(block), strict=True))
    expected |= {name: p.grad.numpy() for name, p in block.named_parameters() if p.requires_grad}
    actual = {"output": y, "x": dx} | blocks_of(holder)[index].state_dict()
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
    assert_close(after, run_torch(blocks_of(reload(tmp_path / "trained"))[index])[0])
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
        settings = HFConfig(content | {"model_type": family})
        flags = family_of(settings).sparse_layers(settings)
        return [flag and family_of(settings).config(settings, i) for i, flag in enumerate(flags)]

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
    assert_close(y, run_torch(blocks_of(model)[1])[0])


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
    assert_close(y, run_torch(blocks_of(model)[1])[0])


def test_stored_dtypes_are_kept_but_for_the_selection_bias(tmp_path):
    make_model("minimax_m2").to(torch.bfloat16).save_pretrained(tmp_path)
    for param_dtype, expected in ((None, jnp.bfloat16), (jnp.float16, jnp.float16)):
        layer = interop.load_moe(tmp_path, 0, param_dtype=param_dtype)
        assert (layer.experts.up.dtype, layer.router.weight.dtype) == (expected, expected)
        assert layer.router.selection_bias.dtype == jnp.float32
