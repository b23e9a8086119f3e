"""Times several implementations in turns, and prints the results as Markdown tables.

A contender is one implementation under test. Taking turns spreads the noise of a shared machine
evenly over the contenders.
"""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

PAUSE = 0.03  # Seconds for one library's threads to stop spinning before another's turn.
STEADY = 0.05  # A sample repeats short calls for at least this many seconds.
LONG = 2.0  # Warm-up costs are negligible in a run that takes this many seconds.
Name = TypeVar("Name", bound=Hashable)


@dataclasses.dataclass
class Timer:
    """The timing samples of one contender.

    Attributes:
      run: Does the work, and returns the seconds of one call.
      budget: The seconds allowed for all samples together. The first sample is always taken.
      samples: The seconds of one call, in each sample.
      spent: The seconds that all samples have cost so far.
      stopped: Whether the contender was cut off, so that its only sample is a lower bound.
    """

    run: Callable[[], float]
    budget: float = math.inf
    samples: list[float] = dataclasses.field(default_factory=list)
    spent: float = 0.0
    stopped: bool = False

    @property
    def seconds(self) -> float:
        """The median of the samples."""
        return statistics.median(self.samples)

    def add(self, seconds: float, cost: float) -> None:
        """Records a sample of `seconds` for one call, which took `cost` seconds to measure."""
        self.samples.append(seconds)
        self.spent += cost

    def add_warm_up(self, seconds: float, cost: float) -> None:
        """Records the first run as a sample only if it took too long to throw away."""
        if cost > min(self.budget / 2, LONG):
            self.add(seconds, cost)

    def sample(self) -> None:
        """Takes one sample: the mean of as many calls as fill `STEADY` seconds."""
        time.sleep(PAUSE)
        start, times = time.perf_counter(), []
        while (cost := time.perf_counter() - start) < STEADY or not times:
            times.append(self.run())
        self.add(statistics.fmean(times), cost)

    def has_time(self) -> bool:
        """Returns whether one more sample is likely to fit in the budget."""
        count = len(self.samples)
        return not self.stopped and (not count or self.spent * (1 + 1 / count) < self.budget)

    def __str__(self) -> str:
        """Formats the median in milliseconds, with the number of samples in brackets."""
        ms = 1e3 * self.seconds
        figure = f"{ms:.{0 if ms >= 100 else 1 if ms >= 10 else 2}f}"
        return f"over {figure}" if self.stopped else f"{figure} ({len(self.samples)})"


def take_turns(timers: Iterable[Timer], rounds: int) -> None:
    """Samples the timers in turns, until each has `rounds` samples or has used up its budget."""
    timers = list(timers)
    for _ in range(rounds):
        for timer in timers:
            if len(timer.samples) < rounds and timer.has_time():
                timer.sample()


def medians(runs: Mapping[Name, Callable[[], float]], rounds: int) -> dict[Name, float]:
    """Returns the median seconds of each of `runs`, from `rounds` samples taken in turns."""
    timers = {name: Timer(run) for name, run in runs.items()}
    take_turns(timers.values(), rounds)
    return {name: timer.seconds for name, timer in timers.items()}


def print_table(title: str, rows: list[dict[str, object]]) -> None:
    """Prints a Markdown table whose `rows` map headings to cells.

    `None` is an empty cell, and a column of empty cells is left out.
    """
    if not rows:
        return
    headings = [h for h in rows[0] if any(row.get(h) is not None for row in rows)]
    cells = [["" if row.get(h) is None else str(row[h]) for h in headings] for row in rows]
    lines = [f"| {' | '.join(line)} |" for line in (headings, *cells)]
    lines.insert(1, "|---" * len(headings) + "|")
    print(f"### {title}\n", *lines, "", sep="\n", flush=True)
