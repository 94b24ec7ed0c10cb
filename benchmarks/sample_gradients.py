"""Per-sample gradients, and a residual's Jacobian: `python -m benchmarks.sample_gradients`."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

import kan_kernels as kk
from benchmarks.pde_set import PROBLEMS, mlp
from benchmarks.report import table, write_results
from kan_kernels.workflow.equations.grids import Grids
from kan_kernels.workflow.equations.jacobian import TermJacobian
from kan_kernels.workflow.equations.model_state import prepared, trained_names
from kan_kernels.workflow.equations.terms import read_terms
from kan_kernels.workflow.equations.weights import Weights

Job = Callable[[], object]


def splines(*width: int, grid: int = 5) -> nn.Module:
    pairs = zip(width, width[1:], strict=False)
    return nn.Sequential(*(kk.FusedKANLayer(*pair, grid_size=grid) for pair in pairs))


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, int]]] = {
    "splines 2-5-1, 1 row": (partial(splines, 2, 5, 1), (1, 2)),
    "splines 2-5-1, 2000 rows": (partial(splines, 2, 5, 1), (2000, 2)),
    "splines 16-32-4, 512 rows": (partial(splines, 16, 32, 4), (512, 16)),
    "splines 64-64-10, grid 20, 128 rows": (partial(splines, 64, 64, 10, grid=20), (128, 64)),
    "FastKAN 16-32-4, 512 rows": (partial(kk.FastKAN, [16, 32, 4]), (512, 16)),
    "RBFN 16-128-4, 512 rows": (partial(kk.RBFN, [16, 128, 4]), (512, 16)),
}
# Each KAN's hidden nodes and grids, and the hidden layers of an MLP with about as many weights.
SIZES = [([5], [48, 8], [22, 22]), ([5, 5], [54, 12, 12], [22, 22, 22])]
JACOBIAN_ROWS = 2000


def per_sample(model: nn.Module, x: Tensor, backend: str | None) -> object:
    def loss(parameters: dict[str, Tensor], row: Tensor) -> Tensor:
        output: Tensor = functional_call(model, parameters, row[None])
        return output.square().sum()

    parameters = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    with kk.use_backend(backend):
        return vmap(grad(loss), in_dims=(None, 0))(parameters, x)


def jacobian_job(model: nn.Module) -> tuple[Job, int]:
    """The Jacobian of Poisson's equation as `solve` makes it, and the number of weights."""
    idle = Grids(model.double()).idle_parameters()
    weights = Weights(
        model, (n for n in trained_names(model) if model.get_parameter(n) not in idle)
    )
    term = read_terms(model, PROBLEMS["poisson"].terms(model), weights.get())[0]
    batch = term.draw(JACOBIAN_ROWS)
    with prepared(model):
        jacobian = TermJacobian(term, batch, weights)
    model.requires_grad_(False)

    def job() -> None:
        jacobian.fill(batch, weights, weights.get().new_zeros(weights.size, 1, JACOBIAN_ROWS))

    return job, weights.size


def milliseconds(jobs: list[Job], rounds: int) -> list[float]:
    """Medians over interleaved rounds, after one to warm up."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds + 1):
        for job, seen in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            seen.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(seen[1:]) for seen in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cases: dict[str, list[Job]] = {}
    for name, (make, shape) in MODELS.items():
        model, x = make(), 2 * torch.rand(shape) - 1
        jobs: list[Job] = [partial(per_sample, model, x, each) for each in (None, "reference")]
        cases[f"vmap(grad), {name}; against the reference"] = jobs
    for hidden, grids, layers in SIZES:
        kan = kk.KAN([2, *hidden, 1], grids, k=5, base_fun="zero")
        (ours, size), (other, other_size) = map(jacobian_job, (kan, mlp(2, *layers, 1)))
        cases[f"Jacobian, {size} weights; against an MLP of {other_size}"] = [ours, other]
    rows = []
    for name, jobs in cases.items():
        ours_ms, other_ms = milliseconds(jobs, options.rounds)
        rows.append(
            {
                "case": name,
                "ours, ms": ours_ms,
                "other, ms": other_ms,
                "speed-up": other_ms / ours_ms,
            }
        )
    print(table(list(rows[0]), [list(row.values()) for row in rows]))
    write_results(options.output / "sample-gradients.json", rows, rounds=options.rounds)


if __name__ == "__main__":
    main()
