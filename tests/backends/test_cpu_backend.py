"""What is particular to the `cpu` backend. tests/cpu_kernels/ tests its C++ alone."""

import dataclasses
import importlib.util
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backend_suite import training_step
from flax import nnx
from helpers import (
    CPU_BACKENDS,
    ROOT,
    abstract_qwen3,
    assert_close,
    assert_within,
    make_layer,
    normal,
    random_routing,
    random_weights,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding

import jmoe
from benchmarks.common.shapes import SHAPES
from jmoe import cli, quant, reference
from jmoe.backends import registry
from jmoe.backends.cpu import epilogues, library
from jmoe.backends.cpu.backend import WINDOW_ROWS
from jmoe.backends.cpu.calls import GatherCall
from jmoe.backends.grouped.permute import permute
from jmoe.quant import Format
from jmoe.quant.elements import ELEMENTS
from jmoe.quant.operands import LazyQuantized, View
from jmoe.testing import tolerance
from jmoe.weights import MATRICES

pytestmark = [
    pytest.mark.newest,
    pytest.mark.skipif(not CPU_BACKENDS, reason="the CPU kernels were not built"),
]
each_instruction_set = pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
BF16, F32 = jnp.bfloat16, jnp.dtype(jnp.float32)
FORMATS = {name: found for name, found in vars(quant).items() if isinstance(found, Format)}


def output(layer, x):
    return layer(x)[0]


def loss(layer, x):
    return jnp.sum(jnp.sin(output(layer, x)))


def has_kernels(lowered):
    return "custom_call @jmoe_" in lowered.as_text()


def test_auto_takes_it_for_every_gemm():
    layer, x = make_layer(), normal(5, 48)
    assert "backend     cpu" in layer.explain(5)
    text = jax.jit(jax.grad(loss, (0, 1))).lower(layer, x).as_text()
    counts = [text.count(f"@jmoe_{name}(") for name in ("gather_gemm", "gemm_combine", "wgrad")]
    assert counts == [2, 2, 3]
    assert "stablehlo.while" not in text


@each_instruction_set
@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "bound"),
    [("float32", "float32", 1e-6), ("float16", "float16", 2e-3), ("bfloat16", "float32", 1e-2)],
)
def test_both_passes_in_each_dtype(backend, dtype, weight_dtype, bound):
    ids = np.random.default_rng(0).permutation(np.repeat([0, 1, 3], [400, 3, 17])).reshape(-1, 2)
    routing = dataclasses.replace(random_routing(210, 4, 2), expert_ids=ids)
    weights = random_weights(4, 45, 397, dtype=jnp.dtype(weight_dtype), biases=True)
    arguments = normal(210, 397), routing, weights, normal(210, 397, seed=1)
    actual = training_step(jmoe.fused_moe, dtype=dtype, backend=backend)(*arguments)
    expected = training_step(reference.fused_moe, dtype=dtype)(*arguments)
    assert_close(actual, expected, bound)


def kernels_read(weights, rows):
    """The first `rows` columns of one expert's weights, from a GEMM with an identity."""
    perm = permute(np.zeros((rows, 1), int), 1, tile_m=1, rows_per_expert=rows)
    eye = np.eye(rows, weights.shape[2], dtype=np.float32)
    return GatherCall(F32, 1, F32).native(perm, eye, [weights])[0].T


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_codes_and_master_weights_read_as_quantize_makes_them(format):
    w = normal(1, 131, 273) * np.logspace(-3, 3, 273, dtype=np.float32)
    w[0, 7] = 0
    codes = quant.quantize(w, format)
    expected = np.asarray(codes.dequantize()[0])

    @jax.jit
    def read(*operands):
        return [kernels_read(operand, rows) for operand in operands for rows in (3, 273)]

    for name in library.load().instruction_sets:
        with library.forced_instruction_set(name):
            for actual in read(codes, LazyQuantized(w, format)):
                np.testing.assert_allclose(actual, expected[:, : actual.shape[1]], rtol=3e-7)


