"""Pictures of a KAN while it trains, to join into a video."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from kan_kernels.bases.arguments import positive_int
from kan_kernels.data.archive import FilePath
from kan_kernels.data.datasets import Data
from kan_kernels.data.loaders import Loader
from kan_kernels.data.tables import Table
from kan_kernels.layers.stack import KANStack
from kan_kernels.optim.loop import History
from kan_kernels.plots import plot_network
from kan_kernels.workflow import fitting

PLOT_OPTIONS = ("in_vars", "out_vars", "beta")
FRAME_OPTIONS = ("img_folder", "save_fig_freq", *PLOT_OPTIONS)


def fit_with_frames(
    stack: KANStack,
    dataset: Data | Loader,
    labels: Table | None,
    img_folder: FilePath = "video",
    save_fig_freq: int = 1,
    **options: Any,
) -> History:
    """`fit`, which writes the network's plot to `{step}.jpg` after every so many steps."""
    from matplotlib import pyplot

    period, steps = positive_int("save_fig_freq", save_fig_freq), itertools.count()
    style = {name: options.pop(name) for name in PLOT_OPTIONS if name in options}
    inputs = dataset["train_input"] if isinstance(dataset, Mapping) else dataset
    x = None if isinstance(inputs, DataLoader) else inputs

    def _frame() -> int:
        if (step := next(steps)) % period == 0:
            figure = plot_network(stack, x, title=f"Step {step}", **style)
            Path(img_folder).mkdir(parents=True, exist_ok=True)
            figure.savefig(Path(img_folder, f"{step}.jpg"))
            pyplot.close(figure)
        return step

    metrics = options.pop("metrics", None) or ()
    metrics = [metrics] if callable(metrics) else metrics
    history = fitting.fit(stack, dataset, labels, metrics=[*metrics, _frame], **options)
    del history[_frame.__name__]
    return history
