"""Which backend takes a problem, and why the others did not."""

from typing import NamedTuple

import jax

from jmoe.backends import self_check
from jmoe.backends.cpu.backend import Cpu
from jmoe.backends.grouped.base import Backend, Problem
from jmoe.backends.pallas.chips import Hopper, Tpu
from jmoe.backends.xla.gemm import Xla
from jmoe.pallas_kernels.api import Kernels
from jmoe.pallas_kernels.base import Target
from jmoe.utils.checks import check_choice

NAMES = ("hopper", "tpu", "cpu", "xla")  # In order of preference.
_SELF_CHECKED = ("hopper", "tpu")  # The tests cannot run these on their devices.
_INTERPRETED_CORES = 2  # So few that each thread block takes several tiles of a small problem.

# Holds the settings of the Pallas interpreters, or None. It is part of jit's cache key, so that
# nothing traced with the interpreters is reused without them.
interpreter = jax.make_user_context(default_value=None)


class Selection(NamedTuple):
    """The backend chosen, and the (name, reason) of each that was asked before it."""

    name: str
    backend: Backend
    refusals: tuple[tuple[str, str], ...]


class RefusedError(ValueError):
    """A named backend cannot take the problem."""

    reason: str


def check_backend(name: str) -> None:
    """Requires the name of a backend, or `"auto"`."""
    check_choice("backend", name, ("auto", *NAMES))


def select(name: str, problem: Problem) -> Selection:
    """`"auto"` takes the first backend that accepts. A named backend never falls back."""
    check_backend(name)
    # The interpreters are for checking kernels, and far too slow to be chosen unasked.
    interpret = None if name == "auto" else interpreter.value
    target = Target(problem.device_kind, _INTERPRETED_CORES if interpret else problem.num_cores)
    backends: dict[str, Backend] = {
        "hopper": Hopper(Kernels("hopper", target, interpret)),
        "tpu": Tpu(Kernels("tpu", target, interpret)),
        "cpu": Cpu(problem.dtype, may_fall_back=name == "auto"),
        "xla": Xla(),
    }
    refusals: list[tuple[str, str]] = []
    for candidate in NAMES if name == "auto" else (name,):
        reason = backends[candidate].refusal(problem)
        if reason is None and name == "auto" and candidate in _SELF_CHECKED:
            reason = self_check.failure(candidate, backends[candidate], problem)
        if reason is None:
            return Selection(candidate, backends[candidate], tuple(refusals))
        refusals.append((candidate, reason))
    error = RefusedError(f"backend {name!r} cannot run this: {reason}; use backend='auto' or 'xla'")
    error.reason = refusals[-1][1]
    raise error
