"""What `test_families.py` cannot show of the families that use the layer's variants."""

import json

import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, normal
from safetensors.torch import load_file, save_file
from tiny_models import make_model, moe_modules, reload, state_of
from tiny_settings import COMMON, WIDTH, E, H
from tiny_settings_features import WITHOUT_MODEL
from torch_helpers import jax_results, to_torch, torch

import jmoe
from jmoe import interop
from jmoe.testing import relative_error

X = normal(2, 9, H)


def kimi_k3_tensors():
    """Returns the random tensors of one block, under their published names."""
    shapes = {"gate.weight": (E, H), "gate.e_score_correction_bias": (E,)}
    shapes |= {"routed_expert_down_proj.weight": (16, H), "routed_expert_up_proj.weight": (H, 16)}
    shapes |= {
        "routed_expert_norm.weight": (16,),
        "shared_experts.down_proj.weight": (H, 2 * WIDTH),
    }
    shapes |= {f"shared_experts.{name}_proj.weight": (2 * WIDTH, H) for name in ("gate", "up")}
    for e in range(E):
        shapes |= {f"experts.{e}.{name}.weight": (WIDTH, 16) for name in ("w1", "w3")}
        shapes |= {f"experts.{e}.w2.weight": (16, WIDTH)}
    torch.manual_seed(0)
    return {name: (0.3 * torch.randn(shape)).requires_grad_() for name, shape in shapes.items()}


def kimi_k3_block(t, x):
    """Kimi K3's block for one token, as SGLang's source defines it."""

    def mlp(module, names, x):
        gate, up, down = (t[f"{module}.{name}.weight"] for name in names)
        situ = 1.5 * torch.tanh(gate @ x / 1.5) * torch.sigmoid(gate @ x)
        return down @ (situ * 2.5 * torch.tanh(up @ x / 2.5))

    scores = torch.sigmoid(t["gate.weight"] @ x)
    ids = (scores + t["gate.e_score_correction_bias"]).topk(2).indices
    latent = t["routed_expert_down_proj.weight"] @ x
    routed = sum(scores[e] * mlp(f"experts.{e}", ("w1", "w3", "w2"), latent) for e in ids.tolist())
    routed = 2.0 * routed / scores[ids].sum()
    routed = torch.nn.functional.rms_norm(routed, (16,), t["routed_expert_norm.weight"], 1e-2)
    shared = mlp("shared_experts", ("gate_proj", "up_proj", "down_proj"), x)
    return t["routed_expert_up_proj.weight"] @ routed + shared


@pytest.mark.exhaustive
def test_kimi_k3(tmp_path):
    tensors, prefix = kimi_k3_tensors(), "language_model.model.layers.1.block_sparse_moe."
    text = COMMON | WITHOUT_MODEL["kimi_k3"] | {"model_type": "kimi_linear"}
    config = {"model_type": "kimi_k3", "text_config": text}
    named = {prefix + name: tensor.detach() for name, tensor in tensors.items()}
    interop.write_checkpoint(tmp_path / "source", config, named)
    layer, x = interop.load_moe(tmp_path / "source", 1), to_torch(X).requires_grad_()
    y = torch.stack([kimi_k3_block(tensors, token) for token in x.flatten(0, 1)]).reshape(X.shape)
    y.backward(to_torch(normal(*X.shape, seed=7)))
    found = jax_results(layer, X)
    assert_close([found["output"], found["x"]], [y.detach().numpy(), x.grad.numpy()])

    for path, variable in nnx.to_flat_state(nnx.state(layer, nnx.Param)):
        variable.set_value(found[".".join(path)])
    interop.save_checkpoint(tmp_path / "source", tmp_path / "gradients", {1: layer})
    saved = interop.load_tensors(tmp_path / "gradients")
    del tensors["gate.e_score_correction_bias"]
    for name, t in tensors.items():
        assert_close(saved[prefix + name], np.zeros(t.shape) if t.grad is None else t.grad.numpy())


def store_in_fp8(folder, is_chosen):
    """Quantizes some tensors of a checkpoint as ModelOpt does, and returns the decoded state."""
    tensors = load_file(folder / "model.safetensors")
    decoded = dict(tensors)
    for name in filter(is_chosen, decoded):
        scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors |= {f"{name}_scale": scale, name.replace(".weight", ".input_scale"): 10 * scale}
        decoded[name] = tensors[name].float() * scale
    save_file(tensors, folder / "model.safetensors")
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "FP8"}})
    )
    return decoded


@pytest.mark.exhaustive
def test_quantized_projections_are_decoded_and_rounded_back(tmp_path):
    model, source = make_model("nemotron_h", moe_latent_size=16), tmp_path / "source"
    model.save_pretrained(source)
    decoded = store_in_fp8(source, lambda name: "latent" in name or "experts" in name)
    interop.write_checkpoint(tmp_path / "floats", model.config.to_dict(), decoded)
    layer = interop.load_moe(source, 1)
    expected = moe_modules(reload(tmp_path / "floats"))[1](to_torch(X))
    assert_close(layer(X)[0], expected.detach().numpy())

    interop.save_checkpoint(source, tmp_path / "same", {1: layer})
    assert state_of(interop.load_moe(tmp_path / "same", 1)) == state_of(layer)
    layer.latent_out[...] = normal(H, 16)
    interop.save_checkpoint(source, tmp_path / "changed", {1: layer})
    saved = interop.load_moe(tmp_path / "changed", 1).latent_out[...]
    assert 1e-3 < relative_error(saved, normal(H, 16)) < 0.05


