"""Checkpoints that jmoe makes from a config, as transformers writes and loads them."""

import inspect
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, on_mesh, rare
from small_checkpoint import read
from tiny_models import each_family, make_model, reload
from tiny_settings import VOCABULARY, H
from torch_helpers import torch, transformers

from jmoe import interop
from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.mapping.find import StoredLayer
from jmoe.interop.tensors import published_prefix

TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, (4, 9))
SIZES = {"hidden_size": H, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"vocab_size": VOCABULARY, "num_attention_heads": 4}


@torch.no_grad()
def logits_of(model):
    tokens, inputs = torch.tensor(TOKENS), inspect.signature(model.forward).parameters
    keywords = {"decoder_input_ids": tokens} if "decoder_input_ids" in inputs else {}
    return getattr(model, "thinker", model)(tokens, use_cache=False, **keywords).logits.numpy()


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def root_of(folder, index):
    """Returns the `root=` that a multimodal model needs, and `None` for any other."""
    checkpoint = Checkpoint(folder)
    if len(checkpoint.hf_config.model_types) == 1:
        return None
    rest = published_prefix(checkpoint.hf_config, index, "")
    return StoredLayer(checkpoint, index).prefix.removesuffix(rest)


QUICK = ("mixtral", "gpt_oss", "granitemoe", "dbrx", "ernie4_5_moe", "deepseek_v4")
# A stream of these keeps some names or layouts of the model in memory, or lacks a second series.
NOT_STREAMED = ("axk1", "diffusion_gemma", "ergo", "gemma4_text", "inkling_text", "nllb_moe")
NOT_STREAMED += ("step3p7", "switch_transformers")
NOT_STREAMED += ("inkling2_text", "inkling2_loop_text", "minimax_m3_vl", "qwen3_vl_moe")


@each_family(*QUICK, but=("ernie4_5_vl_moe",))  # `moe_tensors` refuses that one.
def test_a_layer_gives_the_tensors_that_transformers_saves(family, tmp_path):
    within = "inkling_mm_model" if family == "inkling_text" else None  # As it is published.
    model, source = make_model(family, within=within), tmp_path / "source"
    model.save_pretrained(source)
    config, expected = config_of(source), read(source)
    others, ours = interop.load_tensors(source, skip_moe=True), {}
    for index in interop.moe_layers(source):
        layer, root = interop.load_moe(source, index), root_of(source, index)
        ours.update(interop.moe_tensors(layer, config, index, root=root))
    if family == "qwen3_vl_moe":  # transformers does not undo the transposition of these.
        expected |= {n: w.swapaxes(1, 2) for n, w in expected.items() if ".experts." in n}
    # transformers gives the gate of HY V4's shared expert the name of its attention's gate.
    expected = {
        n.replace("experts.linear_gate", "experts.gate_proj"): w for n, w in expected.items()
    }
    assert sorted([*ours, *others]) == sorted(expected)
    for name, tensor in ours.items():
        assert tensor.shape == expected[name].shape, name
        np.testing.assert_array_equal(tensor, expected[name], name)

    interop.write_checkpoint(tmp_path / "new", config, {**others, **ours}, max_shard_size=20_000)
    assert_close(logits_of(reload(tmp_path / "new")), logits_of(reload(source)), 1e-6)
    if family in NOT_STREAMED:
        return

    options = {"format": "bfloat16", "target": "vllm", "model_type": family}
    sent = dict(interop.quantize_stream(model.state_dict(), **options))
    rounded = {name: t.float().numpy() for name, t in sent.items() if t.dtype == torch.bfloat16}
    assert rounded
    for name, tensor in rounded.items():
        # A stream keeps the root that it is given, which may differ from the checkpoint's.
        rest, is_talker = re.search(r"\.\d+\..*", name)[0], name.startswith("talker")
        name = next(n for n in ours if n.endswith(rest) and n.startswith("talker") == is_talker)
        np.testing.assert_array_equal(tensor, expected[name].astype(jnp.bfloat16), name)


