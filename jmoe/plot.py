"""Plots of a layer's load, routing, placement and quantization error. They need matplotlib.

Each function draws on `ax`, or on a new figure if `ax` is `None`, and returns the axes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jmoe.parallel.eplb.planner import check_placement
from jmoe.parallel.placement import Placement, as_load, by_rank
from jmoe.report import RecipeReport
from jmoe.utils.checks import check_count, check_expert_ids, check_integers

try:
    from matplotlib import pyplot, ticker
    from matplotlib.axes import Axes
    from matplotlib.colors import ListedColormap
except ImportError as error:
    raise ImportError("jmoe.plot needs matplotlib; run `pip install matplotlib`") from error

__all__ = ["expert_load", "placement", "quantization_error", "token_routing"]

# Blue and orange stay apart under the common kinds of colour blindness.
_BLUE, _ORANGE, _GREY, _PALE = "#2a6fb0", "#c8601a", "#555555", "#f2f2f2"
_MOST_TICKS, _MOST_SNAPPED_BARS = 16, 64
# With more ranks, or in a smaller share of the plot's height, an expert's id no longer fits.
_MOST_LABELLED_RANKS, _THINNEST_LABELLED = 16, 0.04


def expert_load(load: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draws a bar for each expert's load, and a line at the load that even routing would give.

    Args:
      load: `[E]`, such as `stats.expert_load` or its sum over some steps.
      ax: The axes to draw on. `None` makes a new figure.

    Returns:
      The axes.

    Example:
      >>> ax = jmoe.plot.expert_load([40, 10, 30, 20])
      >>> ax.figure.savefig("load.png")
    """
    load = as_load(load)
    ax = _axes(ax)
    # Many thin bars are not snapped to pixels, because snapping can make one of them vanish.
    ax.bar(np.arange(load.size), load, color=_BLUE, snap=load.size <= _MOST_SNAPPED_BARS)
    _make_room_for_legend(ax, load.max())
    _mark_even(ax, load)
    _count_along(ax, "expert", load.size)
    ax.set_ylabel("tokens")
    _legend(ax)
    return ax