def test_forcing_an_instruction_set_changes_the_kernels_of_a_compiled_program():
    perm, names = permute(np.zeros((1, 1), int), 1, tile_m=1, rows_per_expert=1), {}
    call = GatherCall(jnp.dtype(BF16), 1, F32)
    run = jax.jit(lambda x, w: call.native(perm, x, [w])[0])
    for name in library.load().instruction_sets:
        with library.forced_instruction_set(name):
            # Each one adds the products in another order.
            y = run(normal(1, 512, dtype=BF16), normal(1, 256, 512, dtype=BF16))
            names[np.asarray(y).tobytes()] = name
    assert tuple(names.values()) == library.load().instruction_sets


@settings(max_examples=12)
@given(
    sizes=st.lists(st.integers(0, 30), min_size=1, max_size=4).filter(any),
    shape=st.tuples(st.integers(1, 150), st.integers(1, 420)),
    element=st.sampled_from(["e4m3", "e5m2", "e2m1", "int4"]),
    block=st.tuples(*[st.sampled_from([None, 1, 3, 8, 32, 48, 128])] * 2),
    scale=st.sampled_from(["float32", "ue8m0", "ue8m0_floor", "e4m3"]),
)
def test_any_format_and_size_matches_numpy(sizes, shape, element, block, scale):
    codes = quant.quantize(normal(len(sizes), *shape), Format(element, block, scale))
    x, dy = normal(sum(sizes), shape[1]), normal(sum(sizes), shape[0], seed=1)

    @jax.jit
    def run(x, codes):
        y, pull_back = jax.vjp(lambda x: jmoe.grouped_matmul(x, codes, np.array(sizes)), x)
        return y, pull_back(dy)[0]

    w = np.repeat(np.asarray(codes.dequantize(), np.float64), sizes, axis=0)
    assert_close(run(x, codes), (np.einsum("mk,mnk->mn", x, w), np.einsum("mn,mnk->mk", dy, w)))


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "halves", [(None, None), (range(20), range(20, 40)), (range(0, 40, 2), range(1, 40, 2))]
)
def test_views_give_what_their_copies_give(backend, is_transposed, halves):
    def laid_out(w):
        return jnp.asarray(w).mT if is_transposed else jnp.asarray(w)

    weights, fused = random_weights(4, 20, 48), np.zeros((4, 40, 48), np.float32)
    views = {name: View(laid_out(getattr(weights, name)), None, is_transposed) for name in MATRICES}
    if halves[0]:
        fused[:, halves[0]], fused[:, halves[1]] = weights.gate, weights.up
        views["gate"], views["up"] = (View(laid_out(fused), h, is_transposed) for h in halves)
    x, routing = normal(9, 48), random_routing(9, 4, 2)
    actual = jmoe.fused_moe(x, routing, jmoe.ExpertWeights(**views), backend=backend)
    assert_close(actual, reference.fused_moe(x, routing, weights))


_DIGEST = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, numpy as np, jmoe
from helpers import normal, random_routing, random_weights, with_gradients
arguments = normal(150, 200), random_routing(150, 20, 2), random_weights(20, 136, 200)
step = jax.jit(with_gradients(jmoe.fused_moe, backend="cpu"))
results = step(*arguments, normal(150, 200, seed=1))
print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in results.values())).hexdigest())
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_one_core_gives_the_same_bits_as_all():
    environment = os.environ | {
        "XLA_FLAGS": "",
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests"])),
    }
    one, many = (
        subprocess.check_output([sys.executable, "-c", _DIGEST, cores], env=environment)
        for cores in ("1", "1000")
    )
    assert one == many


