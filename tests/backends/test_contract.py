"""The backend contract, seen from a backend that is written outside the package."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backend_suite import check_training, training_step
from helpers import assert_close, make_layer, normal, on_mesh, random_routing, random_weights
from numpy_backend import NumpyBackend

import jmoe
from jmoe import cli, reference
from jmoe.backends import registry
from jmoe.backends.base import Backend

X, ROUTING, WEIGHTS = normal(6, 24), random_routing(6, 4, 2), random_weights(4, 10, 24)
BIASED = random_weights(4, 10, 24, biases=True)


@pytest.fixture
def prefer(monkeypatch):
    """Returns a function that puts a backend first in the registry, under a new name."""

    def add(name, backend):
        monkeypatch.setattr(registry, "BACKENDS", {name: lambda _: backend, **registry.BACKENDS})

    jax.clear_caches()  # What "auto" chose is part of a trace.
    yield add
    jax.clear_caches()


def calls_numpy(function, *arguments):
    return "pure_callback" in str(jax.make_jaxpr(function)(*arguments))


def test_one_folder_and_one_line_add_a_backend(monkeypatch):
    monkeypatch.setitem(registry.BACKENDS, "numpy", registry.load("numpy_backend"))

    assert "backend     numpy\ntraining    numpy" in make_layer(backend="numpy").explain(4)
    check_training("numpy", (9, 40, 72), [9, 0, 7], biases=True, activation="gpt_oss")
    with pytest.raises(ValueError, match=r"unknown backend 'cuda'.*'numpy'"):
        make_layer(backend="cuda")


@pytest.mark.usefixtures("with_numpy_backend")
@pytest.mark.parametrize(
    ("shape", "keywords"),
    [
        ((4,), {"dispatch": "all_to_all", "headroom": 1.0, "overlap": True}),
        ((1, 2, 2), {"dispatch": "split_active"}),
    ],
    ids=["further_rounds", "tensor_parallel"],
)
def test_it_trains_on_a_mesh(shape, keywords):
    ids = np.tile([0, 1], (256, 1))  # All to the first rank, which takes them in several rounds.
    routing = jmoe.Routing(ids, random_routing(256, 8, 2).weights)
    weights = random_weights(8, 12, 16, biases=True)
    arguments = normal(256, 16), routing, weights, normal(256, 16, seed=1)
    step = training_step(jmoe.fused_moe, backend="numpy", parallel=on_mesh(shape, **keywords))
    assert_close(step(*arguments), training_step(reference.fused_moe)(*arguments))


@dataclasses.dataclass(frozen=True)
class Featureless(NumpyBackend):
    features = frozenset()

    def unsupported_reason(self, spec):
        return None


@pytest.mark.parametrize(
    ("changes", "feature"),
    [
        ({"weights": BIASED}, "biases"),
        ({"routing": dataclasses.replace(ROUTING, weigh_inputs=True)}, "routing weights on the"),
        (
            {
                "recipe": "fp8_tensor",
                "weights": dataclasses.replace(WEIGHTS, hidden_scale=np.ones(4, np.float32)),
            },
            "static activation scales",
        ),
        ({"recipe": "fp8_tensor", "parallel": on_mesh((2,))}, "a per-tensor scale that spans"),
    ],
    ids=["bias", "weigh_inputs", "static_scales", "mesh_amax"],
)
def test_a_feature_that_a_backend_does_not_list_is_refused(prefer, changes, feature):
    prefer("plain", Featureless())
    arguments = {"x": X, "routing": ROUTING, "weights": WEIGHTS} | changes
    with pytest.raises(ValueError, match=f"'plain' cannot run this: it does not support {feature}"):
        jmoe.fused_moe(**arguments, backend="plain")
    assert not calls_numpy(lambda: jmoe.fused_moe(**arguments))


def test_grouped_matmul_needs_a_backend_with_gemms(prefer):
    prefer("whole", NumpyBackend())
    matmul = functools.partial(jmoe.grouped_matmul, X, WEIGHTS.up, np.array([2, 0, 3, 1]))
    with pytest.raises(ValueError, match="has no grouped_matmul"):
        matmul(backend="whole")
    assert not calls_numpy(matmul)


@dataclasses.dataclass(frozen=True)
class ServingOnly(NumpyBackend):
    backward = Backend.backward


def test_serving_and_training_are_chosen_apart(prefer):
    prefer("server", ServingOnly())

    def loss(x, backend="auto"):
        return jnp.sum(jnp.sin(jmoe.fused_moe(x, ROUTING, WEIGHTS, backend=backend)))

    assert calls_numpy(loss, X)
    assert not calls_numpy(jax.grad(loss), X)
    assert_close(jax.jit(jax.grad(loss))(X), jax.jit(jax.grad(loss), static_argnums=1)(X, "xla"))
    with pytest.raises(ValueError, match="'server' cannot run this: it has no backward pass"):
        jax.grad(loss)(X, "server")

    lines = make_layer().explain(4).splitlines()
    assert lines[4] == "backend     server"
    assert lines[5] in ("training    cpu", "training    xla")
    assert lines[6] == "not server  it has no backward pass"
    assert "training    refused" in make_layer(backend="server").explain(4)


def test_doctor_examines_a_backend_that_only_serves(monkeypatch, capsys):
    monkeypatch.setattr(registry, "BACKENDS", {"server": lambda _: ServingOnly()})
    assert cli.main(["doctor"]) == 0
    plain, quantized = capsys.readouterr().out.splitlines()[2:]
    assert plain.startswith("server  bfloat16   ok: error")
    assert plain.endswith("cannot train: it has no backward pass")
    assert quantized == "server  fp8_block  cannot run here: it quantizes only weights"


def test_explain_names_a_shared_expert_that_runs_elsewhere(prefer):
    class Wide(NumpyBackend):
        def unsupported_reason(self, spec):
            return "it needs several experts" if spec.num_experts == 1 else None

    prefer("wide", Wide())
    text = make_layer(shared_intermediate_size=8).explain(4)
    assert "backend     wide" in text
    assert "not wide    for the shared expert: it needs several experts" in text


@pytest.mark.parametrize("fields", [(), ("down",), ("up", "gate_bias")])
def test_backward_is_asked_only_for_the_gradients_that_are_needed(prefer, fields):
    asked = []

    class Recording(NumpyBackend):
        def backward(self, spec, *arguments):
            asked.append(spec.trainable)
            return super().backward(spec, *arguments)

    def loss(x, trained):
        return jmoe.fused_moe(x, ROUTING, dataclasses.replace(BIASED, **trained)).sum()

    prefer("recording", Recording())
    jax.eval_shape(jax.grad(loss, (0, 1)), X, {name: getattr(BIASED, name) for name in fields})
    assert asked == [set(fields)]
