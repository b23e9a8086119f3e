"""A layer around DeepGEMM's block-scaled FP8 GEMMs, with the rest under `torch.compile`.

It takes DeepGEMM's masked layout for decoding, in which each expert has a block of rows to itself,
and otherwise its contiguous layout, in which each expert's rows are padded to whole blocks.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.gpu.peers.torch_layers import Layer, Weights, plain_layer, route, swiglu

_BLOCK = 128  # The values that share a scale along an axis, and the rows that DeepGEMM aligns to.
_FP8 = torch.float8_e4m3fn
Quantized = tuple[Tensor, Tensor]  # Codes, and their float32 scales.


def deep_gemm_layer(weights: Weights, k: int) -> Layer:
    """Quantizes the weights, and returns the layer's forward pass."""
    import deep_gemm

    gate_up, down = (_quantize_blocks(w) for w in (weights.gate_up, weights.down))
    router, num_experts = weights.router, len(weights.router)
    dispatch, activate, combine = _compiled_steps(router.is_cuda)

    def layer(x: Tensor) -> Tensor:
        is_masked = len(x) <= _BLOCK
        lhs, rows, scores, layout = dispatch(x, router, k, is_masked)

        def gemm(lhs: Quantized, rhs: Quantized) -> Tensor:
            out = x.new_empty(len(lhs[0]), rhs[0].shape[1])
            if is_masked:
                codes, scales, stacked = (a.view(num_experts, _BLOCK, -1) for a in (*lhs, out))
                usual_rows = -(-len(rows) // num_experts)
                deep_gemm.fp8_m_grouped_gemm_nt_masked(
                    (codes, scales), rhs, stacked, layout, usual_rows
                )
            else:
                deep_gemm.m_grouped_fp8_gemm_nt_contiguous(lhs, rhs, out, layout)
            return out

        return combine(gemm(activate(gemm(lhs, gate_up), rows), down), rows, scores)

    return layer


def rounding_oracle(weights: Weights, k: int) -> Layer:
    """Returns the float32 layer that rounds to FP8 where `deep_gemm_layer` does."""

    def round_matrices(w: Tensor) -> Tensor:
        codes, scales = _quantize_blocks(w)
        return codes.float() * scales.repeat_interleave(_BLOCK, 1).repeat_interleave(_BLOCK, 2)

    def round_rows(x: Tensor) -> Tensor:
        codes, scales = _quantize_rows(x)
        return codes.float() * scales.repeat_interleave(_BLOCK, 1)

    rounded = Weights(weights.router, round_matrices(weights.gate_up), round_matrices(weights.down))
    return plain_layer(rounded, k, round_rows)


@functools.cache
def _compiled_steps(on_gpu: bool) -> list[Callable[..., Tensor]]:
    steps = _dispatch, _activate, _combine
    return [torch.compile(step, dynamic=False, disable=not on_gpu) for step in steps]


def _dispatch(
    x: Tensor, router: Tensor, k: int, is_masked: bool
) -> tuple[Quantized, Tensor, Tensor, Tensor]:
    """Routes and places the tokens.

    Returns:
      The quantized rows, the row of each assignment, the routing weights, and DeepGEMM's layout:
      each expert's number of rows if it is masked, and otherwise each row's expert or -1.
    """
    ids, scores = route(x, router, k)
    ids, experts = ids.flatten(), torch.arange(len(router), device=x.device)
    sizes = (ids[:, None] == experts).sum(dim=0)
    padded = (
        torch.full_like(sizes, _BLOCK) if is_masked else (sizes + _BLOCK - 1) // _BLOCK * _BLOCK
    )
    padding_before = (padded - sizes).cumsum(0) - (padded - sizes)
    sorted_ids, order = ids.sort()
    rows = torch.empty_like(order)
    rows[order] = torch.arange(len(ids), device=x.device) + padding_before[sorted_ids]
    if is_masked:
        num_rows, layout = len(router) * _BLOCK, sizes.int()
    else:
        num_rows = (len(ids) // _BLOCK + min(len(ids), len(router))) * _BLOCK
        layout = torch.full((num_rows,), -1, dtype=torch.int32, device=x.device)
        layout[rows] = ids.int()
    tokens = torch.arange(len(ids), device=x.device) // k
    return _place(_quantize_rows(x), rows, num_rows, tokens), rows, scores, layout


def _activate(gate_up: Tensor, rows: Tensor) -> Quantized:
    return _place(_quantize_rows(swiglu(gate_up[rows])), rows, len(gate_up), slice(None))


def _combine(outputs: Tensor, rows: Tensor, scores: Tensor) -> Tensor:
    return (outputs[rows.view_as(scores)] * scores[..., None]).sum(dim=1).to(outputs.dtype)


def _place(source: Quantized, rows: Tensor, num_rows: int, taken: Tensor | slice) -> Quantized:
    """Writes `source[taken]` to `rows` of new arrays, and leaves their padding unwritten."""
    # Not every version of torch indexes FP8.
    parts = source[0].view(torch.uint8), source[1]
    codes, scales = (part.new_empty(num_rows, part.shape[1]) for part in parts)
    codes[rows], scales[rows] = parts[0][taken], parts[1][taken]
    return codes.view(_FP8), scales


def _quantize_rows(x: Tensor) -> Quantized:
    return _quantize(x.unflatten(1, (-1, _BLOCK)), (2,), x.shape)


def _quantize_blocks(w: Tensor) -> Quantized:
    return _quantize(w.unflatten(2, (-1, _BLOCK)).unflatten(1, (-1, _BLOCK)), (2, 4), w.shape)


def _quantize(blocks: Tensor, axes: tuple[int, ...], shape: torch.Size) -> Quantized:
    scales = blocks.abs().amax(dim=axes, keepdim=True).float().clamp(min=1e-4) / 448
    return (blocks / scales).clamp(-448, 448).to(_FP8).view(shape), scales.squeeze(axes)