def token_routing(
    expert_ids: ArrayLike,
    *,
    num_experts: int,
    tokens: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws a grid of experts by tokens, with a mark wherever a token chose an expert.

    Args:
      expert_ids: Integers `[..., T, k]`, such as `stats.expert_ids`, with -1 for an empty
        assignment. Several sequences are drawn one after another.
      num_experts: E, counting the zero experts too.
      tokens: The text of each token, to show in place of its position.
      ax: The axes to draw on. `None` makes a new figure.

    Returns:
      The axes.

    Example:
      >>> ax = jmoe.plot.token_routing([[0, 2], [1, 2]], num_experts=4, tokens=["Hello", "world"])
      >>> ax.get_xlabel(), ax.get_ylabel()
      ('token', 'expert')
    """
    check_count("num_experts", num_experts)
    ids = np.asarray(expert_ids)
    check_integers("expert_ids", ids)
    if ids.ndim < 2 or ids.size == 0:
        raise ValueError(
            f"expert_ids has shape {list(ids.shape)}; expected [..., T, k] with at least one token"
        )
    check_expert_ids("expert_ids", ids, num_experts)
    ids = ids.reshape(-1, ids.shape[-1])
    if tokens is not None and (isinstance(tokens, str) or len(tokens) != len(ids)):
        found = "is one string" if isinstance(tokens, str) else f"has {len(tokens)} entries"
        raise ValueError(f"tokens {found}; pass a list of {len(ids)} strings, one for each token")

    chosen = np.zeros((num_experts, len(ids)))
    positions, assignments = np.nonzero(ids >= 0)
    chosen[ids[positions, assignments], positions] = 1

    ax = _axes(ax)
    colours = ListedColormap([_PALE, _BLUE])
    ax.imshow(chosen, colours, vmin=0, vmax=1, origin="lower", aspect="auto", interpolation="none")
    ax.set(xlabel="token", ylabel="expert")
    ax.yaxis.set_major_locator(_whole_numbers(num_experts))
    if tokens is None:
        ax.xaxis.set_major_locator(_whole_numbers(len(ids)))
    else:
        ax.set_xticks(range(len(ids)), tokens, rotation=90, fontsize="small", parse_math=False)
    return ax


def placement(
    placement: Placement, load: ArrayLike | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draws a bar for each rank, with one segment for each expert that the rank holds.

    Experts that have replicas get a colour of their own, and dead ranks are marked.

    Args:
      placement: The placement to draw, such as `layer.placement`.
      load: `[E]`, such as `stats.expert_load`. A slot's segment is as tall as its share of its
        expert's load, so the bars show `placement.rank_load(load)`. `None` draws all slots alike.
      ax: The axes to draw on. `None` makes a new figure.

    Returns:
      The axes.

    Example:
      >>> placement = jmoe.parallel.Placement([0, 1, 0, 2], num_experts=3, num_ranks=2)
      >>> ax = jmoe.plot.placement(placement, load=[60, 25, 15])
      >>> ax.get_xlabel(), ax.get_ylabel()
      ('rank', 'tokens')
    """
    check_placement("placement", placement)
    ranks = np.flatnonzero(placement.alive)
    experts = by_rank(placement)[ranks]
    copies = np.bincount(experts.ravel())[experts]
    heights = np.ones(experts.shape)
    if load is not None:
        heights = as_load(load, placement.num_experts)[experts] / copies
    tops = heights.cumsum(axis=1)
    columns = np.broadcast_to(ranks[:, None], experts.shape)

    ax = _axes(ax)
    style: dict[str, Any] = {"edgecolor": "white", "linewidth": 0.8}
    for label, colour, kind in ("only copy", _BLUE, copies == 1), ("replica", _ORANGE, copies > 1):
        if kind.any():
            bottoms = (tops - heights)[kind]
            ax.bar(columns[kind], heights[kind], bottom=bottoms, color=colour, label=label, **style)
    _make_room_for_legend(ax, tops.max())
    if placement.num_ranks <= _MOST_LABELLED_RANKS:
        fits = heights > _THINNEST_LABELLED * ax.get_ylim()[1]
        middles = tops - heights / 2
        for x, y, expert in zip(columns[fits], middles[fits], experts[fits], strict=True):
            ax.text(x, y, str(expert), ha="center", va="center", color="white", size="small")
    for rank in np.flatnonzero(~placement.alive).tolist():
        ax.text(rank, 0, "  dead", ha="center", va="bottom", rotation=90, color=_GREY)

    if load is None:
        ax.yaxis.set_major_locator(_whole_numbers(experts.shape[1]))
    else:
        _mark_even(ax, tops[:, -1])
    _count_along(ax, "rank", placement.num_ranks)
    ax.set_ylabel("slots" if load is None else "tokens")
    _legend(ax)
    return ax


def quantization_error(report: Mapping[str, RecipeReport], *, ax: Axes | None = None) -> Axes:
    """Draws two bars for each recipe: the median token's error, and the whole output's error.

    Args:
      report: What `jmoe.quantization_report` returns.
      ax: The axes to draw on. `None` makes a new figure.

    Returns:
      The axes.

    Example:
      >>> config = jmoe.MoEConfig(
      ...     hidden_size=16, intermediate_size=8, num_experts=4, routing=jmoe.routing.TopK(k=2)
      ... )
      >>> layer, x = jmoe.MoE(config, rngs=nnx.Rngs(0)), jnp.ones((3, 16))
      >>> report = jmoe.quantization_report(layer, x, recipes=["w4a16"])
      >>> jmoe.plot.quantization_error(report).get_xlabel()
      'relative L2 error (%)'
    """
    if not isinstance(report, Mapping) or {*map(type, report.values())} - {RecipeReport}:
        raise TypeError(
            "report must map names to RecipeReports; pass what jmoe.quantization_report returns"
        )
    if not (rows := list(report.values())):
        raise ValueError("the report is empty; give jmoe.quantization_report at least one recipe")

    ax = _axes(ax)
    positions = np.arange(len(rows))
    for label, colour, offset, errors in (
        ("median token", _BLUE, -0.2, [row.median_token_error for row in rows]),
        ("whole output", _ORANGE, 0.2, [row.relative_l2 for row in rows]),
    ):
        bars = ax.barh(positions + offset, 100 * np.array(errors), 0.4, color=colour, label=label)
        ax.bar_label(bars, fmt="%.1f", padding=2, size="small")
    ax.set_yticks(positions, list(report))
    ax.set(
        xlabel="relative L2 error (%)",
        ylabel="recipe",
        ylim=(len(rows) - 0.4, -0.5 - len(rows) / 8),
    )
    ax.margins(x=0.08)
    _legend(ax)
    return ax


def _axes(ax: Axes | None) -> Axes:
    """Returns `ax` after checking it, or the axes of a new figure if it is `None`."""
    if ax is None:
        return pyplot.subplots(figsize=(7, 3.5), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(
            f"ax must be one matplotlib Axes, not {type(ax).__name__}; "
            "pass one of those that pyplot.subplots returns, or leave it out"
        )
    return ax


def _whole_numbers(count: int) -> ticker.Locator:
    """Returns a locator for ticks at integers: at every one, if `count` is small enough."""
    if count <= _MOST_TICKS:
        return ticker.MultipleLocator(1)
    return ticker.MaxNLocator(integer=True, steps=[1, 2, 4, 8, 10])


def _count_along(ax: Axes, label: str, count: int) -> None:
    """Labels the x axis, and makes it run over the integers from 0 to `count - 1`."""
    ax.set(xlabel=label, xlim=(-0.6, count - 0.4))
    ax.xaxis.set_major_locator(_whole_numbers(count))


def _mark_even(ax: Axes, load: np.ndarray) -> None:
    """Draws a line at the mean load, with a label that compares the highest load with the mean."""
    busiest = f" (busiest: {load.max() / load.mean():.2f}x)" if load.any() else ""
    ax.axhline(load.mean(), color="black", linestyle="--", linewidth=1, label=f"even{busiest}")


def _make_room_for_legend(ax: Axes, tallest: float) -> None:
    # `set_ylim` would cut off the bars of any other axes that share their scale with `ax`.
    ax.update_datalim([(0, 1.1 * tallest or 1)])
    ax.autoscale_view(scalex=False)


def _legend(ax: Axes) -> None:
    ax.legend(
        loc="upper right", ncols=3, frameon=False, fontsize="small", borderpad=0, columnspacing=1
    )
