"""The dtypes and sizes that a compiled layer sends between ranks."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from helpers import ROOT, normal, on_mesh
from numpy_layers import numpy_layer

from benchmarks.common.shapes import SHAPES
from benchmarks.parallel.dispatch import collectives, lowered_forward


def test_fp8_is_sent_as_bytes_in_both_passes():
    parallel = on_mesh((4,), dispatch="low_latency")
    layer = numpy_layer(parallel, hidden_size=256, recipe="fp8_block", dtype=jnp.bfloat16)
    step = jax.jit(jax.grad(lambda m, x: jnp.sum(m(x)[0].astype(jnp.float32) ** 2), (0, 1)))
    found = collectives(step.lower(layer, normal(32, 256)).compile())
    row = 256 + 2 * 4  # Codes, and a float32 scale for each 128.
    assert sorted((c.dtype, c.size // 32) for c in found if c.kind == "all-to-all") == [
        ("u16", 2 * 256),  # The output.
        ("u16", 2 * 256 + 2 * 4),  # The gradients of the input and of its routing weights.
        ("u8", row),  # The output's cotangent.
        ("u8", row + 2 * 8),  # The input, with its ids and weights.
    ]
    sent = f"{3 * 8 * (row + 16):,} to dispatch and {3 * 8 * 512:,} to combine"
    assert sent in layer.explain(num_tokens=32)


def test_fp8_halves_the_payload_at_deepseek_s_width():
    def payload(recipe):
        parallel = on_mesh((8,), dispatch="all_to_all")
        found = collectives(lowered_forward(SHAPES["deepseek"], parallel, 4096, recipe).compile())
        return next(c for c in found if c.kind == "all-to-all" and "dispatch" in c.scope)

    fp8, bfloat16 = payload("fp8_block"), payload(None)
    assert (fp8.dtype, bfloat16.dtype) == ("u8", "u16")
    assert fp8.size <= 0.53 * bfloat16.size


def test_all_to_all_needs_a_quarter_of_all_gather_s_room_on_64_ranks(monkeypatch):
    # The script sets its own device count. Buffer sizes do not depend on optimizing machine code.
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
    options = ["--ranks=64", "--dispatch=all_gather,all_to_all"]
    command = [sys.executable, "-m", "benchmarks.parallel.dispatch", *options]
    lines = subprocess.check_output(command, text=True, cwd=ROOT).splitlines()
    gathered, sent = (np.array(line.split("|")[2:4], float) for line in lines[-2:])
    assert np.all((sent > 0) & (sent <= gathered / 4))
