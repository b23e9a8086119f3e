"""One case of `layer.py`: its contenders are checked against each other, and timed in turns."""

import dataclasses
import sys
import time
from typing import NamedTuple

import numpy as np

from benchmarks.common.timing import PAUSE, Timer, take_turns
from benchmarks.cpu.contenders import Contender
from benchmarks.cpu.limits import Limits, Work

# How far the median token may be from that of the first entry. A few tokens route otherwise, as
# transformers routes in bfloat16. Rounded weights explain the rest, and wrong experts give over 1.
AGREEMENT = {"float32": 1e-3, "bfloat16": 2e-2, "fp8": 0.1, "fp8_block": 0.15}
FOUR_BIT_AGREEMENT = 0.3
FIRST_BUDGETS = 5  # The first entry is in every ratio, so it gets the time of so many others.
LEAST_PATIENCE = 10  # Seconds.


class Pace(NamedTuple):
    """How long a case may take.

    Attributes:
      rounds: The most samples of a contender.
      budget: The seconds for them. It gets one, whatever that costs.
      patience: A peer is stopped once it has taken so many times as long as jmoe.
    """

    rounds: int
    budget: float
    patience: float


class Entry(NamedTuple):
    """Who runs, and with what: a dtype, a format of weights, or the recipe `fp8_block`."""

    who: str
    storage: str


@dataclasses.dataclass
class Race:
    """The results of one case. `work` and `backends` are jmoe's, for each storage."""

    tokens: int
    load: str
    dtype: str
    limits: Limits
    timers: dict[Entry, Timer] = dataclasses.field(default_factory=dict)
    work: dict[str, Work] = dataclasses.field(default_factory=dict)
    backends: dict[str, str] = dataclasses.field(default_factory=dict)
    temporaries: dict[Entry, int] = dataclasses.field(default_factory=dict)

    def run(self, contenders: dict[Entry, Contender], batches: np.ndarray, pace: Pace) -> None:
        """The first contender is the one under test. No sample includes compiling."""
        expected = patience = None
        for entry, contender in contenders.items():
            budget = pace.budget * (FIRST_BUDGETS if expected is None else 1)
            timer = self.timers[entry] = Timer(contender.run, budget)
            time.sleep(PAUSE)
            try:
                seconds, results = contender.warm_up(batches, patience)
            except TimeoutError:
                timer.add(patience / len(batches), patience)
                timer.stopped = True
                continue
            cost = seconds * len(batches)
            timer.add_warm_up(seconds, cost)
            if expected is None:
                expected, patience = results, max(pace.patience * cost, LEAST_PATIENCE)
            check_agreement(entry, results, expected)
        take_turns([*self.limits.timers.values(), *self.timers.values()], pace.rounds)


def check_agreement(entry: Entry, results: np.ndarray, expected: np.ndarray) -> None:
    errors = np.linalg.norm(results - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    if not (error := np.median(errors)) < AGREEMENT.get(entry.storage, FOUR_BIT_AGREEMENT):
        sys.exit(f"{entry.who} in {entry.storage} is {error:.2%} from jmoe on the median token")
