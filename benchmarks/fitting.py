"""Fit, sparsify, prune and refine, beside pykan: `python -m benchmarks.fitting`."""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split

import kan_kernels as kk
from benchmarks.peer_models import OURS, PYKAN, Library, held_out_rmse, median, prepare, timed
from benchmarks.report import table, write_results

GRIDS = (3, 5, 10, 20, 50, 100)


def exp_sin(x: torch.Tensor) -> torch.Tensor:
    return torch.exp(torch.sin(math.pi * x[:, 0]) + x[:, 1] ** 2)


def shape(model: Any) -> list[int]:
    return [int(count) for count in model.width_in]


def refining(library: Library, seed: int) -> dict[str, Any]:
    data = kk.create_dataset(exp_sin, 2, seed=seed)
    model, errors = library.model([2, 1, 1], grid=GRIDS[0], seed=seed), []
    for grid in GRIDS:
        model = model.refine(grid) if errors else model
        library.fit(model, data, 50)
        errors.append(held_out_rmse(model, data))
    order = np.polyfit(np.log(GRIDS[1:]), np.log(errors[1:]), 1)[0]
    return {"rmse": errors[-1], "by_grid": errors, "order": order, "met": errors[-1] < 2e-6}


def pruning(library: Library, seed: int) -> dict[str, Any]:
    data = kk.create_dataset(exp_sin, 2, seed=seed)
    model = library.model([2, 5, 1], grid=5, seed=seed)
    library.fit(model, data, 50, lamb=1e-3)
    before, pruned = held_out_rmse(model, data), model.prune()
    after = held_out_rmse(pruned, data)
    found = shape(pruned) == [2, 1, 1]
    return {"rmse": after, "growth": after / before, "width": shape(pruned), "met": found}


def two_levels(library: Library, seed: int) -> dict[str, Any]:
    def f(x: torch.Tensor) -> torch.Tensor:
        return (x[:, :2].square().sum(1).sin() + x[:, 2:].square().sum(1).sin()).exp()

    data = kk.create_dataset(f, 4, seed=seed)
    model = library.model([4, 4, 2, 1], grid=5, seed=seed)
    library.fit(model, data, 50, lamb=1e-3)
    model = model.prune()
    for grid in (10, 20):
        held_out_rmse(model, data)
        model = model.refine(grid)
        library.fit(model, data, 50)
    found = shape(model) == [4, 2, 1, 1]
    return {"rmse": held_out_rmse(model, data), "width": shape(model), "met": found}


def iris(library: Library, seed: int) -> dict[str, Any]:
    x, y = load_iris(return_X_y=True)
    parts = train_test_split(x, y, test_size=0.2, random_state=seed, stratify=y)
    names = ("train_input", "test_input", "train_label", "test_label")
    data = dict(zip(names, map(torch.tensor, parts), strict=True))
    model = library.model([4, 9, 3], grid=3, seed=seed)
    library.fit(model, data, 20, lamb=1e-3, loss_fn=torch.nn.CrossEntropyLoss())

    def right(classifier: Any) -> int:
        count = (classifier(data["test_input"]).argmax(1) == data["test_label"]).sum()
        classifier(data["train_input"])  # pykan prunes by its last forward pass
        return int(count)

    before, pruned = right(model), model.prune()
    after = right(pruned)
    return {
        "right": before,
        "right_pruned": after,
        "width": shape(pruned),
        "met": min(before, after) >= 28,
    }


def five_peaks(library: Library, seed: int) -> dict[str, Any]:
    centres = torch.linspace(-0.8, 0.8, 5)

    def labelled(part: str, x: torch.Tensor) -> dict[str, torch.Tensor]:
        y = torch.exp(-300 * (x[:, None] - centres) ** 2).sum(1, keepdim=True)
        return {f"{part}_input": x[:, None], f"{part}_label": y}

    options = {"base_fun": "zero", "sp_trainable": False, "sb_trainable": False, "noise_scale": 0.1}
    model = library.model([1, 1], grid=200, seed=seed, **options)
    for centre in centres:
        data = labelled("train", centre + torch.linspace(-0.2, 0.2, 200))
        data |= labelled("test", torch.linspace(-0.9995, 0.9995, 1000))
        library.fit(model, data, 20, update_grid=False)
    error = held_out_rmse(model, data)
    return {"rmse": error, "met": error < 4.5e-6}


TASKS = {task.__name__: task for task in (refining, pruning, two_levels, iris, five_peaks)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--peer-seeds", type=int, default=10, help="the first so many; 0 for none")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    options = parser.parse_args()
    counts = {OURS: options.seeds, PYKAN: min(options.seeds, options.peer_seeds)}
    prepare([library for library, count in counts.items() if count])

    results: dict[str, dict[str, list[dict[str, Any]]]] = {name: {} for name in options.tasks}
    rows = []
    for name, by_library in results.items():
        for seed in range(options.seeds):
            for library in (each for each, count in counts.items() if seed < count):
                run = timed(TASKS[name], library, seed)
                by_library.setdefault(library.name, []).append(run)
                print(name, library.name, seed, run, flush=True)
        for library_name, runs in by_library.items():
            met = f"{sum(run['met'] for run in runs)} of {len(runs)}"
            error = median(runs, "rmse") if "rmse" in runs[0] else None
            rows.append([name, library_name, error, met, median(runs, "seconds")])
    print(table(["task", "library", "median RMSE", "goal met", "median seconds"], rows))
    write_results(
        options.output / "fitting.json", results, seeds=options.seeds, peer_seeds=counts[PYKAN]
    )


if __name__ == "__main__":
    main()
