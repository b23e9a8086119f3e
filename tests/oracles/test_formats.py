"""The MX, NVFP4 and INT4 formats against torchao and compressed-tensors."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from torch_helpers import raw_bytes, to_torch, torch

from jmoe import quant

mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
ct = pytest.importorskip("compressed_tensors")


def wide_data(dtype):
    """Returns a million values whose rows span thirty decades, with some blocks of zeros."""
    x = normal(1024, 1024) * np.logspace(-15, 15, 1024, dtype=np.float32)[:, None]
    x[::7, :64] = 0
    return x.astype(dtype)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(("scale", "mode"), [("ue8m0", "RCEIL"), ("ue8m0_floor", "FLOOR")])
@pytest.mark.parametrize(
    ("format", "element"), [(quant.MXFP8, "float8_e4m3fn"), (quant.MXFP4, "float4_e2m1fn_x2")]
)
def test_mx_is_bit_equal_to_torchao(format, element, scale, mode, dtype):
    x = wide_data(dtype)
    scales, codes = mx.to_mx(
        to_torch(x), getattr(torch, element), 32, mx.ScaleCalculationMode[mode]
    )

    def run(x):
        return quant.quantize(x, dataclasses.replace(format, scale=scale))

    with jax.disable_jit():
        eager = run(x)
    for q in (eager, jax.jit(run, compiler_options={"xla_backend_optimization_level": 3})(x)):
        np.testing.assert_array_equal(q.scales, raw_bytes(scales))
        np.testing.assert_array_equal(np.asarray(q.values).view(np.uint8), raw_bytes(codes))


def assert_nearly_all_equal(actual, expected):
    """Allows a few other codes on ties, because the oracles divide where jmoe multiplies."""
    assert np.mean(np.asarray(actual) != expected) < 1e-5


def test_nvfp4_agrees_with_torchao():
    x = normal(1024, 1024)
    global_scale = nvfp4.per_tensor_amax_to_scale(to_torch(x).abs().max())
    scales, codes = nvfp4.nvfp4_quantize(to_torch(x), 16, global_scale)
    q = quant.quantize(x, quant.NVFP4)
    assert q.global_scale.item() == pytest.approx(global_scale.item(), rel=2e-7)
    assert_nearly_all_equal(q.scales.view(np.uint8), raw_bytes(scales))
    assert_nearly_all_equal(q.values, raw_bytes(codes))


def compressed_tensors_parts(x, scheme, group):
    arguments = ct.quantization.preset_name_to_scheme(scheme, []).weights
    groups, utils = x.reshape(len(x), -1, group), ct.quantization.utils
    global_scale = utils.generate_gparam(x.min(), x.max()) if scheme.startswith("NV") else None
    scales, zeros = utils.calculate_qparams(
        groups.amin(-1), groups.amax(-1), arguments, global_scale
    )
    return scales, zeros, arguments, global_scale


def test_nvfp4_agrees_with_compressed_tensors():
    x = to_torch(normal(1024, 1024))
    scales, zeros, arguments, global_scale = compressed_tensors_parts(x, "NVFP4A16", 16)
    expected = ct.quantization.fake_quantize(x, scales, zeros, arguments, global_scale)
    q = quant.quantize(x.numpy(), quant.NVFP4)
    assert_nearly_all_equal(q.scales.astype(np.float32), scales.float().numpy())
    assert_close(q.dequantize(), expected.numpy(), 1e-3)


def test_int4_agrees_with_compressed_tensors_and_torchao():
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from torchao.quantization import MappingType, choose_qparams_affine, quantize_affine

    x = to_torch(normal(1024, 1024))
    q = quant.quantize(x.numpy(), quant.INT4)
    scales, zeros, arguments, _ = compressed_tensors_parts(x, "W4A16", 128)
    codes = ct.quantization.quantize(x, scales, zeros, arguments, dtype=torch.int8)
    ao_scales, ao_zeros = choose_qparams_affine(
        x, MappingType.SYMMETRIC, (1, 128), torch.int8, -8, 7
    )
    ao_codes = quantize_affine(x, (1, 128), ao_scales, ao_zeros, torch.int8, -8, 7)

    # A block's largest magnitude is scaled to 7.5. For a negative value that is a tie between -7
    # and -8, which the last bit of the scale decides, so those bytes are not compared.
    groups = x.reshape(1024, 8, 128).abs()
    off_the_tie = (groups < groups.amax(-1, keepdim=True)).reshape(1024, 512, 2).all(-1).numpy()
    for their_scales, their_codes in ((scales, codes), (ao_scales, ao_codes)):
        np.testing.assert_allclose(q.scales, their_scales.numpy(), rtol=2e-7)
        packed = raw_bytes(pack_to_int32(their_codes, 4))
        assert_nearly_all_equal(np.asarray(q.values)[off_the_tie], packed[off_the_tie])
