"""How time and memory grow with the batch, the width and the grid: python -m benchmarks.growth"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import kan_kernels as kk
from benchmarks.case import training
from benchmarks.measure import Job, median_ms, peak_megabytes, settle
from benchmarks.report import table, write_results

FIT_STEPS, SOLVE_STEPS = 2, 5


@dataclass(frozen=True)
class Size:
    batch: int
    width: int
    grid: int | None = None


@dataclass(frozen=True)
class Subject:
    name: str
    make_job: Callable[[Size], Job]
    usual: Size
    work: Callable[[Size], float]  # the arithmetic that the method needs, up to a constant
    steps: int = 1


def rows(size: Size) -> Tensor:
    return 2 * torch.rand(size.batch, size.width) - 1


def layer_step(kind: type[nn.Module], grid_option: str | None, size: Size) -> Job:
    options = {grid_option: size.grid} if grid_option else {}
    return training(kind(size.width, size.width, **options), rows(size))


def grid_update(size: Size) -> Job:
    layer = kk.FusedKANLayer(size.width, size.width, grid_size=size.grid)
    return partial(layer.update_grid, rows(size))


def network(size: Size) -> kk.KAN:
    return kk.KAN([size.width, size.width, 1], grid=size.grid, seed=0)


def fitting(opt: str, size: Size) -> Job:
    x = rows(size)
    y = x.sin().sum(1).tanh()
    model = network(size)
    model.fit(x, y, opt="Adam", steps=1, progress=False)  # a first fit would race random starts
    options = {"batch": -1} if opt == "Adam" else {}
    return lambda: model.copy().fit(x, y, opt=opt, steps=FIT_STEPS, progress=False, **options)


def pruning(size: Size) -> Job:
    return partial(network(size).prune, x=rows(size), verbose=False)


def plotting(size: Size) -> Job:
    import matplotlib.pyplot as plt

    model, x = network(size), rows(size)

    def job() -> None:
        figure = model.plot(x=x)
        figure.canvas.draw()
        plt.close(figure)

    return job


def chebyshev_step(size: Size) -> Job:
    basis = kk.bases.Chebyshev(size.grid)
    return training(kk.BasisKANLayer(size.width, size.width, basis=basis), rows(size))


def conv_step(size: Size) -> Job:
    """The batch counts pixels, of 8 × 8 images."""
    layer = kk.FusedKANConv2d(size.width, size.width, 3, padding=1, grid_size=size.grid)
    return training(layer, rows(size).view(-1, size.width, 8, 8))


def noisy_table(size: Size) -> tuple[Tensor, Tensor]:
    x = rows(size).double()
    return x, x[:, 0] * x[:, 1] + x[:, 2].abs() + 0.3 * torch.randn(size.batch)


def table_fit(size: Size) -> Job:
    x, y = noisy_table(size)
    return partial(kk.estimators.KANRegressor(random_state=0).fit, x.numpy(), y.numpy())


def table_intervals(size: Size) -> Job:
    x, _ = noisy_table(size)
    fitted = table_fit(replace(size, batch=500))()
    return partial(fitted.predict_interval, x.numpy(), 0.9)


def discovery(size: Size) -> Job:
    """All columns but two are decoys."""
    x = rows(size).double() + 2
    return partial(kk.discover, x, x[:, 0] * torch.exp(-x[:, 1]), seed=0, progress=False)


def solving(size: Size) -> Job:
    """u' = cos(t) and u(0) = 0, on fixed points; the width is the hidden layer's."""

    def equation(model: nn.Module, t: Tensor) -> Tensor:
        return torch.autograd.grad(model(t).sum(), t, create_graph=True)[0] - t.cos()

    terms = [(equation, torch.rand(size.batch, 1)), (lambda model, t: model(t), [[0.0]])]
    model = kk.KAN([1, size.width, 1], grid=size.grid, k=5, seed=0)
    return lambda: kk.solve(model.copy(), terms, steps=SOLVE_STEPS, progress=False)


def cells(size: Size) -> float:
    return size.batch * size.width


def solving_work(size: Size) -> float:
    count = 2 * size.width * (size.grid + 5)
    return size.batch * count**2 + count**3 / 3


def edge_values(size: Size) -> float:
    """Every edge at every row. Local support keeps the grid out of this."""
    return size.batch * size.width**2


def weights(size: Size) -> float:
    return size.width**2 * (size.grid + 3)


def spline_work(size: Size) -> float:
    return 5 * edge_values(size) + weights(size)


def gaussian_work(size: Size) -> float:
    return edge_values(size) * (size.grid + 1)


def grid_work(size: Size) -> float:
    """Each column is sorted, and its edges share one banded least-squares problem."""
    return size.width * size.batch * (math.log2(size.batch) + 16) + 16 * weights(size)


def marquardt_work(size: Size) -> float:
    """The normal equations, and their factorisation."""
    return size.batch * weights(size) ** 2 + weights(size) ** 3 / 3


def layer(kind: type[nn.Module], grid_option: str | None, work: Callable[[Size], float]) -> Subject:
    usual = Size(1024, 64, 8 if grid_option else None)
    return Subject(kind.__name__, partial(layer_step, kind, grid_option), usual, work)


SUBJECTS = [
    layer(kk.FusedKANLayer, "grid_size", spline_work),
    layer(kk.FusedFastKANLayer, "num_grids", gaussian_work),
    layer(kk.FusedRBFLayer, None, edge_values),
    layer(kk.GroupKANLayer, "grid_size", edge_values),
    Subject("Chebyshev layer", chebyshev_step, Size(1024, 64, 6), gaussian_work),
    Subject("FusedKANConv2d", conv_step, Size(1024, 16, 8), spline_work),
    Subject("update_grid", grid_update, Size(1024, 32, 10), grid_work),
    Subject("fit, Adam", partial(fitting, "Adam"), Size(1000, 16, 5), spline_work, FIT_STEPS),
    Subject("fit, LM", partial(fitting, "LM"), Size(1000, 2, 3), marquardt_work, FIT_STEPS),
    Subject("prune", pruning, Size(1000, 16, 5), spline_work),
    Subject("plot", plotting, Size(1000, 3, 5), spline_work),
    Subject("KANRegressor.fit", table_fit, Size(1000, 8), cells),
    Subject("predict_interval", table_intervals, Size(1000, 8), cells),
    Subject("discover", discovery, Size(1000, 2), cells),
    Subject("solve", solving, Size(1000, 3, 5), solving_work, SOLVE_STEPS),
]


def growth(subject: Subject) -> Iterator[dict[str, Any]]:
    usual = subject.usual
    sizes = {"usual": usual} | {
        f"10 × {name}": replace(usual, **{name: 10 * value})
        for name, value in vars(usual).items()
        if value
    }
    jobs = {case: subject.make_job(size) for case, size in sizes.items()}
    ms = median_ms(jobs, rounds=3)
    for case, size in sizes.items():
        yield {
            "subject": subject.name,
            "case": case,
            "batch, width, grid": ", ".join(str(value) for value in vars(size).values() if value),
            "ms": ms[case] / subject.steps,
            "peak MB": peak_megabytes(jobs[case]),
            "time ×": ms[case] / ms["usual"],
            "work ×": subject.work(size) / subject.work(usual),
        }


def once(subject: str, job: Job) -> dict[str, Any]:
    start = time.perf_counter()
    megabytes = peak_megabytes(job)
    return {"subject": subject, "seconds": time.perf_counter() - start, "peak MB": megabytes}


def long_training() -> dict[str, Any]:
    small, x = kk.FusedKANLayer(4, 4), rows(Size(32, 4))
    optimiser = torch.optim.SGD(small.parameters(), lr=1e-3)

    def train(steps: int) -> None:
        for _ in range(steps):
            optimiser.zero_grad()
            nn.functional.mse_loss(small(x), x).backward()
            optimiser.step()

    train(100)
    return once("100,000 training steps", partial(train, 100_000))


def refusal() -> dict[str, Any]:
    size = Size(1000, 354, 5)
    model, x = network(size), rows(size)

    def job() -> None:
        try:
            model.fit(x, x[:, 0], opt="LM", progress=False)
        except ValueError as error:
            if "takes at most" in str(error):
                return
            raise
        raise RuntimeError("Levenberg-Marquardt was not refused")

    return once("refusing LM on a million weights", job)


def read_out() -> dict[str, Any]:
    rbf, head, x = kk.FusedRBFLayer(4, 10_000), nn.Linear(10_000, 1), torch.randn(1_000_000, 4)
    return once(
        "RBF read-out and its backward pass, 1,000,000 × 4 against 10,000 centres",
        lambda: rbf.read_out(x, head).square().mean().backward(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--read-out", action="store_true", help="add the slow RBF read-out")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    settle()

    limits = [long_training, refusal] + [read_out] * arguments.read_out
    results = {
        "growth": [row for subject in tqdm(SUBJECTS, "growth") for row in growth(subject)],
        "limits": [measure() for measure in tqdm(limits, "limits")],
    }
    for found in results.values():
        print(table(list(found[0]), [list(row.values()) for row in found]), end="\n\n")
    write_results(arguments.output / "growth.json", results)


if __name__ == "__main__":
    main()
