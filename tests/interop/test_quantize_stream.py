"""`quantize_stream` on NumPy and JAX arrays. `oracles/test_exports.py` gives it torch's."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import rare
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from small_checkpoint import EXPERTS, PREFIX, SHAPES, TENSORS, UP, read, stacked, write

from jmoe import quant, reference
from jmoe.interop import quantize_checkpoint, quantize_stream
from jmoe.interop.export.targets import TARGETS

W, MESH = TENSORS[UP], jax.make_mesh((4,), ("x",), (AxisType.Explicit,))
FUSED = {name: w for name, w in TENSORS.items() if not name.startswith(f"{PREFIX}experts.")}
FUSED[f"{PREFIX}experts.gate_up_proj"] = np.concatenate([stacked("gate"), stacked("up")], axis=1)
FUSED[f"{PREFIX}experts.down_proj"] = stacked("down")


def stream(tensors, format="fp8_block", target="vllm", **keywords):
    return quantize_stream(tensors, format=format, target=target, **keywords)


def sharded(w):
    """Returns `w` as a trainer holds it, on a mesh whose axes are Explicit."""
    spec = PartitionSpec("x") if len(w) % 4 == 0 else PartitionSpec()
    return jax.device_put(w, NamedSharding(MESH, spec))


@pytest.mark.parametrize(
    ("convert", "in_context"),
    [(np.asarray, False), (jnp.asarray, False), (sharded, False), (sharded, True)],
)
def test_a_stream_gives_the_checkpoint_in_its_own_kind_of_array(convert, in_context, tmp_path):
    source, out = write(tmp_path / "source"), tmp_path / "out"
    quantize_checkpoint(source, out, format="fp8_block", target="vllm", progress=False)
    tensors = {name: convert(w) for name, w in FUSED.items()}
    with jax.set_mesh(MESH) if in_context else contextlib.nullcontext():
        pairs = list(stream(iter(tensors.items()), model_type="qwen2_moe"))
    expected = read(out)
    assert sorted(name for name, _ in pairs) == sorted(expected)
    for name, tensor in pairs:
        assert type(tensor) is type(tensors["lm_head.weight"])
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape)
        assert np.asarray(tensor).tobytes() == expected[name].tobytes(), name


@pytest.mark.parametrize("convert", [np.asarray, sharded])
def test_bfloat16_splits_and_rounds_only_the_experts(convert):
    tensors = {name: convert(w) for name, w in FUSED.items()}
    results = dict(stream(tensors, "bfloat16", model_type="qwen2_moe", exclude="model.layers.2"))
    assert sorted(results) == sorted(TENSORS)
    for name, tensor in results.items():
        is_rounded = name in EXPERTS and name.startswith(PREFIX)
        expected = TENSORS[name].astype(jnp.bfloat16 if is_rounded else np.float32)
        assert type(tensor) is type(tensors["lm_head.weight"])
        np.testing.assert_array_equal(np.asarray(tensor), expected, strict=True)
    q = "model.layers.0.self_attn.q_proj.weight"
    assert dict(stream({q: W}, "bfloat16", dense=True))[q].dtype == jnp.bfloat16


@pytest.mark.newest
@pytest.mark.parametrize(
    ("format", "target", "convert"),
    [
        ("bfloat16", "vllm", jnp.asarray),
        ("fp8_block", "vllm", jnp.asarray),
        ("fp8_block_ue8m0", "sglang", sharded),
        *(rare(format, "compressed-tensors", sharded) for format in ("nvfp4", "w4a16", "mxfp4")),
    ],
)
def test_a_weight_sync_can_be_compiled(format, target, convert):
    name = f"{PREFIX}experts.gate_up_proj"

    def sync(tensor):
        return dict(stream({name: tensor}, format, target, model_type="qwen3_moe"))

    expected, results = sync(FUSED[name]), jax.jit(sync)(convert(FUSED[name]))
    assert sorted(results) == sorted(expected)
    assert any(name.startswith(UP) for name in results)
    for name, tensor in results.items():
        np.testing.assert_array_equal(np.asarray(tensor), expected[name], name)


def test_float_scales_hold_every_power_of_two():
    exponents = np.arange(256, dtype=np.uint8).reshape(1, 256)
    codes = np.zeros((128, 256 * 128), jnp.float8_e4m3fn)
    q = quant.QuantizedArray(codes, exponents, quant.FP8_BLOCK_UE8M0)
    scales = TARGETS["vllm"]["fp8_block_ue8m0"].tensors(q)["_scale_inv"]
    np.testing.assert_array_equal(scales[0], [*2.0 ** np.arange(-127, 128), np.nan])


def test_codes_and_their_scale_come_before_the_next_tensor_is_asked_for():
    source = iter([(UP, W), ("lm_head.weight", W)])
    results = stream(source, "mxfp8", "vllm-ascend")
    (name, codes), (scale_name, exponents) = next(results), next(results)
    assert (name, scale_name, next(source)[0]) == (UP, f"{UP}_scale", "lm_head.weight")
    decoded = codes.astype(np.float64) * np.repeat(2.0 ** (exponents - 127.0), 32, axis=1)
    np.testing.assert_array_equal(decoded, reference.fake_quantize(W, quant.MXFP8))


@pytest.mark.parametrize(
    ("name", "is_quantized"),
    [
        ("block_sparse_moe.experts.0.w1.weight", True),
        ("mlp.shared_experts.gate_proj.weight", True),
        ("mlp.gate_proj.weight", True),
        ("feed_forward.up_proj.weight", True),
        ("self_attn.kv_b_proj.weight", True),
        ("mlp.gate.weight", False),
        ("mlp.router.weight", False),
        ("mlp.shared_expert_gate.weight", False),
        ("block_sparse_moe.gate.weight", False),
        ("self_attn.q_proj.lora_A.weight", False),
        ("mlp_norm.weight", False),
    ],
)
def test_a_tensor_is_judged_by_its_role(name, is_quantized):
    name = f"model.layers.0.{name}"
    results = dict(stream({name: W, UP: W}, dense=True))
    assert (f"{name}_scale_inv" in results, results[name] is not W) == (is_quantized,) * 2


def test_gate_and_up_share_a_scale_even_if_the_trainer_reuses_its_buffer():
    names, buffer = [f"{PREFIX}experts.0.{m}_proj.weight" for m in SHAPES][:2], np.empty_like(W)

    def gather():
        for name, factor in zip(names, (4, 1), strict=True):
            yield name, np.multiply(factor, W, out=buffer)

    results, scale = dict(stream(gather(), "fp8_tensor")), 4 * np.abs(W).max() / 448
    for name, largest in zip(names, (448, 112), strict=True):
        np.testing.assert_allclose(results[f"{name}_scale"], [scale], rtol=1e-6)
        assert np.abs(results[name].astype(np.float32)).max() == largest


@pytest.mark.parametrize(
    ("tensors", "keywords", "error", "message"),
    [
        (FUSED, {}, ValueError, "is fused or transposed.*pass model_type="),
        (FUSED, {"model_type": "qwen3_vl_moe"}, ValueError, "only a config can tell"),
        ({UP: W.tolist()}, {}, TypeError, "is a list; pass NumPy, JAX or torch"),
        ({UP: W.ravel()}, {}, ValueError, "pass the whole matrix"),
        ({UP: W.astype(np.int8)}, {}, ValueError, "has dtype int8"),
        ({UP: W * np.nan}, {}, ValueError, "holds NaN or inf"),
        ({UP: W}, {"format": "fp8_tensor"}, ValueError, "which never came"),
        ({f"{UP}.lora_A": W}, {}, ValueError, "none of their float matrices"),
        ({f"module.{UP}": W}, {}, ValueError, "no tensor was quantized"),
        ({f"module.{UP}": W}, {"format": "bfloat16"}, ValueError, "no tensor was rounded"),
        ({UP: W.astype(np.int8)}, {"format": "bfloat16"}, ValueError, "has dtype int8"),
        ({UP: W}, {"format": "bfloat16", "exclude": "head"}, ValueError, "matches nothing"),
    ],
)
def test_bad_tensors(tensors, keywords, error, message):
    with pytest.raises(error, match=message):
        list(stream(tensors, **keywords))


def test_bad_arguments_raise_before_the_first_tensor():
    with pytest.raises(ValueError, match="no spelling of a model in fp8_block"):
        stream({}, target="vllm-ascend")
    with pytest.raises(ValueError, match="unknown model_type 'llama'"):
        stream({}, model_type="llama")
    with pytest.raises(ValueError, match="only as a Mixtral model"):
        stream({}, target="transformers", model_type="granitemoe")
