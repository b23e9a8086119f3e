"""The `ampere` backend on each kind of chip: its formats, its layouts and its waits.

`test_backends.py` runs it as an A100, but only under `--exhaustive`. So the usual cases here are
also the sample that CI runs.
"""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from backend_suite import BF16, check_decoding, check_training, training_arguments, training_step
from helpers import PALLAS_BACKENDS, assert_close, assert_within, make_layer, normal, rare
from jax.sharding import AbstractDevice

import jmoe
from jmoe import reference
from jmoe.backends import registry
from jmoe.backends.gpu import ampere
from jmoe.pallas_kernels.tuning import EVERY_KERNEL, Choices
from jmoe.quant import FP8_BLOCK, FP8_CHANNEL, FP8_TILE, INT4, MXFP8, NVFP4, Format, Recipe
from jmoe.quant.recipes import RECIPES
from jmoe.testing import tolerance
from jmoe.utils import meshes

pytestmark = [*PALLAS_BACKENDS[1].marks]
interpreted = pytest.mark.usefixtures("interpreters")

A100, ADA = KINDS = "NVIDIA A100", "NVIDIA L4"  # The first widens FP8, and the other multiplies it.


@pytest.fixture(autouse=True)
def a_backend_for_each_kind(monkeypatch):
    """Makes each of `KINDS` the name of a backend, which builds its kernels for that GPU."""

    def create(kind, context):
        device = AbstractDevice(kind, context.device.num_cores, "gpu")
        return ampere.create(context._replace(device=device))

    for kind in KINDS:
        monkeypatch.setitem(registry.BACKENDS, kind, functools.partial(create, kind))


@interpreted
def test_awkward_groups_and_sizes():
    check_training("ampere", (70, 136, 160), [3, 129, 0, 8])


@interpreted
@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        rare(A100, None),
        rare(ADA, "fp8_block"),
        *(rare(ADA, recipe) for recipe in ("fp8_tensor", "nvfp4", "w4a8", "mxfp8")),
    ],
)
def test_training(kind, recipe):
    """Tiles of 128 rows, empty, tiny and straddling groups, and a ring that wraps within a tile."""
    check_training(kind, (140, 136, 288), [3, 199, 0, 68], recipe=recipe)


@interpreted
@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        (ADA, "fp8_block"),
        (A100, "w4a8"),
        rare(A100, "fp8_block"),
        *(rare(A100, recipe) for recipe in ("mxfp4", "nvfp4", "mxfp8", "w4a16", "fp8_tensor")),
        rare(A100, Recipe(Format("int4", (1, None)))),
        rare(A100, Recipe(INT4, FP8_TILE)),
        rare(ADA, Recipe(FP8_TILE, FP8_TILE)),
        rare(ADA, Recipe(FP8_CHANNEL, FP8_TILE)),
        rare(ADA, "fp8_block_ue8m0"),
        rare(ADA, "fp8_channel"),
        rare(ADA, Recipe(NVFP4)),
    ],
    ids=str,
)
def test_decoding(kind, recipe):
    check_decoding(kind, recipe=recipe, biases=True)


@interpreted
@pytest.mark.parametrize(
    ("num_tokens", "recipe", "choices"),
    [
        rare(20, Recipe(FP8_BLOCK), {"tile_n": 64}),  # Dense tiles of 32 rows.
        rare(50, None, {"tile_n": 128, "max_stages": 2}),  # Of 64.
        rare(20, "mxfp4", {"tile_n": 128}),  # Sorted tiles of 16 rows.
        rare(66, "w4a16", {"tile_n": 128, "raster_m": 2}),  # Of 32.
    ],
    ids=str,
)
def test_serving_with_each_height_of_tile(num_tokens, recipe, choices):
    arguments = training_arguments((num_tokens, 136, 160), [num_tokens, 0, 17, 1, 0, 0])[:3]
    with registry.tuning(((EVERY_KERNEL, Choices(**choices)),)):
        actual = jax.jit(functools.partial(jmoe.fused_moe, recipe=recipe, backend=A100))(*arguments)
    expected = reference.fused_moe(*arguments, recipe=recipe)
    assert_close(actual, expected, tolerance(BF16, recipe).output)


