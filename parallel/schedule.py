"""Which dispatcher a call uses and what overlaps, each with its reason."""

import dataclasses
import math
from typing import NamedTuple

from jmoe.parallel import expert_parallel
from jmoe.parallel.dispatch.all_to_all import chance_of_a_copy
from jmoe.parallel.expert_parallel import DISPATCHERS, ExpertParallel
from jmoe.parallel.protocol import Dispatcher, Traffic

# DeepEP's low-latency buffers hold 128 tokens a rank. Ours grow with the ranks too.
_DECODING_TOKENS, _DECODING_ROWS = 128, 8192
_NEARLY_ALL = 0.9
# Each micro-batch reads all weights. SGLang lost 27% by splitting 32 tokens and won 25% at 256.
_FEWEST_TO_SPLIT = 256


class Decision(NamedTuple):
    """Whether something is on, and why."""

    on: bool
    reason: str


class Overlap(NamedTuple):
    """What runs while tokens travel."""

    shared_expert: Decision
    micro_batches: Decision


@dataclasses.dataclass(frozen=True)
class DispatchSchedule:
    """How one device's tokens go to their experts.

    Attributes:
      num_chunks, chunk_tokens: The tokens are padded to these chunks, which run one after another.
      name, reason: The dispatch, and why `"auto"` chose it.
      overlap: What overlaps within a chunk.
      dispatcher: For one micro-batch, or `None` if no token travels.
      overflow: For further rounds, which take a whole chunk, or `None` if there can be none.
    """

    num_chunks: int
    chunk_tokens: int
    name: str
    reason: str | None
    overlap: Overlap
    dispatcher: Dispatcher | None = None
    overflow: Dispatcher | None = None


def decide_overlap(
    asked: bool | None,
    *,
    travels: bool,
    platform: str,
    has_shared: bool,
    num_tokens: int,
    needs_all_rows: bool,
) -> Overlap:
    """The one place that turns either overlap on or off. The first reason that holds wins."""
    against_both = {
        "no token travels": not travels,
        "overlap=False": asked is False,
        "a CPU runs collectives and products in turn": asked is None and platform == "cpu",
    }
    fewest = 2 if asked else _FEWEST_TO_SPLIT
    against_shared = {"there is no shared expert": not has_shared}
    against_halves = {
        "a per-tensor scale needs all of an expert's rows at once": needs_all_rows,
        f"a rank has fewer than {fewest} tokens": num_tokens < fewest,
    }

    def decide(objections: dict[str, bool], benefit: str) -> Decision:
        reason = next((text for text, holds in (against_both | objections).items() if holds), None)
        return Decision(reason is None, reason or benefit)

    return Overlap(
        decide(against_shared, "it runs during the dispatch"),
        decide(against_halves, "one half travels while the other is multiplied"),
    )


def choose_dispatch(traffic: Traffic) -> tuple[str, str]:
    """The name that `"auto"` stands for, and the reason."""
    tokens, chance = traffic.num_tokens, chance_of_a_copy(traffic)
    if chance >= _NEARLY_ALL:
        return "all_gather", f"a rank needs {chance:.0%} of the tokens"
    if tokens <= _DECODING_TOKENS and tokens * traffic.num_ranks <= _DECODING_ROWS:
        return "low_latency", f"a rank has only {tokens} tokens"
    return "all_to_all", f"a rank needs only {chance:.0%} of the tokens"


def make_schedule(
    parallel: ExpertParallel | None,
    *,
    num_tokens: int,
    k: int = 1,
    experts_per_rank: int = 1,
    platform: str = "cpu",
    has_shared: bool = False,
    needs_all_rows: bool = False,
) -> DispatchSchedule:
    """Schedules the `num_tokens` tokens of one device. Without `parallel`, nothing else matters."""
    num_tokens = max(num_tokens, 1)
    num_chunks = -(-num_tokens // ((parallel and parallel.max_tokens) or num_tokens))
    tokens = -(-num_tokens // num_chunks)
    ranks = expert_parallel.num_ranks(parallel) if parallel else 1
    stays = parallel is not None and parallel.expert_axis in expert_parallel.summed_axes(parallel)
    overlap = decide_overlap(
        parallel.overlap if parallel else None,
        travels=ranks > 1 and not stays,
        platform=platform,
        has_shared=has_shared,
        num_tokens=tokens,
        needs_all_rows=needs_all_rows,
    )
    if parallel is None or ranks == 1 or stays:
        name = str(parallel.dispatch) if parallel and stays else "local"
        return DispatchSchedule(num_chunks, tokens, name, None, overlap)

    parts = 2 if overlap.micro_batches.on else 1
    tokens += -tokens % parts
    whole = Traffic(
        axis=parallel.expert_axis,
        num_ranks=ranks,
        num_tokens=tokens,
        k=k,
        experts_per_rank=experts_per_rank,
        headroom=math.inf if needs_all_rows else parallel.headroom,
    )
    chosen, reason = (
        choose_dispatch(whole) if parallel.dispatch == "auto" else (parallel.dispatch, None)
    )
    name, kind = (
        (chosen, DISPATCHERS[chosen]) if isinstance(chosen, str) else (chosen.__name__, chosen)
    )
    dispatcher = kind(dataclasses.replace(whole, num_tokens=tokens // parts))
    overflow = None if dispatcher.pair_limit is None else kind(whole)
    return DispatchSchedule(num_chunks, tokens, name, reason, overlap, dispatcher, overflow)
