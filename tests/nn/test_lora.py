"""LoRA on a layer's experts: the numbers on each backend and mesh, merging, and what is refused."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import (
    CONFIG,
    DISPATCHES,
    abstract_qwen3,
    assert_close,
    make_layer,
    normal,
    on_mesh,
    rare,
    routings,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from lora_layers import merged_in_numpy, with_adapter
from numpy_layers import abstract_layer, numpy_layer

import jmoe
from jmoe.backends.cpu import library
from jmoe.testing import assert_matches_reference, relative_error

X = normal(24, CONFIG.hidden_size)
SHARED = {"shared_intermediate_size": 8, "shared_gate": True}
needs_cpu_kernels = pytest.mark.skipif(bool(library.load().failure), reason="needs the CPU kernels")


def _loss(layer, x, keywords):
    y = layer(x, **keywords)[0]
    return jnp.sin(y.astype(jnp.float32)).sum(), y


ADAPTER_AND_X = nnx.DiffState(0, nnx.LoRAParam), 1
step = jax.jit(nnx.grad(_loss, argnums=ADAPTER_AND_X, has_aux=True))
output = jax.jit(lambda layer, x: layer(x)[0])


def test_a_new_adapter_changes_nothing_and_starts_as_pefts_does():
    layer = numpy_layer()
    before = output(layer, X)
    layer.add_lora(3, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(output(layer, X), before, atol=1e-6)
    factors = nnx.to_pure_dict(nnx.state(layer, nnx.LoRAParam))["experts"]
    assert {name: x.shape for name, x in factors.items()} == {
        "gate_up_lora_a": (8, 3, 48),
        "gate_lora_b": (8, 20, 3),
        "up_lora_b": (8, 20, 3),
        "down_lora_a": (8, 3, 20),
        "down_lora_b": (8, 48, 3),
    }
    a = np.asarray(factors["gate_up_lora_a"])
    assert 0.95 < np.abs(a).max() * 48**0.5 <= 1
    assert len(np.unique(a[:, 0, 0])) == 8
    assert "experts.down_lora_b=float32[8, 48, 3]" in re.sub(r"\x1b\[[\d;]*m", "", repr(layer))


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**31), share_masked=st.floats(0, 0.9), experts=st.integers(1, 8))
def test_gradients_are_those_of_the_merged_matrices_by_the_chain_rule(seed, share_masked, experts):
    rng = np.random.default_rng(seed)
    layer, plain = with_adapter(numpy_layer()), numpy_layer()
    for name, w in merged_in_numpy(layer.experts).items():
        getattr(plain.experts, name).set_value(w)
    mask = (rng.random(len(X)) >= share_masked) | (np.arange(len(X)) == 0)
    x = np.where(mask[:, None], normal(*X.shape, seed=seed), np.nan)
    keywords = {"mask": mask, "expert_ids": rng.integers(0, experts, (len(X), 2), np.int32)}
    factors = {n: np.array(v[...]) for n, v in nnx.state(layer.experts, nnx.LoRAParam).items()}
    for name in factors:  # The factors of an expert without tokens must reach no result.
        getattr(layer.experts, name).set_value(
            np.where(np.arange(8)[:, None, None] < experts, factors[name], np.nan)
        )

    (found, dx), y = step(layer, x, keywords)
    (whole, plain_dx), plain_y = _plain_step(plain, x, keywords)
    dw = {name: 2 * np.asarray(v[...]) for name, v in whole["experts"].items()}
    expected = {
        "gate_up_lora_a": sum(factors[f"{n}_lora_b"].mT @ dw[n] for n in ("gate", "up")),
        "gate_lora_b": dw["gate"] @ factors["gate_up_lora_a"].mT,
        "up_lora_b": dw["up"] @ factors["gate_up_lora_a"].mT,
        "down_lora_a": factors["down_lora_b"].mT @ dw["down"],
        "down_lora_b": dw["down"] @ factors["down_lora_a"].mT,
    }
    assert_close((y, dx, nnx.to_pure_dict(found)["experts"]), (plain_y, plain_dx, expected))


_plain_step = jax.jit(nnx.grad(_loss, argnums=(0, 1), has_aux=True))


@pytest.mark.parametrize(
    ("keywords", "frozen"),
    [
        ({"backend": "xla", "expert_bias": True}, False),
        ({"recipe": "mxfp4", "dtype": jnp.bfloat16, **SHARED}, True),
        ({"recipe": "fp8_block"}, False),
        ({"recipe": jmoe.quant.Recipe(activations=jmoe.quant.FP8_TILE)}, False),
        ({"activation": "relu2", "routing": jmoe.routing.TopK(2, weigh_inputs=True)}, False),
    ],
    ids=["xla", "mxfp4", "fp8", "straight-through", "weighed inputs"],
)
def test_matches_the_reference(keywords, frozen):
    layer = with_adapter(numpy_layer(**keywords))
    if frozen:
        layer.quantize()
    assert_matches_reference(layer, X)


@pytest.mark.parametrize("dispatch", [rare(d, unless=d == "all_to_all") for d in DISPATCHES])
def test_a_mesh_with_replicas_gives_what_one_device_does(dispatch):
    """All tokens go to one expert in the second case, which takes further rounds."""
    slots = None if dispatch == "split_active" else 10
    parallel = on_mesh((2, 2, 2), AxisType.Explicit, dispatch=dispatch, fsdp=True, num_slots=slots)
    single, layer = (with_adapter(make_layer(parallel=p, **SHARED)) for p in (None, parallel))
    for case in ("zipf", "all to one"):
        keywords = routings(X.shape[:1], 8)[case]
        with jax.set_mesh(parallel.mesh):
            (found, dx), y = step(layer, X, keywords)
        actual = jax.device_get(((jmoe.by_expert(layer, found), dx), y))
        assert_close(actual, step(single, X, keywords))


def test_factors_are_sharded_like_their_experts_and_move_with_them():
    parallel = on_mesh((2, 2, 2), fsdp=True, num_slots=10)
    layer = make_layer(parallel=parallel)
    layer.add_lora(3, rngs=nnx.Rngs(0))
    shards = {
        name: v[...].addressable_shards[0].data.shape
        for name, v in nnx.state(layer.experts, nnx.LoRAParam).items()
    }
    assert shards == {
        "gate_up_lora_a": (5, 3, 24),
        "gate_lora_b": (5, 10, 3),
        "up_lora_b": (5, 10, 3),
        "down_lora_a": (5, 3, 10),
        "down_lora_b": (5, 24, 3),
    }
    single = numpy_layer()
    single.add_lora(3, rngs=nnx.Rngs(0))
    by_expert = np.asarray(single.experts.down_lora_a[...])
    for slots in (layer.placement.slot_experts, np.array([7, 6, 5, 4, 3, 2, 1, 0, 7, 6])):
        layer.set_placement(jmoe.parallel.Placement(slots, num_experts=8, num_ranks=2))
        np.testing.assert_array_equal(layer.experts.down_lora_a[...], by_expert[slots])


@needs_cpu_kernels
@pytest.mark.parametrize("placed", [False, True])
def test_no_gradient_of_a_frozen_matrix_is_traced(placed):
    parallel = on_mesh((2,), num_slots=10) if placed else None
    layer = abstract_layer(parallel=parallel, backend="cpu")
    layer = nnx.eval_shape(lambda each: each.add_lora(3, rngs=nnx.Rngs(0)) or each, layer)

    def count(traced):
        """Counts the kernels whose result has the shape of one device's matrices."""
        shape = rf"f32\[{5 if placed else 8},(20,48|48,20)\]"
        return len(re.findall(shape + r"\S* = jmoe_cpu", str(traced.jaxpr)))

    assert count(_plain_step.trace(layer, X, {})) >= 3
    assert count(step.trace(layer, X, {})) == 0


