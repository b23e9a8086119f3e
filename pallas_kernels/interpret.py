"""Running kernels in the Pallas interpreters, and all that differs between jax versions there."""

import dataclasses
import importlib
import threading
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

HOPPER_MINIMUM_JAX = (0, 11, 2)

# The interpreters keep their simulated memory in globals.
_LOCK = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """The settings of the interpreters. Both fill unwritten memory with NaN.

    Attributes:
      detect_races: Whether a data race raises.
      dma: When the TPU interpreter carries out a DMA. Each mode shows faults that the other hides.
    """

    detect_races: bool
    dma: Literal["on_wait", "eager"] = "on_wait"


def run_interpreted(
    architecture: str,
    interpreter: Interpreter,
    kernel: Callable[[Any, Any], Any],
    operands: Any,
    types: Any,
) -> Any:
    """Runs `kernel(operands, interpreter's parameters)` behind a host callback.

    An interpreted kernel has effects, which `jax.checkpoint` refuses, and does not survive running
    on several devices at once. Behind a callback and a lock it is a pure function.
    """
    parameters, reset, found_races = _internals(architecture, interpreter)
    compiled = jax.jit(lambda operands: kernel(operands, parameters))

    def on_host(operands: Any) -> Any:
        with _LOCK:
            try:
                results = jax.tree.map(np.asarray, compiled(jax.tree.map(np.asarray, operands)))
                # Before jax 0.12 a race is only printed.
                if interpreter.detect_races and found_races():
                    raise RuntimeError(f"the {architecture} interpreter found a data race")
                return results
            finally:
                reset()

    return jax.pure_callback(on_host, types, operands, vmap_method="sequential")


def _internals(
    architecture: str, interpreter: Interpreter
) -> tuple[Any, Callable[[], None], Callable[[], bool]]:
    """An interpreter's parameters, its reset, and whether its last run raced."""
    options: dict[str, Any] = {
        "detect_races": interpreter.detect_races,
        "uninitialized_memory": "nan",
    }
    if architecture == "tpu":
        options["dma_execution_mode"] = interpreter.dma
        tpu = importlib.import_module("jax._src.pallas.mosaic.interpret.interpret_pallas_call")
        return (
            importlib.import_module("jax.experimental.pallas.tpu").InterpretParams(**options),
            tpu.reset_tpu_interpret_mode_state,
            lambda: tpu.races is not None and tpu.races.races_found,
        )
    gpu = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call")
    return (
        importlib.import_module("jax.experimental.pallas.mosaic_gpu").InterpretGPUParams(**options),
        gpu.reset_gpu_interpret_mode_state,
        lambda: gpu.get_races().races_found,
    )
