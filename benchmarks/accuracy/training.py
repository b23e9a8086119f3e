"""Trains the example language model in several ways, and prints a Markdown table.

`recipes` compares the held-out loss in bfloat16, fp8_block and mxfp8. `balance` compares the load
of the experts with no balancing, with the balance loss and with the selection bias.
"""

import argparse
from pathlib import Path

import numpy as np

from examples.train_lm import STEPS, train

RECIPES = {"bfloat16": None, "fp8_block": "fp8_block", "mxfp8": "mxfp8"}
EVALUATIONS = 10


def compare_recipes(steps: int, seeds: range, plot: Path | None) -> None:
    """Prints each recipe's final held-out loss, and draws the curves to `plot` if it is given."""
    print(
        f"| Recipe | Held-out loss of each seed | Mean | Spread | Against bfloat16 |\n{'|---' * 5}|"
    )
    curves = {}
    for name, recipe in RECIPES.items():
        options = {"recipe": recipe, "balance": "loss", "steps": steps, "evaluations": EVALUATIONS}
        runs = [train(**options, seed=seed, devices=1) for seed in seeds]
        curves[name] = np.array([[loss for loss, _ in run] for run in runs])
        final = curves[name][:, -1]
        change = final.mean() / curves["bfloat16"][:, -1].mean() - 1
        each = ", ".join(f"{loss:.4f}" for loss in final)
        print(f"| `{name}` | {each} | {final.mean():.4f} | {np.ptp(final):.4f} | {change:+.2%} |")
    if plot is not None:
        draw(curves, steps, plot)


def draw(curves: dict[str, np.ndarray], steps: int, path: Path) -> None:
    """Draws each recipe's losses `[seeds, EVALUATIONS]`, as they are and relative to bfloat16."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    x = np.linspace(0, steps, EVALUATIONS + 1)[1:]
    for name, losses in curves.items():
        for axes, y in (
            (absolute, losses),
            (relative, 100 * (losses / curves["bfloat16"].mean(0) - 1)),
        ):
            axes.plot(x, y.mean(axis=0), label=name)
            axes.fill_between(x, y.min(axis=0), y.max(axis=0), alpha=0.15)
    absolute.set(xlabel="step", ylabel="held-out loss, nats a byte")
    relative.set(xlabel="step", ylabel="against the mean of bfloat16, %")
    absolute.legend(title="mean and range of the seeds")
    figure.savefig(path, dpi=110)


def compare_balancing(steps: int, seeds: range) -> None:
    """Prints how uneven the experts' load ends up under each way of balancing."""
    print(f"| Balancing | Busiest expert / mean, each seed | Mean held-out loss |\n{'|---' * 3}|")
    for balance in ("none", "loss", "bias"):
        options = {"recipe": "fp8_block", "balance": balance, "steps": steps}
        losses, loads = zip(*(train(**options, seed=s, devices=1)[-1] for s in seeds), strict=True)
        each = ", ".join(f"{load.max() / load.mean():.2f}" for load in loads)
        print(f"| {balance} | {each} | {np.mean(losses):.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=["recipes", "balance"])
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="where to draw the recipes' curves")
    args = parser.parse_args()
    if args.comparison == "recipes":
        compare_recipes(args.steps, range(args.seeds), args.plot)
    else:
        compare_balancing(args.steps, range(args.seeds))


if __name__ == "__main__":
    main()