@needs_cpu_kernels
def test_a_step_on_mxfp4_qwen3_needs_at_most_half_as_much_memory_again():
    frozen, x = abstract_qwen3("cpu", "mxfp4", True), jax.ShapeDtypeStruct((4096, 2048), "bfloat16")
    adapted = nnx.eval_shape(lambda each: each.add_lora(16, rngs=nnx.Rngs(0)) or each, frozen)
    before, after = (
        step.lower(layer, x, {}).compile().memory_analysis().temp_size_in_bytes
        for layer in (frozen, adapted)
    )
    assert before < after <= 1.5 * before


@pytest.mark.newest
def test_a_view_without_the_adapter_is_the_original_program():
    plain, layer = numpy_layer(), with_adapter(numpy_layer())
    reference_policy = nnx.view(layer, use_lora=False)
    np.testing.assert_array_equal(output(reference_policy, X), output(plain, X))
    assert relative_error(output(layer, X), output(plain, X)) > 0.1
    assert reference_policy.experts.up is layer.experts.up
    assert nnx.view(reference_policy, use_lora=True)._parameters().experts.up_lora_b is not None


@pytest.mark.newest
def test_merging_floats_loses_nothing():
    layer = with_adapter(numpy_layer(**SHARED))
    expected = [merged_in_numpy(part) for part in (layer.experts, layer.shared)]
    layer.merge_lora()
    for part, matrices in zip((layer.experts, layer.shared), expected, strict=True):
        assert_close({name: getattr(part, name)[...] for name in matrices}, matrices, 1e-6)
    assert nnx.graphdef(layer) == nnx.graphdef(numpy_layer(**SHARED))


def test_merging_into_codes_says_how_much_it_loses():
    layer = with_adapter(numpy_layer(recipe="mxfp4"), alpha=0.3)
    layer.quantize()

    def dequantized():
        (copy := nnx.clone(layer)).dequantize()
        return copy.experts

    def flat(matrices):
        return np.concatenate([np.ravel(matrices[name][...]) for name in ("gate", "up", "down")])

    before, wanted = flat(vars(dequantized())), flat(merged_in_numpy(dequantized(), 0.1))
    with pytest.warns(
        UserWarning, match="rounds the adapter's change .* with an error of"
    ) as caught:
        layer.merge_lora()
    error = relative_error(flat(vars(dequantized())) - before, wanted - before)
    assert f" {error:.0%} of that change" in str(caught[0].message)
    assert caught[0].filename == __file__
    assert not nnx.state(layer, nnx.LoRAParam)


