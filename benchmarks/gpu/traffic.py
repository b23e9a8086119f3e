"""Counts a whole layer's launches on an H100, and the bytes that it moves outside its expert GEMMs.

The counts come from the compiler's output, so they need jax's CUDA plugin but no GPU, and they are
not times. `hlo.py` has the rules. With a GPU present, XLA fuses and sorts a little differently.
"""

import argparse
import contextlib
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.stages import Compiled

from benchmarks.common.absent_gpus import gpus
from benchmarks.common.aot import compile_for
from benchmarks.gpu import hlo, steps
from benchmarks.gpu.case import CASES_HELP, Case, parse_cases
from jmoe.backends import registry
from jmoe.pallas_kernels.tuning import EVERY_KERNEL, Choices


def compile_case(case: Case, *, gather: bool = False) -> Compiled:
    """Compiles a case for one H100. With `gather`, the GEMMs gather their own rows."""
    layer = nnx.eval_shape(lambda: steps.make_layer(case))
    x = jax.ShapeDtypeStruct((case.num_tokens, case.config.hidden_size), jnp.bfloat16)
    step = (steps.train, layer, x, x) if case.is_training else (steps.forward, layer, x)
    gathering = ((EVERY_KERNEL, Choices(gather=True)),)
    with registry.tuning(gathering) if gather else contextlib.nullcontext():
        return compile_for(gpus()[:1], *step)


def launches_of(compiled: Compiled) -> list[hlo.Launch]:
    """Returns the launches of a compiled program, in order."""
    return hlo.launches(compiled.as_text())


def megabytes_outside_gemms(launches: Iterable[hlo.Launch]) -> float:
    """Returns the MB that all launches but the expert GEMMs read and write."""
    return sum(each.read + each.written for each in launches if not each.is_expert_gemm) / 1e6


def _print_launches(case: Case, launches: list[hlo.Launch]) -> None:
    print(f"\n{case}: MB read, MB written, instruction, scope")
    for launch in launches:
        figures = f"{launch.read / 1e6:8.1f} {launch.written / 1e6:8.1f}"
        scope = "/".join(launch.scope.split("/")[-3:])
        print(f"{'expert GEMM' if launch.is_expert_gemm else figures:>17}  {launch.name} {scope}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.traffic", description=__doc__)
    parser.add_argument("cases", nargs="*", default=["qwen3"], help=CASES_HELP)
    parser.add_argument("--launches", action="store_true", help="also lists every launch")
    parser.add_argument("--gather", action="store_true", help="has the GEMMs gather their rows")
    args = parser.parse_args()
    try:
        cases = parse_cases(args.cases)
    except ValueError as error:
        parser.error(str(error))

    print(f"jax {jax.__version__}\n")
    print("| Case | Launches | Expert GEMMs | MB outside them |\n|---|---|---|---|")
    found = {}
    for case in cases:
        try:
            found[case] = launches = launches_of(compile_case(case, gather=args.gather))
        except ValueError as error:
            raise SystemExit(f"{case}: {error}") from error
        gemms, rest = sum(x.is_expert_gemm for x in launches), megabytes_outside_gemms(launches)
        print(f"| {case} | {len(launches)} | {gemms} | {rest:.0f} |", flush=True)
    if args.launches:
        for case, launches in found.items():
            _print_launches(case, launches)


if __name__ == "__main__":
    main()
