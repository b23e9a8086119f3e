"""Times jmoe's layer on a CPU, beside its `xla` backend, its peers and the machine's limits.

All get the same weights and tokens, and take turns, after a check that they agree. The tables go
to standard output as Markdown, and each case's times to standard error as soon as it ends.
"""

import argparse
import contextlib
import gc
import itertools
import sys
import time
from pathlib import Path

import jax

import jmoe
from benchmarks.common.shapes import SHAPES
from benchmarks.cpu.arguments import add_common_arguments, add_subset, positive
from benchmarks.cpu.contenders import (
    Contender,
    Jitted,
    chosen_backend,
    grouped_dots,
    jmoe_contender,
)
from benchmarks.cpu.limits import Machine
from benchmarks.cpu.peers import GGML_TYPES, TRANSFORMERS_PATHS, Peers
from benchmarks.cpu.programs import num_cores
from benchmarks.cpu.race import Entry, Pace, Race
from benchmarks.cpu.tables import LEGEND, print_forward, print_training
from benchmarks.cpu.workload import FORMATS, SHORT_TOKENS, Workload

BITS = {"float32": 32, "bfloat16": 16, "fp8": 8, "mxfp4": 4, "nvfp4": 4, "int4": 4}
PEERS = ("xla", "transformers", "ggml")
# Multiples of jmoe's time. Without bfloat16 instructions, a step of transformers takes minutes.
FORWARD_PATIENCE, TRAINING_PATIENCE = 10, 2
# Once both of transformers' paths take so many seconds, only the faster goes on to more tokens.
SLOW_PATHS = 1


class Field:
    """The contenders of one pass in one dtype, which hold their weights while it lasts."""

    def __init__(self, workload: Workload, peers: Peers, args: argparse.Namespace) -> None:
        self.workload, self.peers, self.args = workload, peers, args
        self.contenders: dict[Entry, Contender] = {}
        self.weights: dict[str, list[jmoe.ExpertWeights]] = {}
        self.layers: dict[str, jmoe.MoE] = {}  # Under test, by storage.
        self.beaten: set[tuple[Entry, str]] = set()  # Paths of transformers, and under which load.

    def add(self, storage: str, train: bool) -> None:
        """jmoe, and the chosen peers that can run with such weights."""
        args, copies = self.args, 1 if train else self.workload.num_copies(BITS[storage])
        experts = self.workload.experts(storage)
        others = (jax.tree.map(jax.numpy.copy, experts) for _ in range(copies - 1))
        self.weights[storage] = [experts, *others]
        self.add_jmoe(storage, train)
        if "transformers" in args.peers and storage not in FORMATS:
            paths = self.peers.transformers(args.peer_python, storage, copies, train)
            self.contenders |= {Entry(path, storage): peer for path, peer in paths.items()}
        if "ggml" in args.peers and args.ggml and storage in GGML_TYPES and not train:
            self.contenders[Entry("ggml", storage)] = self.peers.ggml(args.ggml, storage, copies)

    def add_jmoe(self, storage: str, train: bool, recipe: str | None = None) -> None:
        backends = {"jmoe": self.args.backend}
        if "xla" in self.args.peers and storage not in FORMATS:
            backends["xla"] = "xla"
        for who, backend in backends.items():
            layers = [self.workload.layer(w, backend, recipe) for w in self.weights[storage]]
            self.contenders[Entry(who, recipe or storage)] = jmoe_contender(layers, train)
            self.layers.setdefault(recipe or storage, layers[0])

    def add_grouped_dots(self) -> None:
        layer = self.workload.layer(self.weights["bfloat16"][0], "xla")
        self.contenders |= {Entry(who, "bfloat16"): f for who, f in grouped_dots(layer).items()}

    def runs(self, entry: Entry, tokens: int, load: str) -> bool:
        if (entry, load) in self.beaten:
            return False
        if entry.who in ("ragged_dot", "tokamax"):
            return tokens <= self.args.ragged_up_to
        # At many tokens a format shows nothing new, unless it has a peer or is the only one.
        has_peer = Entry("ggml", entry.storage) in self.contenders
        is_wanted = has_peer or len(self.args.formats) == 1 or tokens <= SHORT_TOKENS
        return entry.storage not in FORMATS or is_wanted

    def race(self, machine: Machine, tokens: int, load: str, dtype: str, train: bool) -> Race:
        args, batches = self.args, self.workload.batches(tokens, load)
        patience = args.patience or (TRAINING_PATIENCE if train else FORWARD_PATIENCE)
        entries = {e: c for e, c in self.contenders.items() if self.runs(e, tokens, load)}
        race = Race(tokens, load, dtype, machine.limits())
        race.run(entries, batches, Pace(args.rounds, args.budget, patience))
        for storage, layer in self.layers.items():
            if Entry("jmoe", storage) in entries:
                experts = self.weights[storage if storage in FORMATS else dtype][0]
                race.work[storage] = self.workload.work(batches, experts, train)
                race.backends[storage] = chosen_backend(layer, tokens)
        race.temporaries = {e: c.temporary_bytes() for e, c in entries.items() if type(c) is Jitted}
        paths = {e: t.seconds for e, t in race.timers.items() if e.who in TRANSFORMERS_PATHS}
        if len(paths) > 1 and min(paths.values()) > SLOW_PATHS:
            self.beaten.add((max(paths, key=paths.get), load))
        times = "; ".join(f"{e.who} {e.storage} {timer}" for e, timer in race.timers.items())
        print(f"{tokens} tokens, {load}: {times}", file=sys.stderr, flush=True)
        return race


