"""Each tool's quantized layout loads with the right values and saves, or is refused by name."""

import contextlib
import warnings
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import stored_layouts as stored
from helpers import normal, on_mesh, rare
from hypothesis import given, settings
from hypothesis import strategies as st
from small_checkpoint import write
from stored_layouts import CASES, E4M3, PREFIX, SHAPES, E, H, write_layer

from jmoe import quant
from jmoe.interop import load_moe, load_tensors, save_checkpoint
from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.mapping.declared import declared_layouts
from jmoe.interop.mapping.matrix_shapes import matrix_shapes
from jmoe.interop.mapping.packing import Packing
from jmoe.interop.mapping.quantizer_config import check_quantizer_config
from jmoe.quant.operands import format_of
from jmoe.reference.rounding import decode
from jmoe.testing import relative_error

UP = f"{PREFIX}experts.1.up_proj."


def values_of(layer):
    """Returns each matrix as float32, decoded by the reference."""
    held = {name: getattr(layer.experts, name).get_value() for name in SHAPES}
    return {n: decode(w) if hasattr(w, "scales") else np.array(w) for n, w in held.items()}


def contents(folder):
    return {n: (t.dtype, t.shape, t.tobytes()) for n, t in load_tensors(folder).items()}


def assert_equal(actual, expected):
    for name in SHAPES:
        np.testing.assert_allclose(actual[name], expected[name], rtol=2e-7, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_a_layout_loads_as_its_values_and_saves_unchanged(name, tmp_path):
    config, produce, format = CASES[name]
    expected = write_layer(source := tmp_path / "source", produce, config)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer = load_moe(source, 0)
    assert ["load as floats" in str(each.message) for each in caught] == [True] * (format is None)
    held = (getattr(layer.experts, name).get_value() for name in SHAPES)
    assert set(map(format_of, held)) == {format}
    assert_equal(values_of(layer), expected)
    if format is not None:  # Floats take the longer way of the next test.
        save_checkpoint(source, tmp_path / "out", {0: layer})
        assert contents(tmp_path / "out") == contents(source)


@pytest.mark.parametrize("name", CASES)
def test_a_matrix_that_no_config_describes_gets_its_shape_from_its_layout(name, tmp_path):
    write_layer(tmp_path, CASES[name].produce, CASES[name].config)
    checkpoint = Checkpoint(tmp_path)
    modules = {f"{PREFIX}experts.{e}.{n}_proj": s for e in range(E) for n, s in SHAPES.items()}
    expected = {f"{module}.weight": shape for module, shape in modules.items()}
    assert matrix_shapes(checkpoint, checkpoint.names) == expected


def check_training_and_saving(source, out, bound):
    """Changes half of a matrix, and expects it back within `bound`, and the rest to the bit."""
    layer = load_moe(source, 0, dequantize=True)
    save_checkpoint(source, out, {0: layer})
    assert contents(out) == contents(source)

    wanted = values_of(layer)
    # The new values are small enough for a global scale, which would otherwise move all the rest.
    wanted["up"][1, ::2] = normal(*wanted["up"][1, ::2].shape, scale=wanted["up"].std() / 4)
    layer.experts.up[...] = jnp.asarray(wanted["up"])
    save_checkpoint(source, out, {0: layer}, overwrite=True)
    found = values_of(load_moe(out, 0, dequantize=True))
    assert relative_error(found["up"][1, ::2], wanted["up"][1, ::2]) < bound
    assert [part[:2] for part in contents(out).values()] == [
        part[:2] for part in contents(source).values()
    ]
    return found, wanted


QUICK = "GPTQ, reordered", "AWQ", "W4A16_AWQ, smoothed"


@pytest.mark.parametrize("name", [rare(name, unless=name in QUICK) for name in CASES])
def test_trained_weights_are_saved_in_the_stored_layout(name, tmp_path):
    config, produce, format = CASES[name]
    write_layer(source := tmp_path / "source", produce, config)
    bound = 0.01 if format and format.element.endswith("8") else 0.16
    found, wanted = check_training_and_saving(source, tmp_path / "out", bound)
    found["up"][1, ::2] = wanted["up"][1, ::2]
    assert_equal(found, wanted)


def write_stacked(folder, model_type, algorithm):
    """Writes experts as ModelOpt stacks them: transposed, and with one scale for all experts."""
    rng, is_llama = np.random.default_rng(0), model_type == "llama4_text"
    prefix, width = f"model.layers.0.{'feed_forward' if is_llama else 'mlp'}.", stored.WIDTH
    tensors, values = {"router.weight": normal(E, H)}, {}
    for name, (n, k) in {"gate_up_proj": (2 * width, H), "down_proj": (H, width)}.items():
        if algorithm == "NVFP4":
            parts, values[name] = zip(*(stored.nvfp4()(rng, n, k) for _ in range(E)), strict=True)
            codes, scales = (
                np.stack([p[key].T for p in parts]) for key in ("weight", "weight_scale")
            )
            tensors[f"experts.{name}_weight_scale_2"] = parts[0]["weight_scale_2"]
        else:
            codes, scales = normal(E, k, n, scale=100).astype(E4M3), np.float32(1e-3)
            values[name] = np.float32(codes).swapaxes(1, 2) * scales
        tensors |= {f"experts.{name}": codes, f"experts.{name}_weight_scale": scales}
        tensors[f"experts.{name}_input_scale"] = np.float32(k / 1024)
        tensors |= {} if is_llama else {f"experts.{name}_bias": normal(E, n)}
    shared = {f"shared_expert.{n}_proj.weight": normal(*shape) for n, shape in SHAPES.items()}
    tensors |= shared if is_llama else {"router.bias": normal(E)}
    config = {"model_type": model_type, "hidden_size": H, "intermediate_size": width}
    config |= {"num_local_experts": E, "num_experts_per_tok": 1, "num_hidden_layers": 1}
    tensors = {prefix + name: tensor for name, tensor in tensors.items()}
    write(folder, tensors, config, quantization_config=stored.modelopt_config(algorithm))
    both = np.stack(values["gate_up_proj"])
    gate, up = np.split(both, 2, axis=1) if is_llama else (both[:, ::2], both[:, 1::2])
    return {"gate": gate, "up": up, "down": np.stack(values["down_proj"])}


@pytest.mark.parametrize("model_type", ["llama4_text", "gpt_oss"])
@pytest.mark.parametrize(("algorithm", "recipe"), [("NVFP4", "nvfp4"), ("FP8", "fp8_tensor")])
def test_modelopts_stacked_experts(model_type, algorithm, recipe, tmp_path):
    expected = write_stacked(source := tmp_path / "source", model_type, algorithm)
    layer = load_moe(source, 0, recipe=recipe)
    assert_equal(values_of(layer), expected)
    assert layer.experts.input_scale[...].tolist() == [H / 1024] * E
    assert layer.experts.hidden_scale[...].tolist() == [stored.WIDTH / 1024] * E
    save_checkpoint(source, tmp_path / "out", {0: layer})
    assert contents(tmp_path / "out") == contents(source)

    layer.experts.hidden_scale[...] *= np.float32([1, 2])
    with pytest.raises(ValueError, match="is one scale for all experts, but the layer has several"):
        save_checkpoint(source, tmp_path / "refused", {0: layer})


@pytest.mark.parametrize(("algorithm", "bound"), [("NVFP4", 0.16), rare("FP8", 0.04)])
def test_an_expert_that_outgrows_the_scale_of_its_stack_raises_it(algorithm, bound, tmp_path):
    write_stacked(source := tmp_path / "source", "gpt_oss", algorithm)
    check_training_and_saving(source, out := tmp_path / "out", bound)
    layer = load_moe(source, 0, dequantize=True)
    layer.experts.up[...] *= np.float32([1, 5])[:, None, None]
    save_checkpoint(source, out, {0: layer}, overwrite=True)
    found, wanted = values_of(load_moe(out, 0)), values_of(layer)
    assert max(relative_error(found[n][e], wanted[n][e]) for n in SHAPES for e in range(E)) < bound


def test_each_device_unpacks_its_own_shard(tmp_path):
    expected = write_layer(tmp_path, stored.awq, stored.AWQ_CONFIG)
    layer = load_moe(tmp_path, 0, parallel=on_mesh((1, 4, 2), num_slots=4))
    assert layer.experts.down.zero_points[...].addressable_shards[0].data.shape == (1, H, 1)
    slots = np.asarray(layer.slot_experts[...])
    assert_equal(values_of(layer), {name: w[slots] for name, w in expected.items()})


def test_a_static_scale_serves_only_the_activations_that_it_was_made_for(tmp_path):
    config, produce, format = CASES["W4A8_NVFP4_FP8"]
    write_layer(tmp_path, produce, config)
    layer = load_moe(tmp_path, 0, recipe=quant.Recipe(format, quant.FP8_TENSOR))
    assert layer.experts.input_scale[...].tolist() == [0.25] * E
    assert (
        load_moe(tmp_path, 0, recipe=quant.Recipe(format, quant.NVFP4)).experts.input_scale is None
    )

    config, produce, _ = CASES["NVFP4_AWQ"]  # Its scale is for the input after smoothing.
    write_layer(tmp_path, produce, config)
    assert load_moe(tmp_path, 0, recipe="nvfp4", dequantize=True).experts.input_scale is None


def test_gptq_does_not_get_a_new_zero_point_of_zero(tmp_path):
    write_layer(source := tmp_path / "source", stored.gptq(), stored.gptq_config())
    layer = load_moe(source, 0)
    layer.experts.up.zero_points[...] *= 0
    with pytest.raises(ValueError, match="cannot hold a new zero point of 0"):
        save_checkpoint(source, tmp_path / "out", {0: layer})


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("GPTQ", stored.gptq_config(3), "quantized as GPTQ with 3 bits, which jmoe does not read"),
        ("AWQ", stored.AWQ_CONFIG | {"bits": 8}, "quantized as AWQ with 8 bits"),
        ("compressed W8A16", stored.compressed_config(6), "as compressed-tensors 6-bit int"),
        ("compressed W8A8", stored.compressed_config(4, "int-quantized"), "INT4 as int-quantized"),
        ("Quark INT4", stored.quark_config(("uint4", "per_group")), "as Quark uint4 per_group"),
        ("W4A16_AWQ", stored.modelopt_config("W4A8_AWQ"), "has quant_algo='W4A8_AWQ'"),
        # The config and the tensors disagree.
        ("AWQ", stored.gptq_config(), r"qweight' has shape \[128, 8\].* read as GPTQ INT4"),
        ("GPTQ", stored.AWQ_CONFIG, r"qweight' has shape \[16, 64\].* read as AWQ"),
        ("AWQ", {"quant_method": "fp8"}, "fits none of the layouts that the quantization config"),
        ("AWQ", stored.AWQ_CONFIG | {"group_size": 64}, r"scales' has shape \[4, 64\]"),
        ("GPTQ", stored.gptq_config(sym=True), "zero points other than 8, but .* symmetric"),
        ("compressed INT4, zero points", stored.compressed_config(), "zero points other than 8"),
        (
            "compressed W8A16",
            stored.compressed_config(8, symmetric=False),
            "no tensor .*zero_point",
        ),
        ("compressed W8A16", stored.compressed_config(8, actorder="group"), "no tensor .*g_idx"),
        ("compressed W8A16", stored.compressed_config(), r"has shape \[64, 32\]"),
        # These bytes and scales would also pass for MXFP4.
        ("w4afp8", {"quant_method": "w4afp8"}, r"has shape \[64, 4\].* read as w4afp8"),
        ("w4afp8", stored.modelopt_config("NVFP4"), "fits none of the layouts"),
        ("NVFP4_AWQ", stored.modelopt_config("NVFP4"), "pre_quant_scale' in an MoE layer"),
    ],
)
def test_another_config_is_refused_with_the_name_of_the_format(name, config, message, tmp_path):
    write_layer(tmp_path, CASES[name].produce, config)
    with pytest.raises(ValueError, match=message):
        load_moe(tmp_path, 0)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("AWQ", f"{UP}qzeros", None, "no tensor .*1.up_proj.qzeros"),
        ("AWQ", f"{UP}qzeros", lambda t: t[:, 1:], r"qzeros' has shape \[4, 7\]"),
        ("AWQ", f"{UP}scales", lambda t: 0 * t, "above zero; quantize the model again with awq"),
        ("GPTQ", f"{UP}g_idx", lambda t: t + 1, "does not put 32 columns into each block"),
        ("GPTQ", f"{UP}g_idx", lambda t: t[1:], r"g_idx' has shape \[127\]"),
        ("GPTQ", f"{UP}bias", lambda t: t + 1, "bias' in an MoE layer"),
        ("NVFP4_AWQ", f"{UP}pre_quant_scale", lambda t: 0 * t, "a factor that is not finite"),
        ("NVFP4_AWQ", f"{UP}weight_scale_2", lambda t: -t, "must be finite and above zero"),
        ("Quark INT4", f"{UP}weight_scale", lambda t: np.inf * t, "must be finite"),
        ("GPTQ", f"{PREFIX}gate.qweight", lambda _: np.int32([0]), "only the experts' matrices"),
    ],
)
def test_a_damaged_tensor_is_named(name, tensor, change, message, tmp_path):
    config, produce, _ = CASES[name]
    write_layer(tmp_path / "whole", produce, config)
    tensors = dict(load_tensors(tmp_path / "whole"))
    old = tensors.pop(tensor, None)
    tensors |= {tensor: change(old)} if change else {}
    write(tmp_path / "damaged", tensors, stored.CONFIG, quantization_config=config)
    with pytest.raises(ValueError, match=message):
        load_moe(tmp_path / "damaged", 0)


