"""Checks and times a peer in PyTorch, on the same weights and tokens as jmoe."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu import inputs
from benchmarks.gpu.case import Case
from benchmarks.gpu.jobs import Ready
from benchmarks.gpu.peers import PEER_BOUNDS, fp8_layer, torch_layers
from benchmarks.gpu.peers.torch_layers import Layer, Weights
from benchmarks.gpu.results import Result, judge, time_calls

Outputs = list[dict[str, Tensor]]  # Each layer's output and gradients, by name.
MakeLayer = Callable[[Weights, int], Layer]

LAYERS: dict[str, MakeLayer] = {
    "grouped_mm": functools.partial(torch_layers.transformers_layer, implementation="grouped_mm"),
    "batched_mm": functools.partial(torch_layers.transformers_layer, implementation="batched_mm"),
    "DeepGEMM": fp8_layer.deep_gemm_layer,
    "Liger": torch_layers.liger_layer,
}


def time_peer(peer: str, case: Case, dry_run: bool) -> Ready:
    """Runs one layer once, which compiles it, and then frees its memory until it is timed."""
    device, is_liger = "cpu" if dry_run else "cuda", peer == "Liger"
    program = functools.partial(make_program, case, inputs.weights(case), device)
    if is_liger:
        torch_layers.restart_ligers_tuning()
    program(LAYERS[peer], 1)()
    torch.cuda.empty_cache()

    def measure() -> Result:
        if is_liger:  # It has only been tuned on a GPU that other processes were using.
            torch_layers.restart_ligers_tuning()
        num_layers = case.num_layers(dry_run)
        call = program(LAYERS[peer], num_layers)
        # Liger waits for the host in each call, which a CUDA graph cannot do.
        is_graph = case.phase == "decode" and not is_liger and not dry_run
        call = _as_cuda_graph(call) if is_graph else call
        actual = call()
        oracle = fp8_layer.rounding_oracle if case.recipe else torch_layers.plain_layer
        result = judge(_errors(actual, program(oracle, num_layers)()), PEER_BOUNDS)
        wait = torch.cpu.synchronize if dry_run else torch.cuda.synchronize
        times = time_calls(call, lambda _: wait(), num_layers, dry_run)
        return result | times | {"cuda_graph": is_graph}

    return Ready(measure)


def make_program(
    case: Case, arrays: dict[str, np.ndarray], device: str, make_layer: MakeLayer, num_layers: int
) -> Callable[[], Outputs]:
    """Returns a function that runs the layers of `programs.Workload` one after another."""

    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)

    def weights_of(index: int) -> Weights:
        parts = router, gate_up.roll(index, 0), down.roll(index, 0)
        return Weights(*(torch.nn.Parameter(part, case.is_training) for part in parts))

    router, gate, up, down = (tensor(arrays[name]) for name in ("router", "gate", "up", "down"))
    gate_up = torch.cat([gate, up], dim=1)
    x = tensor(inputs.tokens(case)).requires_grad_(case.is_training)
    cotangent = tensor(inputs.cotangent(case))
    stack = [weights_of(index) for index in range(num_layers)]
    layers = [make_layer(weights, case.config.routing.k) for weights in stack]

    def step(layer: Layer, weights: Weights) -> dict[str, Tensor]:
        y = layer(x)
        if not case.is_training:
            return {"output": y}
        gradients = torch.autograd.grad(y, [x, *weights], cotangent.to(y.dtype))
        names = (f"gradient of {name}" for name in ("x", *Weights._fields))
        return {"output": y.detach()} | dict(zip(names, gradients, strict=True))

    return lambda: [step(layer, weights) for layer, weights in zip(layers, stack, strict=True)]


def _as_cuda_graph(call: Callable[[], Outputs]) -> Callable[[], Outputs]:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call()

    def replay(_: object = call) -> Outputs:  # The graph needs the arrays that `call` holds.
        graph.replay()
        return outputs

    return replay


def _errors(actual: Outputs, expected: Outputs) -> dict[str, float]:
    def error(name: str) -> float:
        a, e = (torch.stack([x[name] for x in xs]).float() for xs in (actual, expected))
        return float((a - e).norm() / e.norm())

    return {name: error(name) for name in expected[0]}
