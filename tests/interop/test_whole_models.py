"""Stacks of layers, a model as named tensors, and new checkpoints, all without torch."""

import json
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import on_mesh, rare
from jax.sharding import AxisType, PartitionSpec
from small_checkpoint import (
    BLOCK_FP8,
    CODES,
    CONFIG,
    INDEX,
    PREFIX,
    TENSORS,
    UP,
    contents,
    mock_hub,
    read,
    stacked,
    without,
    write,
)

import jmoe
from jmoe.interop import load_moe, load_tensors, moe_tensors, write_checkpoint

PREFIXES = (PREFIX, "model.layers.2.mlp.")
MOE = {name: w for name, w in TENSORS.items() if name.startswith(PREFIXES)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write(tmp_path_factory.mktemp("source"))


def assert_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in actual.items():
        np.testing.assert_array_equal(np.asarray(tensor), expected[name], name, strict=True)


def test_a_stack_holds_the_layers_in_the_order_given(source):
    stack = load_moe(source, [2, 1])
    expected = [stacked("up", prefix=prefix) for prefix in PREFIXES[::-1]]
    np.testing.assert_array_equal(stack.experts.up[...], expected)
    assert_same(dict(moe_tensors(stack, CONFIG, [2, 1])), MOE)


@pytest.mark.newest
@pytest.mark.parametrize(
    ("axis_type", "traced"),
    [
        (AxisType.Explicit, True),
        (AxisType.Auto, False),
        rare(AxisType.Explicit, False),
        rare(AxisType.Auto, True),
    ],
)
def test_a_stack_on_a_mesh_gives_each_expert_once(axis_type, traced, source):
    parallel = on_mesh((2, 2, 2), axis_type, fsdp=True, num_slots=6)
    stack = load_moe(source, range(1, 3), parallel=parallel)
    assert stack.experts.up[...].sharding.spec == PartitionSpec(None, "expert", "tensor", "data")
    assert stack.experts.up[...].addressable_shards[0].data.shape == (2, 3, 128, 64)

    def named(stack):
        return dict(moe_tensors(stack, CONFIG, range(1, 3)))

    assert_same((jax.jit(named) if traced else named)(stack), MOE)


def test_quantized_layers_stack_only_with_their_like(tmp_path):
    second = {n.replace(PREFIX, PREFIXES[1]): w for n, w in CODES.items() if n.startswith(PREFIX)}
    stack = load_moe(write(tmp_path / "both", CODES | second, **BLOCK_FP8), [1, 2])
    expected = stacked("down", CODES).view(np.uint8)
    np.testing.assert_array_equal(stack.experts.down.values[...].view(np.uint8), [expected] * 2)
    with pytest.raises(ValueError, match=r"experts\.\w+ is quantized; pass its floats"):
        moe_tensors(stack, CONFIG, [1, 2])
    with pytest.raises(ValueError, match=r"layer 1 has experts\..* and layer 2 has None, so they"):
        load_moe(write(tmp_path / "one", CODES, **BLOCK_FP8), [1, 2])


def test_each_layer_of_a_stack_has_its_own_noise(tmp_path):
    config = {"model_type": "mixtral", "hidden_size": 8, "intermediate_size": 8}
    config |= {"num_hidden_layers": 2, "num_experts": 1, "num_experts_per_tok": 1}
    names = {f"experts.0.w{i}": (8, 8) for i in (1, 2, 3)} | {"gate": (1, 8)}
    tensors = {
        f"model.layers.{i}.block_sparse_moe.{name}.weight": np.ones(shape, np.float32)
        for i in range(2)
        for name, shape in names.items()
    }
    stack = load_moe(write(tmp_path, tensors, config, router_jitter_noise=0.1), [0, 1])
    first, second = jax.random.key_data(stack.rngs.key[...]).tolist()
    assert first != second


@pytest.mark.parametrize(
    ("layer", "message"),
    [([], "at least one"), ([1, 1], "only once"), ([1, 0], "not an MoE"), ([1, 2.0], "layer=2.0")],
)
def test_bad_indices(layer, message, source):
    with pytest.raises(ValueError, match=message):
        load_moe(source, layer)
    with pytest.raises(ValueError, match=message):
        moe_tensors(load_moe(source, 1), CONFIG, layer)


def test_the_other_tensors_download_only_what_is_read(tmp_path, monkeypatch):
    requests = mock_hub(tmp_path, monkeypatch)
    others = load_tensors("owner/model", skip_moe=True)
    assert "lm_head.weight" in others
    assert others.get(UP) is None
    assert not [file for _, file, _ in requests if file.endswith(".safetensors")]
    assert_same(others, without(TENSORS, *MOE))
    assert "b.safetensors" not in [file for _, file, _ in requests]
    assert_same(load_tensors("owner/model"), TENSORS)


def test_tensors_are_not_read_from_a_replaced_file(tmp_path):
    write_checkpoint(tmp_path, CONFIG, TENSORS)
    tensors = load_tensors(tmp_path)
    write_checkpoint(tmp_path, CONFIG, [("a", np.ones(3)), *tensors.items()], overwrite=True)
    assert_same(load_tensors(tmp_path), TENSORS | {"a": np.ones(3)})
    with pytest.raises(ValueError, match="has changed since it was opened"):
        tensors[UP]


def test_a_layer_must_be_what_the_config_says(source):
    layer = load_moe(source, 1)
    with pytest.raises(ValueError, match=r"has routing=TopK.*normalize=False.*change the config"):
        moe_tensors(layer, CONFIG | {"norm_topk_prob": True}, 1)
    with pytest.raises(ValueError, match=r"\[4, 128\], and layer= calls for \[2, 4, 128\]"):
        moe_tensors(layer, CONFIG, [1, 2])
    with pytest.raises(TypeError, match="config is a str; pass the content"):
        moe_tensors(layer, str(source), 1)
    multimodal = {"model_type": "other", "text_config": CONFIG}
    with pytest.raises(ValueError, match="multimodal model; pass root="):
        moe_tensors(layer, multimodal, 1)
    assert f"language_model.{UP}" in dict(
        moe_tensors(layer, multimodal, 1, root="language_model.model.")
    )
    layer.add_lora(2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"has a LoRA adapter.*call merge_lora"):
        moe_tensors(layer, CONFIG, 1)
    layer = load_moe(source, 1)
    layer.extra = nnx.Param(jnp.ones(3))
    with pytest.raises(ValueError, match="has the variable extra, for which"):
        moe_tensors(layer, CONFIG, 1)


def test_shards_are_written_as_the_tensors_come(tmp_path, monkeypatch):
    from jmoe.interop import create

    limit, buffer, written, save = 300_000, np.empty(2**15, np.float32), [], create.save_shard

    def save_shard(path, tensors, metadata):
        assert not any(reference() is not None for reference in written)
        written.extend(map(weakref.ref, tensors.values()))
        save(path, tensors, metadata)

    def gather():  # Like a trainer, it reuses one buffer.
        for count, (name, w) in enumerate(TENSORS.items()):
            assert count - len(written) < 8
            buffer[: w.size] = w.ravel()
            yield name, buffer[: w.size].reshape(w.shape)

    monkeypatch.setattr(create, "save_shard", save_shard)
    write_checkpoint(tmp_path, CONFIG, gather(), max_shard_size=limit)
    assert_same(read(tmp_path), TENSORS)
    index, files = (
        json.loads((tmp_path / INDEX).read_text()),
        sorted(tmp_path.glob("*.safetensors")),
    )
    assert index["metadata"]["total_size"] == sum(w.nbytes for w in TENSORS.values())
    assert files[-1].name == f"model-{len(files):05}-of-{len(files):05}.safetensors"
    assert max(file.stat().st_size for file in files) < limit + 1000
    assert_same(load_tensors(tmp_path), TENSORS)


def test_the_tokenizer_comes_from_the_source_and_its_weights_do_not(tmp_path):
    source, out = write(tmp_path / "source", CODES, **BLOCK_FP8), tmp_path / "out"
    (source / "tokenizer.json").write_text("words")
    (source / "hf_quant_config.json").write_text("{}")
    write_checkpoint(out, CONFIG, TENSORS, source=source)
    assert sorted(contents(out)) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert json.loads((out / "config.json").read_text()) == CONFIG
    with pytest.raises(FileExistsError, match="is not empty"):
        write_checkpoint(out, CONFIG, TENSORS)
    with pytest.raises(ValueError, match="overlaps the source"):
        write_checkpoint(source, CONFIG, TENSORS, source=source, overwrite=True)


OTHER_ROOT = {
    name.removeprefix("model.") if name in MOE else name: w for name, w in TENSORS.items()
}


@pytest.mark.parametrize(
    ("settings", "tensors", "error", "message"),
    [
        ({}, without(TENSORS, UP), ValueError, f"the new checkpoint .*{UP}"),
        ({"num_experts": 3}, TENSORS, ValueError, "experts.3.down_proj.weight' in an MoE layer"),
        ({}, TENSORS | {UP: TENSORS[UP].T}, ValueError, "config.json calls for"),
        ({}, [*TENSORS.items(), (UP, TENSORS[UP])], ValueError, "comes twice"),
        ({}, OTHER_ROOT, ValueError, "give moe_tensors the root="),
        ({}, {"a": [1.0]}, TypeError, "is a list"),
        ({}, {"a": np.array(["text"])}, TypeError, "which a shard cannot hold"),
        ({}, list(TENSORS), TypeError, "pass pairs"),
        (BLOCK_FP8, TENSORS, ValueError, "but the experts are floats"),
        ({"model_type": "llama"}, TENSORS, ValueError, "unknown model_type"),
        ({"dtype": jnp.bfloat16}, TENSORS, TypeError, "cannot be written as JSON"),
    ],
)
def test_a_bad_checkpoint_leaves_the_old_one(settings, tensors, error, message, tmp_path):
    out = write(tmp_path / "out")
    before = contents(tmp_path)
    with pytest.raises(error, match=message):
        write_checkpoint(out, CONFIG | settings, tensors, overwrite=True)
    assert contents(tmp_path) == before


def test_a_stack_reaches_an_engine_with_the_codes_that_it_trains_with(source):
    stack = load_moe(source, [1, 2])
    pairs = moe_tensors(stack, CONFIG, [1, 2])
    sent = dict(jmoe.interop.quantize_stream(pairs, format="fp8_block", target="vllm"))
    stack.quantize("fp8_block")
    assert np.asarray(sent[UP]).tobytes() == np.asarray(stack.experts.up.values[0, 2]).tobytes()
    np.testing.assert_array_equal(sent[f"{UP}_scale_inv"], stack.experts.up.scales[0, 2])
