"""What the plots share: the figure, the colours and the names."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Array = NDArray[np.floating]
Names = Sequence[object]  # each is text, TeX between dollar signs, or a SymPy expression

SPLINE_COLOUR = "#1f3b73"
SYMBOLIC_COLOUR = "#c0392b"


def new_figure(width: float, height: float, layout: Literal["constrained"] | None) -> "Figure":
    """A pyplot figure of this size in inches, so that `plt.show()` and notebooks find it."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install matplotlib") from error
    return pyplot.figure(figsize=(width, height), layout=layout)


def labels(
    argument: str, given: Names | None, names: Sequence[str] | None, letter: str, count: int
) -> list[str]:
    """Text for matplotlib: the names that the user has `given`, else the data's, else symbols."""
    if given is None:
        if names is not None:
            return [literal(name) for name in names]
        if count == 1 and letter != "x":
            return [f"${letter}$"]
        return [symbol(letter, index) for index in range(count)]
    given = [given] if isinstance(given, str) else list(given)
    if len(given) != count:
        raise ValueError(f"{argument} must hold {count} names, got {len(given)}")
    return [text(each) for each in given]


def symbol(letter: str, index: int) -> str:
    return f"${letter}_{{{index + 1}}}$"


def literal(name: str, longest: int | None = None) -> str:
    """A name from the data, which matplotlib must not read as TeX."""
    if longest is not None and len(name) > longest:
        name = name[: longest - 1] + "…"
    return name.replace("$", r"\$")


def text(label: object) -> str:
    """TeX only if all of the label lies between dollar signs, and parses."""
    if hasattr(label, "free_symbols"):
        import sympy

        label = f"${sympy.latex(label)}$"
    label = str(label)
    if len(label) > 2 and label[0] == label[-1] == "$":
        from matplotlib.mathtext import MathTextParser

        try:
            MathTextParser("path").parse(label)
        except ValueError:
            return literal(label)
        return label
    return literal(label)