def run_pass(
    workload: Workload, machine: Machine, args: argparse.Namespace, dtype: str, train: bool
) -> tuple[list[Race], list[str]]:
    """The results of all cases, and the versions of the peers."""
    sizes = [max(args.tokens)] if train else sorted(set(args.tokens))
    with Peers(workload) as peers:
        field = Field(workload, peers, args)
        for storage in [dtype] if train else [dtype, *args.formats]:
            field.add(storage, train)
        if train and dtype == "bfloat16" and args.fp8_training:
            field.add_jmoe(dtype, train, recipe="fp8_block")
        if not train and min(sizes) <= args.ragged_up_to:
            field.add_grouped_dots()
        cases = itertools.product(sizes, args.loads)
        return [field.race(machine, *case, dtype, train) for case in cases], peers.versions


def report(shape: str, machine: Machine, args: argparse.Namespace) -> None:
    workload, versions = Workload(SHAPES[shape]), [f"jax {jax.__version__}"]
    start = time.perf_counter()
    print(f"## The {shape} shape on {num_cores()} cores\n\n{LEGEND}\n", flush=True)

    def races(dtype: str, train: bool) -> list[Race]:
        results, peers = run_pass(workload, machine, args, dtype, train)
        versions.extend(peers)
        gc.collect()  # The pass's weights, before the next pass makes its own.
        return results

    if "forward" in args.passes:
        print_forward(races("bfloat16", train=False))
    if "training" in args.passes:
        print_training([race for dtype in args.dtypes for race in races(dtype, train=True)])
    seconds = time.perf_counter() - start
    print(f"Measured in {seconds:.0f} s with {'; '.join(dict.fromkeys(versions))}.\n", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add_common_arguments(parser)
    add("--tokens", type=positive, nargs="+", default=[1, 16, 512, 4096], help="the most train")
    add_subset(parser, "--passes", ("forward", "training"), "+", "what to time")
    add_subset(parser, "--dtypes", ("bfloat16", "float32"), "+", "for training")
    add_subset(parser, "--formats", tuple(FORMATS), "*", "of weights beside bfloat16, or none")
    add_subset(parser, "--peers", PEERS, "*", "or none")
    add("--ggml", type=Path, metavar="PREFIX", help="holds include/ and lib/; no ggml without it")
    add("--peer-python", default=sys.executable, help="has torch and transformers")
    add(
        "--patience",
        type=positive,
        help="stops a peer that takes so many times as long as jmoe; by default "
        f"{FORWARD_PATIENCE} forward and {TRAINING_PATIENCE} in training",
    )
    add("--fp8-training", action="store_true", help="also times a step under fp8_block")
    add(
        "--ragged-up-to",
        type=int,
        default=0,
        metavar="TOKENS",
        help="also times JAX's grouped dots, whose memory grows with E x tokens",
    )
    args = parser.parse_args()
    if args.ggml and not (args.ggml / "include" / "ggml.h").is_file():
        parser.error(f"{args.ggml} has no include/ggml.h; pass the prefix of an installed ggml")
    if "ggml" in args.peers and "forward" in args.passes and not args.ggml:
        print("ggml is left out; pass --ggml PREFIX to time it", file=sys.stderr)
    return args


def main() -> None:
    args = parse_arguments()
    jax.config.update("jax_platforms", "cpu")
    with contextlib.closing(Machine()) as machine:
        for shape in args.shape:
            report(shape, machine, args)


if __name__ == "__main__":
    main()
