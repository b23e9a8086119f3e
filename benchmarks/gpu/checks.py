"""The stage `check`: whether the kernels give right results on this device."""

import contextlib
import dataclasses
import functools
import io
import re
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

import jmoe
from benchmarks.gpu import inputs, machine, steps
from benchmarks.gpu.case import Case
from benchmarks.gpu.jobs import Job, Runner
from benchmarks.gpu.programs import Workload, on_backend
from benchmarks.gpu.results import Result, outcome
from jmoe import cli, reference
from jmoe.reference.tolerances import tolerance


def run(runner: Runner, cases: Sequence[Case], dry_run: bool) -> None:
    backend = runner.record.machine["backend"]
    runner.run_untimed(_jobs(cases, backend, dry_run))
    if backend == "hopper":
        runner.run_untimed(_ampere_jobs(cases, dry_run))


def _jobs(cases: Sequence[Case], backend: str, dry_run: bool) -> Iterator[Job]:
    """Yields the jobs, the slowest first."""
    yield Job("check/backend suite", functools.partial(backend_suite, backend, dry_run))
    if not dry_run:  # It interprets no kernel, and takes as long as the rest of a dry run.
        yield Job("check/doctor", doctor)
    for case in sorted(cases, key=lambda case: -case.flops):
        small = _with_few_experts(case)
        compare = functools.partial(against_reference, backend=backend, dry_run=dry_run)
        yield Job(f"check/{case}/reference", functools.partial(compare, small, inputs.LOADS))
        yield Job(f"check/{case}/self-check", functools.partial(self_check, case, dry_run))
        if case.num_tokens > 1 and case.phase != "forward":  # Training has that pass too.
            yield Job(
                f"check/{case}/ragged", functools.partial(compare, _ragged(small), ["skewed"])
            )


def _ampere_jobs(cases: Sequence[Case], dry_run: bool) -> Iterator[Job]:
    """Yields the checks of `ampere` on a Hopper GPU, which runs it with an A100's instructions."""
    yield Job("check/backend suite of ampere", functools.partial(backend_suite, "ampere", dry_run))
    loads = inputs.LOADS[:1] if dry_run else inputs.LOADS
    for case in cases:
        arguments = _with_few_experts(case), loads, "ampere", dry_run
        yield Job(f"check/{case}/ampere", functools.partial(against_reference, *arguments))


def _with_few_experts(case: Case) -> Case:
    """Keeps the matrices' sizes and each expert's rows, and so the GEMMs, for 2k experts.

    The reference rounds to FP8 in NumPy, and would take minutes for all experts.
    """
    config = case.config
    num_experts = min(config.num_experts, 2 * config.routing.k)
    share = 1 if case.phase == "decode" else num_experts / config.num_experts
    resized = dataclasses.replace(config, num_experts=num_experts)
    num_tokens = max(int(case.num_tokens * share), 1)
    return dataclasses.replace(case, num_tokens=num_tokens, resized=resized)


def _ragged(case: Case) -> Case:
    """Shrinks each size to one that is no multiple of a tile."""
    h, i = case.config.hidden_size - 24, case.config.intermediate_size - 24
    resized = dataclasses.replace(case.config, hidden_size=h, intermediate_size=i)
    return dataclasses.replace(case, num_tokens=max(case.num_tokens - 1, 1), resized=resized)


def against_reference(case: Case, loads: Sequence[str], backend: str, dry_run: bool) -> Result:
    """Compares one layer's output, and its gradients if it trains, with `jmoe.reference`."""
    phase = "train" if case.is_training else "forward"  # Decoding would run eight layers.
    workload = Workload(dataclasses.replace(case, phase=phase), dry_run)
    program = workload.lower(on_backend(backend)).compile()
    # Under `jit` the reference would not know the routing, and would give each expert every row.
    oracle = functools.partial(workload.step, _reference)
    return workload.check(program, oracle, loads, tolerance(jnp.bfloat16, case.recipe))


def _reference(layer: jmoe.MoE, x: jax.Array) -> jax.Array:
    is_finite = jnp.isfinite(x).all(axis=1)
    return jnp.where(is_finite[:, None], reference.moe(layer, x, mask=is_finite), jnp.nan)


def self_check(case: Case, dry_run: bool) -> Result:
    """Requires that `backend="auto"` takes the device's backend, after its self-check."""
    backend = machine.backend()
    text = nnx.eval_shape(lambda: steps.make_layer(case)).explain(case.num_tokens)
    (chosen,) = re.findall(rf"^{'training' if case.is_training else 'backend'} +(\w+)$", text, re.M)
    if chosen == backend or dry_run:  # "auto" never takes an interpreter.
        return outcome(None, output=text)
    reasons = "; ".join(re.findall(rf"^not {backend} +(.*)", text, re.M))
    return outcome(f"backend='auto' takes {chosen}: {reasons}", output=text)


def doctor() -> Result:
    """Runs `jmoe doctor`."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli.main(["doctor"])
    text = output.getvalue()
    failures = "; ".join(line for line in text.splitlines() if "FAILED" in line)
    return outcome((failures or f"it exits with {status}") if status else None, output=text)


def backend_suite(backend: str, dry_run: bool) -> Result:
    """Runs all the tests of a backend on the device. A dry run only collects them."""
    import pytest

    # Only a thread can end a test whose kernel hangs, and the report then names the test.
    limits = "--timeout=120", "--timeout-method=thread"
    on_device = ["--on-device", "--exhaustive", "-n", "6", *limits]
    options = ["--collect-only"] if dry_run else on_device
    arguments = [str(machine.ROOT / "tests/backends"), "-q", "--tb=short", "-k", backend, *options]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = pytest.main(arguments)
    text = output.getvalue().strip()
    summary = text.splitlines()[-1] if text else f"pytest exits with {status}"
    return outcome(summary if status else None, output=text[-20_000:])
