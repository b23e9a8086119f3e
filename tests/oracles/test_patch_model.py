"""Whole transformers models whose MoE layers run in jmoe."""

import copy

import numpy as np
import pytest
from helpers import assert_close
from tiny_models import each_family, make_model, moe_modules
from tiny_settings import VOCABULARY
from torch_helpers import torch

from jmoe import interop
from jmoe.testing import relative_error

TOKENS = torch.tensor(np.random.default_rng(0).integers(3, VOCABULARY, (2, 7)))
HOOKED = ("gpt_oss", "mixtral", "jetmoe", "switch_transformers")


def loss_and_gradients(model, **keywords):
    model.zero_grad()
    result = getattr(model, "thinker", model)(TOKENS, labels=TOKENS, use_cache=False, **keywords)
    result.loss.backward()
    gradients = {n: p.grad.numpy() for n, p in model.named_parameters() if p.grad is not None}
    # A softmax ignores the keys' bias, so without rotary embeddings its gradient is only noise.
    # An idle expert that is a module of its own gets no gradient in torch, and zeros in jmoe.
    if model.config.is_encoder_decoder:
        gradients = {n: g for n, g in gradients.items() if g.any() and "k_proj.bias" not in n}
    return {"loss": result.loss.item(), "logits": result.logits.detach().numpy()} | gradients


def forbid_torch_experts(model):
    for module in moe_modules(model).values():
        experts = module.experts if hasattr(module, "experts") else module.input_linear
        if "jmoe" not in getattr(experts.forward, "func", experts.forward).__module__:
            experts.forward = None


# `test_variants.py` has the two that are left out.
@each_family("gpt_oss", "deepseek_v4", but=("diffusion_gemma", "ernie4_5_vl_moe"))
def test_patched_model_has_the_same_logits_and_gradients(family):
    model = make_model(family)
    # The balance loss takes the routers' logits from hooks, which must still fire.
    keywords = {"output_router_logits": True} if family in HOOKED else {}
    expected, names = loss_and_gradients(model, **keywords), list(model.state_dict())
    assert interop.patch_model(model) is model
    forbid_torch_experts(model)
    actual = loss_and_gradients(model, **keywords)
    assert (list(model.state_dict()), actual.keys()) == (names, expected.keys())
    assert_close(actual, expected, 1e-4)  # Rounding errors pass through the whole model.


def test_generation_with_a_cache():
    model = make_model("gpt_oss")
    keywords = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(TOKENS, **keywords)
    forbid_torch_experts(interop.patch_model(model))
    found = model.generate(TOKENS, **keywords)
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(torch.stack(found.logits).numpy(), torch.stack(expected.logits).numpy(), 1e-4)


def test_training_in_torch_reaches_jmoe_and_a_copy_is_its_own():
    plain = make_model("gpt_oss")
    patched = interop.patch_model(copy.deepcopy(plain))
    untouched, before = copy.deepcopy(patched), loss_and_gradients(plain)["logits"]
    for model in (plain, patched):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(2):
            loss_and_gradients(model)
            optimizer.step()
    assert_close(loss_and_gradients(patched)["logits"], loss_and_gradients(plain)["logits"], 1e-4)
    assert_close(loss_and_gradients(untouched)["logits"], before, 1e-4)


@torch.no_grad()
def test_recipe_dtype_and_noise():
    model = make_model("mixtral").bfloat16()
    x = torch.randn(2, 7, 32).bfloat16()
    module = moe_modules(model)[1]
    exact = module(x).float()
    interop.patch_model(model, recipe="fp8_block")
    assert module(x).dtype == torch.bfloat16
    assert 0.02 < relative_error(module(x).float(), exact) < 0.1

    def seeded(seed):
        torch.manual_seed(seed)
        return module.train()(x)

    assert torch.equal(seeded(0), seeded(0))
    assert not torch.equal(seeded(0), seeded(1))


def test_a_refused_patch_changes_nothing():
    model = make_model("qwen3_moe")
    with pytest.raises(TypeError, match="whole transformers model, not a Qwen3MoeSparseMoeBlock"):
        interop.patch_model(moe_modules(model)[1])
    with pytest.raises(ValueError, match="unknown recipe 'fp9'"):
        interop.patch_model(model, recipe="fp9")
    assert "forward" not in vars(moe_modules(model)[1])
