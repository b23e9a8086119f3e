"""A tiny random model of every family: saved by transformers, loaded, trained and saved again."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, normal, rare
from tiny_models import QUICK, SETTINGS, make_model, moe_modules, reload, state_of
from tiny_settings import H
from tiny_settings_features import VARIANTS
from torch_helpers import to_torch, torch

from jmoe import interop
from jmoe.testing import relative_error

X, COTANGENT, TOKEN_IDS = normal(2, 9, H), normal(2, 9, H, seed=7), np.arange(18).reshape(2, 9)
LAYERS = [rare(family, 1, {}, unless=family in QUICK) for family in SETTINGS]
LAYERS += [("deepseek_v4", 0, {})] + [rare(*variant) for variant in VARIANTS]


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


@pytest.mark.parametrize(("family", "index", "settings"), LAYERS)
@pytest.mark.filterwarnings("error:.*passes over")
def test_load_train_and_save(family, index, settings, tmp_path):
    model, source = make_model(family, **settings), tmp_path / "source"
    model.save_pretrained(source)
    talker = [2, 3] if hasattr(model, "talker") else []
    assert interop.moe_layers(source) == [*moe_modules(model), *talker]
    layer, module = interop.load_moe(source, index), moe_modules(model)[index]

    y, gradients, dx = jax.device_get(run_jmoe(layer))
    # Writing the gradients into a copy of the model gives them the layout of transformers.
    holder = copy.deepcopy(model)
    interop.to_torch(with_parameters(layer, gradients), holder, index)
    expected = dict(zip(("output", "x"), run_torch(module), strict=True))
    for name, p in module.named_parameters():
        if p.requires_grad:  # An expert that is a module of its own has no gradient if it is idle.
            expected[name] = np.zeros(p.shape) if p.grad is None else p.grad.numpy()
    actual = {"output": y, "x": dx} | moe_modules(holder)[index].state_dict()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    print(f"{family}: output {errors['output']:.1e}, worst {max(errors.values()):.1e}")
    assert all(error <= 1e-5 for error in errors.values()), errors

    interop.save_checkpoint(source, tmp_path / "same", {index: layer})
    assert weights_of(tmp_path / "same") == weights_of(source)

    parameters = jax.device_get(nnx.state(layer, nnx.Param))
    trained = with_parameters(layer, jax.tree.map(lambda w, g: w - 0.01 * g, parameters, gradients))
    if layer.config.selection_bias:
        trained.update_selection_bias(np.arange(layer.router.selection_bias.size), rate=0.1)
    interop.save_checkpoint(source, tmp_path / "trained", {index: trained})
    after = run_jmoe(trained)[0]
    assert_close(after, run_torch(moe_modules(reload(tmp_path / "trained"))[index])[0])
    assert relative_error(after, y) > 0.01

    interop.save_checkpoint(tmp_path / "trained", tmp_path / "undone", {index: layer})
    assert weights_of(tmp_path / "undone") == weights_of(source)

    model.save_pretrained(tmp_path / "fused", save_original_format=False, max_shard_size="20KB")
    for other in (interop.load_moe(tmp_path / "fused", index), interop.from_torch(model, index)):
        assert (other.config, state_of(other)) == (layer.config, state_of(layer))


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
        rare("longcat_flash", {"zero_expert_num": 0}),
        rare("laguna", {"moe_router_logit_softcapping": 0.0}),
        rare("mistral4", {"norm_topk_prob": False}),
        rare("mistral_large4", {"norm_topk_prob": False}),
        rare("qwen3_vl_moe", {"norm_topk_prob": False}),
        rare("dots3_note_text", {"moe_shared_expert_intermediate_size": 12}),
    ],
)
def test_other_settings(family, settings):
    model = make_model(family, **settings)
    y, _ = interop.from_torch(model, 1)(X)
    assert_close(y, run_torch(moe_modules(model)[1])[0])


@pytest.mark.parametrize(
    ("outer", "text"),
    [("qwen3_5_moe", "qwen3_5_moe_text"), ("llama4", "llama4_text")]
    + [rare(f, f"{f}_text") for f in ("aria", "dots3_note", "inkling2", "qwen4_exp", "qwen4_moe")]
    + [rare("inkling2_loop", "inkling2_loop_text")]
    + [rare("kimi_k25", "deepseek_v3"), rare("mistral3", "mistral4")],
)
def test_the_text_model_within_a_multimodal_one(outer, text, tmp_path):
    model = make_model(text, within=outer)
    model.save_pretrained(tmp_path)
    for layer in (interop.load_moe(tmp_path, 1), interop.from_torch(model, 1)):
        assert_close(run_jmoe(layer)[0], run_torch(moe_modules(model)[1])[0])


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error:.*passes over")
def test_the_talker_of_qwen3_omni_follows_the_thinker(tmp_path):
    model = make_model("qwen3_omni_moe")
    model.save_pretrained(tmp_path)
    assert interop.moe_layers(tmp_path) == [0, 1, 2, 3]
    for layer in (interop.load_moe(tmp_path, 3), interop.from_torch(model, 3)):
        assert_close(run_jmoe(layer)[0], run_torch(model.talker.model.layers[1].mlp)[0])


def test_stored_dtypes_are_kept_but_for_the_selection_bias(tmp_path):
    make_model("minimax_m2").to(torch.bfloat16).save_pretrained(tmp_path)
    for param_dtype, expected in ((None, jnp.bfloat16), (jnp.float16, jnp.float16)):
        layer = interop.load_moe(tmp_path, 0, param_dtype=param_dtype)
        assert (layer.experts.up.dtype, layer.router.weight.dtype) == (expected, expected)
        assert layer.router.selection_bias.dtype == jnp.float32
