"""The stage `benchmark`: whole layers with their router, by jmoe and by its peers."""

import functools
from collections.abc import Iterator, Sequence

from benchmarks.gpu.case import Case
from benchmarks.gpu.jobs import Job, Ready, Runner
from benchmarks.gpu.peers import ceilings, ragged_dot
from benchmarks.gpu.programs import time_jmoe
from jmoe.routing import TopK

# In the order in which they run. Liger is last, because it compiles for minutes.
PEERS = "grouped_mm", "batched_mm", "DeepGEMM", "ragged_dot_mgpu", "Liger"


def run(runner: Runner, cases: Sequence[Case], dry_run: bool) -> None:
    runner.run_timed(_jobs(cases, dry_run))


def _jobs(cases: Sequence[Case], dry_run: bool) -> Iterator[Job]:
    """Yields the jobs, the most important first, since time may run out."""
    for case in cases:
        yield Job(f"benchmark/{case}/jmoe", functools.partial(time_jmoe, case, dry_run))
    yield Job("benchmark/ceilings", functools.partial(ceilings.time_ceilings, dry_run))
    for peer in PEERS:
        for case in cases:
            if _can_run(peer, case):
                function = functools.partial(_time_peer, peer, case, dry_run)
                yield Job(f"benchmark/{case}/{peer}", function)


def _can_run(peer: str, case: Case) -> bool:
    config = case.config
    is_plain = config.activation == "swiglu" and not config.expert_bias
    if not is_plain or config.routing != TopK(config.routing.k):
        return False
    if peer == "DeepGEMM":
        return case.recipe == "fp8_block" and not case.is_training
    if peer == "batched_mm":  # It copies an expert for each row.
        fits = case.num_tokens * config.routing.k * case.expert_bytes < 16e9
        return case.recipe is None and case.phase == "decode" and fits
    return case.recipe is None and (peer != "ragged_dot_mgpu" or case.phase == "forward")


def _time_peer(peer: str, case: Case, dry_run: bool) -> Ready:
    if peer == "ragged_dot_mgpu":
        return ragged_dot.time_ragged_dot(case, dry_run)
    from benchmarks.gpu.peers import pytorch  # Only a job's own process imports torch.

    return pytorch.time_peer(peer, case, dry_run)
