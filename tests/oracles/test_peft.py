"""LoRA adapters against PEFT: its files in both directions, and its models in memory."""

import copy

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, normal, on_mesh, rare
from lora_layers import with_adapter
from tiny_models import SETTINGS, make_model, moe_modules, reload, state_of
from tiny_settings import VOCABULARY, H
from torch_helpers import torch

from jmoe import interop
from jmoe.testing import relative_error

peft = pytest.importorskip("peft")

X = normal(1, 9, H)
TOKENS = torch.tensor(np.random.default_rng(0).integers(3, VOCABULARY, (2, 4)))
GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"
LINEARS = [f"shared_expert.{name}_proj" for name in ("gate", "up", "down")]
output = jax.jit(lambda layer: layer(X)[0])


def adapted(model, name="default", **settings):
    """Returns a PEFT model whose adapter is not zero."""
    torch.manual_seed(1)
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": [], "init_lora_weights": False}
    config = peft.LoraConfig(**defaults | settings)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
        return model.eval()
    return peft.get_peft_model(model, config).eval()


@torch.no_grad()
def module_output(model, index=1):
    module = moe_modules(model)[index]
    y = module(torch.tensor(X))
    return (y[0] if isinstance(y, tuple) else y).reshape(X.shape).numpy()


QUICK = ("qwen2_moe", "gpt_oss", "llama4_text")
# PEFT takes DBRX's experts for one matrix, and cannot load its own adapters for the others.
BEYOND_PEFT = ("dbrx", "deepseek_ocr2", "unlimited_ocr", "laguna", "mistral_large4")
# It cannot adapt JetMoE's experts, nor wrap DiffusionGemma. ERNIE-VL's module holds two layers.
BEYOND_PEFT += ("jetmoe", "diffusion_gemma", "ernie4_5_vl_moe")


@pytest.mark.parametrize(
    "family", [rare(f, unless=f in QUICK) for f in SETTINGS if f not in BEYOND_PEFT]
)
@pytest.mark.filterwarnings("error:.*(missing adapter keys|did not match|were not matched)")
def test_peft_loads_a_saved_adapter_and_jmoe_loads_pefts(family, tmp_path):
    base, ours, theirs = (tmp_path / name for name in ("base", "ours", "theirs"))
    make_model(family).save_pretrained(base)
    layer = with_adapter(interop.load_moe(base, 1))
    interop.save_adapter(base, ours, {1: layer})
    model = reload(base)
    assert relative_error(output(layer), module_output(model)) > 0.05
    model = peft.PeftModel.from_pretrained(model, ours)
    assert_close(output(layer), module_output(model))

    model.save_pretrained(theirs)
    for again in (interop.load_moe(base, 1, adapter=theirs), interop.from_torch(model, 1)):
        assert nnx.graphdef(again) == nnx.graphdef(layer)
        assert state_of(again) == state_of(layer)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_parameters": [GATE_UP], "use_rslora": True},
        {"target_parameters": [DOWN], "target_modules": ["shared_expert.up_proj", "q_proj"]},
        {
            "target_modules": ["gate_proj", "up_proj", "down_proj"],
            "rank_pattern": {"shared_expert.gate_proj": 2},
            "alpha_pattern": {"shared_expert.up_proj": 11},
        },
    ],
    ids=["gate and up", "down and one linear", "patterns"],
)
def test_any_targets_load_and_save_again(settings, tmp_path):
    base, theirs, ours = (tmp_path / name for name in ("base", "theirs", "ours"))
    (model := make_model("qwen2_moe")).save_pretrained(base)
    (model := adapted(model, **settings)).save_pretrained(theirs)
    expected, layer = module_output(model), interop.load_moe(base, 1, adapter=theirs)
    assert_close(output(layer), expected)
    interop.save_adapter(base, ours, {1: layer})
    assert_close(module_output(peft.PeftModel.from_pretrained(reload(base), ours)), expected)


def test_an_adapter_of_the_router_is_added_to_it_with_a_warning(tmp_path):
    (model := make_model("qwen2_moe")).save_pretrained(tmp_path / "base")
    (model := adapted(model, target_modules="all-linear")).save_pretrained(tmp_path / "theirs")
    with pytest.warns(UserWarning, match="also changes router.weight and shared_gate"):
        layer = interop.load_moe(tmp_path / "base", 1, adapter=tmp_path / "theirs")
    assert_close(output(layer), module_output(model))
    with pytest.warns(UserWarning, match="the router of layer 1 differs"):
        interop.save_adapter(tmp_path / "base", tmp_path / "ours", {1: layer})


def test_a_stack_with_replicas_saves_each_layer_and_expert_once(tmp_path):
    base, ours = tmp_path / "base", tmp_path / "ours"
    make_model("mixtral").save_pretrained(base)
    parallel = on_mesh((2,), num_slots=10)
    stack = with_adapter(interop.load_moe(base, [1, 0], parallel=parallel))
    interop.save_adapter(base, ours, {(1, 0): stack})
    again = interop.load_moe(base, [1, 0], adapter=ours, parallel=parallel)
    assert_close(*(nnx.state(each, nnx.LoRAParam) for each in (again, stack)), 0)
    assert again.experts.up_lora_b[...].sharding.shard_shape((2, 10, 24, 3)) == (2, 5, 24, 3)
    model = peft.PeftModel.from_pretrained(reload(base), ours)
    assert_close(output(interop.load_moe(base, 0, adapter=ours)), module_output(model, 0))


