"""Compiles, checks and times a case in JAX.

A program takes plain lists of arrays, because flattening a Flax module at each call would take
longer than decoding does.
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.stages import Lowered

import jmoe
from benchmarks.gpu import inputs, machine, steps
from benchmarks.gpu.case import Case
from benchmarks.gpu.jobs import Ready
from benchmarks.gpu.kernel_times import gemms_of, kernel_times
from benchmarks.gpu.results import Result, judge, outcome, time_calls
from jmoe.backends import registry
from jmoe.pallas_kernels.interpret import Interpreter
from jmoe.pallas_kernels.tuning import Tuning, choices_for, tuned
from jmoe.reference.tolerances import Tolerance, tolerance

Call = Callable[[jmoe.MoE, jax.Array], jax.Array]  # From a layer and tokens to the output.
Outputs = list[dict[str, jax.Array]]  # Each layer's output and gradients, by name.


class Arguments(NamedTuple):
    """The arrays and the tokens of each layer, and the cotangent if the case trains."""

    layers: list[list[jax.Array]]
    tokens: list[jax.Array]
    cotangent: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Workload:
    """The layers of a case. Creating it puts nothing on the device."""

    case: Case
    dry_run: bool

    @functools.cached_property
    def num_layers(self) -> int:
        return self.case.num_layers(self.dry_run)

    @functools.cached_property
    def tokens(self) -> dict[str, np.ndarray]:
        """The tokens of each load."""
        return {load: inputs.tokens(self.case, load) for load in inputs.LOADS}

    @functools.cached_property
    def _weights(self) -> dict[str, np.ndarray]:
        return inputs.weights(self.case)

    @functools.cached_property
    def _structure(self) -> tuple[list[jax.ShapeDtypeStruct], Any]:
        return jax.tree.flatten(_make_layer.eval_shape(self.case, self._weights, 0))

    @functools.cached_property
    def _layers(self) -> list[list[jax.Array]]:
        weights = jax.device_put(self._weights)
        return [jax.tree.leaves(_make_layer(self.case, weights, n)) for n in range(self.num_layers)]

    def arguments(self, load: str) -> Arguments:
        """Returns the arguments for one of `inputs.LOADS`, on the device."""
        tokens = [jnp.asarray(self.tokens[load]) for _ in self._layers]
        return Arguments(self._layers, tokens, self._cotangent)

    @functools.cached_property
    def _cotangent(self) -> jax.Array | None:
        return jnp.asarray(inputs.cotangent(self.case)) if self.case.is_training else None

    def bytes_read(self) -> float:
        """Returns the bytes of the experts that get a token, which any layer must read."""
        config, layer = self.case.config, self._structure[1].unflatten(self._layers[0])
        x, router = (a.astype(np.float32) for a in (self.tokens["even"], self._weights["router"]))
        ids = jax.jit(lambda logits: config.routing(logits).expert_ids)(x @ router.T)
        share = len(np.unique(ids)) / config.num_experts
        return share * sum(array.nbytes for array in jax.tree.leaves(layer.experts))

    def step(self, call: Call, arguments: Arguments) -> Outputs:
        """Runs the layers one after another."""
        outputs: Outputs = []
        for arrays, x in zip(arguments.layers, arguments.tokens, strict=True):
            if outputs:  # As in a model, a layer waits for the one before.
                outputs[-1], x = jax.lax.optimization_barrier((outputs[-1], x))
            layer = self._structure[1].unflatten(arrays)
            outputs.append(_outputs(call, layer, x, arguments.cotangent))
        return outputs

    def lower(self, call: Call) -> Lowered:
        """Lowers `step`. In a dry run, the kernels are interpreted."""
        x, count = jax.ShapeDtypeStruct(self.tokens["even"].shape, jnp.bfloat16), self.num_layers
        cotangent = x if self.case.is_training else None
        arguments = Arguments([self._structure[0]] * count, [x] * count, cotangent)

        def layers(arguments: Arguments) -> Outputs:
            return self.step(call, arguments)

        with registry.interpreter(Interpreter(detect_races=False) if self.dry_run else None):
            return jax.jit(layers).lower(arguments)

    def check(
        self,
        program: Callable[[Arguments], Outputs],
        oracle: Callable[[Arguments], Outputs],
        loads: Iterable[str],
        bounds: Tolerance,
    ) -> Result:
        """Compares a program with an oracle on each load, and with itself in every bit."""
        errors, unrepeatable = {}, []
        for load in loads:
            arguments = self.arguments(load)
            first = program(arguments)
            for name, error in jax.device_get(_errors(first, oracle(arguments))).items():
                errors[f"{load}, {name}"] = float(error)
            repeats = range(1 if self.dry_run else 20)
            if not all(_are_identical(first, program(arguments)) for _ in repeats):
                unrepeatable.append(load)
        result = judge(errors, bounds)
        if unrepeatable:
            result |= outcome(f"{unrepeatable[0]}: the same call gives different results")
        return result


def on_backend(backend: str) -> Call:
    """Returns the layer's call on a named backend, which never falls back to another."""

    def call(layer: jmoe.MoE, tokens: jax.Array) -> jax.Array:
        layer = nnx.clone(layer)
        layer.backend = backend
        return steps.forward(layer, tokens)

    return call


