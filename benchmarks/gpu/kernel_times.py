"""The time of each kernel of a compiled program, from JAX's profiler."""

import collections
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from jax.profiler import ProfileData, ProfileOptions
from jax.stages import Lowered

from benchmarks.gpu.hlo import EXPERT_GEMM


def gemm_names(text: str) -> list[str]:
    """Returns the names of the expert GEMMs in some named scopes, or in a kernel's symbol."""
    return sorted(set(EXPERT_GEMM.findall(re.sub(r"_mosaic_gpu\w*", "", text))))


def gemms_of(lowered: Lowered) -> list[str]:
    """Returns the names of a program's expert GEMMs."""
    return gemm_names(" ".join(re.findall(r'loc\("([^"]*)"', lowered.as_text(debug_info=True))))


def kernel_times(call: Callable[[], object], hlo: str, num_calls: int) -> dict[str, float]:
    """Returns the seconds that one call spends in each kernel, the slowest first.

    Args:
      call: Runs the program.
      hlo: Its `Compiled.as_text`.
      num_calls: The number of calls to average over.
    """
    options = ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(num_calls):
                output = call()
            jax.block_until_ready(output)
        (path,) = Path(folder).rglob("*.xplane.pb")
        return times_in(ProfileData.from_file(str(path)), hlo, num_calls)


def times_in(profile: ProfileData, hlo: str, num_calls: int) -> dict[str, float]:
    """Returns what `kernel_times` does, from a profile of `num_calls` calls."""
    seconds: collections.Counter[str] = collections.Counter()
    for name, nanoseconds in _launches(profile, hlo):
        seconds[name] += 1e-9 * nanoseconds / num_calls
    return dict(seconds.most_common())


def _launches(profile: ProfileData, hlo: str) -> Iterator[tuple[str, float]]:
    """Yields the events on a GPU's streams or, in a dry run, the program's own on the CPU."""
    scopes = dict(re.findall(r'%(\S+) = .*? custom-call\(.*?op_name="([^"]*)"', hlo))
    module = re.findall(r"HloModule (\w+)", hlo)[0]
    on_gpu = [plane for plane in profile.planes if plane.name.startswith("/device:GPU")]
    for plane in on_gpu or profile.planes:
        for line in plane.lines:
            # A GPU's other lines repeat the time of its streams, by module and by scope.
            for event in line.events if not on_gpu or line.name.startswith("Stream") else ():
                stats = dict(event.stats)
                if on_gpu or stats.get("hlo_module") == module:
                    # In a CUDA graph a kernel may have no instruction, and in a dry run no symbol.
                    names = gemm_names(event.name) or gemm_names(
                        scopes.get(stats.get("hlo_op"), "")
                    )
                    yield names[0] if names else event.name[:100], event.duration_ns
