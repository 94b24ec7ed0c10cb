"""Collects a drawing in inches, and puts it on one pair of axes in a few collections.

An artist for each curve, or a pair of axes, would cost milliseconds apiece.
"""

import functools
import math
from typing import Any

import numpy as np

from kan_kernels.plots import canvas

_FIGURE_HEIGHT = 0.1
_LETTER_WIDTH = 0.6 / 72  # per point of font size
_LONGEST_NAME = 28


class Sheet:
    def __init__(self, width: float) -> None:
        self.width, self.margin, self.right, self.below, self.above = width, 0.35, 0.2, 0.55, 0.55
        self.lines: list[tuple[Any, Any, float]] = []
        self.boxes: list[tuple[Any, Any]] = []
        self.curves: list[tuple[Any, Any]] = []
        self.dots: list[tuple[Any, Any]] = []
        self.nodes: list[tuple[Any, str]] = []
        self.numbers: list[tuple[Any, Any]] = []
        self.texts: list[tuple[Any, str, float, dict[str, Any]]] = []

    def row(self, count: int, height: float) -> list[Any]:
        return [np.array([(index + 0.5) * self.width / count, height]) for index in range(count)]

    def line(self, points: list[Any], colour: Any, width: float = 1.3) -> None:
        self.lines.append((np.array(points), colour, width))

    def node(self, place: Any, sign: str) -> None:
        self.nodes.append((place, sign))

    def name(self, place: Any, text: str, anchor: str, size: float, neighbours: int) -> None:
        """`anchor` is "top", "bottom" or "side". A name that would touch the next is slanted."""
        if text[0:1] != "$" and len(text) > _LONGEST_NAME:
            text = text[: _LONGEST_NAME - 1].rstrip("\\") + "…"
        length = _LETTER_WIDTH * size * (len(text) / 2 if text[0:1] == "$" else len(text))
        options: dict[str, Any] = {"ha": "center", "va": anchor}
        if anchor == "side":
            options, self.right = {"ha": "left", "va": "center"}, max(self.right, length + 0.1)
        elif length > self.width / neighbours:
            side = "right" if anchor == "top" else "left"
            options |= {"ha": side, "rotation": 30, "rotation_mode": "anchor"}
            if anchor == "top":
                self.below = max(self.below, 0.5 + length / 2)
                self.margin = max(self.margin, 0.87 * length - place[0])
            else:
                self.above = max(self.above, 0.5 + length / 2)
                self.right = max(self.right, 0.87 * length + place[0] - self.width)
        self.texts.append((place, text, size, options))

    def figures(self, place: Any, text: str, align: float, colour: Any) -> None:
        """Small digits, drawn as outlines. `align` is 0 to start at the place, 1 to end there."""
        from matplotlib.path import Path

        vertices, codes, advance = [], [], 0.0
        for character in text:
            outline, width = _glyph(character)
            vertices.append(outline.vertices + (advance, 0))
            codes.append(outline.codes)
            advance += width
        if text:
            points = (np.concatenate(vertices) - (align * advance, 0)) * _FIGURE_HEIGHT + place
            self.numbers.append((Path(points, np.concatenate(codes)), colour))

    def figure(self, top: float, heading: str, zoom: float) -> Any:
        from matplotlib.collections import LineCollection, PathCollection, PolyCollection

        heading_height = 0.28 * (heading.count("\n") + 1) * bool(heading)
        xs = (-self.margin, self.width + self.right)
        ys = (-self.below, top + self.above + heading_height)
        figure = canvas.new_figure(zoom * (xs[1] - xs[0]), zoom * (ys[1] - ys[0]))
        axes = figure.add_axes((0, 0, 1, 1), xlim=xs, ylim=ys, xticks=[], yticks=[])
        axes.set_axis_off()

        def columns(items: list[Any], count: int) -> list[list[Any]]:
            return [[item[index] for item in items] for index in range(count)]

        lines, colours, widths = columns(self.lines, 3)
        parts: list[Any] = [
            LineCollection(lines, colors=colours, linewidths=np.multiply(widths, zoom))
        ]
        boxes, colours = columns(self.boxes, 2)
        parts.append(
            PolyCollection(boxes, facecolors="w", edgecolors=colours, linewidths=0.7 * zoom)
        )
        curves, colours = columns(self.curves, 2)
        parts.append(LineCollection(curves, colors=colours, linewidths=1.7 * zoom, label="curves"))
        paths, colours = columns(self.numbers, 2)
        parts.append(PathCollection(paths, facecolors=colours, linewidths=0, label="scales"))
        for order, part in enumerate(parts):
            part.set_zorder(order)
            axes.add_collection(part, autolim=False)

        def scatter(places: list[Any], size: float, **options: Any) -> None:
            if places:
                axes.scatter(*np.transpose(places), s=size * zoom**2, zorder=5, **options)

        places, colours = columns(self.dots, 2)
        scatter(places, 9, c=colours, linewidths=0)
        scatter([place for place, sign in self.nodes if not sign], 60, c="0.2")
        scatter([place for place, sign in self.nodes if sign], 190, c="w", edgecolors="0.2")
        for sign, marker in (("+", "+"), ("×", "x")):
            places = [place for place, own in self.nodes if own == sign]
            scatter(places, 80 / math.sqrt(1 + 3 * (marker == "x")), c="0.2", marker=marker)
        for place, text, size, options in self.texts:
            axes.text(*place, text, fontsize=size * zoom, zorder=6, **options)
        if heading:
            axes.text(
                self.width / 2, ys[1] - 0.08, heading, fontsize=12 * zoom, ha="center", va="top"
            )
        return figure


@functools.cache
def _glyph(character: str) -> tuple[Any, float]:
    from matplotlib.textpath import TextPath

    outline = TextPath((0, 0), character, size=1, usetex=False)
    return outline, float(np.asarray(outline.vertices)[:, 0].max()) + 0.07
