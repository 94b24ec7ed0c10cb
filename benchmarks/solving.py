"""`solve` with a KAN and with an MLP, beside L-BFGS and pykan: `python -m benchmarks.solving`.

Every method gets the same terms, one thread, float64 and the same number of CPU seconds.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn

import kan_kernels as kk
from benchmarks import tables
from benchmarks.pde_set import BOUNDARY_FORMS, PROBLEMS, BuiltIn, Terms, mlp, relative_error
from benchmarks.peer_models import PYKAN, silent_scratch_folder
from benchmarks.report import write_results
from kan_kernels.workflow.equations import solving

SOLVE_METHODS = ["KAN, solve", "MLP, solve"]
METHODS = [*SOLVE_METHODS, "MLP, L-BFGS", "pykan"]
KAN_LAYERS = {"burgers": [5, 5], "kovasznay": [8]}  # the others have one hidden layer of five
MLP_LAYERS = [16, 16, 16]
ROWS = (2000, 400)  # of the equation and of each condition, for L-BFGS
# Against the equation, or L-BFGS neglects the boundary. Each won a short trial of two.
CONDITION_WEIGHTS = {"poisson": 100, "helmholtz": 1e5, "burgers": 10, "heat": 10, "kovasznay": 10}


def with_solve(model: nn.Module, terms: Terms, seconds: float) -> None:
    with mock.patch.object(solving, "perf_counter", time.process_time), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # the error says how far it got
        kk.solve(model, terms, time_limit=seconds, progress=False)


def with_lbfgs(
    model: nn.Module,
    terms: Terms,
    seconds: float,
    weight: float,
    before_step: Callable[[int, Tensor], None] = lambda step, x: None,
) -> None:
    deadline = time.process_time() + seconds
    points = [p(ROWS[index > 0]) if callable(p) else p for index, (_, p) in enumerate(terms)]
    optimiser = torch.optim.LBFGS(
        model.parameters(),
        history_size=50,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        optimiser.zero_grad()
        first, *others = (
            residual(model, x.clone().requires_grad_()).square().mean()
            for (residual, _), x in zip(terms, points, strict=True)
        )
        # torch's L-BFGS stops learning the curvature of a tiny loss, so this one is scaled up.
        loss = 1e6 * (first + weight * sum(others))
        loss.backward()  # type: ignore[no-untyped-call]
        return loss.detach()

    step = 0
    while time.process_time() < deadline:
        before_step(step, points[0])
        optimiser.step(closure)  # type: ignore[no-untyped-call]
        step += 1


def with_pykan_recipe(model: nn.Module, terms: Terms, seconds: float, weight: float) -> None:
    """L-BFGS, with a grid update before every fifth of the first fifty steps."""

    def update_grid(step: int, x: Tensor) -> None:
        if step % 5 == 0 and step < 50:
            model.update_grid_from_samples(x)  # type: ignore[operator]

    with_lbfgs(model, terms, seconds, weight, update_grid)


def run(name: str, method: str, seed: int, seconds: float, built_in: bool = False) -> float:
    torch.manual_seed(seed)
    problem = PROBLEMS[name]
    width = [2, *KAN_LAYERS.get(name, [5]), problem.outputs]
    model: nn.Module
    with silent_scratch_folder():
        if method == "KAN, solve":
            model = kk.KAN(width, k=5, seed=seed)
        elif method == "pykan":
            model = PYKAN.model(width, grid=5, k=5, seed=seed).speed()
        else:
            model = mlp(2, *MLP_LAYERS, problem.outputs)
        terms = problem.terms(model)
        if built_in:
            model, terms = BuiltIn(model, name), terms[:1]
        if method in SOLVE_METHODS:
            with_solve(model, terms, seconds)
        else:
            recipe = with_pykan_recipe if method == "pykan" else with_lbfgs
            recipe(model, terms, seconds, CONDITION_WEIGHTS[name])
        return relative_error(problem, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    parser.add_argument("--seconds", type=float, default=35)
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    parser.add_argument("--append", action="store_true", help="keep the file's earlier runs")
    parser.add_argument("--built-in", action="store_true", help="the boundary is in the model")
    options = parser.parse_args()
    if options.built_in:
        options.problems = [name for name in options.problems if name in BOUNDARY_FORMS]
        options.methods = [name for name in options.methods if name in SOLVE_METHODS]
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    path = options.output / ("solving-built-in.json" if options.built_in else "solving.json")
    rows = json.loads(path.read_text())["results"] if options.append and path.exists() else []
    run("poisson", "KAN, solve", 0, 0.2)  # pays for the imports
    for seed in options.seeds:
        for name in options.problems:
            for method in options.methods:
                case = {"problem": name, "method": method, "seed": seed, "seconds": options.seconds}
                error = run(name, method, seed, options.seconds, options.built_in)
                rows.append({**case, "error": error})
                print(rows[-1], flush=True)
                write_results(path, rows)
    print(tables.solving(rows))


if __name__ == "__main__":
    main()
