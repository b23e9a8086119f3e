"""The formats against their formulas in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import normal
from hypothesis import given, settings
from hypothesis import strategies as st

from jmoe import quant, reference
from jmoe.quant import Format, QuantizedArray, Recipe, quantize
from jmoe.quant.scales import SCALE_KINDS
from jmoe.reference import fake_quantize

pytestmark = pytest.mark.newest

FORMATS = {
    **{name: f for name in quant.__all__ if isinstance(f := getattr(quant, name), Format)},
    "MXFP8_floor": dataclasses.replace(quant.MXFP8, scale="ue8m0_floor"),
    "e5m2_tile": Format("e5m2", (1, 128)),
    "int8_channel": Format("int8", (1, None)),
    "uint4": Format("uint4", (1, 128)),
    "uint8": Format("uint8", (1, 32)),
    "odd_blocks": Format("e4m3", (3, 50)),
}
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
SHAPE = (2, 130, 161)  # Partial blocks on both axes, and an odd number of 4-bit columns.


def block_maxima(x, format):
    """Returns, for each element, the largest magnitude in its block."""
    rows, columns = (b or n for b, n in zip(format.block, x.shape[-2:], strict=True))
    amax = np.abs(x)
    for axis, size in ((-2, rows), (-1, columns)):
        reduced = np.maximum.reduceat(amax, np.arange(0, x.shape[axis], size), axis)
        amax = reduced.take(np.arange(x.shape[axis]) // size, axis)
    return amax


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("rows", [1, 128])
def test_block_fp8_is_bit_equal_to_the_documented_formula(dtype, rows):
    x = normal(1024, 1024, dtype=dtype)
    blocks = x.astype(np.float32).reshape(-1, rows, 8, 128)
    scales = np.abs(blocks).max(axis=(1, 3), keepdims=True) * np.float32(1 / 448)
    scales = np.maximum(scales, np.float32(2**-126))
    codes = np.clip(blocks * (np.float32(1) / scales), -448, 448).astype(ml_dtypes.float8_e4m3fn)

    def run(x):
        return quantize(x, Format("e4m3", (rows, 128)))

    with jax.disable_jit():
        eager = run(x)
    for q in (eager, jax.jit(run, compiler_options={"xla_backend_optimization_level": 3})(x)):
        np.testing.assert_array_equal(q.scales, scales[:, 0, :, 0])
        np.testing.assert_array_equal(
            np.asarray(q.values).view(np.uint8), codes.view(np.uint8).reshape(x.shape)
        )


@each_format
@settings(max_examples=15)
@given(seed=st.integers(0, 99), exponent=st.integers(-25, 35), spread=st.integers(0, 3))
def test_round_trip_error_is_bounded(format, seed, exponent, spread):
    x = normal(*SHAPE, seed=seed) * np.exp(spread * normal(*SHAPE, seed=seed + 1).clip(-2, 1))
    x = (x * 10.0**exponent).astype(np.float32)
    result = np.asarray(quantize(x, format).dequantize())
    np.testing.assert_array_equal(result, fake_quantize(x, format))

    # The error is at most half the spacing of the codes. Among the normal codes that is relative to
    # the value, and among the subnormal ones it is a share of the block's largest magnitude.
    relative, absolute = {
        "e4m3": (2**-4, 2**-10 / 448),
        "e5m2": (2**-3, 2**-17 / 57344),
        "e2m1": (2**-2, 2**-2 / 6),
        "int4": (0, 0.5 / 7.5),
        "int8": (0, 0.5 / 127.5),
        "uint4": (0, 0.5 * 2 / 15),  # A block's range is at most twice its largest magnitude.
        "uint8": (0, 0.5 * 2 / 255),
    }[format.element]
    amax = block_maxima(x, format).astype(float)
    if format.scale == "e4m3":
        amax = np.maximum(amax * (1 + 2**-4), np.abs(x).max() / 448 / 64)
    elif format.scale != "float32":
        amax, relative = 2 * amax, (2**-3 if format.scale == "ue8m0_floor" else relative)
    bound = np.maximum(relative * np.abs(x), absolute * amax)
    assert (np.abs(result - x) <= bound * 1.0001).all()


@each_format
def test_zero_tiny_and_huge_values(format):
    for value in (0, 1e-38, 1e-36, 1e-33, 3e38, np.finfo(np.float32).max):
        x = np.full(SHAPE, value, np.float32)
        x[..., ::2] *= -1
        np.testing.assert_allclose(quantize(x, format).dequantize(), x, rtol=0.25, atol=1.2e-38)
    assert not np.asarray(quantize(np.zeros(SHAPE, np.float32), format).dequantize()).any()


@each_format
def test_nan_and_inf_spoil_their_own_block_alone(format):
    for bad in (np.nan, np.inf, -np.inf):
        x = normal(*SHAPE)
        x[1, 5, 140] = bad
        result = np.asarray(quantize(x, format).dequantize())
        np.testing.assert_array_equal(np.isnan(result), ~np.isfinite(block_maxima(x, format)))
        np.testing.assert_array_equal(result, fake_quantize(x, format))


@pytest.mark.parametrize(
    ("format", "nbytes"),
    [
        (quant.FP8_TENSOR, 65536 + 4),
        (quant.FP8_CHANNEL, 65536 + 4 * 256),
        (quant.FP8_BLOCK, 65536 + 4 * 4),
        (quant.FP8_BLOCK_UE8M0, 65536 + 4),
        (quant.MXFP8, 65536 + 2048),
        (quant.MXFP4, 32768 + 2048),
        (quant.NVFP4, 32768 + 4096 + 4),
        (quant.INT4, 32768 + 4 * 512),
        (FORMATS["uint4"], 32768 + 4 * 512 + 512),
    ],
)
def test_storage_is_real(format, nbytes):
    q = quantize(normal(256, 256), format)
    assert q.nbytes == sum(part.on_device_size_in_bytes() for part in jax.tree.leaves(q)) == nbytes


def test_zero_points_spread_a_lopsided_block_over_all_codes():
    x = np.float32([[-1, 0, 6.4, 14], [0, 15, 3.4, 7], [-30, -2, -14.9, -8]]) / 4
    q = quantize(x, Format("uint4", (1, 4)))
    assert q.zero_points.tolist() == [[1], [0], [15]]
    assert q.values.tolist() == [[0x10, 0xF7], [0xF0, 0x73], [0xE0, 0xB8]]
    expected = [[-1, 0, 6, 14], [0, 15, 3, 7], [-30, -2, -14, -8]]
    np.testing.assert_allclose(4 * q.dequantize(), expected, rtol=1e-6)
    np.testing.assert_array_equal(reference.rounding.decode(q), q.dequantize())


def test_nvfp4_block_scales_go_down_to_the_smallest_subnormal():
    codes = np.float32([0.5, 1, 1.5, 2, 3, 4, 6, 0] * 2)
    scales = np.float32([448, 2**-6, 7 * 2**-9, 3 * 2**-9, 2**-9])
    x = (scales[:, None] * codes).reshape(1, -1)
    np.testing.assert_array_equal(quantize(x, quant.NVFP4).scales.astype(np.float32), [scales])
    np.testing.assert_allclose(quantize(x, quant.NVFP4).dequantize(), x, rtol=1e-6)
    np.testing.assert_allclose(fake_quantize(x, quant.NVFP4), x, rtol=1e-6)


def test_a_floor_under_a_ue8m0_block_would_move_no_value_by_more_than_the_docs_say():
    x = normal(64, 128) * np.logspace(-12, -5, 64, dtype=np.float32)[:, None]
    scale = np.float32(2 ** np.ceil(np.log2(1e-4 / 448)))  # That of a largest magnitude of 1e-4.
    floored = (x / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale
    difference = np.abs(quantize(x, quant.FP8_TILE_UE8M0).dequantize() - floored)
    assert 0 < difference.max() <= 2**-32


def test_static_scale_saturates_and_keeps_inf_visible():
    x = np.array([[[1, 3, 1000]], [[1, np.inf, 1]]], np.float32)
    result = quantize(x, quant.FP8_TENSOR, scale=np.array([0.5, 1])).dequantize()
    np.testing.assert_array_equal(result, [[[1, 3, 224]], [[np.nan] * 3]])


@pytest.mark.parametrize("format", [quant.FP8_BLOCK, quant.NVFP4, quant.FP8_TENSOR])
def test_empty_arrays(format):
    assert quantize(np.zeros((0, 40), np.float32), format).dequantize().shape == (0, 40)


def test_stored_inf_reads_as_nan():
    one, inf = np.ones((1, 1), np.float32), np.full((1, 1), np.inf, np.float32)
    for codes, scales in ((one, inf), (inf, one)):
        q = QuantizedArray(codes.astype(jnp.float8_e5m2), scales, FORMATS["e5m2_tile"])
        assert np.isnan(q.dequantize()).all()


def test_autodiff_through_codes_is_refused():
    x = normal(4, 32)
    with pytest.raises(TypeError, match=r"quantize has no gradient.*recipe="):
        jax.grad(lambda x: quantize(x, quant.FP8_TILE).dequantize().sum())(x)
    with pytest.raises(TypeError, match="codes are frozen"):
        jax.grad(lambda q: q.dequantize().sum())(quantize(x, quant.FP8_TILE))


CODES, ONES = np.ones((200, 128), ml_dtypes.float8_e4m3fn), np.ones((2, 1), np.float32)
BYTES, UINT8 = np.ones((2, 1), np.uint8), FORMATS["uint8"]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: QuantizedArray(CODES, ONES.T, quant.FP8_BLOCK), ValueError, r"needs \[2, 1\]"),
        (lambda: QuantizedArray(CODES, ONES, quant.FP8_BLOCK_UE8M0), TypeError, "as uint8"),
        (lambda: QuantizedArray(ONES, ONES, quant.FP8_TILE), TypeError, "as float8_e4m3fn"),
        (
            lambda: QuantizedArray(CODES, ONES, quant.FP8_BLOCK, global_scale=ONES),
            ValueError,
            "None",
        ),
        (lambda: QuantizedArray(CODES, ONES, quant.FP8_BLOCK, num_columns=127), ValueError, "128"),
        (
            lambda: QuantizedArray(BYTES, ONES, UINT8),
            ValueError,
            r"zero_points of uint8 .*\[2, 1\]",
        ),
        (lambda: QuantizedArray(BYTES, ONES, UINT8, zero_points=ONES), ValueError, "of uint8"),
        (
            lambda: QuantizedArray(CODES, ONES, quant.FP8_BLOCK, zero_points=BYTES),
            ValueError,
            "zero_points to be None",
        ),
        (lambda: Format("uint4", (None, None)), ValueError, "blocks of one row"),
        (lambda: Format("uint4", (1, 32), "ue8m0"), ValueError, "use float32 scales"),
        (lambda: Recipe(activations=UINT8), ValueError, "only weights may have"),
        (lambda: quantize(ONES, "fp8_block"), TypeError, "not a Format"),
        (lambda: quantize(ONES[0], quant.MXFP8), ValueError, r"expected \[..., N, K\]"),
        (lambda: quantize(ONES, quant.MXFP8, scale=1), ValueError, "no single scale"),
        (lambda: quantize(ONES, quant.FP8_TENSOR, scale=0), ValueError, "above zero"),
        (lambda: quantize(ONES, quant.FP8_TENSOR, scale=ONES), ValueError, "one for each matrix"),
        (lambda: Format("fp8", (1, 32)), ValueError, "unknown element"),
        (lambda: Format("e4m3", 128), ValueError, "must be a pair"),
        (lambda: Format("e4m3", (0, 1)), ValueError, "positive integers"),
        (lambda: Recipe(activations=quant.FP8_BLOCK), ValueError, "span several tokens"),
        (lambda: Recipe(quant.MXFP4, gradients=quant.MXFP8), ValueError, "gradients=None"),
        (lambda: Recipe("fp8_block"), TypeError, "not a Format"),
    ],
)
def test_bad_arguments_name_the_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_rows_that_are_sharded_over_an_explicit_axis_stay_so():
    x = np.random.default_rng(0).standard_normal((256, 32), np.float32)
    by_row = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
    rounded = quant.quantize(jax.device_put(x, by_row), quant.FP8_BLOCK).dequantize()
    assert rounded.sharding.is_equivalent_to(by_row, 2)
    np.testing.assert_array_equal(rounded, quant.quantize(x, quant.FP8_BLOCK).dequantize())


def test_a_byte_for_each_code_does_not_make_a_format_fp8():
    with pytest.raises(ValueError, match=r"weights='int8 1x32' cannot take part .* needs FP8"):
        quant.Recipe(quant.Format("int8", (1, 32)), gradients=quant.FP8_TILE)


def test_the_reference_refuses_a_kind_of_scale_that_it_does_not_know(monkeypatch):
    monkeypatch.setitem(SCALE_KINDS, "ue8m0_nearest", SCALE_KINDS["ue8m0"])
    format, x = quant.Format("e4m3", (1, 32), "ue8m0_nearest"), np.ones((1, 32), np.float32)
    with pytest.raises(ValueError, match="no formula for scale='ue8m0_nearest'"):
        reference.fake_quantize(x, format)
    with pytest.raises(ValueError, match="no formula for scale='ue8m0_nearest'"):
        reference.rounding.decode(quant.quantize(x, format))
