"""How a function's inputs combine, drawn as a tree."""

from typing import TYPE_CHECKING

from kan_kernels.data.sampling import bounded_rows
from kan_kernels.data.tables import Table, column_names
from kan_kernels.plots import canvas
from kan_kernels.symbolic.structure import Function, Tree, find_tree, read_points

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SIGNS = {"sum": "+", "product": "×", "separable": "f(+)", "": "f"}
_BAR = 0.7  # the height of a box, as a share of a level's


def plot_tree(
    model: Function,
    x: Table,
    in_var: canvas.Names | None = None,
    style: str = "tree",
    sym_th: float = 1e-3,
    sep_th: float = 1e-2,
) -> "Figure":
    """Draw which inputs act together through one quantity, from the inputs up.

    A node shows `+` for a sum of functions of its parts, `×` for their product, `f(+)` for a
    function of such a sum, and `f` for anything else. An input with under 1% of the steepest one's
    slope is left out.

    Args:
        model: a model or a torch function, from `(rows, in)` to `(rows, 1)` or `(rows,)`.
        x: `(rows, in)` points.
        in_var: names for the inputs, as text, `$TeX$` or SymPy.
        style: "tree" joins the parts with lines, and "box" lays a box over them.
        sym_th, sep_th: the thresholds of `test_symmetry` and of the tests for separability.
            A fitted model is no exact formula, and may need ten times as much.

    Example:
        >>> f = lambda x: x[:, 0].exp() * (1 + x[:, 1] + x[:, 2])
        >>> figure = kk.hypothesis.plot_tree(f, torch.rand(50, 3), ["a", "b", "c"])
        >>> [text.get_text() for text in figure.axes[0].texts]
        ['a', 'b', 'c', 'f(+)', '×']
    """
    if style not in ("tree", "box"):
        raise ValueError(f'style must be "tree" or "box", got {style!r}')
    points, known = read_points(model, x), getattr(model, "feature_names", None) or column_names(x)
    names = canvas.labels("in_var", in_var, known, "x", points.shape[1])
    root = find_tree(model, points[bounded_rows(points)], sym_th, sep_th)
    figure = canvas.new_figure(
        1 + 0.8 * len(root.columns), 0.8 * (2 + _height(root)), "constrained"
    )
    axes = figure.subplots(subplot_kw={"ylim": (-0.5, _height(root) + 0.5)})
    axes.set_axis_off()

    def draw(node: Tree, start: int) -> tuple[float, int]:
        """Draw a node whose inputs take the places from `start` on, and return its own place."""
        middle, level = start + (len(node.columns) - 1) / 2, _height(node)
        for part in node.parts:
            place, below = draw(part, start)
            start += len(part.columns)
            if style == "tree":
                axes.plot([place, place, middle], [below, level, level], c=canvas.SPLINE_COLOUR)
        if style == "box":
            width = len(node.columns) - 0.1
            axes.bar(middle, _BAR, width, level - _BAR / 2, fill=False, ec=canvas.SPLINE_COLOUR)
        text = _SIGNS[node.kind] if node.parts else names[node.columns[0]]
        axes.text(middle, level, text, ha="center", va="center", size=13, backgroundcolor="white")
        return middle, level

    draw(root, 0)
    axes.set_xlim(-0.6, len(root.columns) - 0.4)
    return figure


def _height(node: Tree) -> int:
    return 1 + max(map(_height, node.parts), default=-1)
