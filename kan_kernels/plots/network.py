"""The whole network, with each edge's curve on it.

A layer with many edges is laid out as a table: a row for each source node, and a column for each
sum. Its curves then stay readable, where a single line of them would not.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from kan_kernels.bases.arguments import positive_int
from kan_kernels.data.sampling import bounded_rows
from kan_kernels.data.tables import Table
from kan_kernels.layers.block import KANBlock
from kan_kernels.layers.stack import KANStack
from kan_kernels.plots import canvas
from kan_kernels.plots.axis import scale_labels, short
from kan_kernels.plots.canvas import Array
from kan_kernels.plots.edges import Edges, edges_from
from kan_kernels.plots.sheet import Colour, Shape, Sheet, Text
from kan_kernels.workflow.data import points_for
from kan_kernels.workflow.importance import edge_scores, importance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Places = dict[int, Array]  # where each node is drawn

_BOX = np.array([0.72, 0.56])  # the frame around a curve, in inches
_PITCH = np.array([1.16, 0.84])  # from one frame to the next
_ONE_LINE = 10  # a layer with at most so many edges has them side by side
_MOST_NODES = 12  # of a level; more would not be readable on a page
_FAINTEST = 0.18  # the opacity of an edge of no importance
_CURVE_PLACES = 120
_MARKED_ROWS = 30
_WIRE = (0.6, 0.6, 0.6, 0.8)


class _Layer(NamedTuple):
    """What is drawn of one block."""

    edges: list[tuple[int, int]]
    sources: list[int]
    sums: list[int]
    nodes: list[int]

    @property
    def is_table(self) -> bool:
        return len(self.edges) > _ONE_LINE

    @property
    def columns(self) -> int:
        return len(self.sums) if self.is_table else max(len(self.edges), len(self.sums))


def plot_network(
    stack: KANStack,
    x: Table | None = None,
    *,
    beta: float = 3.0,
    metric: str = "backward",
    in_vars: canvas.Names | None = None,
    out_vars: canvas.Names | None = None,
    title: str | None = None,
    scale: float = 0.5,
    varscale: float = 1.0,
    tick: bool = True,
    sample: bool = False,
    max_edges: int = 100,
) -> "Figure":
    """Draw the network from the inputs up. Symbolic edges are red, and named.

    Each curve is drawn less its mean. An input with only a few values gets points, and a skewed
    one a logarithmic axis.

    Args:
        x: `(rows, in)` data; by default the rows that `fit` kept.
        beta: an edge's opacity is `tanh(beta · importance)`, with its layer's strongest as 1.
        metric: what counts as importance. "backward" is an edge's share of the outputs' spread,
            "forward_u" its own spread, and "forward_n" that divided by the spread of its input.
        in_vars: names for the inputs, as text, `$TeX$` or SymPy; likewise `out_vars`.
        scale: the size of the picture; `varscale` is that of the names.
        tick: whether to give each curve's range of x and of its values.
        sample: whether to mark some of the data on each curve.
        max_edges: the most edges of one layer to draw; the strongest are chosen.

    Example:
        >>> import kan_kernels as kk
        >>> figure = kk.KAN([2, 3, 1]).plot(in_vars=["mass", "speed"], out_vars=["energy"])
        >>> [text.get_text() for text in figure.axes[0].texts]
        ['mass', 'speed', 'energy']
    """
    if not (beta >= 0 and scale > 0):
        raise ValueError(f"beta and scale must be positive, got {beta!r} and {scale!r}")
    if in_vars is not None and len(in_vars) == len(stack.input_id) < stack.in_features:
        in_use = dict(zip(stack.input_id, in_vars, strict=True))
        in_vars = [in_use.get(column, "") for column in range(stack.in_features)]
    inputs = canvas.labels("in_vars", in_vars, stack.feature_names, "x", stack.in_features)
    outputs = canvas.labels("out_vars", out_vars, stack.target_names, "y", stack.out_features)
    points = points_for(stack, x)
    points = points[bounded_rows(points)]
    values, scores = stack.activations(points), importance(stack, points)
    edges = edge_scores(metric, stack, values, scores)
    layers = _choose(stack.blocks, edges, scores.nodes, positive_int("max_edges", max_edges))

    sheet = Sheet(_PITCH[0] * max(3, *(max(layer.columns, len(layer.sources)) for layer in layers)))
    names = [inputs[stack.input_id[source]] for source in layers[0].sources]
    places = dict(zip(layers[0].sources, sheet.row(len(names), 0), strict=True))
    for place, name in zip(places.values(), names, strict=True):
        sheet.node(place, "")
        sheet.name(place - (0, 0.2), name, "top", 11 * varscale, len(names))
    for level, (block, layer) in enumerate(zip(stack.blocks, layers, strict=True)):
        strengths = edges[level].numpy(force=True)
        opacity = np.tanh(beta * strengths / (strengths.max() or 1)).clip(_FAINTEST, 1)
        drawing = _Drawing(sheet, block, layer, values[level], opacity, tick, sample)
        row_names = names if level == 0 else [f"node {source}" for source in layer.sources]
        places = drawing.draw(places, row_names)
    for node, place in places.items():
        sheet.name(place + (0, 0.2), outputs[node], "bottom", 11 * varscale, len(places))

    shown, total = sum(len(layer.edges) for layer in layers), stack.edge_count
    heading = [canvas.text(title)] * (title is not None)
    heading += [f"the strongest {shown} of {total} edges"] * (shown < total)
    return sheet.figure(next(iter(places.values()))[1], "\n".join(heading), 2 * scale)


def _choose(
    blocks: list[KANBlock], edges: list[Tensor], nodes: list[Tensor], most: int
) -> list[_Layer]:
    """Up to `_MOST_NODES` nodes of each level, and the strongest edges between those."""
    kept = [
        sorted(level.argsort(descending=True, stable=True)[:_MOST_NODES].tolist())
        for level in nodes
    ]
    layers = []
    for block, scores, sources, targets in zip(blocks, edges, kept, kept[1:], strict=False):
        factors = block.factors
        sums = [index for node in targets for index in factors[node]]
        active, scores = block.active[sources][:, sums], scores[sources][:, sums]
        strongest = scores[active].argsort(descending=True, stable=True)[:most].sort().values
        pairs = [(sources[i], sums[j]) for i, j in active.nonzero()[strongest].tolist()]
        layers.append(_Layer(pairs, sources, sums, targets))
    return layers


class _Drawing(NamedTuple):
    sheet: Sheet
    block: KANBlock
    layer: _Layer
    inputs: Tensor
    opacity: Array
    tick: bool
    sample: bool

    def draw(self, sources: Places, names: list[str]) -> Places:
        """Draw the layer above its source nodes, and return where its own nodes are."""
        sheet, layer, floor = self.sheet, self.layer, next(iter(sources.values()))[1]
        if layer.is_table:
            top = floor + 0.45 + len(layer.sources) * _PITCH[1] + 0.15
            sums = dict(zip(layer.sums, sheet.row(len(layer.sums), top), strict=True))
            boxes = self._table(sources, sums, names, floor + 0.45)
        else:
            sums = dict(zip(layer.sums, sheet.row(len(layer.sums), floor + 1.9), strict=True))
            boxes = dict(zip(layer.edges, sheet.row(len(layer.edges), floor + 1.0), strict=True))
            for (source, target), centre in boxes.items():
                half, colour = (0, _BOX[1] / 2), self._colour(source, target)
                sheet.line([sources[source], centre - half], colour)
                sheet.line([centre + half, sums[target]], colour)
        for source in dict.fromkeys(source for source, _ in layer.edges):
            edges = edges_from(self.block, source, self.inputs[:, source], _CURVE_PLACES)
            for (start, target), centre in boxes.items():
                if start == source:
                    self._edge(source, target, centre, edges)
        return self._nodes(sums)

    def _table(
        self, sources: Places, sums: Places, names: list[str], floor: float
    ) -> dict[tuple[int, int], Array]:
        sheet, count = self.sheet, len(sources)
        heights = {source: floor + (row + 0.55) * _PITCH[1] for row, source in enumerate(sources)}
        right = max(place[0] for place in sums.values())
        for row, (source, start) in enumerate(sources.items()):
            # Each source's wire runs round the left of the table to its row.
            lane, turn = -0.3 - 0.06 * row, floor - 0.05 - 0.24 * row / count
            corners = [(start[0], turn), (lane, turn), (lane, heights[source])]
            sheet.line([start, *corners, (right, heights[source])], _WIRE, 0.7)
            sheet.name((sheet.width + 0.02, heights[source]), names[row], "side", 9, 1)
        sheet.margin = max(sheet.margin, 0.4 + 0.06 * count)
        for target, end in sums.items():
            lowest = min((heights[i] for i, j in self.layer.edges if j == target), default=end[1])
            sheet.line([(end[0], lowest), end], _WIRE, 0.7)
        return {(i, j): np.array([sums[j][0], heights[i]]) for i, j in self.layer.edges}

    def _nodes(self, sums: Places) -> Places:
        block, sheet, factors = self.block, self.sheet, self.block.factors
        rise = 0.5 * any(node >= block.plain_count for node in self.layer.nodes)
        for index, place in sums.items():  # the j of an edge (l, i, j)
            sheet.digits(place + (0.15, -0.04), str(index) * (block.sum_count > 1), 0, "0.3")
        places = {}
        for node in self.layer.nodes:
            own = [sums[index] for index in factors[node]]
            places[node] = np.mean(own, 0) + (0, rise)
            for place in own:
                sheet.node(place, "+")
                sheet.line([place, places[node]], (0.3, 0.3, 0.3, 1))
            if rise:
                sheet.node(places[node], "×" if len(own) > 1 else "")
        return places

    def _colour(self, source: int, target: int) -> Colour:
        from matplotlib.colors import to_rgba

        symbolic = self.block.function_on(source, target)
        colour = canvas.SYMBOLIC_COLOUR if symbolic else canvas.SPLINE_COLOUR
        return to_rgba(colour, float(self.opacity[source, target]))

    def _edge(self, source: int, target: int, centre: Array, edges: Edges) -> None:
        sheet, colour, axis = self.sheet, self._colour(source, target), edges.axis
        x, y = axis.position(edges.x), edges.y[:, target]
        low, high = np.array([x[0], np.nanmin(y)]), np.array([x[-1], np.nanmax(y)])
        span = np.where(high > low, high - low, math.inf)

        def placed(x: Array, y: Array) -> Array:
            return centre + 0.88 * _BOX * (np.stack([x, y], 1) - (low + high) / 2) / span

        corners = centre + _BOX / 2 * [(-1, -1), (1, -1), (1, 1), (-1, 1)]
        sheet.boxes.append(Shape(corners, colour))
        if edges.are_points:
            sheet.dots += [Shape(dot, colour, 22) for dot in placed(x, y)]
        else:
            sheet.curves.append(Shape(placed(x, y), colour, 1.7))
        if self.sample:
            rows = axis.position(edges.data[:: math.ceil(len(edges.data) / _MARKED_ROWS)])
            sheet.dots += [Shape(dot, colour, 9) for dot in placed(rows, np.interp(rows, x, y))]
        if self.tick:
            ink = (0.15, 0.15, 0.15, max(float(self.opacity[source, target]), 0.5))
            left, right = scale_labels(axis.low, axis.high)
            bottom, top = scale_labels(low[1], high[1])
            corner, (width, height) = centre - _BOX / 2, _BOX
            if axis.scale != "linear":
                left = short(axis.low, 2)
                sheet.digits(corner + (width, height + 0.04), f"{axis.scale}-axis", 1, ink)
            sheet.digits(corner + (0, -0.11), left, 0, ink)
            sheet.digits(corner + (width, -0.11), right, 1, ink)
            sheet.digits(corner + (-0.03, 0.01), bottom, 1, ink)
            sheet.digits(corner + (-0.03, height - 0.08), top, 1, ink)
        if function := self.block.function_on(source, target):
            place = centre + (-_BOX[0] / 2, _BOX[1] / 2 + 0.02)
            style = {
                "color": canvas.SYMBOLIC_COLOUR,
                "va": "bottom",
                "bbox": {"color": "w", "pad": 0},
            }
            sheet.texts.append(Text(place, canvas.text(function.name), 9, style))
