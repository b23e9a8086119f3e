"""The real Granite, with every MoE block running in jmoe."""

import pytest
from tiny_models import blocks_of
from torch_helpers import torch

import jmoe

pytestmark = pytest.mark.model


def test_the_same_greedy_tokens_in_float32():
    """A causal model that predicts each token from those before it would generate them all."""
    from granite_patched import NEW_TOKENS, generate, load

    model, prompt = load()
    expected = generate(model, prompt)
    jmoe.interop.patch_model(model)
    for block in blocks_of(model).values():
        block.experts.forward = None
    with torch.no_grad():
        logits = model(torch.tensor([prompt[0].tolist() + expected[:-1]])).logits
    assert logits[0, -len(expected) :].argmax(-1).tolist() == expected
    assert len(expected) == NEW_TOKENS == 32
