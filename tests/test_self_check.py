"""`auto`'s trial of a kernel and `jmoe doctor`, with the CPU posing as a TPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_layer, normal

from jmoe import cli
from jmoe.backends import self_check
from jmoe.backends.pallas import Tpu


def plain_kernel(fault=lambda tile: tile):
    """The kernels' contract in jax.numpy, with an optional fault in the products."""

    def values(matrix):
        if matrix.scales is None:
            return matrix.values.astype(jnp.float32)
        scales = matrix.scales.repeat(128, -1)
        return matrix.values.astype(jnp.float32) * (
            scales if scales.ndim == 2 else scales.repeat(128, 1)
        )

    def kernel(gemm, operands, interpret):
        x, experts = values(operands.x), operands.tile_experts
        tiles = x.reshape(len(experts), gemm.tile_rows, -1)
        products = [(tiles @ values(w)[experts].mT).reshape(len(x), -1) for w in operands.weights]
        return gemm.epilogue(
            [fault(p) for p in products], [v[:, None] for v in operands.per_row], []
        )

    return kernel


@pytest.fixture
def pose(monkeypatch):
    def install(kernel=None):
        monkeypatch.setattr(Tpu, "device_kinds", "cpu")
        if kernel is not None:
            monkeypatch.setattr(Tpu, "kernel", lambda self: kernel)

    jax.clear_caches()
    yield install
    self_check._failure.cache_clear()
    jax.clear_caches()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("recipe", [None, "fp8_block"])
def test_a_sound_kernel_is_used(pose, recipe):
    pose(plain_kernel())
    assert "backend     tpu" in make_layer(recipe=recipe, dtype=jnp.bfloat16).explain(8)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (plain_kernel(lambda tile: 1.05 * tile), r"differs from xla by 5\.0%"),
        (plain_kernel(lambda tile: tile.at[0].set(jnp.nan)), "differs from xla by nan"),
        (None, "fails with"),  # The real kernel cannot be compiled for a CPU.
    ],
    ids=["wrong", "nan", "does_not_compile"],
)
def test_a_faulty_kernel_gives_one_warning_and_xla(pose, kernel, reason):
    pose(kernel)
    layer, x = make_layer(), normal(8, 48)
    with pytest.warns(RuntimeWarning, match=f"will not use backend 'tpu'.*{reason}") as caught:
        y, text = jax.jit(lambda x: layer(x)[0])(x), layer.explain(100)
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
    pose(plain_kernel(lambda tile: 1.05 * tile))
    assert cli.main(["doctor"]) == 1
    assert "tpu     bfloat16   FAILED: error" in capsys.readouterr().out
