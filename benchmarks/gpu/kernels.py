"""Checks and times the Hopper kernels on an H100, beside other grouped matmuls.

Run `python -m benchmarks.gpu.kernels` in a clone. It needs jax, flax and torch, but no installation
of jmoe. Each case runs in a second process, so a case that hangs or crashes stops no other.
"""

import argparse
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.common.worker import Worker
from benchmarks.gpu import cases


class Case(NamedTuple):
    """One row of the table: a problem, the contender that runs it, and the function to call."""

    problem: str
    name: str
    function: Callable[[], cases.Result]


def all_cases(dry_run: bool) -> Iterator[Case]:
    """Yields the cases, the most important first, since time may run out.

    The first case of each problem is the baseline of its speed-ups.
    """

    def case(
        problem: cases.Matmul | cases.Layer,
        name: str,
        function: Callable[..., cases.Result],
        *rest: object,
    ) -> Case:
        return Case(str(problem), name, functools.partial(function, problem, *rest))

    if dry_run:
        matmuls = [cases.Matmul(num_experts=2, rows=96, n=128, k=128)]
        layers = [cases.Layer("tiny", 8, None, train=False)]
        tiles = [(128, 64)]
    else:
        matmuls = [
            cases.Matmul(num_experts=128, rows=32768, n=768, k=2048),  # Qwen3's gate
            cases.Matmul(num_experts=32, rows=16384, n=2048, k=7168),  # An eighth of DeepSeek's
            cases.Matmul(num_experts=128, rows=128, n=768, k=2048),  # Decoding
        ]
        layers = [cases.Layer("qwen3", 8192, r, train=True) for r in (None, "fp8_block")]
        layers += [cases.Layer("qwen3", 16, r, train=False) for r in ("fp8_block", "mxfp4")]
        tiles = [(tile_m, tile_n) for tile_m in (64, 128) for tile_n in (64, 128, 256)]

    for matmul in matmuls:
        yield case(matmul, "dense matmul", cases.dense)
        for recipe in (None, "fp8_block"):
            yield case(matmul, f"jmoe {recipe or 'bfloat16'}", cases.ours, recipe)
        yield case(matmul, "lax.ragged_dot", cases.ragged_dot)
        yield case(matmul, "ragged_dot_mgpu", cases.ragged_dot_mgpu)
        yield case(matmul, "torch grouped_mm", cases.torch_grouped_mm)
    for layer in layers:
        for backend in ("xla", "hopper"):
            yield case(layer, f"jmoe {backend}", cases.whole_layer, backend)
    for recipe in (None, "fp8_block"):
        for tile in tiles:
            name = f"jmoe {recipe or 'bfloat16'}, tiles {tile[0]} x {tile[1]}"
            yield case(matmuls[0], name, cases.ours, recipe, tile)


def main() -> int:
    """Prints the table, and returns 1 if there is no GPU or if one of jmoe's cases fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="tiny problems, interpreted on CPU")
    parser.add_argument(
        "--minutes", type=float, default=7.5, help="skips the cases after this time"
    )
    parser.add_argument("--only", default="", help="runs the cases whose row holds this text")
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU.
    if args.dry_run:
        os.environ["JAX_PLATFORMS"] = "cpu"
    deadline, worker = time.monotonic() + 60 * args.minutes, Worker()
    machine = worker.call(functools.partial(cases.describe_machine, args.dry_run), 120)
    print(machine)
    if machine.startswith("FAILED"):
        return 1

    print(f"\n| Problem | Run by | Error | ms | TFLOP/s | GB/s | Speed-up |\n{'|---' * 7}|")
    baselines, status = {}, 0
    for problem, name, function in all_cases(args.dry_run):
        if args.only not in f"{problem} | {name}":
            continue
        left = deadline - time.monotonic()
        result = worker.call(function, min(left, 150)) if left > 0 else "skipped: out of time"
        if isinstance(result, cases.Result):
            result = result.cells(baselines.setdefault(problem, result.seconds))
        status |= name.startswith("jmoe") and "FAILED" in result
        print(f"| {problem} | {name} | {result} |", flush=True)
    worker.stop()
    return status


if __name__ == "__main__":
    sys.exit(main())