@interpreted
@pytest.mark.exhaustive
def test_float16():
    arguments = training_arguments((24, 72, 160), [30, 0, 11])
    arguments = jax.tree.map(lambda x: x.astype(np.float16) if x.dtype == BF16 else x, arguments)
    actual = training_step(jmoe.fused_moe, backend=A100)(*arguments)
    assert_within(actual, training_step(reference.fused_moe)(*arguments), tolerance(jnp.float16))


def every_code(format):
    """Returns weights `[1, 32, 128]` with every finite code, and their values by ml_dtypes."""
    rng, shape = np.random.default_rng(0), (1, 32, 128)
    q = jmoe.quant.quantize(np.ones(shape, np.float32), format)
    if q.values.dtype == np.uint8:
        nibbles = rng.integers(0, 16, shape, np.uint8)
        codes = nibbles[..., ::2] | nibbles[..., 1::2] << 4
        values = (
            nibbles - 8.0 if format.element == "int4" else nibbles.view(ml_dtypes.float4_e2m1fn)
        )
    else:
        codes = rng.integers(0, 256, shape, np.uint8).view(q.values.dtype)
        codes = values = np.where(np.isfinite(codes), codes, np.zeros((), codes.dtype))
    exponents = rng.integers(-8, 0, q.scales.shape)
    scales = (exponents + 127 if q.scales.dtype == np.uint8 else 2.0**exponents).astype(
        q.scales.dtype
    )
    factors = 2.0 ** exponents.repeat(shape[2] // exponents.shape[2], axis=2)
    exact = values.astype(np.float64) * factors
    if q.global_scale is None:
        return jmoe.quant.QuantizedArray(codes, scales, format), exact
    ones = np.ones_like(q.global_scale)
    return jmoe.quant.QuantizedArray(codes, scales, format, global_scale=ones), exact


@interpreted
@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        rare(format, dtype, unless=(format, dtype) in [(NVFP4, "bfloat16"), (MXFP8, "float16")])
        for format in (
            NVFP4,
            MXFP8,
            jmoe.quant.MXFP4,
            Format("int4", (1, 32)),
            Format("e5m2", (1, 128)),
        )
        for dtype in ("bfloat16", "float16")
    ],
    ids=str,
)
def test_every_code_is_widened_exactly(format, dtype):
    """The identity picks out each weight. A scale of NaN spoils its own column and no other."""
    weights, exact = every_code(format)
    weights.scales[0, 5, 0] = 255 if weights.scales.dtype == np.uint8 else np.nan
    exact[0, 5] = np.nan
    run = jax.jit(functools.partial(jmoe.grouped_matmul, backend=A100))
    actual = np.asarray(run(np.eye(128, dtype=jnp.dtype(dtype)), weights, np.array([128])))
    np.testing.assert_array_equal(actual.astype("f"), exact[0].T.astype(actual.dtype).astype("f"))


def test_a_chip_without_fp8_rounds_to_e4m3_as_ml_dtypes_does():
    """Every bfloat16 value and its neighbours in float32, so every tie and both sides of it."""
    from jmoe.pallas_kernels.ampere.requantize import round_by_bits

    bits = np.add.outer(np.arange(2**16) << 16, [-1, 0, 1]).astype(np.uint32)
    values = bits.view(np.float32)[np.isfinite(bits.view(np.float32))]
    expected = np.clip(values, -448, 448).astype(ml_dtypes.float8_e4m3fn)
    actual = np.asarray(jax.jit(round_by_bits)(values))
    np.testing.assert_array_equal(actual.view(np.uint8), expected.view(np.uint8))


