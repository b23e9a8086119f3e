"""`from_torch` and `to_torch`. `test_families.py` runs both on every family."""

import copy

import numpy as np
import pytest
from helpers import on_mesh
from tiny_models import make_model, moe_modules
from torch_helpers import torch

from jmoe import interop
from jmoe.parallel import Placement


def test_from_torch_copies_and_to_torch_checks_before_it_writes():
    model = make_model("qwen3_moe")
    layer, down = interop.from_torch(model, 1), moe_modules(model)[1].experts.down_proj
    before = down.detach().clone()
    down.data.zero_()
    np.testing.assert_array_equal(layer.experts.down[...], before)

    with pytest.raises(ValueError, match=r"routing=TopK.*layer 1 of Qwen3MoeForCausalLM has"):
        interop.to_torch(interop.from_torch(make_model("mixtral"), 1), model, 1)
    assert not down.any()
    interop.to_torch(layer, model, 1)
    assert torch.equal(down, before)


def test_a_layer_with_replicas_goes_to_torch_in_expert_order():
    model = make_model("qwen3_moe")
    layer = interop.from_torch(model, 1, parallel=on_mesh((2,), num_slots=10))
    layer.set_placement(Placement([7, 3, 5, 0, 2, 6, 1, 7, 4, 3], num_experts=8, num_ranks=2))
    module = moe_modules(model)[1]
    before = copy.deepcopy(module.state_dict())
    for tensor in module.state_dict().values():
        tensor.zero_()
    interop.to_torch(layer, model, 1)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_models_that_cannot_be_read():
    with pytest.raises(ValueError, match="on the meta device"):
        interop.from_torch(make_model("qwen3_moe").to("meta"), 1)
    with pytest.raises(ValueError, match=r"mlp_bias=True, and jmoe\.MoE has no biases"):
        interop.from_torch(make_model("nemotron_h", mlp_bias=True), 1)


def test_a_selection_bias_is_widened_and_not_rounded():
    model = make_model("minimax_m2").bfloat16()
    layer, block = interop.from_torch(model, 1), model.model.layers[1].mlp
    bias, held = 7 + np.arange(8, dtype=np.float32) / 1000, block.e_score_correction_bias
    layer.router.selection_bias[...] = bias
    interop.to_torch(layer, model, 1)
    assert block.e_score_correction_bias is held
    np.testing.assert_array_equal(held.numpy(), bias)
    assert model(torch.tensor([[3, 4]])).logits.dtype == torch.bfloat16
