"""Training, quantizing, saving, exporting and loading all give the same weights, bit for bit."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, normal, on_mesh, rare
from small_checkpoint import PREFIX, changed, quantize, read, write

import jmoe
from jmoe import quant, reference
from jmoe.interop import load_moe, quantize_stream, save_checkpoint
from jmoe.interop.export.targets import GPT_OSS_TARGETS, TARGETS
from jmoe.nn.parts import read_weights, write_weights
from jmoe.quant.operands import dequantize, quantize_fused_lazily
from jmoe.quant.recipes import RECIPES
from jmoe.reference.rounding import decode, round_weights
from jmoe.weights import MATRICES, matrices

SIZE, E, BF16 = 128, 3, ml_dtypes.bfloat16
CONFIG = {"model_type": "qwen3_moe", "hidden_size": SIZE, "num_hidden_layers": 2}
CONFIG |= {"moe_intermediate_size": SIZE, "intermediate_size": SIZE}
CONFIG |= {"num_experts": E, "num_experts_per_tok": 2}
# With this seed, one of NVFP4's global scales is not the reciprocal of its own reciprocal.
WEIGHTS = {m: normal(E, SIZE, SIZE, seed=i, scale=0.1 / (1 + i)) for i, m in enumerate(MATRICES)}


def name_of(matrix, expert=0):
    return f"{PREFIX}experts.{expert}.{matrix}_proj.weight"


FLOATS = {name_of(m, e): w[e] for m, w in WEIGHTS.items() for e in range(E)}
FLOATS |= {f"{PREFIX}gate.weight": normal(E, SIZE)}
_FUSED = np.stack([WEIGHTS["gate"].mT, WEIGHTS["up"].mT], axis=-1).reshape(E, SIZE, 2 * SIZE)
GPT_OSS = {"router.weight": normal(E, SIZE), "router.bias": normal(E)}
GPT_OSS |= {"experts.gate_up_proj": _FUSED, "experts.gate_up_proj_bias": normal(E, 2 * SIZE)}
GPT_OSS |= {"experts.down_proj": WEIGHTS["down"].mT, "experts.down_proj_bias": normal(E, SIZE)}


def write_small(folder, tensors=FLOATS, **settings):
    return write(folder, tensors, CONFIG | {"mlp_only_layers": [0]}, **settings)


def decoded(layer):
    return {name: decode(q) for name, q in matrices(read_weights(layer.experts)).items()}


def assert_same(actual, expected):
    for name in MATRICES:
        np.testing.assert_array_equal(actual[name], expected[name], name)


@functools.cache
def trained_weights(format):
    """Returns the weights that a GEMM reads under a recipe, after checking them with NumPy's."""

    @jax.jit
    def as_read(gate, up, down):
        operands = quantize_fused_lazily([gate, up], format) + quantize_fused_lazily([down], format)
        return [dequantize(operand, jnp.float32) for operand in operands]

    found = dict(zip(MATRICES, as_read(*WEIGHTS.values()), strict=True))
    for name, partner in (("gate", "up"), ("up", "gate"), ("down", None)):
        pairs = zip(WEIGHTS[name], WEIGHTS.get(partner, [None] * E), strict=True)
        np.testing.assert_array_equal(found[name], [round_weights(*p, format) for p in pairs])
    return found


@pytest.mark.parametrize(
    ("family", "target", "name"),
    [
        (family, target, name)
        for family, targets in {"qwen3_moe": TARGETS, "gpt_oss": GPT_OSS_TARGETS}.items()
        for target, schemes in targets.items()
        for name in schemes
    ],
)
def test_every_way_gives_the_weights_that_trained(family, target, name, tmp_path):
    format, tensors = RECIPES[name].weights, FLOATS
    if family == "gpt_oss":
        tensors = {PREFIX + key: tensor for key, tensor in GPT_OSS.items()}
        tensors |= {f"model.layers.0.mlp.{key}": tensor for key, tensor in GPT_OSS.items()}
    source, export = write_small(tmp_path / "source", tensors, model_type=family), tmp_path / "out"
    exported = quantize(source, export, name, target=target)
    streamed = dict(quantize_stream(tensors, format=name, target=target, model_type=family))
    assert not changed(streamed, exported)

    trainer = load_moe(source, 1, recipe=quant.Recipe(format))
    server = nnx.clone(trainer)
    server.quantize()
    for layer in (server, load_moe(export, 1)):
        assert_same(decoded(layer), trained_weights(format))
    # The layers are saved over other weights, so that nothing stored can stand in for theirs.
    other = write_small(
        tmp_path / "other", {n: -3 * t for n, t in tensors.items()}, model_type=family
    )
    quantize(other, tmp_path / "old", name, target=target)
    for layer in (trainer, server):
        save_checkpoint(tmp_path / "old", tmp_path / "saved", {1: layer}, overwrite=True)
        assert changed(read(tmp_path / "saved"), exported).isdisjoint(
            key for key in exported if key.startswith(PREFIX)
        )
    untouched = load_moe(export, 1, dequantize=True)
    save_checkpoint(export, tmp_path / "saved", {1: untouched}, overwrite=True)
    assert not changed(read(tmp_path / "saved"), exported)