def held_by_each_thread(layout, shape):
    """Returns `[128, registers * elements]`: the flat index of each element that a thread holds."""
    layout = layout.to_mgpu()
    strides = layout.tiling.tile_strides(tuple(np.cumprod((1, *shape[:0:-1]))[::-1].tolist()))

    def offsets(dims):
        sizes = [getattr(d, "times", None) or layout.tiled_tiling_shape[d] for d in dims]
        steps = [0 if hasattr(d, "times") else strides[d] for d in dims]
        return np.array([np.dot(index, steps) for index in np.ndindex(*sizes)])

    threads = np.add.outer(offsets(layout.warp_dims), offsets(layout.lane_dims)).ravel()
    registers = [np.dot(index, strides) for index in np.ndindex(layout.registers_shape(shape))]
    return np.add.outer(threads, np.add.outer(registers, offsets([layout.vector_dim])).ravel())


@pytest.mark.parametrize("along_m", [1, 2])
def test_reinterpreted_layouts_give_each_thread_the_same_bits(along_m):
    """The interpreter has no registers, and takes this for granted."""
    from jmoe.pallas_kernels.ampere.layouts import Warps

    warps, n = Warps(along_m), 64
    word, column = np.divmod(held_by_each_thread(warps.rhs(np.uint32), (16, n)), n)
    for dtype, count in (np.uint8, 4), (np.float16, 2):
        parts = (word[..., None] * count + np.arange(count)) * n + column[..., None]
        held = held_by_each_thread(warps.rhs(dtype), (16 * count, n))
        np.testing.assert_array_equal(held, parts.reshape(128, -1))
    singles, pairs = warps.singles, warps.accumulator
    for both, shape in ((singles, pairs), (64, n)), ((singles.reduce(0), pairs.reduce(0)), (n,)):
        np.testing.assert_array_equal(*(held_by_each_thread(layout, shape) for layout in both))


@interpreted
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("wait_group", lambda plain, count: plain(count and count + 1)),
        rare("wait_group", lambda plain, count: plain(count or 1)),
        rare("commit_group", lambda plain: None),
        ("sync_warps", lambda plain: None),
    ],
    ids=["a lax wait", "no last wait", "no groups", "no barrier"],
)
def test_a_planted_race_is_reported(name, fault, monkeypatch):
    from jmoe.pallas_kernels.ampere import instructions

    monkeypatch.setattr(instructions, name, functools.partial(fault, getattr(instructions, name)))
    x, w = normal(8, 640, dtype=BF16), normal(1, 32, 640, dtype=BF16)
    jax.clear_caches()  # Neither may a sound trace serve here, nor this one later.
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"\brace\b"):
        np.asarray(jax.jit(lambda: jmoe.grouped_matmul(x, w, np.array([8]), backend=A100))())
    jax.clear_caches()


def explain_on(kind, monkeypatch, **keywords):
    monkeypatch.setattr(meshes, "target_device", lambda _: AbstractDevice(kind, 108, "gpu"))
    return make_layer(dtype=BF16, **keywords).explain(8)


@pytest.mark.parametrize("kind", [*KINDS, "NVIDIA GeForce RTX 3090", "NVIDIA GeForce RTX 5090"])
def test_auto_takes_it_for_every_gemm_of_every_recipe(kind, monkeypatch):
    for recipe in None, *RECIPES:
        explanation = explain_on(kind, monkeypatch, recipe=recipe)
        assert "backend     ampere" in explanation
        assert "training    ampere" in explanation
        assert "left to xla" not in explanation


@pytest.mark.filterwarnings("ignore:jmoe runs GEMMs")
def test_it_takes_an_h100_only_when_named(monkeypatch):
    assert "backend     ampere" in explain_on("NVIDIA H100", monkeypatch, backend="ampere")
    # `delitem` would put `hopper` back after `xla`, where `auto` never reaches it.
    others = {name: create for name, create in registry.BACKENDS.items() if name != "hopper"}
    monkeypatch.setattr(registry, "BACKENDS", others)
    assert "not ampere  it needs an Ampere" in explain_on("NVIDIA H100", monkeypatch)
    with pytest.raises(ValueError, match="it needs an Ampere"):
        explain_on("NVIDIA B200", monkeypatch, backend="ampere")
