"""One edge, the features' importance, and the training history."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from kan_kernels.bases.arguments import positive_int
from kan_kernels.data.tables import Table
from kan_kernels.layers.stack import KANStack
from kan_kernels.plots import canvas
from kan_kernels.plots.edges import edges_from
from kan_kernels.workflow.data import points_for
from kan_kernels.workflow.importance import importance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CURVE_PLACES = 400
_BINS = 40
_MOST_MARKED_STEPS = 80  # a longer history is drawn as a plain line


def plot_edge(
    stack: KANStack,
    l: int,  # noqa: E741
    i: int,
    j: int,
    x: Table | None = None,
    in_vars: canvas.Names | None = None,
) -> "Figure":
    """Draw one edge less its mean, over the range of its inputs, above their histogram.

    Args:
        l, i, j: the edge from node i of level l to sum j of the next level.
        x: `(rows, in)` data; by default the rows that `fit` kept.
        in_vars: names for the inputs, as text, `$TeX$` or SymPy.

    Example:
        >>> import kan_kernels as kk
        >>> kk.KAN([2, 1]).plot_edge(0, 1, 0).axes[0].get_title()
        'edge (0, 1, 0)'
    """
    block = stack.block_with(l, i, j)
    edges = edges_from(block, i, stack.activations(points_for(stack, x))[l][:, i], _CURVE_PLACES)
    names = canvas.labels("in_vars", in_vars, stack.feature_names, "x", stack.in_features)
    function = block.function_on(i, j)
    figure = canvas.new_figure(5, 3.8, "constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[6, 1])
    colour = canvas.SYMBOLIC_COLOUR if function else canvas.SPLINE_COLOUR
    above.plot(edges.x, edges.y[:, j], "o" if edges.are_points else "-", color=colour, linewidth=2)
    above.set_title(
        f"edge ({l}, {i}, {j})" + (f": {canvas.text(function.name)}" if function else "")
    )
    above.set_ylabel("value, less its mean")
    above.grid(alpha=0.3)
    if edges.are_points:
        counts = np.unique(edges.data, return_counts=True)[1]
        below.vlines(edges.x, 0, counts, color="0.7", linewidth=8)
        below.set(xticks=edges.x, ylim=(0, None))
    else:
        edges.axis.apply(below)
        below.hist(edges.data, edges.axis.spread(_BINS + 1), color="0.7")
    below.set(xlabel=f"node {i} of level {l}" if l else names[stack.input_id[i]], yticks=[])
    below.set_ylabel("rows")
    return figure


def plot_importance(
    stack: KANStack, x: Table | None = None, in_vars: canvas.Names | None = None, most: int = 25
) -> "Figure":
    """Draw a bar for each feature's importance, as `attribute` scores it.

    Args:
        x: `(rows, in)` data; by default the rows that `fit` kept.
        in_vars: the features' names; by default a data frame's.
        most: how many of the most important to show.

    Example:
        >>> len(kk.KAN([5, 1]).plot_importance(most=3).axes[0].patches)
        3
    """
    scores = importance(stack, x).features.numpy(force=True)
    names = canvas.labels("in_vars", in_vars, stack.feature_names, "x", stack.in_features)
    order = np.argsort(-scores, kind="stable")[: positive_int("most", most)]
    figure = canvas.new_figure(6, 1.1 + 0.28 * len(order), "constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(order)), scores[order], color=canvas.SPLINE_COLOUR)
    axes.bar_label(bars, fmt="%.2g", padding=3, fontsize=8)
    axes.set_yticks(range(len(order)), [names[index] for index in order])
    axes.set_xlabel("importance")
    axes.margins(x=0.12, y=0.02)
    axes.invert_yaxis()
    if len(order) < len(scores):
        axes.set_title(f"the top {len(order)} of {len(scores)} features")
    return figure


def plot_history(*histories: Mapping[str, Sequence[float]]) -> "Figure":
    """Draw the histories that `fit` returned, end to end: losses, then the penalty and metrics.

    Args:
        histories: one dictionary from each call of `fit`.

    Example:
        >>> figure = kk.plot_history({"train_loss": [1.0, 0.1]}, {"train_loss": [0.05, 0.01]})
    """
    names = list(dict.fromkeys(name for history in histories for name in history))
    if not histories or any("train_loss" not in history for history in histories):
        raise ValueError("plot_history takes one or more of the dictionaries that fit returns")
    lengths = [len(history["train_loss"]) for history in histories]
    series = {
        name: np.concatenate(
            [h.get(name, [np.nan] * n) for h, n in zip(histories, lengths, strict=True)]
        )
        for name in names
    }
    losses = [name for name in names if name in ("train_loss", "test_loss")]
    others = [
        n for n in names if n not in losses and (n != "reg" or np.nan_to_num(series[n]).any())
    ]
    panels = [group for group in (losses, *([name] for name in others)) if group]
    figure = canvas.new_figure(6, 1.4 + 1.8 * len(panels), "constrained")
    for axes, group in zip(
        figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0], panels, strict=True
    ):
        for name in group:
            axes.plot(
                1 + np.arange(sum(lengths)),
                series[name],
                marker="." if sum(lengths) < _MOST_MARKED_STEPS else None,
                label=name,
            )
        for end in np.cumsum(lengths)[:-1]:
            axes.axvline(end + 0.5, color="0.8", linewidth=1, zorder=0)
        if group is losses:
            axes.set_yscale("linear" if any((series[name] <= 0).any() for name in group) else "log")
            axes.legend()
        axes.set_ylabel("loss" if group is losses else canvas.text(group[0]))
    axes.set_xlabel("step")
    axes.xaxis.get_major_locator().set_params(integer=True)
    return figure
