"""The two guards for real devices, `auto`'s self-check and `jmoe doctor`, must notice faults.

The CPU poses as a TPU, whose kernels run in the interpreter.
"""

import dataclasses
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import CPU_BACKENDS, make_layer, normal, rare
from numpy_backend import NumpyBackend

from jmoe import cli
from jmoe.backends import registry, self_check
from jmoe.backends.pallas import tpu
from jmoe.pallas_kernels.api import Kernels
from jmoe.pallas_kernels.interpret import Interpreter
from jmoe.pallas_kernels.tpu import steps

pytestmark = pytest.mark.newest


@pytest.fixture(autouse=True)
def _nothing_is_remembered(monkeypatch):
    monkeypatch.setattr(self_check, "_findings", {})


@pytest.fixture
def small_trials(monkeypatch):
    """Shrinks both guards' experts. The interpreter's time grows with their size."""
    for module in (self_check, importlib.import_module("jmoe.cli.doctor")):
        monkeypatch.setattr(module, "_HIDDEN_SIZE", 128)
        monkeypatch.setattr(module, "_INTERMEDIATE_SIZE", 128)


@pytest.fixture
def as_tpu(monkeypatch):
    """Lets `auto` find a TPU."""

    def create(context):
        return tpu.create(context._replace(interpreter=Interpreter(detect_races=False)))

    monkeypatch.setattr(tpu.TpuGemm, "device_kinds", "cpu")
    monkeypatch.setattr(registry, "BACKENDS", {"tpu": create, "xla": registry.BACKENDS["xla"]})
    jax.clear_caches()
    yield
    jax.clear_caches()


def spoil(monkeypatch, method, fault):
    """Applies `fault` to each result of a method of `Kernels`."""
    sound = getattr(Kernels, method)
    monkeypatch.setattr(Kernels, method, lambda *args: jax.tree.map(fault, sound(*args)))


def assert_one_warning_and_xla(reason):
    layer, x = make_layer(), normal(8, 48)
    with pytest.warns(RuntimeWarning, match=f"will not use backend 'tpu'.*{reason}") as caught:
        y, text = jax.jit(lambda x: layer(x)[0])(x), layer.explain(12)
    assert len(caught) == 1
    assert "backend     xla" in text
    assert "training    xla" in text
    np.testing.assert_allclose(y, make_layer(backend="xla")(x)[0], atol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("as_tpu")
@pytest.mark.parametrize(
    ("keywords", "frozen"),
    [
        rare({}, False),
        ({"recipe": "fp8_block"}, False),
        rare({"recipe": "mxfp4", "activation": "gpt_oss", "expert_bias": True}, True),
        rare({"recipe": "fp8_tensor", "activation": "relu2"}, False),
    ],
    ids=str,
)
def test_a_sound_kernel_is_used(keywords, frozen):
    layer = make_layer(dtype=jnp.bfloat16, **keywords)
    if frozen:
        layer.quantize()
    assert "backend     tpu\ntraining    tpu" in layer.explain(8)


@pytest.mark.usefixtures("as_tpu", "small_trials")
class TestAFaultyKernel:
    def test_that_doubles_the_routing_weights(self, monkeypatch):
        def doubled(tiling, rows, inputs, chip):
            per_row = [2 * values[...] for values in inputs.per_row]
            return compute(tiling, rows, inputs._replace(per_row=per_row), chip)

        compute = steps.compute
        monkeypatch.setattr(steps, "compute", doubled)
        assert_one_warning_and_xla(r"differs from xla by 100\.0%, in the output")

    @pytest.mark.exhaustive
    def test_that_writes_nan(self, monkeypatch):
        spoil(monkeypatch, "fused_mlp", lambda x: x.at[0].set(jnp.nan))
        assert_one_warning_and_xla("differs from xla by nan")

    def test_that_does_not_compile(self):
        registry.BACKENDS["tpu"] = tpu.create  # In the fixture's own copy.
        assert_one_warning_and_xla("fails with")

    def test_whose_weight_gradients_are_zeros_fails_the_doctor(self, monkeypatch, capsys):
        monkeypatch.setattr(importlib.import_module("jmoe.cli.doctor"), "_RECIPES", [None])
        spoil(monkeypatch, "wgrad", jnp.zeros_like)
        assert cli.main(["doctor"]) == 1
        plain_tpu, plain_xla = capsys.readouterr().out.splitlines()[2:]
        assert plain_tpu.startswith("tpu     bfloat16   FAILED: error 1.0e+00")
        assert plain_tpu.endswith("in the gradient of down")
        assert plain_xla.startswith("xla     bfloat16   ok")


@dataclasses.dataclass(frozen=True)
class OffByFivePercent(NumpyBackend):
    """Spoils one of its results, and is quicker to try than an interpreted kernel."""

    result: str | None
    needs_self_check = True

    def forward(self, spec, *arguments):
        y, residuals = super().forward(spec, *arguments)
        return self.spoiled("output in training" if spec.training else "output", y), residuals

    def backward(self, *arguments):
        dx, d_routing_weights, dw = gradients = super().backward(*arguments)
        return gradients._replace(
            x=self.spoiled("gradient of x", dx),
            routing_weights=self.spoiled("gradient of the routing weights", d_routing_weights),
            weights={name: self.spoiled(f"gradient of {name}", d) for name, d in dw.items()},
        )

    def spoiled(self, name, value):
        return 1.05 * value if name == self.result else value


@pytest.mark.usefixtures("small_trials")
@pytest.mark.parametrize(
    "result",
    [
        "output",
        "output in training",
        *(f"gradient of {name}" for name in ("x", "the routing weights", "up", "down_bias")),
    ],
)
def test_the_self_check_compares_every_result(monkeypatch, result):
    backends = {"numpy": lambda _: OffByFivePercent(result), "xla": registry.BACKENDS["xla"]}
    monkeypatch.setattr(registry, "BACKENDS", backends)
    with pytest.warns(RuntimeWarning, match=rf"differs from xla by 5\.0%, in the {result}$"):
        assert "backend     xla" in make_layer(expert_bias=True).explain(8)


@pytest.mark.usefixtures("small_trials")
def test_doctor_reports_a_wrong_output(monkeypatch, capsys):
    monkeypatch.setattr(registry, "BACKENDS", {"wrong": lambda _: OffByFivePercent("output")})
    assert cli.main(["doctor"]) == 1
    assert "wrong   bfloat16   FAILED: error 5.0e-02" in capsys.readouterr().out


def test_doctor(capsys):
    assert cli.main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert f"jax {jax.__version__}" in output
    assert "hopper  fp8_block  cannot run here: it needs a Hopper GPU" in output
    assert output.count("ok: error") == (4 if CPU_BACKENDS else 2)
