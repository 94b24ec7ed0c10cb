"""What the plots share: the figure, the colours and the names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kan_kernels.layers.block import KANBlock

SPLINE_COLOUR = "#1f3b73"
SYMBOLIC_COLOUR = "#c0392b"


def new_figure(width: float, height: float, **options: Any) -> Any:
    """A pyplot figure, so that `plt.show()` and notebooks find it."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError('plots need matplotlib: pip install "kan_kernels[plot]"') from error
    return pyplot.figure(figsize=(width, height), **options)


def labels(
    argument: str, given: Sequence[Any] | None, names: Sequence[str] | None, letter: str, count: int
) -> list[str]:
    """Text for matplotlib. What the user passes may be TeX or SymPy; a column's name is not."""
    if given is None:
        if names is not None:
            return [name.replace("$", r"\$") for name in names]
        return [
            f"${letter}_{{{index + 1}}}$" if count > 1 or letter == "x" else f"${letter}$"
            for index in range(count)
        ]
    given = [given] if isinstance(given, str) else list(given)
    if len(given) != count:
        raise ValueError(f"{argument} must hold {count} names, got {len(given)}")
    return [text(each) for each in given]


def text(label: Any) -> str:
    """TeX only if all of it lies between dollar signs, and parses."""
    if hasattr(label, "free_symbols"):
        import sympy

        label = f"${sympy.latex(label)}$"
    label = str(label)
    if len(label) > 2 and label[0] == label[-1] == "$":
        from matplotlib.mathtext import MathTextParser

        try:
            MathTextParser("path").parse(label)
        except ValueError:
            return label.replace("$", r"\$")
        return label
    return label.replace("$", r"\$")


def curves(block: KANBlock, source: int, inputs: Tensor, points: int) -> tuple[Any, Any]:
    """x over the inputs' range, and the `(points, sums)` values of the edges from `source`."""
    finite = inputs[inputs.isfinite()].double()
    x = torch.linspace(0, 1, points).to(finite) * (finite.max() - finite.min()) + finite.min()
    values = block.edge_values(source, x).numpy(force=True)
    return x.numpy(force=True), np.where(np.isfinite(values), values, np.nan)


def scale_labels(low: float, high: float) -> tuple[str, str]:
    """The two ends, with enough digits to tell them apart."""
    span = high - low
    if not span > 1e-12 * abs(high):
        return f"{low:.3g}", ""
    digits = 2 + max(0, int(np.log10(max(abs(low), abs(high)) / span) + 0.7))

    def label(value: float) -> str:
        if abs(value) < 0.005 * span:
            return "0"
        rounded = float(f"{value:.{digits}g}")
        plain = f"{rounded:.{max(digits, 5)}g}"
        return plain.replace("e+0", "e").replace("e-0", "e-").replace("e+", "e").replace("-", "−")

    return label(low), label(high)