def time_jmoe(case: Case, dry_run: bool, tuning: Tuning | None = None) -> Ready:
    """Compiles the device's backend, to be checked against `xla` on every load and then timed.

    `tuning` stands in for the table of tuned choices.
    """
    workload = Workload(case, dry_run)
    with contextlib.nullcontext() if tuning is None else registry.tuning(tuning):
        lowered = workload.lower(on_backend(machine.backend()))
    in_force = tuned(jax.devices()[0].device_kind) if tuning is None else tuning
    names = gemms_of(lowered)
    choices = {name: dataclasses.asdict(choices_for(name, in_force)) for name in names}
    program, oracle = lowered.compile(), workload.lower(on_backend("xla")).compile()

    def measure() -> Result:
        loads = inputs.LOADS[:1] if dry_run else inputs.LOADS
        result = workload.check(program, oracle, loads, tolerance(jnp.bfloat16, case.recipe))
        call = functools.partial(program, workload.arguments("even"))
        result |= time_calls(call, jax.block_until_ready, workload.num_layers, dry_run)
        try:
            times = kernel_times(call, program.as_text(), 1 if dry_run else 10)
        except Exception as error:  # The layer's time stands even where the profiler cannot run.
            times, result["profiler"] = {}, f"{type(error).__name__}: {error}"[:300]
        kernels = {name: seconds / workload.num_layers for name, seconds in times.items()}
        return result | {"choices": choices, "kernels": kernels, "read": workload.bytes_read()}

    if tuning is None or dry_run:  # An interpreted kernel is a callback, and is not in the text.
        return Ready(measure)
    return Ready(measure, hashlib.sha256(lowered.as_text().encode()).hexdigest()[:16])


@functools.partial(jax.jit, static_argnums=0)
def _make_layer(case: Case, weights: dict[str, jax.Array], index: int) -> jmoe.MoE:
    """Returns one of the layers. They have the same router, and the experts in different orders."""
    rolled = {name: jnp.roll(w, index, axis=0) for name, w in weights.items()}
    return steps.make_layer(case, rolled | {"router": weights["router"]})


def _outputs(
    call: Call, layer: jmoe.MoE, x: jax.Array, cotangent: jax.Array | None
) -> dict[str, jax.Array]:
    if cotangent is None:
        return {"output": call(layer, x)}
    y, (gradients, dx) = steps.train(layer, x, cotangent, call)
    return {"output": y, "gradient of x": dx} | {
        f"gradient of {'.'.join(path)}": variable.get_value()
        for path, variable in nnx.to_flat_state(nnx.state(gradients, nnx.Param))
    }


@jax.jit
def _errors(actual: Outputs, expected: Outputs) -> dict[str, jax.Array]:
    """Returns relative L2 errors over all layers. NaN must be exactly where it is expected."""

    def error(name: str) -> jax.Array:
        a, e = (jnp.stack([x[name] for x in xs]).astype(jnp.float32) for xs in (actual, expected))
        compared = ~(jnp.isnan(a) & jnp.isnan(e))
        return jnp.sqrt(jnp.sum((a - e) ** 2, where=compared) / jnp.sum(e**2, where=compared))

    return {name: error(name) for name in expected[0]}


@jax.jit
def _are_identical(first: Outputs, second: Outputs) -> jax.Array:
    def bits(x: jax.Array) -> jax.Array:
        return x.view(f"uint{8 * x.dtype.itemsize}")

    same = jax.tree.map(lambda a, b: jnp.all(bits(a) == bits(b)), first, second)
    return jnp.all(jnp.stack(jax.tree.leaves(same)))
