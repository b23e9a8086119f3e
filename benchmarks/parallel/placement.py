"""Measures the planner's balance beside EPLB's, its moves after a drift in load, and its time.

With --granite, it also measures the balance of Granite's routing on real text. That needs PyTorch,
transformers and the 2.7 GB checkpoint.
"""

import argparse
import inspect
import json
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

from jmoe.parallel import Placement, plan_placement

CASES = Path(__file__).parents[2] / "tests/data/eplb_cases.json"
POLICIES = ("global", "hierarchical")
GRANITE_TOKENS, GRANITE_RANKS = 1024, 8


class Layer(NamedTuple):
    """A synthetic layer's load, with the balance that DeepSeek's EPLB reached on it.

    Attributes:
      case: The name of the family of layers that it belongs to.
      load: `[E]`, each expert's load.
      sizes: The keywords for `plan_placement`.
      eplb: The `max_over_mean` of EPLB's plan.
    """

    case: str
    load: np.ndarray
    sizes: dict[str, int]
    eplb: float


def sample_layers(policy: str) -> Iterator[Layer]:
    """Yields the stored layers, with the sizes and EPLB's result under one of `POLICIES`."""
    names = ["num_ranks", "num_slots"] + ["num_groups", "num_nodes"] * (policy == "hierarchical")
    for case in json.loads(CASES.read_text())["cases"]:
        for load, eplb in zip(case["loads"], case["max_over_mean"][policy], strict=True):
            yield Layer(case["name"], np.array(load), {name: case[name] for name in names}, eplb)


def max_over_mean(placement: Placement, load: np.ndarray) -> float:
    """Returns the balance: the busiest rank's load over the mean of the live ranks."""
    totals = placement.rank_load(load)[placement.alive]
    return totals.max() / totals.mean()


def after_drift(layer: Layer, rng: np.random.Generator) -> tuple[float, float, float]:
    """Changes each expert's load at random, by a standard deviation of 10%, and plans again.

    Returns:
      The fraction of the slots that move with `previous=`, the fraction that move without it, and
      the balance of the first plan divided by that of the second.
    """
    old = plan_placement(layer.load, **layer.sizes)
    load = layer.load * rng.normal(1, 0.1, layer.load.size)
    new, fresh = (plan_placement(load, previous=p, **layer.sizes) for p in (old, None))
    moved, moved_by_fresh = (np.mean(p.slot_experts != old.slot_experts) for p in (new, fresh))
    return moved, moved_by_fresh, max_over_mean(new, load) / max_over_mean(fresh, load)


def milliseconds(layer: Layer, previous: Placement | None) -> float:
    """Returns the process time that one plan takes."""
    start = time.process_time()
    plan_placement(layer.load, previous=previous, **layer.sizes)
    return 1e3 * (time.process_time() - start)


def report(policy: str) -> None:
    layers, rng = list(sample_layers(policy)), np.random.default_rng(0)
    plans = [plan_placement(layer.load, **layer.sizes) for layer in layers]
    ours = np.array([max_over_mean(p, layer.load) for p, layer in zip(plans, layers, strict=True)])
    eplb, cases = np.array([x.eplb for x in layers]), np.array([x.case for x in layers])
    drifts = np.array([[after_drift(layer, rng) for _ in range(10)] for layer in layers])

    print(f"\n{policy:28}  EPLB    jmoe    moved after drift (without previous)")
    for case in [*dict.fromkeys(cases), "all"]:
        rows = (cases == case) | (case == "all")
        moved, moved_by_fresh, _ = drifts[rows].mean(axis=(0, 1))
        balance = f"{eplb[rows].mean():.4f}  {ours[rows].mean():.4f}"
        print(f"{case:28}  {balance}  {moved:5.1%} ({moved_by_fresh:.0%})")
    print(
        f"no worse than EPLB on {np.sum(ours <= eplb + 1e-3)} of {ours.size} layers, and at worst "
        f"{(ours / eplb).max() - 1:+.2%}; after drift, at worst {drifts[..., 2].max() - 1:+.2%} "
        "on a fresh plan"
    )
    times = [
        (
            milliseconds(layer, None),
            milliseconds(layer._replace(load=layer.load * rng.normal(1, 0.1, 256)), plan),
        )
        for layer, plan in zip(layers, plans, strict=True)
        if plan.num_slots == 288
    ]
    for name, column in zip(("fresh", "with previous"), np.transpose(times), strict=True):
        print(f"288 slots, {name}: median {np.median(column):.0f} ms, most {column.max():.0f} ms")


def granite_loads() -> dict[str, np.ndarray]:
    """Runs Granite on three texts, and returns the experts' load `[layers, E]` on each."""
    import torch
    import transformers

    from benchmarks.accuracy import granite_inputs

    tokenizer = transformers.AutoTokenizer.from_pretrained(granite_inputs.MODEL)
    model = transformers.AutoModel.from_pretrained(granite_inputs.MODEL, dtype=torch.float32)
    texts = {
        "same text": topics["types"],
        "other prose": topics["execmodel"],
        "code": inspect.getsource(textwrap),
    }
    loads = []

    def count(moe: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        (router,) = moe.router.parameters()
        chosen = (inputs[0][0] @ router.T).topk(model.config.num_experts_per_tok).indices
        loads.append(np.bincount(chosen.reshape(-1), minlength=len(router)))

    for layer in model.layers:
        layer.block_sparse_moe.register_forward_pre_hook(count)
    with torch.no_grad():
        for text in texts.values():
            model(torch.tensor([tokenizer(text).input_ids[:GRANITE_TOKENS]]))
    return dict(zip(texts, np.split(np.array(loads), len(texts)), strict=True))


def report_granite() -> None:
    loads = granite_loads()
    planned_on = loads["same text"]
    num_layers, num_experts = planned_on.shape
    in_order = Placement(np.arange(num_experts), num_experts=num_experts, num_ranks=GRANITE_RANKS)
    placements = {"in order": [in_order] * num_layers}
    for slots in (num_experts, num_experts + 8, num_experts + 16):
        placements[f"planned, {slots} slots"] = [
            plan_placement(load, num_ranks=GRANITE_RANKS, num_slots=slots) for load in planned_on
        ]
    print(f"\nGranite on {GRANITE_RANKS} ranks: mean (worst) max/mean of {num_layers} layers")
    print(f"{'':20}" + "".join(f"{text:14}" for text in loads))
    for name, plans in placements.items():
        ratios = [list(map(max_over_mean, plans, load)) for load in loads.values()]
        print(f"{name:20}" + "".join(f"{np.mean(r):.3f} ({max(r):.2f})  " for r in ratios))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--granite", action="store_true")
    options = parser.parse_args()
    for policy in POLICIES:
        report(policy)
    if options.granite:
        report_granite()