@pytest.mark.parametrize(
    ("recipe", "frozen"), [(None, False), ("fp8_block", False), ("mxfp4", True)]
)
def test_no_expert_is_copied_to_decode(recipe, frozen):
    x = jax.ShapeDtypeStruct((1, 2048), BF16)
    compiled = jax.jit(output).lower(abstract_qwen3("cpu", recipe, frozen), x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5e6  # An expert's matrix is 3 MB.


def temporaries(function, layer):
    x = jax.ShapeDtypeStruct((4096, layer.config.hidden_size), BF16)
    return jax.jit(function).lower(layer, x).compile().memory_analysis().temp_size_in_bytes


def test_a_long_batch_needs_little_memory():
    assert temporaries(output, abstract_qwen3("cpu")) < 80e6


@pytest.mark.parametrize("shape", ["qwen3", "granite"])
def test_training_needs_no_more_memory_than_on_xla(shape):
    def step_temporaries(backend):
        layer = nnx.eval_shape(
            lambda: jmoe.MoE(SHAPES[shape], backend=backend, param_dtype=BF16, rngs=nnx.Rngs(0))
        )
        return temporaries(jax.grad(loss, (0, 1)), layer)

    assert step_temporaries("cpu") <= step_temporaries("xla")


@pytest.mark.parametrize(("dtype", "num_ranks"), [(BF16, None), (F32, 2)])
def test_the_backward_epilogue_goes_through_in_windows(dtype, num_ranks, monkeypatch):
    monkeypatch.setattr(epilogues, "WINDOW_VALUES", 3 * 27)  # The last window repeats a row.
    weights = random_weights(4, 27, 40, dtype=dtype, biases=True)
    x, cotangent = normal(22, 40, dtype=dtype), normal(22, 40, seed=1, dtype=dtype)
    arguments = x, random_routing(22, 4, 2), weights, cotangent
    mesh = num_ranks and jax.make_mesh((num_ranks,), ("expert",), (jax.sharding.AxisType.Auto,))
    step = training_step(jmoe.fused_moe, parallel=mesh and jmoe.parallel.ExpertParallel(mesh))
    assert "dynamic_update_slice" in step.lower(*arguments).as_text()
    assert_within(
        step(*arguments), training_step(reference.fused_moe)(*arguments), tolerance(dtype)
    )


def test_a_format_without_kernels_goes_to_xla(monkeypatch):
    monkeypatch.setitem(ELEMENTS, "new", ELEMENTS["e4m3"])
    recipe = quant.Recipe(weights=dataclasses.replace(quant.FP8_BLOCK, element="new"))
    explained = make_layer(recipe=recipe).explain(5)
    assert "backend     xla" in explained
    assert "no kernel for new codes with float32 scales" in explained


@pytest.mark.parametrize("recipe", [None, "mxfp8", "fp8_tensor"])
def test_a_long_batch_goes_through_in_windows(recipe):
    ids = np.random.default_rng(0).choice(
        [-1, 0, 1, 3], (WINDOW_ROWS + 3, 3), p=[0.4, 0.4, 0.1, 0.1]
    )
    routing = dataclasses.replace(random_routing(len(ids), 4, 3), expert_ids=ids)
    arguments = normal(len(ids), 40), routing, random_weights(4, 33, 40, biases=True)
    run = jax.jit(lambda x: jmoe.fused_moe(x, *arguments[1:], recipe=recipe))
    expected = jax.jit(lambda *a: reference.fused_moe(*a, recipe=recipe))(*arguments)
    assert_close(run(arguments[0]), expected, 1e-3 if recipe else 1e-5)
    # A scale for all of an expert's rows needs them all at once.
    assert ("stablehlo.while" in run.lower(arguments[0]).as_text()) == (recipe != "fp8_tensor")
    if recipe is None:
        assert_close(jax.export.export(run)(arguments[0]).call(arguments[0]), expected)


class TestWhereTheKernelsCannotGo:
    @pytest.mark.parametrize("recipe", [None, "fp8_block"])
    def test_an_export_holds_no_call_into_jmoe(self, recipe):
        layer, x = make_layer(recipe=recipe, expert_bias=True), normal(5, 48)
        step = jax.jit(lambda x: jax.tree.leaves(jax.value_and_grad(loss, (0, 1))(layer, x)))
        expected = step(x)  # So that the export meets a trace that was made for the kernels.
        exported = jax.export.export(step)(x)
        assert "@jmoe_" not in exported.mlir_module()
        assert_close(exported.call(x), expected, 1e-4)

    def test_an_export_under_shard_map(self):
        mesh, by_token = jax.make_mesh((2,), ("data",)), jax.P("data")
        x, routing, weights = normal(8, 24), random_routing(8, 4, 2), random_weights(4, 12, 24)
        specs = {"in_specs": (by_token, by_token), "out_specs": by_token}
        run = jax.shard_map(lambda *a: jmoe.fused_moe(*a, weights), mesh=mesh, **specs)
        with jax.set_mesh(mesh):
            arguments = jax.device_put((x, routing.expert_ids, routing.weights), by_token)
            call = jax.jit(lambda x, *routed: run(x, jmoe.Routing(*routed)))
            assert has_kernels(call.lower(*arguments))
            actual = jax.export.export(call)(*arguments).call(*arguments), call(*arguments)
        assert_close(actual, (reference.fused_moe(x, routing, weights),) * 2)

    @pytest.mark.parametrize("platforms", [("tpu",), ("cuda",)])
    def test_lowering_for_another_platform(self, platforms):
        traced = jax.jit(output).trace(make_layer(), normal(5, 48))
        assert has_kernels(traced.lower())
        assert not has_kernels(traced.lower(lowering_platforms=platforms))

    def test_sharding_that_only_the_compiler_sees(self):
        layer, x = make_layer(), normal(8, 48)
        mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
        split = jax.jit(output, out_shardings=NamedSharding(mesh, jax.P("data")))
        assert not has_kernels(split.lower(layer, x))
        assert_close(split(layer, x), reference.moe(layer, x))
        with jax.set_mesh(mesh):
            assert "cannot split a kernel" in layer.explain(7)
            assert "backend     cpu" in layer.explain(8)  # These tokens divide over the devices.

    def test_the_named_backend_never_falls_back(self):
        layer = make_layer(backend="cpu")
        with pytest.raises(ValueError, match=r"an exported program.*backend='auto'"):
            jax.export.export(jax.jit(lambda x: output(layer, x)))(normal(5, 48))


def test_vmap_over_tokens_and_over_weights():
    x, routing = normal(3, 5, 24), random_routing(5, 4, 2)
    weights = random_weights(4, 12, 24)
    stacked = jax.tree.map(lambda w: np.stack([w, 2 * w, -w], axis=1), weights)

    def both(function):
        gradient = jax.grad(lambda x, w: jnp.sum(jnp.sin(function(x, routing, w))), (0, 1))
        return jax.vmap(gradient, (0, None))(x, weights), jax.vmap(gradient, (0, 1))(x, stacked)

    assert has_kernels(jax.jit(lambda: both(jmoe.fused_moe)).lower())
    assert_close(
        jax.jit(lambda: both(jmoe.fused_moe))(), jax.jit(lambda: both(reference.fused_moe))()
    )


def test_a_bad_index_is_an_error_and_no_crash():
    perm = permute(np.zeros((3, 1), int), 1, tile_m=1, rows_per_expert=3)
    call = GatherCall(F32, 1, F32)
    with pytest.raises(Exception, match="cpu backend: a row names token 2 of 2"):
        jax.block_until_ready(call.native(perm, normal(2, 8), [normal(1, 4, 8)]))


@pytest.mark.parametrize(
    ("contents", "reason"), [(None, "install a C++ compiler"), (b"", "could not be loaded")]
)
def test_a_missing_or_broken_library_is_explained(contents, reason, monkeypatch, tmp_path, capsys):
    spec = None
    if contents is not None:
        (path := tmp_path / "_kernels.so").write_bytes(contents)
        spec = importlib.util.spec_from_file_location("_kernels", path)
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda _: spec)
        missing = library.load.__wrapped__()
    monkeypatch.setattr(library, "load", lambda: missing)
    explained = make_layer().explain(5)
    assert "backend     xla" in explained
    assert reason in explained
    monkeypatch.setattr(registry, "BACKENDS", {"cpu": registry.BACKENDS["cpu"]})
    jax.clear_caches()
    assert cli.main(["doctor"]) == 0
    assert reason in capsys.readouterr().out
    jax.clear_caches()
