"""The real Granite, with every MoE block running in jmoe."""

import pytest
from tiny_models import blocks_of

import jmoe

pytestmark = pytest.mark.model


def test_the_same_greedy_tokens_in_float32():
    from granite_patched import NEW_TOKENS, generate, load

    model, prompt = load()
    expected = generate(model, prompt)
    jmoe.interop.patch_model(model)
    for block in blocks_of(model).values():
        block.experts.forward = None
    assert generate(model, prompt) == expected
    assert len(expected) == NEW_TOKENS == 32
