"""The real Granite, with every MoE layer running in jmoe."""

import pytest
from tiny_models import moe_modules
from torch_helpers import torch

import jmoe

pytestmark = pytest.mark.model


def test_the_same_greedy_tokens_in_float32():
    """The model is causal, so one pass over the expected text shows what it would generate."""
    from benchmarks.accuracy.granite_patched import NEW_TOKENS, generate, load

    model, prompt = load()
    expected = generate(model, prompt)
    jmoe.interop.patch_model(model)
    for module in moe_modules(model).values():
        module.experts.forward = None
    with torch.no_grad():
        logits = model(torch.tensor([prompt[0].tolist() + expected[:-1]])).logits
    assert logits[0, -len(expected) :].argmax(-1).tolist() == expected
    assert len(expected) == NEW_TOKENS == 32
