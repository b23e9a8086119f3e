"""Timing contenders in turns, each within a budget, and printing the results as Markdown."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

PAUSE = 0.03  # Seconds for one library's threads to stop spinning before another's turn.
STEADY = 0.05  # A sample repeats short calls for at least so many seconds.
LONG = 2.0  # In a run of so many seconds, being the first makes little difference.
Name = TypeVar("Name", bound=Hashable)


@dataclasses.dataclass
class Timer:
    """The samples of one contender.

    Attributes:
      run: Does the work, and returns the seconds of one call.
      budget: The seconds for all its samples. It gets one, whatever that costs.
      samples: Seconds for one call.
      spent: The seconds that taking them cost.
      stopped: Whether it was stopped, so that its only sample is a lower bound.
    """

    run: Callable[[], float]
    budget: float = math.inf
    samples: list[float] = dataclasses.field(default_factory=list)
    spent: float = 0.0
    stopped: bool = False

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    def add(self, seconds: float, cost: float) -> None:
        self.samples.append(seconds)
        self.spent += cost

    def add_warm_up(self, seconds: float, cost: float) -> None:
        """A first run counts as a sample only if it is too long to waste."""
        if cost > min(self.budget / 2, LONG):
            self.add(seconds, cost)

    def sample(self) -> None:
        time.sleep(PAUSE)
        start, times = time.perf_counter(), []
        while (cost := time.perf_counter() - start) < STEADY or not times:
            times.append(self.run())
        self.add(statistics.fmean(times), cost)

    def has_time(self) -> bool:
        """Whether to take one more sample."""
        count = len(self.samples)
        return not self.stopped and (not count or self.spent * (1 + 1 / count) < self.budget)

    def __str__(self) -> str:
        """The median in milliseconds, and the number of samples."""
        ms = 1e3 * self.seconds
        figure = f"{ms:.{0 if ms >= 100 else 1 if ms >= 10 else 2}f}"
        return f"over {figure}" if self.stopped else f"{figure} ({len(self.samples)})"


def take_turns(timers: Iterable[Timer], rounds: int) -> None:
    """Samples each up to `rounds` times. They take turns, so that a slow spell costs all alike."""
    timers = list(timers)
    for _ in range(rounds):
        for timer in timers:
            if len(timer.samples) < rounds and timer.has_time():
                timer.sample()


def medians(runs: Mapping[Name, Callable[[], float]], rounds: int) -> dict[Name, float]:
    """Seconds, with no budget."""
    timers = {name: Timer(run) for name, run in runs.items()}
    take_turns(timers.values(), rounds)
    return {name: timer.seconds for name, timer in timers.items()}


def print_table(title: str, rows: list[dict[str, object]]) -> None:
    """Rows map headings to cells. `None` is an empty cell, and an empty column is left out."""
    if not rows:
        return
    headings = [h for h in rows[0] if any(row.get(h) is not None for row in rows)]
    cells = [["" if row.get(h) is None else str(row[h]) for h in headings] for row in rows]
    lines = [f"| {' | '.join(line)} |" for line in (headings, *cells)]
    lines.insert(1, "|---" * len(headings) + "|")
    print(f"### {title}\n", *lines, "", sep="\n", flush=True)