KEYS = ["bits", "group_size", "sym", "zero_point", "dynamic", "packing_format", "quant_algo"]
KEYS += ["quantization", "quantized_layers", "config_groups", "weights", "num_bits", "type"]
KEYS += ["block_structure", "global_quant_config", "weight", "dtype", "qscheme", "export"]
JSON = st.recursive(
    st.sampled_from(
        [None, True, -1, 0, 4, 8, 32, 0.5, "int", "float", "NVFP4", "fp4", "per_group"]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=6,
)


@settings(max_examples=150)
@given(
    name=st.sampled_from(list(CASES)),
    changes=st.dictionaries(st.sampled_from(KEYS), JSON, max_size=2),
)
def test_a_malformed_config_raises_nothing_but_a_value_error(name, changes):
    model = SimpleNamespace(source="model", quantization=CASES[name].config | changes)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError):
        check_quantizer_config(model, is_plain=False)
        declared = declared_layouts(model)
        assert declared.layouts or declared.unsupported or changes["bits"] >= 16


@given(
    packing=st.builds(
        Packing,
        st.sampled_from([4, 8]),
        is_interleaved=st.booleans(),
        flips_top_bit=st.booleans(),
        is_less_one=st.booleans(),
    ),
    words=st.lists(st.integers(-(2**31), 2**31 - 1), min_size=2, max_size=2),
)
def test_packing_undoes_unpacking(packing, words):
    codes = packing.unpack(np.int32(words))
    assert codes.shape == (64 // packing.bits,)
    assert codes.max() < 2**packing.bits
    assert packing.pack(codes, np.dtype(np.int32)).tolist() == words
