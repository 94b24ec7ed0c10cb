"""Time the layers beside nn.Linear and their peers: `python -m benchmarks.layers --help`."""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from tqdm import tqdm

from benchmarks import basis_cases, conv_cases, gaussian_cases, spline_cases
from benchmarks.case import OURS, Case, Setting
from benchmarks.measure import settle
from benchmarks.report import add_machine_arguments, table, write_results

QUICK_SHAPES = [(1024, 16, 16, 5), (4096, 64, 64, 5), (4096, 256, 256, 5), (4096, 64, 64, 20)]
CONV_SHAPES = [(64, 3, 32, 32, 5), (32, 32, 64, 16, 5), (16, 128, 128, 8, 5), (8, 16, 16, 64, 5)]
WIDTHS = (16, 64, 256)

SUITES: dict[str, tuple[Callable[..., Case], list[tuple[int, ...]]]] = {
    "spline": (
        spline_cases.spline,
        [
            (1024, 16, 16, 5), (4096, 64, 64, 5), (256, 784, 64, 5), (3200, 48, 80, 5),
            (4096, 256, 256, 5), (1024, 1024, 1024, 5), (4096, 64, 64, 20), (4096, 64, 64, 100),
            (1000, 2, 5, 5), (100000, 5, 1, 5),
        ],
    ),
    "candidates": (spline_cases.candidates, QUICK_SHAPES),
    "no-compiler": (
        spline_cases.no_compiler,
        [
            (32, 16, 16, 5), (1024, 16, 16, 5), (4096, 64, 64, 5), (1024, 512, 512, 5),
            (1024, 16, 16, 100), (4096, 64, 64, 100),
        ],
    ),
    "uneven": (spline_cases.uneven, [(4096, 64, 64, 5), (4096, 64, 64, 100), (100000, 5, 1, 5)]),
    "basis": (spline_cases.basis, [(1024, 16, 5), (4096, 64, 5), (4096, 64, 20)]),
    "pinn": (spline_cases.pinn, [(4096, 2, 32, 32, 1)]),
    "grid": (spline_cases.grid_update, [(4096, 64, 64, 5)]),
    "fastkan": (
        gaussian_cases.fastkan,
        [
            (1024, 16, 16, 8), (4096, 64, 64, 8), (4096, 64, 64, 32), (4096, 256, 256, 8),
            (1024, 1024, 1024, 8),
        ],
    ),
    "rbf": (
        gaussian_cases.rbf, [(4096, 4, 256), (4096, 16, 256), (4096, 64, 256), (1024, 784, 512)],
    ),
    "rbf-per-input": (
        partial(gaussian_cases.rbf, per_input=True),
        [(4096, 4, 256), (4096, 64, 256), (1024, 784, 512)],
    ),
    "underflow": (gaussian_cases.underflow, [(4096, 4, 256), (4096, 64, 256)]),
    "read-out": (gaussian_cases.read_out, [(65536, 8, 1024)]),
    "group": (spline_cases.group, [(1024, 64, 64), (4096, 256, 256), (1024, 1024, 1024)]),
    "network": (
        spline_cases.network,
        [(batch, *width) for width in ((2, 5, 1), (16, 32, 32, 4)) for batch in (1, 32, 1000)],
    ),
    "onnx": (spline_cases.onnx, [(10000, grid, 4, 5, 1) for grid in (10, 100)]),
    "penalty": (spline_cases.penalty, [(4096, 64, 64, 5)]),
    "conv": (conv_cases.conv, [(*shape[:4], grid) for grid in (5, 20) for shape in CONV_SHAPES]),
    "conv-channels-first": (partial(conv_cases.conv, channels_last=False), CONV_SHAPES),
    "chebyshev": (basis_cases.chebyshev, [(4096, n, n, k) for k in (4, 8) for n in WIDTHS]),
    "fourier": (basis_cases.fourier, [(4096, n, n, 8) for n in WIDTHS]),
}  # fmt: skip


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--suite",
        nargs="+",
        choices=[*SUITES, "all"],
        help="run these in full, with every variant of each peer (default: four spline shapes)",
    )
    parser.add_argument(
        "--shape",
        nargs="+",
        type=lambda text: tuple(map(int, text.split(","))),
        help="your own shapes instead of the suite's; for splines, BATCH,IN,OUT,GRID",
    )
    parser.add_argument("--graphs", action="store_true", help="replay every job as a CUDA graph")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contender takes")
    add_machine_arguments(parser)
    return parser.parse_args()


def summary(results: list[dict[str, Any]]) -> str:
    header = ["case", "mode", "ours ms", "best peer", "its ms", "speed-up", "ours MB", "its MB"]
    yardsticks = list(dict.fromkeys(name for row in results for name in row["yardsticks"]))
    rows = []
    for row in results:
        ms, megabytes, best = row["ms"], row["peak_megabytes"], row["best_peer"]
        rows.append(
            [row["case"], row["mode"], ms[OURS], best, ms.get(best), row["speedup"]]
            + [megabytes[OURS], megabytes.get(best)]
            + [ms[OURS] / ms[name] if name in ms else None for name in yardsticks]
        )
    return table(header + [f"ours / {name}" for name in yardsticks], rows)


def details(results: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in results for name in row["ms"]))
    rows = [[row["case"], row["mode"], *map(row["ms"].get, names)] for row in results]
    return table(["case", "milliseconds", *names], rows)


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    settle()
    dtype, thorough = getattr(torch, arguments.dtype), bool(arguments.suite)
    setting = Setting(arguments.device, dtype, thorough, arguments.graphs)
    for package, module in (("inkan", "inkan"), ("pykan", "kan"), ("convkan", "convkan")):
        if not find_spec(module):
            print(f"Skipping {package}: it is not installed.")

    names = arguments.suite or ["spline"]
    for name in SUITES if "all" in names else names:
        make_case, shapes = SUITES[name]
        results = []
        for shape in tqdm(arguments.shape or (shapes if thorough else QUICK_SHAPES), desc=name):
            torch.manual_seed(0)
            torch.compiler.reset()  # or it stops compiling a peer after a few shapes
            results += make_case(setting, *shape).run(setting, rounds=arguments.rounds)
        print(f"\n{details(results)}\n\n{summary(results)}\n")
        stem = "-".join([name, setting.device, arguments.dtype] + ["graphs"] * setting.graphs)
        write_results(
            arguments.output / f"{stem}.json", results, setting.device, rounds=arguments.rounds
        )


if __name__ == "__main__":
    main()