def results(model, **keywords):
    model.zero_grad()
    found = model(TOKENS, labels=TOKENS, use_cache=False, **keywords)
    found.loss.backward()
    gradients = {n: p.grad.numpy() for n, p in model.named_parameters() if p.grad is not None}
    return {"loss": found.loss.item(), "logits": found.logits.detach().numpy()} | gradients


def forbid_torch_experts(model):
    for module in model.modules():
        if hasattr(module, "experts"):
            module.experts.forward = None


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2_moe", {"target_modules": "all-linear"}),
        rare("gpt_oss", {"target_parameters": [GATE_UP, DOWN]}),
        rare("llama4_text", {"target_parameters": [GATE_UP, DOWN], "target_modules": LINEARS}),
    ],
)
def test_patching_and_adapting_in_either_order_give_pefts_gradients(family, settings):
    keywords = {"output_router_logits": family != "llama4_text"}
    expected = results(adapted(make_model(family), **settings), **keywords)
    patched_first = adapted(interop.patch_model(make_model(family)), **settings)
    adapted_first = interop.patch_model(adapted(make_model(family), **settings))
    for model in (patched_first, adapted_first):
        forbid_torch_experts(model)
        actual = results(model, **keywords)
        assert actual.keys() == expected.keys()
        assert_close(actual, expected, 1e-4)


@torch.no_grad()
def test_a_patched_model_follows_pefts_switches():
    plain = adapted(make_model("qwen3_moe"), target_parameters=[GATE_UP, DOWN])
    plain = adapted(plain, "second", r=2, lora_alpha=7, target_parameters=[GATE_UP, DOWN])
    patched = interop.patch_model(copy.deepcopy(plain))

    def each_state(model):
        yield model(TOKENS).logits.numpy()
        with model.disable_adapter():
            yield model(TOKENS).logits.numpy()
        model.base_model.set_adapter(["default", "second"])
        yield model(TOKENS).logits.numpy()
        model.merge_adapter()
        yield model(TOKENS).logits.numpy()

    expected = list(each_state(plain))
    assert min(relative_error(expected[0], other) for other in expected[1:]) > 0.01
    assert_close(list(each_state(patched)), expected, 1e-4)


@torch.no_grad()
def test_an_adapter_of_attention_alone_is_no_obstacle():
    model = adapted(make_model("qwen3_moe"), target_modules=["q_proj"])
    expected, layer = model(TOKENS).logits.numpy(), interop.from_torch(model, 1)
    assert not nnx.state(layer, nnx.LoRAParam)
    interop.to_torch(layer, model, 1)
    forbid_torch_experts(interop.patch_model(model))
    assert_close(model(TOKENS).logits.numpy(), expected, 1e-4)


class OwnAdapter(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base_layer, self.a = base, torch.nn.Parameter(torch.ones(2, base.in_features))

    @property
    def weight(self):
        return self.base_layer.weight


def test_an_adapter_of_ones_own_after_the_patch_is_refused_by_name():
    model = interop.patch_model(make_model("qwen2_moe"))
    shared = moe_modules(model)[1].shared_expert
    shared.up_proj = OwnAdapter(shared.up_proj)
    with pytest.raises(ValueError, match=r"'shared_expert\.up_proj\.a', which jmoe would ignore"):
        model(TOKENS)


@pytest.mark.parametrize(
    ("settings", "keywords", "message"),
    [
        ({"use_dora": True}, {}, "lora_magnitude_vector"),
        ({"lora_dropout": 0.1}, {}, "lora_dropout=0.1"),
        ({"modules_to_save": ["shared_expert_gate"]}, {}, "modules_to_save"),
        ({}, {"adapter_names": ["default", "__base__"]}, "adapter_names="),
    ],
)
def test_what_a_patched_model_cannot_apply_is_refused(settings, keywords, message):
    model = interop.patch_model(make_model("qwen2_moe"))
    model = adapted(model, target_modules=LINEARS, **settings).train(not keywords)
    with pytest.raises(ValueError, match=message):
        model(TOKENS, **keywords)


def test_to_torch_refuses_an_adapter_on_either_side():
    model = make_model("qwen3_moe")
    plain, layer = interop.from_torch(model, 1), with_adapter(interop.from_torch(model, 1))
    with pytest.raises(ValueError, match="has a LoRA adapter"):
        interop.to_torch(layer, model, 1)
    with pytest.raises(ValueError, match="has a PEFT adapter"):
        interop.to_torch(plain, adapted(model, target_parameters=[DOWN]), 1)


def test_experts_that_peft_takes_for_one_matrix_are_refused(tmp_path):
    make_model("dbrx").save_pretrained(tmp_path / "base")
    layer = with_adapter(interop.load_moe(tmp_path / "base", 1))
    with pytest.raises(ValueError, match="cannot tell apart the experts"):
        interop.save_adapter(tmp_path / "base", tmp_path / "out", {1: layer})
