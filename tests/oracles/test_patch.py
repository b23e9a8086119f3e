"""Whole transformers models whose MoE blocks run in jmoe, and `jmoe parity`."""

import copy
import json

import numpy as np
import pytest
from helpers import assert_close, on_mesh
from tiny_models import VOCABULARY, blocks_of, each_family, make_model
from torch_helpers import torch, transformers

from jmoe import cli, interop
from jmoe.parallel import Placement
from jmoe.testing import relative_error

TOKENS = torch.tensor(np.random.default_rng(0).integers(3, VOCABULARY, (2, 7)))


def loss_and_gradients(model, **keywords):
    model.zero_grad()
    result = model(TOKENS, labels=TOKENS, use_cache=False, **keywords)
    result.loss.backward()
    gradients = {n: p.grad.numpy() for n, p in model.named_parameters() if p.grad is not None}
    return {"loss": result.loss.item(), "logits": result.logits.detach().numpy()} | gradients


def forbid_torch_experts(model):
    for block in blocks_of(model).values():
        block.experts.forward = None


@each_family("gpt_oss", "deepseek_v4")
def test_patched_model_has_the_same_logits_and_gradients(family):
    model = make_model(family)
    # The balance loss takes the routers' logits from hooks, which must still fire.
    keywords = {"output_router_logits": True} if family in ("gpt_oss", "mixtral") else {}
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
    block = blocks_of(model)[1]
    exact = block(x).float()
    interop.patch_model(model, recipe="fp8_block")
    assert block(x).dtype == torch.bfloat16
    assert 0.02 < relative_error(block(x).float(), exact) < 0.1

    def seeded(seed):
        torch.manual_seed(seed)
        return block.train()(x)

    assert torch.equal(seeded(0), seeded(0))
    assert not torch.equal(seeded(0), seeded(1))


def test_from_torch_copies_and_to_torch_checks_before_it_writes():
    model = make_model("qwen3_moe")
    layer, down = interop.from_torch(model, 1), blocks_of(model)[1].experts.down_proj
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
    block = blocks_of(model)[1]
    before = copy.deepcopy(block.state_dict())
    for tensor in block.state_dict().values():
        tensor.zero_()
    interop.to_torch(layer, model, 1)
    torch.testing.assert_close(block.state_dict(), before, rtol=0, atol=0)


def test_bad_models():
    model = make_model("qwen3_moe")
    with pytest.raises(TypeError, match="whole transformers model, not a Qwen3MoeSparseMoeBlock"):
        interop.patch_model(blocks_of(model)[1])
    with pytest.raises(ValueError, match="unknown recipe 'fp9'"):
        interop.patch_model(model, recipe="fp9")
    assert "forward" not in vars(blocks_of(model)[1])
    with pytest.raises(ValueError, match="on the meta device"):
        interop.from_torch(model.to("meta"), 1)
    with pytest.raises(ValueError, match=r"moe_latent_size=8, and jmoe\.MoE has no projections"):
        interop.from_torch(make_model("nemotron_h", moe_latent_size=8), 1)


def save_with_tokenizer(family, folder, monkeypatch, **settings):
    make_model(family, **settings).save_pretrained(folder)

    def tokenize(text, **_):
        return transformers.BatchEncoding({"input_ids": [ord(c) % VOCABULARY for c in text]})

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenize)


def test_parity_runs_none_of_a_models_own_code(tmp_path, monkeypatch):
    save_with_tokenizer("qwen3_moe", tmp_path, monkeypatch)
    (tmp_path / "own.py").write_text("raise AssertionError('this ran')\n")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert cli.main(["parity", str(tmp_path), "--tokens", "64"]) == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [[], ["--dtype", "bfloat16"]])
def test_parity_of_an_export(options, tmp_path, monkeypatch):
    save_with_tokenizer("qwen3_moe", tmp_path / "floats", monkeypatch, moe_intermediate_size=64)
    out = str(tmp_path / "out")
    assert cli.main(["quantize", str(tmp_path / "floats"), out, "--format", "mxfp8"]) == 0
    assert cli.main(["parity", out, *options]) == 0


@each_family("qwen3_moe", "llama4_text")
def test_parity_passes(family, tmp_path, monkeypatch, capsys):
    save_with_tokenizer(family, tmp_path, monkeypatch)
    assert cli.main(["parity", str(tmp_path), "--tokens", "64"]) == 0
    assert "0.00%" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("lost", "fault"), [("e_score_correction_bias", "routing"), ("experts.down_proj", "arithmetic")]
)
def test_parity_tells_routing_from_arithmetic(lost, fault, tmp_path, monkeypatch, capsys):
    save_with_tokenizer("minimax_m2", tmp_path, monkeypatch)
    load = transformers.AutoModelForCausalLM.from_pretrained

    def load_wrongly(*arguments, **keywords):
        model = load(*arguments, **keywords)
        blocks_of(model)[1].state_dict()[lost][2:].zero_()
        return model

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load_wrongly)
    assert cli.main(["parity", str(tmp_path), "--tokens", "64"]) == 1
    output = capsys.readouterr().out
    assert f"MISMATCH in {fault}\n" in output
    assert "1 of 2 layers match" in output
