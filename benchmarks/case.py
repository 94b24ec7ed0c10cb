"""One benchmark case: contenders that compute the same thing, checked and then timed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.measure import Job, as_cuda_graph, median_ms, peak_megabytes

OURS = "ours"
Contender = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Setting:
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    thorough: bool = False  # every variant of every peer, at the price of more compilation
    graphs: bool = False

    @property
    def like(self) -> dict[str, Any]:
        return {"device": self.device, "dtype": self.dtype}

    def uniform(self, *shape: int) -> Tensor:
        """Within the default grid, where every peer computes the same function."""
        return (1.98 * torch.rand(shape) - 0.99).to(**self.like)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(**self.like)


def inference(contender: Contender, x: Tensor) -> Job:
    return lambda: contender(x)


def training(contender: Contender, x: Tensor) -> Job:
    """Forward and backward, by the input and every parameter."""
    x = x.detach().requires_grad_()
    leaves = [x, *parameters_of(contender)]
    y = contender(x)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    return lambda: torch.autograd.grad(contender(x), leaves, grad)[0]


def parameters_of(contender: Contender) -> list[nn.Parameter]:
    parameters = contender.parameters() if isinstance(contender, nn.Module) else ()
    return [parameter for parameter in parameters if parameter.requires_grad]


def compiled(contender: Contender) -> Contender:
    return torch.compile(contender, dynamic=False)


@dataclass
class Case:
    label: str
    x: Tensor
    ours: Contender
    peers: dict[str, Contender]
    yardsticks: dict[str, Contender] = field(default_factory=dict)  # they compute something else
    modes: dict[str, Callable[[Contender, Tensor], Job]] = field(
        default_factory=lambda: {"forward": inference, "training": training}
    )

    def run(
        self, setting: Setting, probes: dict[str, Job] | None = None, rounds: int = 7
    ) -> Iterator[dict[str, Any]]:
        """One row per mode. `probes` are other jobs to time in the same turns."""
        contenders = {OURS: self.ours} | self.peers | self.yardsticks
        for mode, make_job in self.modes.items():
            with torch.set_grad_enabled(make_job is not inference):
                jobs = {name: make_job(each, self.x) for name, each in contenders.items()}
                errors = self._check(mode, jobs)
                megabytes = {
                    name: peak_megabytes(job, setting.device) for name, job in jobs.items()
                }
                if setting.graphs:
                    jobs = {name: as_cuda_graph(job) for name, job in jobs.items()}
                ms = median_ms(jobs | (probes or {}), setting.device, rounds)
            best = min(self.peers, key=ms.__getitem__, default=None)
            yield {
                "case": self.label,
                "mode": mode,
                "ms": ms,
                "peak_megabytes": megabytes,
                "relative_difference": errors,
                "best_peer": best,
                "speedup": ms[best] / ms[OURS] if best else None,
                "yardsticks": list(self.yardsticks),
            }

    def _check(self, mode: str, jobs: dict[str, Job]) -> dict[str, float]:
        """Compare each peer's result with ours, before any time is spent timing them."""
        ours = jobs[OURS]().double()
        errors = {name: float((jobs[name]() - ours).norm() / ours.norm()) for name in self.peers}
        # In half precision the peers round their knots too, so only one has to agree.
        half = self.x.dtype.itemsize == 2
        error = (min if half else max)(errors.values(), default=0)
        if not error < (0.1 if half else 1e-3):
            raise RuntimeError(f"{self.label}, {mode}: results differ from ours by {errors}")
        return errors