def test_a_shared_expert_that_a_checkpoint_excludes_is_not_quantized(tmp_path):
    make_model("deepseek_v3").save_pretrained(tmp_path)
    assert interop.load_moe(tmp_path, 1, recipe="fp8_tensor").shared_recipe is None
    store_in_fp8(tmp_path, lambda name: ".experts." in name)
    layer = interop.load_moe(tmp_path, 1, recipe="fp8_tensor")
    assert layer.shared_recipe == jmoe.quant.Recipe()
    assert layer.experts.input_scale is not None
    chosen = interop.load_moe(tmp_path, 1, recipe="fp8_tensor", shared_recipe="w4a16")
    assert str(chosen.shared_recipe) == "w4a16"


@pytest.mark.exhaustive
def test_zaya_carries_its_routers_state_and_skips_tokens():
    model = make_model("zaya")
    block, previous = model.model.layers[1].mlp, normal(2, 9, 12)
    block.gate.balancing_biases.zero_()
    block.gate.router_mlp.out_proj.weight.data[-1] *= -4
    y, expected_state = (t.detach().numpy() for t in block(to_torch(X), to_torch(previous)))
    layer = interop.from_torch(model, 1)
    state = layer.router_state(X, previous)
    found, stats = layer(X, router_input=state)
    assert 0 < (stats.expert_ids == E).sum() < 18
    assert_close([found, state], [y, expected_state])


@pytest.mark.exhaustive
def test_ernie_vl_saves_both_layers_of_a_module(tmp_path):
    source, types = tmp_path / "source", np.arange(18).reshape(2, 9) % 3 == 0
    (model := make_model("ernie4_5_vl_moe")).save_pretrained(source)
    text, images = layers = [interop.load_moe(source, index) for index in (1, 3)]
    for seed, layer in enumerate(layers):
        layer.router.selection_bias[...] = normal(E, seed=seed)
    text.shared.down[...] *= 2
    with pytest.raises(ValueError, match="layers 1 and 3 have different shared experts"):
        interop.save_checkpoint(source, tmp_path / "out", {1: text, 3: images})
    images.shared = text.shared
    interop.save_checkpoint(source, tmp_path / "out", {1: text, 3: images})
    block = reload(tmp_path / "out").model.language_model.layers[1].mlp
    expected = block(to_torch(X), torch.tensor(types))[0].detach().numpy()
    assert_close(text(X, mask=~types)[0] + images(X, mask=types)[0], expected)

    with pytest.raises(ValueError, match="one module, which patch_model cannot divide"):
        interop.patch_model(model)
    with pytest.raises(ValueError, match="one module, which moe_tensors cannot divide"):
        interop.moe_tensors(text, model.config.to_dict(), 1, root="model.")
    store_in_fp8(source, lambda name: ".experts." in name)
    with pytest.raises(ValueError, match="two layers from one module only as floats"):
        interop.load_moe(source, 3)


@pytest.mark.exhaustive
def test_a_patched_diffusion_gemma():
    model, tokens = make_model("diffusion_gemma"), torch.arange(3, 10)[None]
    expected = model(tokens, decoder_input_ids=tokens).logits.detach().numpy()
    found = interop.patch_model(model)(tokens, decoder_input_ids=tokens).logits
    assert_close(found.detach().numpy(), expected, 1e-4)
    rounded = interop.patch_model(model, recipe="w4a16")(tokens, decoder_input_ids=tokens).logits
    assert relative_error(rounded.detach().numpy(), expected) > 1e-3


@pytest.mark.exhaustive
def test_an_adapter_that_peft_could_not_load_is_not_saved(tmp_path):
    make_model("jetmoe").save_pretrained(tmp_path / "base")
    layer = interop.load_moe(tmp_path / "base", 1)
    layer.add_lora(2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="PEFT cannot tell apart the experts"):
        interop.save_adapter(tmp_path / "base", tmp_path / "adapter", {1: layer})


def test_ergos_experts_are_not_taken_for_another_familys_dense_mlp():
    names = ("feed_forward.up_proj.weight", "mlp.experts.0.up_proj.weight")
    tensors = {f"model.layers.{i}.{name}": normal(8, 8) for i, name in enumerate(names)}
    sent = dict(interop.quantize_stream(tensors, format="bfloat16", target="vllm"))
    assert [tensor.dtype.name for tensor in sent.values()] == ["float32", "bfloat16"]


@pytest.mark.exhaustive
def test_nllb_in_transformers_still_needs_mending():
    """If this fails, remove `tiny_blocks.mended` and the note in docs/families.md."""
    block = moe_modules(make_model("nllb_moe"))[1]
    del block.experts.forward
    block(to_torch(X)).sum().backward()
    assert [e for e in range(E) if block.experts[f"expert_{e}"].fc1.bias.grad is not None] == [0, 1]


@pytest.mark.exhaustive
def test_what_switch_and_nllb_cannot_do():
    model = interop.patch_model(make_model("switch_transformers")).train()
    with pytest.raises(ValueError, match=r"dropout 'experts\.expert_0\.dropout' of 0\.1"):
        moe_modules(model)[1](to_torch(X))
    with pytest.raises(ValueError, match=r"fraction=0\.25 drops tokens"):
        interop.from_torch(make_model("nllb_moe", moe_eval_capacity_token_fraction=0.25), 1)
