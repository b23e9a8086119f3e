"""The Markdown tables of `layer.py`. jmoe's backend under test is the entry `"jmoe"`."""

import statistics
from typing import NamedTuple

from benchmarks.common.timing import Timer, print_table
from benchmarks.cpu.peers import GGML_TYPES, TRANSFORMERS_PATHS
from benchmarks.cpu.race import Entry, Race
from benchmarks.cpu.workload import FORMATS

LEGEND = (
    "A time is the median in ms, with the number of samples in brackets. A speed is the other's "
    "time over jmoe's. A peer that was stopped is unchecked, and gives a lower bound."
)
Row = dict[str, object]


class Speed(NamedTuple):
    ratio: float
    is_bound: bool

    def __str__(self) -> str:
        return f"{'over ' if self.is_bound else ''}{self.ratio:.2f}"


def print_forward(races: list[Race]) -> None:
    rows = [
        _case(race)
        | _ours(race, "bfloat16")
        | _against(race, "bfloat16", "`xla`", "xla")
        | _against(race, "bfloat16", "transformers", *TRANSFORMERS_PATHS)
        | _against(race, "bfloat16", "ggml", "ggml")
        for race in races
    ]
    print_table("Forward, bfloat16", _with_means(rows))
    for storage in FORMATS:
        rows = [
            _case(race)
            | _ours(race, storage)
            | {"Speed against bfloat16": _speed(race, storage, _timer(race, "bfloat16", "jmoe"))}
            | _against(race, storage, f"ggml's {GGML_TYPES.get(storage, '').upper()}", "ggml")
            for race in races
            if storage in race.work
        ]
        print_table(f"Forward, {storage.upper()} weights", rows)
    rows = [
        _case(race)
        | _against(race, "bfloat16", "`lax.ragged_dot`", "ragged_dot")
        | _against(race, "bfloat16", "tokamax", "tokamax")
        for race in races
        if _timer(race, "bfloat16", "ragged_dot")
    ]
    print_table("Forward, beside JAX's grouped dots", rows)
    print_table("Limits during the forward passes", [_case(r) | _limits(r) for r in races])


def print_training(races: list[Race]) -> None:
    rows = [
        _case(race)
        | {"Dtype": race.dtype}
        | _ours(race, race.dtype)
        | _against(race, race.dtype, "`xla`", "xla")
        | _against(race, race.dtype, "transformers", "grouped_mm")
        | _temporaries(race, race.dtype)
        for race in races
    ]
    print_table("Training step", rows)
    rows = [
        _case(race)
        | _ours(race, "fp8_block")
        | {"Speed against bfloat16": _speed(race, "fp8_block", _timer(race, "bfloat16", "jmoe"))}
        | _against(race, "fp8_block", "`xla`", "xla")
        | _temporaries(race, "fp8_block")
        for race in races
        if "fp8_block" in race.work
    ]
    print_table("Training step under `fp8_block`", rows)
    rows = [_case(race) | {"Dtype": race.dtype} | _limits(race) for race in races]
    print_table("Limits during the training steps", rows)


def _timer(race: Race, storage: str, *names: str) -> Timer | None:
    """The fastest of those that ran."""
    timers = [race.timers[entry] for who in names if (entry := Entry(who, storage)) in race.timers]
    return min(timers, key=lambda timer: timer.seconds, default=None)


def _speed(race: Race, storage: str, other: Timer | None) -> Speed | None:
    return other and Speed(other.seconds / _timer(race, storage, "jmoe").seconds, other.stopped)


def _case(race: Race) -> Row:
    return {"Tokens": race.tokens, "Load": race.load.capitalize()}


def _ours(race: Race, storage: str) -> Row:
    timer = _timer(race, storage, "jmoe")
    floors = race.limits.floors(race.work[storage], race.dtype)
    shares = {f"Of the {name} limit": f"{s / timer.seconds:.0%}" for name, s in floors.items()}
    return {"Backend": f"`{race.backends[storage]}`", "jmoe, ms": timer} | shares


def _against(race: Race, storage: str, title: str, *names: str) -> Row:
    other = _timer(race, storage, *names)
    return {f"{title}, ms": other, f"Speed against {title}": _speed(race, storage, other)}


def _temporaries(race: Race, storage: str) -> Row:
    headings = {"jmoe": "Temporaries, MiB", "xla": "Of `xla`, MiB"}
    sizes = {
        heading: race.temporaries.get(Entry(who, storage)) for who, heading in headings.items()
    }
    return {heading: size and f"{size / 2**20:.1f}" for heading, size in sizes.items()}


def _limits(race: Race) -> Row:
    headings = {
        "read": "Read, GB/s",
        "float32": "float32 FMA, GFLOP/s",
        "bfloat16": "bfloat16 dot, GFLOP/s",
    }
    rates = {heading: race.limits.giga(kind) for kind, heading in headings.items()}
    return {heading: rate and f"{rate:.1f}" for heading, rate in rates.items()}


def _with_means(rows: list[Row]) -> list[Row]:
    means: Row = {}
    for heading in rows[0]:
        if all(isinstance(row[heading], Speed) for row in rows):
            ratios, bounds = zip(*(row[heading] for row in rows), strict=True)
            means[heading] = Speed(statistics.geometric_mean(ratios), any(bounds))
    return [*rows, {"Tokens": "Geometric mean"} | means] if means else rows
