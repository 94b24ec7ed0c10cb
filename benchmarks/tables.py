"""Rewrite the tables of docs/benchmarks.md from the files in benchmarks/results/."""

import json
import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.case import OURS
from benchmarks.report import table
from benchmarks.tabular import summary

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parent.parent / "docs/benchmarks.md"

Rows = list[dict[str, Any]]


def _both(rows: Rows, value: Any) -> str:
    """One figure per mode."""
    figures = [value(row) for row in rows]
    return " / ".join(
        "-" if x is None else f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in figures
    )


def layers(results: Rows) -> str:
    cases: dict[str, Rows] = defaultdict(list)
    for row in results:
        cases[row["case"].strip("()")].append(row)
    columns = {"ours, ms": lambda row: row["ms"][OURS]}
    if any(row["best_peer"] for row in results):
        columns["best peer, ms"] = lambda row: row["ms"].get(row["best_peer"])
        columns["speed-up"] = lambda row: row["speedup"]
    for name in {"broadcast"} & results[0]["ms"].keys():
        columns[f"over {name}"] = lambda row, name=name: row["ms"][name] / row["ms"][OURS]
    for name in results[0]["yardsticks"]:
        columns[f"ours / {name}"] = lambda row, name=name: row["ms"][OURS] / row["ms"][name]
    lines = [
        [case, *(_both(rows, each) for each in columns.values())] for case, rows in cases.items()
    ]
    header = ["case", *columns]
    if "speed-up" in columns:
        header.append("peak MB, ours / peer")
        for line, (*_, row) in zip(lines, cases.values(), strict=True):
            line.append(_both([OURS, row["best_peer"]], row["peak_megabytes"].get))
    return table(header, lines)


def convolutions(results: Rows) -> str:
    peers = [name for name in results[0]["ms"] if name not in (OURS, "nn.Conv2d")]
    lines = [
        [row["case"].strip("()"), row["ms"][OURS]]
        + [row["ms"][name] / row["ms"][OURS] for name in peers]
        + [row["ms"][OURS] / row["ms"]["nn.Conv2d"]]
        + [_both([OURS, "nn.Conv2d", row["best_peer"]], row["peak_megabytes"].get)]
        for row in results
    ]
    memory = "peak MB, ours / nn.Conv2d / best peer"
    speedups = [f"over {name}" for name in peers]
    return table(["case", "ours, ms", *speedups, "ours / nn.Conv2d", memory], lines)


def compare(results: Rows) -> str:
    tasks = list(dict.fromkeys(row["task"] for row in results))
    groups: dict[tuple[str, str], Rows] = defaultdict(list)
    for row in results:
        groups[row["match"], row["model"]].append(row)
    lines = [
        [*key, _both(rows, lambda row: row["samples_per_second"] / 1e3)]
        + [
            max(row["peak_megabytes"] for row in rows),
            *(statistics.median(row["errors"]) for row in rows),
        ]
        for key, rows in groups.items()
    ]
    return table(["equal", "model", "thousand samples/s", "peak MB", *tasks], lines)


def sweep(results: Rows) -> str:
    groups: dict[str, Rows] = defaultdict(list)
    for row in results:
        groups[row["draw"]["layer"]].append(row)
    lines = []
    for layer, rows in sorted(groups.items(), reverse=True):
        worst = min(rows, key=lambda row: row["speedup"])
        mean = statistics.geometric_mean(row["speedup"] for row in rows)
        over_floor = statistics.median(row["ms"][OURS] / row["floor_ms"] for row in rows)
        slower = sum(row["speedup"] < 1 for row in rows)
        case = f"{worst['speedup']:.2f}: {worst['case']}, {worst['mode']}"
        lines.append([layer, len(rows), mean, slower, over_floor, case])
    header = ["layer", "cases", "geometric mean", "slower", "median ours / floor", "least speed-up"]
    return table(header, lines)


def growth(results: dict[str, Rows]) -> str:
    subjects: dict[str, Rows] = defaultdict(list)
    for row in results["growth"]:
        subjects[row["subject"]].append(row)
    cases = list(dict.fromkeys(row["case"] for row in results["growth"]))[1:]
    lines = []
    for subject, (usual, *rows) in subjects.items():
        cells = {row["case"]: _both(["time ×", "work ×", "peak MB"], row.get) for row in rows}
        lines.append(
            [
                subject,
                usual["batch, width, grid"],
                _both(["ms", "peak MB"], usual.get),
                *map(cells.get, cases),
            ]
        )
    return table(["subject", "batch, width, grid", "ms / MB", *cases], lines)


def limits(results: dict[str, Rows]) -> str:
    return plain(results["limits"])


def solving(results: Rows) -> str:
    """The median error of each problem and method, and over how many seeds."""
    errors: dict[tuple[str, float], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in results:
        errors[row["problem"], row["seconds"]][row["method"]].append(row["error"])
    methods = list(dict.fromkeys(row["method"] for row in results))
    lines = [
        [
            *key,
            *(f"{statistics.median(e):.1e} ({len(e)})" if (e := by[m]) else None for m in methods),
        ]
        for key, by in errors.items()
    ]
    return table(["problem", "seconds", *methods], lines)


def plain(results: Rows) -> str:
    return table(list(results[0]), [list(row.values()) for row in results])


def equations(results: Rows) -> str:
    groups: dict[tuple[str, float], Rows] = defaultdict(list)
    for row in results:
        groups[row["method"], row["noise"]].append(row)
    lines = [
        [method, f"{noise:.0%}", f"{sum(row['met'] for row in rows)} of {len(rows)}"]
        + [sum(row["status"] == "exact" and not row["met"] for row in rows)]
        + [sum(row["status"] == "none" for row in rows)]
        + [sum(row["source"] == "KAN" and row["met"] for row in rows)]
        for (method, noise), rows in groups.items()
    ]
    return table(["method", "noise", "right", 'wrong but "exact"', '"none"', "from a KAN"], lines)


def render(page: str) -> str:
    """Each `<!-- KIND: FILE -->` is followed by that kind of table, made from that file."""
    makers = (layers, convolutions, compare, sweep, growth, limits, equations, solving, plain)
    kinds = {kind.__name__: kind for kind in makers}
    kinds |= {kind.__name__: kind for kind in (summary.errors, summary.ratios, summary.times)}

    def filled(match: re.Match[str]) -> str:
        results = json.loads((RESULTS / match[2]).read_text())["results"]
        return f"<!-- {match[1]}: {match[2]} -->\n{kinds[match[1]](results)}\n"

    return re.sub(r"<!-- (\w+): (\S+) -->\n(?:\|.*\n)*", filled, page)


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text()))