_GROUP = {"weights": {"num_bits": 4, "type": "int", "group_size": 32}}
INT4 = {"quantization_config": {"config_groups": {"group_0": _GROUP}}}


def int4_checkpoint(folder):
    """Writes INT4 as another tool does: codes from -7 to 7, and bfloat16 scales."""
    tensors = {f"{PREFIX}gate.weight": FLOATS[f"{PREFIX}gate.weight"]}
    for name in FLOATS.keys() - tensors.keys():
        groups = FLOATS[name].reshape(SIZE, -1, 32) * (np.arange(SIZE) > 0)[:, None, None]
        scales = (np.abs(groups).max(axis=2) / 7).astype(BF16)  # Zero in the first row.
        codes = np.rint(groups / np.maximum(scales.astype(np.float32), 1e-9)[..., None]).clip(-7, 7)
        nibbles = (codes + 8).astype(np.uint8).reshape(SIZE, SIZE)
        tensors[f"{name}_packed"] = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(np.int32)
        tensors[f"{name}_scale"] = scales
    return write_small(folder, tensors, **INT4)


@pytest.mark.parametrize("keywords", [{}, {"param_dtype": BF16}], ids=["float32", "bfloat16"])
def test_another_tools_codes_survive_a_trip_through_floats(keywords, tmp_path):
    source = int4_checkpoint(tmp_path / "source")
    save_checkpoint(source, tmp_path / "out", {1: load_moe(source, 1, dequantize=True, **keywords)})
    assert not changed(read(tmp_path / "out"), read(source))


def test_an_int4_recipe_warns_that_it_leaves_the_stored_grid_and_still_saves_it(tmp_path):
    source, recipe = int4_checkpoint(tmp_path / "a"), quant.Recipe(quant.Format("int4", (1, 32)))
    with pytest.warns(UserWarning, match=r"chooses its scales anew.*jmoe\.round_to_grid"):
        layer = load_moe(source, 1, dequantize=True, recipe=recipe)
    save_checkpoint(source, tmp_path / "out", {1: layer})
    assert not changed(read(tmp_path / "out"), read(source))


@pytest.mark.parametrize("flag", ["transfer_guard", rare("debug_nans"), rare("disable_jit")])
def test_a_trip_under_a_debugging_flag(flag, tmp_path):
    floats, source = write_small(tmp_path / "floats"), int4_checkpoint(tmp_path / "source")
    with getattr(jax, flag)("disallow" if flag == "transfer_guard" else True):
        quantize(floats, tmp_path / "export", "nvfp4", target="compressed-tensors")
        for folder in (source, tmp_path / "export"):
            layer = jmoe.round_to_grid(load_moe(folder, 1, dequantize=True), load_moe(folder, 1))
            save_checkpoint(folder, tmp_path / "out", {1: layer}, overwrite=True)
            assert not changed(read(tmp_path / "out"), read(folder))


def test_saving_floats_mends_a_scale_of_nan(tmp_path):
    source, scale = int4_checkpoint(tmp_path / "source"), f"{name_of('up')}_scale"
    layer, tensors = load_moe(source, 1, dequantize=True), read(source)
    write_small(source, tensors | {scale: np.full_like(tensors[scale], np.nan)}, **INT4)
    save_checkpoint(source, tmp_path / "out", {1: layer})
    assert_close(decoded(load_moe(tmp_path / "out", 1))["up"], layer.experts.up[...], 0.1)


def test_only_blocks_that_left_their_codes_get_new_scales_in_the_old_dtype(tmp_path):
    source = int4_checkpoint(tmp_path / "source")
    layer = load_moe(source, 1, dequantize=True)
    up = np.array(layer.experts.up[...]) * np.float32(1.001)
    up[0, 0, :32], up[0, 5, 32:64] = normal(32), 9 * up[0, 5, 32:64]
    layer.experts.up[...] = jnp.asarray(up)
    save_checkpoint(source, tmp_path / "out", {1: layer})
    old, new, scale = read(source), read(tmp_path / "out"), f"{name_of('up')}_scale"
    assert changed(new, old) == {scale, f"{name_of('up')}_packed"}
    assert new[scale].dtype == BF16
    assert np.argwhere(new[scale] != old[scale]).tolist() == [[0, 0], [5, 1]]
    error = np.abs(decoded(load_moe(tmp_path / "out", 1))["up"][0] - up[0])
    assert (error <= 0.501 * new[scale].astype(np.float32).repeat(32, axis=1)).all()


