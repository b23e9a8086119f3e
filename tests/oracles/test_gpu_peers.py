"""The PyTorch peers of `python -m benchmarks.gpu`, as far as they run on a CPU."""

import dataclasses
import sys
import types

import numpy as np
import pytest
import torch

from benchmarks.common.shapes import SHAPES
from benchmarks.gpu import inputs, steps
from benchmarks.gpu.case import Case
from benchmarks.gpu.peers import fp8_layer, pytorch, torch_layers
from jmoe import reference
from jmoe.testing import relative_error

WHOLE_BLOCKS = dataclasses.replace(SHAPES["tiny"], hidden_size=256, intermediate_size=128)


@pytest.mark.parametrize(
    ("peer", "case", "num_errors"),
    [("grouped_mm", "tiny-train-200-bf16", 5), ("batched_mm", "tiny-decode-64-bf16", 1)],
)
def test_transformers_passes_its_check(peer, case, num_errors):
    result = pytorch.time_peer(peer, Case.parse(case), dry_run=True).measure()
    assert result["status"] == "ok", result
    assert len(result["errors"]) == num_errors
    assert min(result["errors"].values()) > 0


def test_a_wrong_peer_fails_its_check(monkeypatch):
    def one_expert_less(weights, k):
        return torch_layers.plain_layer(weights, k - 1)

    monkeypatch.setitem(pytorch.LAYERS, "wrong", one_expert_less)
    result = pytorch.time_peer("wrong", Case.parse("tiny-forward-8-bf16"), dry_run=True).measure()
    assert result["reason"].startswith("output: the error is")


@pytest.mark.parametrize(
    ("recipe", "oracle"),
    [(None, torch_layers.plain_layer), ("fp8_block", fp8_layer.rounding_oracle)],
)
def test_the_peers_oracle_computes_the_layer_that_jmoe_is_timed_on(recipe, oracle):
    case = Case("tiny", "forward", 40, recipe, WHOLE_BLOCKS)
    weights = inputs.weights(case)
    (actual,) = pytorch.make_program(case, weights, "cpu", oracle, 1)()
    expected = reference.moe(steps.make_layer(case, weights), inputs.tokens(case))
    assert relative_error(actual["output"].numpy(), expected) < 2e-2


def product(lhs, rhs):
    """Multiplies rows `[M, K]` by one expert's `[N, K]`, each with DeepGEMM's block scales."""
    assert lhs[0].dtype == rhs[0].dtype == torch.float8_e4m3fn
    x = lhs[0].float() * lhs[1].repeat_interleave(128, 1)
    return x @ (rhs[0].float() * torch.kron(rhs[1], torch.ones(128, 128))).T


def contiguous(lhs, rhs, out, row_experts):
    """Does what DeepGEMM documents: a block's first row names the expert of all its 128 rows."""
    assert (row_experts.dtype, len(row_experts) % 128) == (torch.int32, 0)
    out[:] = np.nan
    for start in range(0, len(out), 128):
        rows, expert = slice(start, start + 128), row_experts[start]
        if expert >= 0:
            out[rows] = product([a[rows] for a in lhs], [a[expert] for a in rhs])


def masked(lhs, rhs, out, sizes, usual_rows):
    assert sizes.dtype == torch.int32
    assert usual_rows > 0
    out[:] = np.nan
    for e, size in enumerate(sizes):
        out[e, :size] = product([a[e, :size] for a in lhs], [a[e] for a in rhs])


@pytest.mark.parametrize(("phase", "num_tokens"), [("decode", 1), ("decode", 64), ("forward", 300)])
def test_the_rows_for_deepgemm_are_in_its_layouts(phase, num_tokens, monkeypatch):
    """DeepGEMM needs a GPU, so the two functions above stand in for its GEMMs."""
    stand_in = types.SimpleNamespace(
        m_grouped_fp8_gemm_nt_contiguous=contiguous, fp8_m_grouped_gemm_nt_masked=masked
    )
    monkeypatch.setitem(sys.modules, "deep_gemm", stand_in)
    case = Case("tiny", phase, num_tokens, "fp8_block", WHOLE_BLOCKS)
    assert pytorch.time_peer("DeepGEMM", case, dry_run=True).measure()["errors"]["output"] < 5e-3
