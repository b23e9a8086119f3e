"""The two guards for real devices, `auto`'s self-check and `jmoe doctor`, must notice faults.

The CPU poses as a TPU, whose kernels run in the interpreter.
"""

import dataclasses
import functools
import importlib
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import CPU_BACKENDS, PALLAS_BACKENDS, abstract_qwen3, make_layer, normal, rare
from jax.sharding import AbstractDevice
from numpy_backend import NumpyBackend

from jmoe import cli
from jmoe.backends import registry, self_check
from jmoe.backends.grouped.mlp import GroupedMlp
from jmoe.backends.pallas import tpu
from jmoe.backends.xla.gemm import XlaGemm
from jmoe.pallas_kernels.api import Kernels
from jmoe.pallas_kernels.interpret import Interpreter
from jmoe.pallas_kernels.tpu import steps
from jmoe.routing import TopK
from jmoe.utils import meshes
from jmoe.weights import float_fields

pytestmark = pytest.mark.newest


@pytest.fixture(autouse=True)
def _nothing_is_remembered(monkeypatch):
    monkeypatch.setattr(self_check, "_findings", {})


@pytest.fixture
def small_trials(monkeypatch):
    """Shrinks the doctor's experts. The interpreter's time grows with their size."""
    for name in ("_HIDDEN_SIZE", "_INTERMEDIATE_SIZE"):
        monkeypatch.setattr(importlib.import_module("jmoe.cli.doctor"), name, 128)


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
        text = make_layer(expert_bias=True).explain(8)
    assert f"{'backend' if result == 'output' else 'training':<11} xla" in text


def test_a_layers_adapter_is_tried_too(monkeypatch):
    class WrongAdapter(XlaGemm):
        needs_self_check = True

        def gemm_combine(self, rows, *arguments):
            return super().gemm_combine(rows, *arguments) * (2 if rows.shape[1] == 16 else 1)

    backends = {"wrong": lambda _: GroupedMlp(WrongAdapter()), "xla": registry.BACKENDS["xla"]}
    monkeypatch.setattr(registry, "BACKENDS", backends)
    layer = make_layer()
    layer.add_lora(4, rngs=nnx.Rngs(0))
    with pytest.warns(RuntimeWarning, match="differs from xla"):
        assert "backend     xla" in layer.explain(8)


@pytest.mark.filterwarnings("error")
@PALLAS_BACKENDS[1].marks[0]
@pytest.mark.parametrize("backend", ["hopper", rare("blackwell")])
@pytest.mark.parametrize("recipe", [None, rare("fp8_block"), rare("w4a8")])
def test_sound_gpu_kernels_serve_a_layer_of_a_stack(backend, recipe, monkeypatch):
    create_compiled = registry.BACKENDS[backend]

    def create(context):
        return create_compiled(context._replace(interpreter=Interpreter(detect_races=False)))

    monkeypatch.setattr(registry, "BACKENDS", {backend: create, "xla": registry.BACKENDS["xla"]})
    layer = make_layer(dtype=jnp.bfloat16, recipe=recipe)
    stack = jax.tree.map(lambda w: jnp.stack([w] * 6), layer)
    jax.eval_shape(lambda stack: stack(normal(3, 48), layer_index=1), stack)
    assert {subject for subject, _ in self_check._findings} == {
        f"backend {backend!r}",
        "its kernel for routing",
    }


def test_a_trial_that_does_not_end_is_given_up(monkeypatch):
    backends = {"numpy": lambda _: OffByFivePercent(None), "xla": registry.BACKENDS["xla"]}
    monkeypatch.setattr(registry, "BACKENDS", backends)
    monkeypatch.setattr(self_check, "_SECONDS", 0.01)
    monkeypatch.setattr(self_check, "_errors", lambda *_: time.sleep(1))
    with pytest.warns(RuntimeWarning, match=r"has not ended after 0\.01 s"):
        assert "backend     xla" in make_layer().explain(8)


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_routing_kernel_that_breaks_ties_otherwise_is_not_used(is_sound, recwarn):
    def kernel(rule, scores):
        order = slice(None, None, 1 if is_sound else -1)
        chosen, ids = jax.lax.top_k(scores.ranking[:, order] + 0.0, rule.k)
        return jnp.arange(8)[order][ids], jax.nn.softmax(chosen)

    device = meshes.target_device(jax.sharding.get_abstract_mesh())
    reason = self_check.top_k_failure(kernel, TopK(2), 8, 8, device)
    assert (reason is None, len(recwarn)) == (is_sound, not is_sound)


@PALLAS_BACKENDS[1].marks[0]
@pytest.mark.parametrize(
    ("backend", "kind"),
    [("hopper", "NVIDIA H100"), rare("blackwell", "NVIDIA B200"), rare("ampere", "NVIDIA A100")],
)
@pytest.mark.parametrize(("num_tokens", "recipe"), [(1, None), (8192, "fp8_block")])
def test_a_gpus_trial_runs_the_layers_own_kernels(backend, kind, num_tokens, recipe, monkeypatch):
    """Both are only traced. A kernel is its name, its ring, and the size of its grid."""
    pipeline = importlib.import_module(f"jmoe.pallas_kernels.{backend}.pipeline")
    launches, launch = [], pipeline.launch

    def spy(name, body, inputs, out_types, scratch, **keywords):
        launches.append((name, str(scratch), keywords["grid_size"]))
        return launch(name, body, inputs, out_types, scratch, **keywords)

    def trace_trial(_, errors, __):
        if errors.func is self_check._errors:
            arguments = jax.eval_shape(lambda: self_check._arguments(errors.args[1]))
            spec = dataclasses.replace(errors.args[1], trainable=float_fields(arguments[2]))
            jax.eval_shape(functools.partial(self_check._step, errors.args[0], spec), *arguments)

    jax.clear_caches()  # The patched device is in no key of `jit`.
    monkeypatch.setattr(pipeline, "launch", spy)
    monkeypatch.setattr(self_check, "_run_trial", trace_trial)
    monkeypatch.setattr(meshes, "target_device", lambda _: AbstractDevice(kind, 132, "gpu"))
    x, layer = (
        jax.ShapeDtypeStruct((num_tokens, 2048), jnp.bfloat16),
        abstract_qwen3("auto", recipe),
    )
    jax.eval_shape(lambda *a: jax.vjp(lambda layer, x: layer(x)[0], *a)[1](a[1]), layer, x)
    own, tried = (
        {(name, ring) for name, ring, n in launches if n in grids} for grids in ((132, 264), (2,))
    )
    # With many tokens, serving has the same down, unless its tiles are lower.
    assert len(own) == (7 if recipe and backend != "ampere" else 8)
    assert tried == own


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
