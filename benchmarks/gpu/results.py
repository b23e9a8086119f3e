"""The result of a job, and the two things that most results hold: errors and a time."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, TypeVar

from jmoe.reference.tolerances import Tolerance

# It is stored as JSON. Its "status" is "ok", "failed" or "skipped". The last two have a "reason".
Result = dict[str, Any]
Output = TypeVar("Output")

_TURN_SECONDS = 0.05


def outcome(failure: str | None, **details: Any) -> Result:
    """Returns a result that has failed for the reason `failure`, or is ok if that is `None`."""
    return ({"status": "failed", "reason": failure} if failure else {"status": "ok"}) | details


def judge(errors: dict[str, float], bounds: Tolerance) -> Result:
    """Returns a result with relative errors by name, which has failed if one is out of bounds.

    A name that holds "gradient" has the gradients' bound. An error that is not finite is stored as
    `None`, since JSON has no NaN.
    """
    failures = (
        f"{name}: the error is {error:.1e}, and the bound {bound:.0e}"
        for name, error in errors.items()
        if not error <= (bound := bounds.gradient if "gradient" in name else bounds.output)
    )
    finite = {name: error if math.isfinite(error) else None for name, error in errors.items()}
    return outcome(next(failures, None), errors=finite)


def time_calls(
    call: Callable[[], Output], wait: Callable[[Output], object], num_layers: int, dry_run: bool
) -> Result:
    """Returns the seconds for one layer: the median, least and most of several turns.

    A turn is about 50 ms of calls with one `wait` at its end, so launches overlap as in a model.
    """

    def turn(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            output = call()
        wait(output)
        return (time.perf_counter() - start) / count

    if dry_run:
        samples = [turn(1)]
    else:
        count = math.ceil(_TURN_SECONDS / min(turn(3), turn(3)))
        samples = [turn(count) for _ in range(10)][1:]  # The first lets the clocks settle.
    figures = {"seconds": statistics.median(samples), "least": min(samples), "most": max(samples)}
    return {name: seconds / num_layers for name, seconds in figures.items()}
