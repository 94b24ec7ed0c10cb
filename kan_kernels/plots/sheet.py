"""Collects a drawing in inches, and puts it on one pair of axes in a few collections.

An artist for each curve, or a pair of axes, would cost milliseconds apiece.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from kan_kernels.plots import canvas
from kan_kernels.plots.canvas import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from matplotlib.path import Path

Colour = str | tuple[float, float, float, float]
Place = Array | tuple[float, float]

_DIGIT_HEIGHT = 0.1  # in inches
_LETTER_WIDTH = 0.6 / 72  # per point of font size
_LONGEST_NAME = 28


class Shape(NamedTuple):
    points: Array  # (points, 2), or (2,) for a dot
    colour: Colour
    size: float = 0.7  # a line's width, or a dot's area, in points


class Text(NamedTuple):
    place: Place
    text: str
    size: float
    style: dict[str, Any]  # keywords of matplotlib's `text`


class Sheet:
    """`width` is that of the drawing itself. The room on its four sides grows to fit the names."""

    def __init__(self, width: float) -> None:
        self.width, self.margin, self.right, self.below, self.above = width, 0.35, 0.2, 0.55, 0.55
        self.lines: list[Shape] = []
        self.boxes: list[Shape] = []
        self.curves: list[Shape] = []
        self.dots: list[Shape] = []
        self.nodes: dict[str, list[Array]] = {"": [], "+": [], "×": []}  # by the sign on them
        self.numbers: list[tuple[Path, Colour]] = []
        self.texts: list[Text] = []

    def row(self, count: int, height: float) -> list[Array]:
        return [np.array([(index + 0.5) * self.width / count, height]) for index in range(count)]

    def line(self, points: Sequence[Place], colour: Colour, width: float = 1.3) -> None:
        self.lines.append(Shape(np.array(points), colour, width))

    def node(self, place: Array, sign: str) -> None:
        self.nodes[sign].append(place)

    def name(
        self,
        place: Place,
        text: str,
        anchor: Literal["top", "bottom", "side"],
        size: float,
        neighbours: int,
    ) -> None:
        """Write a name, slanted if it would touch the next of so many `neighbours` in its row."""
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
        self.texts.append(Text(place, text, size, options))

    def digits(self, place: Array, text: str, align: float, colour: Colour) -> None:
        """Small digits, drawn as outlines. `align` is 0 to start at the place, 1 to end there."""
        from matplotlib.path import Path

        vertices, codes, advance = [], [], 0.0
        for character in text:
            outline, width = _glyph(character)
            vertices.append(np.asarray(outline.vertices) + (advance, 0))
            codes.append(np.asarray(outline.codes))
            advance += width
        if text:
            points = (np.concatenate(vertices) - (align * advance, 0)) * _DIGIT_HEIGHT + place
            self.numbers.append((Path(points, np.concatenate(codes)), colour))

    def figure(self, top: float, heading: str, zoom: float) -> "Figure":
        from matplotlib.collections import LineCollection, PathCollection, PolyCollection

        heading_height = 0.28 * (heading.count("\n") + 1) * bool(heading)
        xs = (-self.margin, self.width + self.right)
        ys = (-self.below, top + self.above + heading_height)
        figure = canvas.new_figure(zoom * (xs[1] - xs[0]), zoom * (ys[1] - ys[0]), None)
        axes = figure.add_axes((0, 0, 1, 1), xlim=xs, ylim=ys, xticks=[], yticks=[])
        axes.set_axis_off()

        def strokes(shapes: list[Shape]) -> dict[str, Any]:
            widths = [zoom * shape.size for shape in shapes]
            return {"edgecolors": [shape.colour for shape in shapes], "linewidths": widths}

        def points(shapes: list[Shape]) -> list[Array]:
            return [shape.points for shape in shapes]

        paths, inks = [path for path, _ in self.numbers], [ink for _, ink in self.numbers]
        parts = [
            LineCollection(points(self.lines), **strokes(self.lines)),
            PolyCollection(points(self.boxes), facecolors="w", **strokes(self.boxes)),
            LineCollection(points(self.curves), label="curves", **strokes(self.curves)),
            PathCollection(paths, facecolors=inks, linewidths=0, label="scales"),
        ]
        for order, part in enumerate(parts):
            part.set_zorder(order)
            axes.add_collection(part, autolim=False)

        def scatter(places: list[Array], area: float | list[float], **style: Any) -> None:
            if places:
                x, y = np.transpose(places)
                axes.scatter(x, y, s=np.multiply(area, zoom**2), zorder=5, **style)

        areas, colours = [dot.size for dot in self.dots], [dot.colour for dot in self.dots]
        scatter(points(self.dots), areas, c=colours, linewidths=0, label="points")
        scatter(self.nodes[""], 60, c="0.2")
        scatter(self.nodes["+"] + self.nodes["×"], 190, c="w", edgecolors="0.2")
        scatter(self.nodes["+"], 80, c="0.2", marker="+")
        scatter(self.nodes["×"], 40, c="0.2", marker="x")
        for (x, y), text, size, options in self.texts:
            axes.text(x, y, text, fontsize=size * zoom, zorder=6, **options)
        if heading:
            axes.text(
                self.width / 2, ys[1] - 0.08, heading, fontsize=12 * zoom, ha="center", va="top"
            )
        return figure


@functools.cache
def _glyph(character: str) -> tuple["Path", float]:
    from matplotlib.textpath import TextPath

    outline = TextPath((0, 0), character, size=1, usetex=False)
    return outline, float(np.asarray(outline.vertices)[:, 0].max()) + 0.07
