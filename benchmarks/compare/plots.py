"""The comparison's pictures."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from benchmarks.compare.models import FAMILIES

_COLOURS = dict(zip(FAMILIES, ("#555555", "#0072B2", "#009E73", "#D55E00"), strict=True))


def write_plots(results: list[dict[str, Any]], stem: Path) -> list[Path]:
    paths = []
    for name, draw in (("speed", _draw_speed), ("errors", _draw_errors)):
        tasks, matches = (
            list(dict.fromkeys(row[key] for row in results)) for key in ("title", "match")
        )
        figure = Figure(figsize=(2 + 3 * len(tasks), 6), layout="constrained")
        shared = {"sharex": "col", "sharey": "col" if name == "errors" else True}
        grid = figure.subplots(len(matches), len(tasks), squeeze=False, **shared)
        for line, match in zip(grid, matches, strict=True):
            for axes, task in zip(line, tasks, strict=True):
                axes.set_title(f"{task}, equal {match}", fontsize=10)
                axes.spines[["top", "right"]].set_visible(False)
                draw(
                    axes, [row for row in results if (row["title"], row["match"]) == (task, match)]
                )
        for axes in grid[:-1].flat:
            axes.set_xlabel("")
        if name == "errors":
            figure.legend(
                *grid[0, 0].get_legend_handles_labels(),
                loc="outside upper center",
                ncols=7,
                frameon=False,
            )
        paths.append(stem.with_name(f"{stem.name}-{name}.png"))
        figure.savefig(paths[-1], dpi=110)
    return paths


def _draw_errors(axes: Axes, rows: list[dict[str, Any]]) -> None:
    """Each line is the median over the seeds, and each band their range."""
    for row in rows:
        style = {"linestyle": "--", "linewidth": 1} if row["plain_twin"] else {"linewidth": 2}
        colour, (low, middle, high) = (
            _COLOURS[row["family"]],
            np.percentile(row["curves"], (0, 50, 100), 0),
        )
        axes.loglog(row["seconds"], middle, color=colour, label=row["model"], **style)
        if not row["plain_twin"]:
            axes.fill_between(row["seconds"], low, high, color=colour, alpha=0.18, linewidth=0)
    axes.set(xlabel="seconds of training", ylabel=f"test {rows[0]['error_name']}")
    if rows[0]["error_name"] != "RMSE":
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)


def _draw_speed(axes: Axes, rows: list[dict[str, Any]]) -> None:
    for row in reversed(rows):
        colour, alpha = _COLOURS[row["family"]], 0.4 if row["plain_twin"] else 1
        bar = axes.barh(row["model"], row["samples_per_second"] / 1e3, color=colour, alpha=alpha)
        axes.bar_label(bar, fmt="{:,.0f}", padding=2, fontsize=8)
    axes.margins(x=0.12)
    axes.set_xlabel("thousand samples a second")