@pytest.mark.parametrize("name", ["fp8_tensor", "nvfp4"])
def test_a_changed_gate_keeps_one_scale_with_up(name, tmp_path):
    source, scale = tmp_path / "codes", "_global_scale" if name == "nvfp4" else "_scale"
    old = quantize(write_small(tmp_path / "floats"), source, name, target="compressed-tensors")
    layer = load_moe(source, 1, dequantize=True)
    layer.experts.gate[...] *= jnp.float32([0.37, 2.3, 1])[:, None, None]
    save_checkpoint(source, tmp_path / "out", {1: layer})
    new = read(tmp_path / "out")
    assert all(new[name_of("gate", e) + scale] == new[name_of("up", e) + scale] for e in range(E))
    # Up's codes change only in the expert whose gate outgrew the scale.
    modules = {key.partition(".weight")[0] + ".weight" for key in changed(new, old)}
    assert modules == {name_of("gate", 0), name_of("gate", 1), name_of("up", 1)}
    assert_close(decoded(load_moe(tmp_path / "out", 1))["gate"], layer.experts.gate[...], 0.12)

    two_scales = jax.tree.map(lambda w: quant.quantize(w, RECIPES[name].weights), WEIGHTS)
    write_weights(layer.experts, jmoe.ExpertWeights(**two_scales))
    with pytest.raises(ValueError, match=r"one scale for gate and up.*layer\.dequantize"):
        save_checkpoint(source, tmp_path / "refused", {1: layer})


@pytest.mark.parametrize("mesh", [None, rare(jax.sharding.AxisType.Explicit)])
def test_training_on_a_checkpoints_own_grid(mesh, tmp_path):
    source, x = int4_checkpoint(tmp_path / "source"), normal(6, SIZE)
    keywords = {"parallel": on_mesh((3,), mesh)} if mesh else {}
    grid, layer = (load_moe(source, 1, dequantize=flag, **keywords) for flag in (False, True))
    np.testing.assert_array_equal(
        jmoe.round_to_grid(layer, grid).experts.up[...], decoded(grid)["up"]
    )

    def loss(layer, grid):
        return jnp.sum((jmoe.round_to_grid(layer, grid).experts.up[...] - WEIGHTS["gate"]) ** 2) / 2

    gradient = jax.jit(nnx.grad(loss))(layer, grid).experts.up[...]
    assert_close(gradient, decoded(grid)["up"] - WEIGHTS["gate"])
    layer.experts.up[...] -= 0.1 * gradient
    trained = jmoe.round_to_grid(layer, grid)
    save_checkpoint(source, tmp_path / "out", {1: trained})
    assert changed(read(tmp_path / "out"), read(source)) == {
        f"{name_of('up', e)}_packed" for e in range(E)
    }
    served = load_moe(tmp_path / "out", 1)
    np.testing.assert_array_equal(decoded(served)["up"], trained.experts.up[...])
    scales = stacked_scales(read(source)).repeat(32, axis=2)
    nearest = np.rint(np.asarray(layer.experts.up[...]) / np.maximum(scales, 1e-9)).clip(-8, 7)
    assert_close(trained.experts.up[...], nearest * scales, 1e-3)
    if mesh:
        assert_close(trained(x)[0], reference.moe(served, x))
    for arguments, message in (((layer, layer), "holds no codes"), ((grid, grid), "dequantize")):
        with pytest.raises(ValueError, match=message):
            jmoe.round_to_grid(*arguments)


def stacked_scales(tensors):
    return np.stack([tensors[f"{name_of('up', e)}_scale"] for e in range(E)]).astype(np.float32)


ATTENTION = "model.layers.0.self_attn."
SETS = {
    "attention": [f"{ATTENTION}{name}_proj.weight" for name in "qkv"],
    "latent": [f"{ATTENTION}{name}.weight" for name in ("q_a_proj", "kv_a_proj_with_mqa")],
    "mlp": [f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up")],
}


@pytest.mark.parametrize("names", SETS.values(), ids=SETS)
def test_a_dense_set_has_one_scale_and_one_format(names, tmp_path):
    fused = dict(zip(names, WEIGHTS.values(), strict=False))
    fused = {name: w[0] for name, w in fused.items()}
    source = write_small(tmp_path / "source", FLOATS | fused)
    tensors = quantize(source, tmp_path / "out", "fp8_tensor", target="vllm", dense=True)
    scale = max(np.abs(w).max() for w in fused.values()) / 448
    np.testing.assert_allclose([tensors[f"{name}_scale"][0] for name in names], scale, rtol=1e-6)

    def quantized(short, target):
        cut = FLOATS | fused | {names[short]: fused[names[short]][:64]}
        found = dict(quantize_stream(cut, format="fp8_block", target=target, dense=True))
        return {found[name].dtype != np.float32 for name in names}

    assert quantized(-1, "vllm") == {True}
    assert quantized(-1, "transformers") == quantized(0, "vllm") == {False}
    with pytest.warns(UserWarning, match="engines keep one scale for"):
        lone = dict(
            quantize_stream(
                {names[0]: fused[names[0]]}, format="fp8_tensor", target="vllm", dense=True
            )
        )
    assert f"{names[0]}_scale" in lone
