"""What `jmoe.plot` draws, and what it refuses."""

import importlib
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import jmoe
from jmoe import plot
from jmoe.parallel import Placement

matplotlib.use("agg")

# Expert 0 has two copies, expert 4 has none, and rank 1 is dead.
PLACEMENT = Placement([0, 1, -1, -1, 2, 0, 3, 5], num_experts=6, num_ranks=4)
LOAD = np.array([40, 10, 30, 25, 7, 1])
IDS = np.array([[[0, 2], [1, -1]], [[-1, -1], [2, 2]]])


def errors(median, whole):
    return jmoe.RecipeReport(
        median_token_error=median, relative_l2=whole, clipped=0, flushed=0, weight_bytes=1
    )


REPORT = {"fp8_block": errors(0.02, 0.03), "mxfp4": errors(0.1, 0.25)}
CALLS = {
    "expert_load": (lambda **ax: plot.expert_load(LOAD, **ax), "expert", "tokens"),
    "token_routing": (lambda **ax: plot.token_routing(IDS, num_experts=4, **ax), "token", "expert"),
    "placement": (lambda **ax: plot.placement(PLACEMENT, LOAD, **ax), "rank", "tokens"),
    "quantization_error": (
        lambda **ax: plot.quantization_error(REPORT, **ax),
        "relative L2 error (%)",
        "recipe",
    ),
}


@pytest.fixture
def ax():
    pyplot.close("all")  # The docstrings' examples leave their figures open.
    yield Figure().subplots()
    pyplot.close("all")


def bars(container):
    return [(round(bar.get_center()[0]), bar.get_y(), bar.get_height()) for bar in container]


def legend(ax):
    return {text.get_text() for text in ax.get_legend().get_texts()}


@pytest.mark.parametrize("name", plot.__all__)
def test_each_draws_on_the_given_axes_or_on_new_ones(name, ax):
    draw, xlabel, ylabel = CALLS[name]
    assert draw(ax=ax) is ax
    assert not pyplot.get_fignums()
    new = draw()
    assert pyplot.get_fignums() == [new.figure.number]
    assert (new.get_xlabel(), new.get_ylabel()) == (xlabel, ylabel)
    with pytest.raises(TypeError, match="ax must be one matplotlib Axes, not ndarray"):
        draw(ax=np.array([ax, new]))


def test_expert_load(ax):
    plot.expert_load([1, 6, 2], ax=ax)
    assert bars(ax.patches) == [(0, 0, 1), (1, 0, 6), (2, 0, 2)]
    assert list(ax.lines[0].get_ydata()) == [3, 3]
    assert legend(ax) == {"even (busiest: 2.00x)"}


def test_axes_that_share_a_scale_keep_the_taller_bars_below_the_legend():
    left, right = Figure().subplots(1, 2, sharey=True)
    plot.placement(PLACEMENT, 10 * LOAD, ax=left)
    plot.expert_load(LOAD, ax=right)
    left.figure.draw_without_rendering()
    assert left.get_ylim()[0] == 0
    tallest = max(bar.get_window_extent().y1 for bar in left.patches)
    assert tallest < left.get_legend().get_window_extent().y0


@pytest.mark.filterwarnings("error")
def test_a_load_of_zeros_has_no_busiest(ax):
    assert legend(plot.expert_load([0, 0], ax=ax)) == {"even"}
    assert "even" in legend(plot.placement(PLACEMENT, np.zeros(6), ax=ax))


def test_token_routing_shows_unused_experts_and_skips_empty_assignments(ax):
    tokens = ["a", "$\\b$", "c", "d"]  # The second is not valid as a formula.
    plot.token_routing(IDS, num_experts=4, tokens=tokens, ax=ax)
    expected = [[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0]]
    np.testing.assert_array_equal(ax.images[0].get_array(), expected)
    assert ax.get_ylim() == (-0.5, 3.5)
    assert [label.get_text() for label in ax.get_xticklabels()] == tokens
    ax.figure.draw_without_rendering()


def test_placement_stacks_each_slots_share_of_the_load(ax):
    only, replicas = plot.placement(PLACEMENT, LOAD, ax=ax).containers
    assert bars(only) == [(0, 20, 10), (2, 0, 30), (3, 0, 25), (3, 25, 1)]
    assert bars(replicas) == [(0, 0, 20), (2, 30, 20)]
    assert ax.lines[0].get_ydata()[0] == PLACEMENT.rank_load(LOAD)[PLACEMENT.alive].mean()
    assert legend(ax) == {"only copy", "replica", "even (busiest: 1.42x)"}
    # Expert 5 is too thin to hold its id.
    assert [(text.get_text().strip(), *text.get_position()) for text in ax.texts] == [
        ("0", 0, 10),
        ("1", 0, 25),
        ("2", 2, 15),
        ("0", 2, 40),
        ("3", 3, 12.5),
        ("dead", 1, 0),
    ]


def test_placement_without_a_load_draws_slots_alike(ax):
    plot.placement(Placement([1, 0, 2, 3], num_experts=4, num_ranks=2), ax=ax)
    assert bars(ax.patches) == [(0, 0, 1), (0, 1, 1), (1, 0, 1), (1, 1, 1)]
    assert [text.get_text() for text in ax.texts] == ["1", "0", "2", "3"]
    assert (ax.get_ylabel(), legend(ax)) == ("slots", {"only copy"})


def test_quantization_error_is_in_percent_with_the_first_recipe_on_top(ax):
    plot.quantization_error(REPORT, ax=ax)
    widths = {each.get_label(): [bar.get_width() for bar in each] for each in ax.containers}
    assert widths == {"median token": [2, 10], "whole output": [3, 25]}
    assert [label.get_text() for label in ax.get_yticklabels()] == ["fp8_block", "mxfp4"]
    assert ax.yaxis_inverted()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: plot.expert_load(np.ones((2, 4))), ValueError, "each expert of one layer"),
        (lambda: plot.expert_load([1, np.nan]), ValueError, r"load\[1\] is nan"),
        (lambda: plot.expert_load(object()), TypeError, "stats.expert_load"),
        (lambda: plot.token_routing(IDS, num_experts=2), ValueError, "holds 2, but there are 2"),
        (lambda: plot.token_routing(IDS, num_experts=0), ValueError, "num_experts=0"),
        (lambda: plot.token_routing(IDS / 2, num_experts=4), TypeError, "integer dtype"),
        (lambda: plot.token_routing(IDS[:0], num_experts=4), ValueError, "at least one token"),
        (lambda: plot.token_routing(LOAD, num_experts=64), ValueError, r"expected \[..., T, k\]"),
        (lambda: plot.token_routing(IDS, num_experts=4, tokens=["a"]), ValueError, "4 strings"),
        (lambda: plot.token_routing(IDS, num_experts=4, tokens="abcd"), ValueError, "one string"),
        (lambda: plot.placement([0, 1]), TypeError, "Placement"),
        (lambda: plot.placement(PLACEMENT, [1, 2]), ValueError, r"expected \[6\]"),
        (lambda: plot.quantization_error(REPORT["mxfp4"]), TypeError, "quantization_report"),
        (lambda: plot.quantization_error({"mxfp4": 0.1}), TypeError, "quantization_report"),
        (lambda: plot.quantization_error({}), ValueError, "at least one recipe"),
    ],
)
def test_bad_input_is_refused_before_a_figure_opens(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not pyplot.get_fignums()


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "jmoe.plot")
    with pytest.raises(ImportError, match="pip install matplotlib"):
        importlib.import_module("jmoe.plot")
