"""Which backend takes a call, and what the others give as their reason."""

import dataclasses
import warnings

import jax
import jax.extend
import jax.numpy as jnp
import pytest
from helpers import PALLAS_BACKENDS, assert_close, make_layer, normal
from jax.sharding import AbstractDevice, Mesh

import jmoe
from jmoe import reference
from jmoe.backends import fallback_warning
from jmoe.pallas_kernels.gpu.chips import chip_of
from jmoe.quant.scales import SCALE_KINDS

pytestmark = pytest.mark.newest
BF16 = jnp.bfloat16


class Doubled(jmoe.GLU):
    def __call__(self, gate, up):
        return 2 * super().__call__(gate, up)


@pytest.mark.parametrize("backend", PALLAS_BACKENDS)
@pytest.mark.parametrize("recipe", [None, "fp8_block"])
def test_layer_lowers_to_its_kernels(backend, recipe):
    """Beside its two GEMMs, Hopper has two kernels to route, and one to quantize each matrix."""
    platform, kind, call, count = {
        "tpu": ("tpu", "TPU v6 lite", "tpu_custom_call", 1),
        "hopper": ("cuda", "NVIDIA H100 80GB HBM3", "mosaic_gpu", 7 if recipe else 4),
    }[backend]
    layer = make_layer(recipe=recipe, dtype=BF16)
    device = Mesh(jax.devices()[:1], ("d",)).abstract_mesh.abstract_device
    mesh = jax.sharding.AbstractMesh(
        (1,), ("d",), abstract_device=dataclasses.replace(device, device_kind=kind, num_cores=1)
    )
    with jax.sharding.use_abstract_mesh(mesh):
        assert f"backend     {backend}" in layer.explain(64)
        traced = jax.jit(lambda layer, x: layer(x)[0]).trace(layer, normal(64, 48))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count(f"custom_call @{call}") == count


@pytest.mark.parametrize(
    ("backend", "keywords", "reason"),
    [
        pytest.param("hopper", {}, "or float16, not float32", marks=PALLAS_BACKENDS[1].marks),
        ("tpu", {"dtype": jnp.float16}, "no float16"),
        ("tpu", {"recipe": "mxfp8"}, "only as FP8 by FP8"),
        ("tpu", {"recipe": "w4a16"}, "widens FP8, MXFP8 and MXFP4 weights"),
        ("tpu", {"activation": lambda gate, up: gate * up}, "custom activation"),
        ("tpu", {"activation": Doubled()}, "custom activation"),
    ],
)
def test_named_backend_refuses_with_its_reason(backend, keywords, reason):
    with jmoe.testing.interpret_kernels(), pytest.raises(ValueError, match=reason):
        make_layer(backend=backend, **keywords)(normal(4, 48))


def test_a_pallas_backend_refuses_an_unknown_kind_of_scale(monkeypatch):
    monkeypatch.setitem(SCALE_KINDS, "new", SCALE_KINDS["float32"])
    recipe = jmoe.quant.Recipe(weights=jmoe.quant.Format("e4m3", (1, 128), "new"))
    with jmoe.testing.interpret_kernels(), pytest.raises(ValueError, match="it widens FP8"):
        make_layer(backend="tpu", recipe=recipe).explain(4)


def test_interpreter_is_not_remembered_by_jit():
    layer, x = make_layer(backend="tpu"), normal(4, 48)
    call = jax.jit(lambda layer, x: layer(x)[0])
    with jmoe.testing.interpret_kernels():
        assert_close(call(layer, x), reference.moe(layer, x))
        assert "not tpu     it needs a TPU" in make_layer().explain(4)
    with pytest.raises(ValueError, match=r"needs a TPU.*'cpu'"):
        call(layer, x)


def test_gradients_can_be_traced_after_the_interpreters_context_has_ended():
    layer, x = make_layer(backend="tpu"), normal(4, 48)
    with jmoe.testing.interpret_kernels():
        traced = jax.make_jaxpr(lambda x: layer(x)[0].sum())(x)
    gradient = jax.grad(lambda x: jax.extend.core.jaxpr_as_fun(traced)(x)[0])
    assert "pure_callback" in str(jax.make_jaxpr(gradient)(x))


@pytest.mark.parametrize(
    ("capability", "kinds"),
    [
        (80, "A100-SXM4-80GB, A100 80GB PCIe, A100-SXM4-40GB MIG 3g.20gb, A800-SXM4-80GB, A30"),
        (86, "A10, A10G, A40, RTX A6000, RTX A1000 Laptop GPU, GeForce RTX 3090 Ti"),
        (89, "L4, L40S, GeForce RTX 4090 D, GeForce RTX 4070 Ti SUPER, RTX 5000 Ada Generation"),
        (90, "H100 80GB HBM3, H200 NVL, GH200 480GB, H20"),
        (100, "B200, GB200"),
        (120, "GeForce RTX 5090, RTX PRO 6000 Blackwell Server Edition"),
        (None, "Tesla V100-SXM2-32GB, Tesla T4, GeForce RTX 2080 Ti, Quadro RTX 5000"),
    ],
)
def test_a_gpu_is_known_by_its_name(capability, kinds):
    chips = [chip_of(f"NVIDIA {kind}") for kind in kinds.split(", ")]
    assert {chip and chip.capability for chip in chips} == {capability}


@pytest.fixture
def warnings_on(monkeypatch):
    """Traces a layer's training step twice for a kind of GPU, and returns the warnings."""
    monkeypatch.setattr(fallback_warning, "_given", set())

    def trace(kind, layer):
        device = AbstractDevice(kind, 108, "gpu")
        mesh = jax.sharding.AbstractMesh((1,), ("d",), abstract_device=device)
        step = jax.grad(lambda x: layer(x)[0].astype(jnp.float32).sum())
        with jax.sharding.use_abstract_mesh(mesh), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for num_tokens in (4, 5):
                jax.eval_shape(step, jax.ShapeDtypeStruct((num_tokens, 48), jnp.float32))
        return [str(each.message) for each in caught if each.category is RuntimeWarning]

    return trace


HAS_KERNELS = jax.version.__version_info__ >= (0, 11, 2)


def test_auto_warns_once_when_it_falls_to_xla_on_a_gpu(warnings_on):
    (warning,) = warnings_on("NVIDIA H100", make_layer())
    assert "backend 'hopper' refuses the call" in warning
    assert ("not float32 (pass dtype=jnp.bfloat16)" if HAS_KERNELS else "(upgrade jax") in warning
    (warning,) = warnings_on("Tesla T4", make_layer())
    assert "on the Tesla T4 in loops of XLA" in warning
    assert "pass backend='xla'" in warning


def test_a_named_xla_does_not_warn(warnings_on):
    assert warnings_on("Tesla T4", make_layer(backend="xla")) == []


@PALLAS_BACKENDS[1].marks[0]
def test_hopper_warns_only_of_the_gemms_that_it_leaves_to_xla(warnings_on):
    assert warnings_on("NVIDIA H100", make_layer(dtype=BF16)) == []
    (warning,) = warnings_on("NVIDIA H100", make_layer(recipe="w4a8"))
    assert "refuses a part of the call" in warning