@pytest.mark.filterwarnings("ignore:merging rounds")
@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_merging_on_a_mesh_keeps_the_sharding(recipe):
    parallel = on_mesh((2, 2, 2), AxisType.Explicit, fsdp=True)
    sizes = {"hidden_size": 64, "intermediate_size": 64}
    single, layer = (with_adapter(numpy_layer(p, **sizes)) for p in (None, parallel))
    for each in (single, layer) if recipe else ():
        each.quantize(recipe)
    before = jax.tree.leaves(nnx.state(layer.experts, nnx.Not(nnx.LoRAParam)))
    single.merge_lora()
    layer.merge_lora()
    for old, new in zip(before, jax.tree.leaves(layer.experts), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, 3)
    assert_close(*(jax.device_get(nnx.state(each.experts)) for each in (layer, single)))


def test_a_stack_takes_an_adapter_for_each_layer():
    stack = jax.tree.map(lambda w: jnp.stack([w, w]), numpy_layer())
    stack.add_lora(3, rngs=nnx.Rngs(0))
    a = np.asarray(stack.experts.down_lora_a[...])
    assert a.shape == (2, 8, 3, 20)
    assert len(np.unique(a[..., 0, 0])) == 16
    with pytest.raises(ValueError, match="not stacked on leading axes"):
        jax.tree.map(lambda w: np.stack([w, w], 1), numpy_layer()).add_lora(3, rngs=nnx.Rngs(0))


def test_a_stack_trains_its_adapters_under_scan_and_remat():
    layers = [with_adapter(numpy_layer()), with_adapter(numpy_layer())]
    layers[1].experts.up_lora_b[...] *= -1
    for layer in layers:
        layer.quantize("w4a16")
    stack = jax.tree.map(lambda *arrays: np.stack(arrays), *layers)

    def loss(stack):
        block = nnx.remat(lambda x, layer: x + layer(x)[0])
        return jnp.sin(nnx.scan(block, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(X, stack)).sum()

    def unrolled(layers):
        x = X + layers[0](X)[0]
        return jnp.sin(x + layers[1](x)[0]).sum()

    wrt = nnx.DiffState(0, nnx.LoRAParam)
    expected = jax.jit(nnx.grad(unrolled, argnums=wrt))(nnx.List(layers))
    expected = jax.tree.map(lambda *arrays: np.stack(arrays), expected[0], expected[1])
    assert_close(jax.jit(nnx.grad(loss, argnums=wrt))(stack), expected)


def test_one_filter_finds_these_adapters_and_those_of_dense_layers():
    """Qwix and Flax adapt only dense layers, with the same type of variable."""

    def make():
        rngs = nnx.Rngs(0)
        linear, moe = nnx.LoRALinear(48, 48, lora_rank=2, rngs=rngs), jmoe.MoE(CONFIG, rngs=rngs)
        jmoe.apply_lora(model := nnx.Dict(linear=linear, moe=moe), 2, rngs=rngs)
        return model

    assert sorted(nnx.state(nnx.eval_shape(make), nnx.LoRAParam)) == ["linear", "moe"]


def test_calibration_sees_the_adapter():
    layer, merged = (with_adapter(numpy_layer(), alpha=30.0) for _ in range(2))
    merged.merge_lora()
    for each in (layer, merged):
        jmoe.apply_recipe(each, "fp8_tensor")
        each.calibrate(X)
    assert_close(layer.experts.hidden_scale[...], merged.experts.hidden_scale[...])
    assert len(nnx.state(layer.experts, nnx.LoRAParam)) == 5


def test_apply_lora_changes_all_layers_or_none():
    model = nnx.Dict(layers=nnx.List([numpy_layer() for _ in range(3)]))
    assert jmoe.apply_lora(model, 3, exclude="layers.[01]", rngs=nnx.Rngs(0)) == ["layers.2"]
    with pytest.raises(ValueError, match=r"layer 'layers\.2': .* has an adapter already"):
        jmoe.apply_lora(model, 3, rngs=nnx.Rngs(0))
    assert list(nnx.state(model, nnx.LoRAParam)["layers"]) == [2]


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"rank": 0}, ValueError, "rank=0 must be an integer"),
        ({"alpha": 0}, ValueError, "alpha=0 must be"),
        ({"rngs": 0}, TypeError, "rngs must be an nnx.Rngs"),
        ({"param_dtype": jnp.int8}, TypeError, "param_dtype has dtype int8"),
    ],
)
def test_bad_arguments_leave_the_layer_without_an_adapter(keywords, error, message):
    layer = numpy_layer()
    with pytest.raises(error, match=message):
        layer.add_lora(**{"rank": 2, "rngs": nnx.Rngs(0), **keywords})
    with pytest.raises(ValueError, match="no adapter to merge"):
        layer.merge_lora()