def write_dense(folder, model_type, *, is_terse=False, **settings):
    """Saves a tiny dense model. A terse config.json leaves everything it can to the defaults."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        tensor.normal_(mean="norm" in name, std=0.2)
    model.save_pretrained(folder)
    if is_terse:
        terse = {"model_type": model_type} | SIZES | settings
        (folder / "config.json").write_text(json.dumps(terse))
    return model.eval()


@pytest.mark.parametrize("is_terse", [True, rare(False)])
@pytest.mark.parametrize(
    ("model_type", "family", "settings"),
    [
        ("llama", "mixtral", {"tie_word_embeddings": True}),
        ("mistral", "mixtral", {"num_attention_heads": 8, "head_dim": 4}),
        ("qwen2", "qwen2_moe", {"num_key_value_heads": 2}),
        ("qwen3", "qwen3_moe", {"num_key_value_heads": 2}),
        ("granite", "granitemoe", {"residual_multiplier": 0.5}),
    ],
)
def test_an_upcycled_model_gives_the_dense_logits(model_type, family, settings, is_terse, tmp_path):
    dense = write_dense(tmp_path / "dense", model_type, is_terse=is_terse, **settings)
    options = {"num_experts": 9, "k": 6, "granularity": 3, "progress": False}
    interop.upcycle_checkpoint(tmp_path / "dense", tmp_path / "moe", **options)
    model = reload(tmp_path / "moe")
    assert model.config.model_type == family
    assert_close(logits_of(model), logits_of(dense))
    for key in ("rms_norm_eps", "rope_parameters", "max_position_embeddings", "sliding_window"):
        assert (getattr(model.config, key, 0) or None) == (getattr(dense.config, key, 0) or None)
    layer = interop.load_moe(tmp_path / "moe", 1)
    assert layer.experts.up.shape == (9, 16, H)
    assert len(np.unique(layer.router.weight[...], axis=0)) == 3


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"model_type": "gemma"}, {}, "no MoE family is known to match model_type 'gemma'"),
        ({"attention_bias": True}, {}, "attention_bias=True has no match in mixtral"),
        ({"num_hidden_layers": 3}, {}, "lacks 'model.layers.2.mlp.down_proj.weight'"),
        ({"intermediate_size": 24}, {}, r"gate_proj.weight' has shape \[48, 32\]"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "is quantized"),
        ({}, {"granularity": 5}, "no multiple of granularity=5"),
        ({}, {"granularity": 4}, "k=2 must be a multiple of 4"),
        ({}, {"k": 5}, "at most the 4 experts"),
    ],
)
def test_a_model_that_cannot_be_upcycled_writes_nothing(settings, options, message, tmp_path):
    write_dense(source := tmp_path / "dense", "llama")
    (source / "config.json").write_text(json.dumps(config_of(source) | settings))
    with pytest.raises(ValueError, match=message):
        interop.upcycle_checkpoint(source, tmp_path / "moe", **{"num_experts": 4, "k": 2} | options)
    assert list(tmp_path.iterdir()) == [source]


def norm(x, scale):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale


def rotate(x):
    half = x.shape[-1] // 2
    angles = np.arange(x.shape[1])[:, None, None] * 1e4 ** (-np.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], np.cos(angles), np.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def decoder(parameters):
    """Returns the logits of a Mixtral for `TOKENS`, and the balance loss."""

    @nnx.scan(in_axes=(nnx.Carry, 0, 0))
    @nnx.remat
    def blocks(x, moe, w):
        h = norm(x, w["input_layernorm.weight"])
        q, k, v = ((h @ w[f"self_attn.{n}_proj.weight"].T).reshape(4, 9, 4, -1) for n in "qkv")
        h = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += h.reshape(x.shape) @ w["self_attn.o_proj.weight"].T
        y, stats = moe(norm(x, w["post_attention_layernorm.weight"]))
        return x + y, stats.balance_loss

    stack, per_layer, rest = parameters
    x, balance = blocks(rest["model.embed_tokens.weight"][TOKENS], stack, per_layer)
    return norm(x, rest["model.norm.weight"]) @ rest["lm_head.weight"].T, balance.mean()


def test_upcycle_train_under_scan_and_remat_on_a_mesh_and_write(tmp_path):
    dense, upcycled, out = (
        write_dense(tmp_path / "dense", "llama"),
        tmp_path / "moe",
        tmp_path / "out",
    )
    interop.upcycle_checkpoint(tmp_path / "dense", upcycled, num_experts=8, k=4, granularity=2)
    parallel, layers = on_mesh((2, 2, 1), fsdp=True), interop.moe_layers(upcycled)
    stack = interop.load_moe(upcycled, layers, parallel=parallel)
    stack.train()
    rest, first = dict(interop.load_tensors(upcycled, skip_moe=True)), "model.layers.0."
    names = [name.removeprefix(first) for name in rest if name.startswith(first)]
    per_layer = {n: np.stack([rest.pop(f"model.layers.{i}.{n}") for i in layers]) for n in names}
    sgd = optax.sgd(0.1)
    everywhere = jax.NamedSharding(parallel.mesh, jax.P())
    parameters = (stack, *jax.device_put((per_layer, rest), everywhere))

    def objective(parameters):
        logits, balance = decoder(parameters)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], TOKENS[:, 1:]).mean()
        return loss + 0.01 * balance, (loss, logits)

    def step(parameters):
        gradients, results = jax.grad(objective, has_aux=True)(parameters)
        updates, _ = sgd.update(gradients, sgd.init(parameters))
        return optax.apply_updates(parameters, updates), results

    step = jax.jit(step, out_shardings=(jax.tree.map(lambda w: w.sharding, parameters), None))
    parameters, (first_loss, logits) = step(parameters)
    assert_close(logits, logits_of(dense))
    for _ in range(5):
        parameters = jax.block_until_ready(step(parameters)[0])
    loss, logits = step(parameters)[1]
    assert loss < 0.8 * first_loss

    (stack, per_layer, rest), config = parameters, config_of(upcycled)
    up = np.asarray(stack.experts.up[...])
    assert not np.allclose(up[:, 0], up[:, 2], atol=1e-4)  # Two copies of one piece have parted.
    tensors = rest | {f"model.layers.{i}.{n}": w[i] for n, w in per_layer.items() for i in layers}
    tensors.update(interop.moe_tensors(stack, config, layers))
    interop.write_checkpoint(out, config, tensors, source=upcycled, max_shard_size=50_000)
    assert_close(logits_of(reload(out)), logits)
