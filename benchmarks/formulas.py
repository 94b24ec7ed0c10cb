"""Time the way from points to a formula: `python -m benchmarks.formulas`."""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import sympy
import torch

import kan_kernels as kk
from benchmarks.fitting import exp_sin
from benchmarks.peer_models import OURS, PYKAN, median, prepare, silent_scratch_folder, timed
from benchmarks.report import table, write_results

EXP_SIN = "exp(sin(pi*x_1) + x_2**2)"


def values(formula: Any, x: np.ndarray) -> np.ndarray:
    symbols = sympy.symbols(f"x_1:{x.shape[1] + 1}")
    with np.errstate(all="ignore"):
        return np.broadcast_to(sympy.lambdify(symbols, sympy.sympify(formula))(*x.T), len(x))


def wider_error(formula: Any, truth: str, ranges: Any) -> float:
    """The relative error on ranges half as wide again, wherever the true formula is defined."""
    if formula is None:
        return math.inf
    low, high = np.array(ranges, float).T
    reach = (high - low) / 4
    start = np.where(low > 0, np.maximum(low - reach, low / 2), low - reach)  # keeps its sign
    x = np.random.default_rng(0).uniform(start, high + reach, (2000, len(low)))
    x = x[np.isfinite(values(truth, x))]
    expected = values(truth, x)
    error = np.linalg.norm(values(formula, x) - expected) / np.linalg.norm(expected)
    return float(error) if np.isfinite(error) else math.inf


def recover(truth: str, ranges: Any, seed: int, noise: float = 0) -> dict[str, Any]:
    random = np.random.default_rng(seed)
    x = random.uniform(*np.array(ranges, float).T, (1000, len(ranges)))
    y = values(truth, x) + noise * random.normal(size=len(x))
    start = time.perf_counter()
    formula = kk.discover(x, y, seed, progress=False).formula
    seconds, error = time.perf_counter() - start, wider_error(formula, truth, ranges)
    return {"formula": str(formula), "error": error, "seconds": seconds, "met": error < 1e-6}


def same_structure(formula: str) -> bool:
    """Whether it is `exp(sin(a·x) + y²)`, whatever the constants."""
    x, y = sympy.symbols("x_1 x_2")
    a, b, c, d = (sympy.Wild(name, exclude=[x, y]) for name in "abcd")
    pattern = a * sympy.exp(b * sympy.sin(c * x) + d * y**2)
    return formula != "None" and sympy.sympify(formula).match(pattern) is not None


def steered_pykan(seed: int) -> dict[str, Any]:
    """The recipe of pykan's introductory tutorial."""
    data = kk.create_dataset(exp_sin, 2, seed=seed)
    model = PYKAN.model([2, 5, 1], grid=3, seed=seed)
    PYKAN.fit(model, data, 50, lamb=1e-3)
    model(data["train_input"])
    model = model.prune()
    PYKAN.fit(model, data, 50)
    model = model.refine(10)
    PYKAN.fit(model, data, 50)
    model.auto_symbolic(lib=["x", "x^2", "x^3", "x^4", "exp", "log", "sqrt", "tanh", "sin", "abs"])
    PYKAN.fit(model, data, 50)
    return {"formula": str(model.symbolic_formula()[0][0])}


def library_search() -> list[dict[str, Any]]:
    model = kk.KAN([2, 1, 1], 10, seed=0)
    model.fit(kk.create_dataset(exp_sin, 2, seed=0), progress=False)
    edges = [(0, 0, 0), (0, 1, 0), (1, 0, 0)] * 5
    return [timed(lambda edge: {"name": model.suggest_symbolic(*edge).name}, e) for e in edges]


def plotting() -> list[dict[str, Any]]:
    def draw() -> dict[str, Any]:
        kk.KAN([4, 9, 3], seed=0).plot().savefig("network.png")
        return {}

    return [timed(draw) for _ in range(5)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--peer-seeds", type=int, default=10, help="the first so many; 0 for none")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    options = parser.parse_args()
    prepare([OURS, PYKAN] if options.peer_seeds else [OURS])
    with silent_scratch_folder():
        kk.discover(torch.arange(30.0), torch.arange(30.0), 0)

    square, seeds = [(-1, 1)] * 2, range(options.seeds)
    results = {
        "exp_sin": [recover(EXP_SIN, square, seed) for seed in seeds],
        "exp_sin, noise 0.05": [recover(EXP_SIN, square, seed, 0.05) for seed in seeds],
        "exp_sin, pykan": [timed(steered_pykan, seed) for seed in seeds[: options.peer_seeds]],
        "library search for one edge": library_search(),
        "plot of [4, 9, 3], saved as PNG": plotting(),
    }
    for run in results["exp_sin, noise 0.05"]:
        run["met"] = same_structure(run["formula"])
    for run in results["exp_sin, pykan"]:
        run["error"] = wider_error(run["formula"], EXP_SIN, square)
        run["met"] = run["error"] < 1e-6

    rows = [
        [name, len(runs), sum(run["met"] for run in runs) if "met" in runs[0] else None]
        + [median(runs, "seconds"), max(run["seconds"] for run in runs)]
        for name, runs in results.items()
        if runs
    ]
    print(table(["task", "runs", "recovered", "median seconds", "most seconds"], rows))
    write_results(
        options.output / "formulas.json",
        results,
        seeds=options.seeds,
        peer_seeds=options.peer_seeds,
    )


if __name__ == "__main__":
    main()
