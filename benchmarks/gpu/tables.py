"""The stage `record`: prints a record as the Markdown tables of the docs."""

import collections

from benchmarks.common.timing import print_table
from benchmarks.gpu.benchmark import PEERS
from benchmarks.gpu.case import Case
from benchmarks.gpu.kernel_times import gemm_names
from benchmarks.gpu.record import Record
from benchmarks.gpu.results import Result

Row = dict[str, object]
_CHECKS = {"reference": "its own", "ragged": "ragged", "ampere": "its own, on `ampere`"}


def print_tables(record: Record) -> None:
    """Prints what was measured, and then what failed or is still missing."""
    machine = record.machine
    versions = ", ".join(f"{name} {v}" for name, v in machine["versions"].items() if v)
    code = f"commit {machine['commit']}" if machine["commit"] else f"source {machine['source']}"
    print(f"{machine['device']}, {machine['date']}, {code}; {versions}\n")
    if machine["dry_run"]:
        print("This is a dry run on a CPU, whose times mean nothing.\n")
    ours = {case: r for case, r in _by_case(record, "benchmark", "jmoe").items() if _is_ok(r)}
    ceilings = record.results.get("benchmark/ceilings", {})
    print_table("Largest errors against the reference", _error_rows(record))
    print_table("Ceilings", [_ceilings_row(ceilings)] if _is_ok(ceilings) else [])
    print_table("Milliseconds for a layer, with the spread", _time_rows(record))
    print_table("Rates", [_rate_row(case, r, ceilings.get("copy")) for case, r in ours.items()])
    print_table("Kernels", [row for case, r in ours.items() for row in _kernel_rows(case, r)])
    winners = _by_case(record, "tune", "winner").items()
    print_table("Tuning", [_tuning_row(case, r) for case, r in winners if _is_ok(r)])
    failed = {name: r for name, r in record.results.items() if r["status"] == "failed"}
    rows = [{"Job": n, "Reason": r["reason"][:200].replace("|", "/")} for n, r in failed.items()]
    print_table("Failures", rows)
    counts = collections.Counter(result["status"] for result in record.results.values())
    print(f"{counts['ok']} ok, {counts['failed']} failed, {counts['skipped']} skipped for time.")


def _is_ok(result: Result) -> bool:
    return result.get("status") == "ok"


def _by_case(record: Record, stage: str, last: str) -> dict[str, Result]:
    """Returns the results whose names are `stage/case/last`, by their case."""
    paths = ((name.split("/"), result) for name, result in record.results.items())
    return {path[1]: result for path, result in paths if path[::2] == [stage, last]}


def _error_rows(record: Record) -> list[Row]:
    def largest(result: Result, of: str) -> str | None:
        errors = [error for name, error in result.get("errors", {}).items() if of in name]
        return "not finite" if None in errors else f"{max(errors):.1e}" if errors else None

    return [
        {"Case": case, "Sizes": sizes, "Output": largest(r, "output")}
        | {"Gradients": largest(r, "gradient"), "Status": r["status"]}
        for last, sizes in _CHECKS.items()
        for case, r in _by_case(record, "check", last).items()
    ]


def _ceilings_row(result: Result) -> Row:
    return {
        "Copy, TB/s": f"{result['copy'] / 1e12:.2f}",
        "Dense bfloat16, TFLOP/s": f"{result['bf16'] / 1e12:.0f}",
        "Dense FP8, TFLOP/s": f"{result['fp8'] / 1e12:.0f}",
    }


def _time_rows(record: Record) -> list[Row]:
    def cell(result: Result | None) -> str | None:
        if result is None or not _is_ok(result):  # The time of a wrong result is not shown.
            return result and result["status"]
        spread = (result["most"] - result["least"]) / result["seconds"]
        return f"{1e3 * result['seconds']:.3f} ({spread:.0%})"

    columns = {name: _by_case(record, "benchmark", name) for name in ("jmoe", *PEERS)}
    rows = []
    for case in dict.fromkeys(case for column in columns.values() for case in column):
        results = {name: column.get(case) for name, column in columns.items()}
        times = {name: r["seconds"] for name, r in results.items() if r and _is_ok(r)}
        ours = times.pop("jmoe", None)
        speed = f"{min(times.values()) / ours:.2f}" if ours and times else None
        cells = {name: cell(result) for name, result in results.items()}
        rows.append({"Case": case, **cells, "Against the fastest peer": speed})
    return rows


def _rate_row(name: str, result: Result, copy_rate: float | None) -> Row:
    case, gemms = Case.parse(name), sum(_gemm_times(result).values())
    is_decoding, read_rate = case.phase == "decode", result["read"] / result["seconds"]
    return {
        "Case": name,
        "Layer, TFLOP/s": None if is_decoding else f"{case.flops / result['seconds'] / 1e12:.0f}",
        "GEMMs, TFLOP/s": f"{case.flops / gemms / 1e12:.0f}" if gemms and not is_decoding else None,
        "Weights read, TB/s": f"{read_rate / 1e12:.2f}" if is_decoding else None,
        "Of the copy": f"{read_rate / copy_rate:.0%}" if is_decoding and copy_rate else None,
    }


def _gemm_times(result: Result) -> dict[str, float]:
    return {name: seconds for name, seconds in result["kernels"].items() if gemm_names(name)}


def _kernel_rows(case: str, result: Result) -> list[Row]:
    gemms = _gemm_times(result)
    times = {f"`{name}`": seconds for name, seconds in gemms.items()}
    if rest := [seconds for name, seconds in result["kernels"].items() if name not in gemms]:
        times[f"{len(rest)} others"] = sum(rest)
    return [{"Case": case, "Kernel": k, "Microseconds": f"{1e6 * s:.1f}"} for k, s in times.items()]


def _tuning_row(case: str, result: Result) -> Row:
    return {
        "Case": case,
        "Untuned, ms": f"{1e3 * result['untuned']:.3f}",
        "Tuned, ms": f"{1e3 * result['seconds']:.3f}",
        "Kernels changed": sum(map(bool, result["table"].values())),
    }
