"""`auto`'s trial of a kernel and `jmoe doctor`, with the CPU posing as a TPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_layer, normal, rare

from jmoe import cli
from jmoe.backends import registry, self_check
from jmoe.backends.pallas.chips import Tpu
from jmoe.pallas_kernels.api import Kernels
from jmoe.pallas_kernels.interpret import Interpreter


@pytest.fixture
def pose(monkeypatch):
    """Lets `auto` find a TPU, whose kernels are interpreted and may spoil one kind of result."""

    def interpreted(architecture, target, _):
        interpreter = Interpreter(detect_races=False) if architecture == "tpu" else None
        return Kernels(architecture, target, interpreter)

    def install(method=None, fault=None, *, compiles=True):
        monkeypatch.setattr(Tpu, "device_kinds", "cpu")
        if compiles:
            monkeypatch.setattr(registry, "Kernels", interpreted)
        if method is not None:
            sound = getattr(Kernels, method)
            monkeypatch.setattr(Kernels, method, lambda *args: jax.tree.map(fault, sound(*args)))

    jax.clear_caches()
    yield install
    self_check._failure.cache_clear()
    jax.clear_caches()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("recipe", [rare(None), "fp8_block"])
def test_a_sound_kernel_is_used(pose, recipe):
    pose()
    assert "backend     tpu" in make_layer(recipe=recipe, dtype=jnp.bfloat16).explain(8)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"method": "weight_gradient", "fault": lambda x: 1.05 * x}, r"differs from xla by 5\.0%"),
        rare(
            {"method": "chain", "fault": lambda x: x.at[0].set(jnp.nan)}, "differs from xla by nan"
        ),
        ({"compiles": False}, "fails with"),
    ],
    ids=["wrong", "nan", "does_not_compile"],
)
def test_a_faulty_kernel_gives_one_warning_and_xla(pose, fault, reason):
    pose(**fault)
    layer, x = make_layer(), normal(8, 48)
    with pytest.warns(RuntimeWarning, match=f"will not use backend 'tpu'.*{reason}") as caught:
        y, text = jax.jit(lambda x: layer(x)[0])(x), layer.explain(12)
    assert len(caught) == 1
    assert "backend     xla" in text
    np.testing.assert_allclose(y, make_layer(backend="xla")(x)[0], atol=1e-6)


def test_doctor(capsys):
    assert cli.main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert f"jax {jax.__version__}" in output
    assert "hopper  fp8_block  cannot run here: it needs a Hopper GPU" in output
    assert output.count("ok: error") == 2


def test_doctor_reports_a_wrong_backend(pose, capsys):
    pose("chain", lambda x: 1.05 * x)
    assert cli.main(["doctor"]) == 1
    assert "tpu     bfloat16   FAILED: error" in capsys.readouterr().out
