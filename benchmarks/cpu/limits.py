"""This machine's limits, from `limits.cc`, and the least time that they allow a call."""

import dataclasses
import functools

from benchmarks.common.timing import Timer
from benchmarks.cpu.programs import Program, build, num_cores


@dataclasses.dataclass(frozen=True)
class Work:
    """What a call cannot avoid: reading the experts that it hits, and its multiply-adds."""

    num_bytes: float
    flops: float


class Limits:
    """Timers, to take turns with the contenders. A sample is the seconds for a byte or a FLOP."""

    def __init__(self, program: Program, kinds: list[str]) -> None:
        self.timers = {kind: Timer(functools.partial(program.ask, kind)) for kind in kinds}

    def giga(self, kind: str) -> float | None:
        """GB/s for `"read"`, and GFLOP/s for `"float32"` and, if the CPU has it, `"bfloat16"`."""
        return 1e-9 / self.timers[kind].seconds if kind in self.timers else None

    def floors(self, work: Work, dtype: str) -> dict[str, float]:
        """The least seconds that each limit allows the work."""
        flop = min(self.timers[kind].seconds for kind in ("float32", dtype) if kind in self.timers)
        byte = self.timers["read"].seconds
        return {"read": work.num_bytes * byte, "arithmetic": work.flops * flop}


class Machine:
    """The process that measures the limits, on all cores."""

    def __init__(self) -> None:
        self._program = Program(build("limits", "-ffp-contract=fast"), num_cores())
        self._kinds = self._program.start().split()

    def limits(self) -> Limits:
        """With no samples yet."""
        return Limits(self._program, self._kinds)

    def close(self) -> None:
        self._program.close()
