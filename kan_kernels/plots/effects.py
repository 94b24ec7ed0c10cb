"""A panel for each feature's effect, with its band and the data's density."""

import math
import textwrap
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kan_kernels.plots import canvas
from kan_kernels.plots.axis import axis_for
from kan_kernels.plots.canvas import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANEL_INCHES = (3.0, 2.4)
_DENSITY_HEIGHT = 0.13  # of a panel
_DENSITY_COLOUR = "0.8"
_BINS = 30
_LONGEST_NAME, _LONGEST_LEVEL = 36, 16
_LETTERS_ACROSS = 36  # in a panel's width; longer rows of levels are slanted
_LETTERS_UP = 32  # in a panel's height
_MOST_SLANTED = 10  # more levels stand upright
_TALLEST_BIN = 3  # times the next; a spike, such as one at 0, must not flatten all the others


class Curve(NamedTuple):
    x: Array  # (places,)
    data: Array  # (rows,): the feature's values
    values: Array  # (places, curves)
    reach: Array  # (places, curves): half of the band's width
    has_dates: bool  # whether x and data are days since 1970


class Points(NamedTuple):
    labels: list[str]
    shares: Array  # (levels,): of the rows
    values: Array  # (levels, curves)
    reach: Array  # (levels, curves)
    left_out: int  # how many rarer levels are not drawn


class Effect(NamedTuple):
    """A curve, or points, or a curve with one point for the rows that lack a value."""

    name: str | int  # a column without a name has its number
    curve: Curve | None
    points: Points | None


def draw_effects(effects: list[Effect], axis_label: str, curve_labels: list[str]) -> "Figure":
    """All panels have the same vertical scale, so that the effects can be compared by eye."""
    columns = 2 if len(effects) == 4 else min(len(effects), 3 if len(effects) <= 9 else 4)
    rows, (width, height) = math.ceil(len(effects) / columns), _PANEL_INCHES
    figure = canvas.new_figure(0.6 + columns * width, 0.4 + rows * height, "constrained")
    count = len(curve_labels)
    colours = [f"C{index}" for index in range(count)] if count > 1 else [canvas.SPLINE_COLOUR]
    for place, (name, curve, points) in enumerate(effects):
        first = figure.axes[0] if place else None
        axes = figure.add_subplot(rows, columns, place + 1, sharey=first)
        label = (
            canvas.symbol("x", name)
            if isinstance(name, int)
            else canvas.literal(name, _LONGEST_NAME)
        )
        if curve is not None:
            _draw_curve(axes, curve, points, colours)
        elif points is not None:
            _draw_levels(axes, points, colours)
            label += f" (and {points.left_out} rarer)" * bool(points.left_out)
        axes.axhline(0, color="0.6", linewidth=0.6, zorder=0)
        axes.set_xlabel(label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        axes.tick_params("y", labelleft=place % columns == 0)
    low, high = figure.axes[0].get_ylim()
    figure.axes[0].set_ylim(low - (high - low) * _DENSITY_HEIGHT, high)
    figure.supylabel(textwrap.fill(canvas.literal(axis_label), rows * _LETTERS_UP), fontsize=10)
    if count > 1:
        from matplotlib.lines import Line2D

        figure.legend(
            [Line2D([], [], color=colour) for colour in colours],
            [canvas.literal(name, _LONGEST_NAME) for name in curve_labels],
            loc="outside upper center",
            ncols=min(count, 2 * columns),
            frameon=False,
        )
    return figure


def _draw_curve(axes: "Axes", curve: Curve, gap: Points | None, colours: list[str]) -> None:
    from matplotlib import dates

    axis = axis_for(curve.data)
    origin = dates.date2num(np.datetime64(0, "D")) if curve.has_dates else 0
    x = curve.x + origin
    if curve.has_dates:
        axis, locator = axis._replace(scale="linear"), dates.AutoDateLocator(minticks=3, maxticks=6)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    else:
        axis.apply(axes)
    for values, reach, colour in zip(curve.values.T, curve.reach.T, colours, strict=True):
        axes.plot(x, values, color=colour, linewidth=1.6)
        axes.fill_between(x, values - reach, values + reach, color=colour, alpha=0.2, linewidth=0)
    counts, edges = np.histogram(curve.data, axis.spread(_BINS + 1))
    tallest = _TALLEST_BIN * max(1, np.sort(counts)[-2])
    _draw_density(axes, edges[:-1] + origin, np.diff(edges), counts.clip(max=tallest))
    if gap is not None:  # the rows without a value get a strip of their own, to the right
        strip = axes.inset_axes((1.08, 0, 0.2, 1), sharey=axes)
        _draw_points(strip, gap, colours)
        _draw_density(strip, np.array([-0.2]), np.array([0.4]), gap.shares, 0.5)
        strip.set_xticks([0], gap.labels, fontsize=7)
        strip.spines[["top", "left", "right"]].set_visible(False)
        strip.tick_params(left=False, labelleft=False)


def _draw_levels(axes: "Axes", points: Points, colours: list[str]) -> None:
    _draw_points(axes, points, colours)
    places = np.arange(len(points.labels))
    _draw_density(axes, places - 0.3, np.full(len(places), 0.6), points.shares)
    names = [canvas.literal(label, _LONGEST_LEVEL) for label in points.labels]
    axes.set_xticks(places, names)
    if len(names) * (1 + max(map(len, names))) > _LETTERS_ACROSS:
        slant = 35 if len(names) <= _MOST_SLANTED else 90
        axes.set_xticks(
            places, names, rotation=slant, ha="right", va="center", rotation_mode="anchor"
        )


def _draw_points(axes: "Axes", points: Points, colours: list[str]) -> None:
    places = np.arange(len(points.labels))
    offsets = np.linspace(-0.35, 0.35, len(colours) + 2)[1:-1]
    for index, (offset, colour) in enumerate(zip(offsets, colours, strict=True)):
        values, reach = points.values[:, index], points.reach[:, index]
        axes.errorbar(
            places + offset, values, reach, fmt="o", color=colour, markersize=4, linewidth=1.2
        )
    axes.set_xlim(-0.5, len(places) - 0.5)


def _draw_density(
    axes: "Axes", starts: Array, widths: Array, amounts: Array, most: float | None = None
) -> None:
    """Grey bars along the bottom, of which one of size `most` would have the full height."""
    from matplotlib.collections import PolyCollection

    heights = _DENSITY_HEIGHT * np.minimum(amounts / (most or amounts.max() or 1), 1)
    corners = [
        [(start, 0), (start, height), (start + width, height), (start + width, 0)]
        for start, width, height in zip(starts, widths, heights, strict=True)
    ]
    bars = PolyCollection(
        corners, facecolors=_DENSITY_COLOUR, linewidths=0, zorder=0, label="density"
    )
    bars.set_transform(axes.get_xaxis_transform())
    axes.add_collection(bars, autolim=False)
