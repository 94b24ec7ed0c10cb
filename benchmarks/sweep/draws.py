"""Random cases, and the work that each needs at the least."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks import gaussian_cases, spline_cases
from benchmarks.case import Case, Contender, Setting, compiled, inference, parameters_of, training
from benchmarks.measure import Job

LAYERS = ("spline", "fastkan", "rbf", "group")
DTYPES = ("float32", "float32", "float64", "bfloat16", "float16")
# Limits on the dense peers' work, which keep a case to seconds and a few gigabytes.
_MOST_VALUES, _MOST_MULTIPLY_ADDS = 1e7, 1e10
_PASSES = {"inference": 1, "training": 3, "second": 3}  # contractions over all edges


def second_derivatives(contender: Contender, x: Tensor) -> Job:
    """A gradient penalty's step: the squared slope by x, differentiated by every parameter."""
    x, parameters = x.detach().requires_grad_(), parameters_of(contender)

    def step() -> Tensor:
        (slope,) = torch.autograd.grad(contender(x).sum(), x, create_graph=True)
        torch.autograd.grad(slope.float().square().mean(), parameters, allow_unused=True)
        return slope.detach()

    return step


_MODES = {"inference": inference, "training": training, "second": second_derivatives}


@dataclass(frozen=True)
class Draw:
    layer: str
    batch: int
    inputs: int
    outputs: int
    grid: int
    degree: int
    uneven: bool
    dtype: str
    strided: bool
    mode: str
    compiled: bool  # ours; the peers are always timed both ways
    threads: int

    @classmethod
    def random(
        cls,
        rng: random.Random,
        layers: list[str],
        least_width: int = 1,
        least_batch: int = 1,
        dtypes: Sequence[str] = DTYPES,
    ) -> "Draw":
        def size(low: int, high: int) -> int:
            return round(math.exp(rng.uniform(math.log(low), math.log(high))))

        layer = rng.choices(layers, [4 if name == "spline" else 1 for name in layers])[0]
        mode, dtype = rng.choice(list(_MODES)), rng.choice(dtypes)
        for _ in range(1_000_000):
            draw = cls(
                layer, size(least_batch, 10**6), *(size(least_width, 2048) for _ in "io"),
                size(3, 1000), rng.choice([1, 2, 3, 3, 3, 4, 5]), rng.random() < 0.5, dtype,
                rng.random() < 0.25, mode, mode != "second" and rng.random() < 0.2,
                rng.choice([1, 2]),
            )  # fmt: skip
            dense = draw.inputs * (1 if layer == "rbf" else draw.grid + 2 * draw.degree)
            values = max(draw.batch * max(dense, draw.outputs), dense * draw.outputs)
            slowness = 100 if dtype == "float16" else 1  # of torch's product on most processors
            work = draw.batch * dense * draw.outputs * slowness
            if values <= _MOST_VALUES and work <= _MOST_MULTIPLY_ADDS:
                return draw
        raise ValueError(f"no {dtype} case of that size is small enough for the dense peers")

    def __str__(self) -> str:
        words = [self.layer, f"{self.batch}×{self.inputs}→{self.outputs}"]
        if self.layer != "rbf":
            words.append(f"G={self.grid}")
        if self.layer in ("spline", "group"):
            words.append(f"k={self.degree}")
        flags = {
            "uneven": self.uneven and self.layer == "spline",
            "strided": self.strided,
            "compiled": self.compiled,
        }
        return " ".join([*words, self.dtype, *filter(flags.get, flags), f"{self.threads}t"])

    def case(self, compile_peers: bool) -> Case:
        setting = Setting(dtype=getattr(torch, self.dtype))
        x, shape = setting.uniform(self.batch, self.inputs), (self.batch, self.inputs, self.outputs)
        if self.layer == "spline":
            ours = spline_cases.spline_layer(setting, *shape, self.grid, spline_order=self.degree)
            if self.uneven:
                shifts = (torch.rand_like(ours.knots) - 0.5) / self.grid
                ours.knots.add_(shifts.where(ours.knots.abs() < 0.999, 0))
            peers = spline_cases.fast_peers(ours, thorough=False)
            peers |= {f"{name} compiled": compiled(peer) for name, peer in peers.items()}
            peers |= spline_cases.closed_form_peers(ours)
        else:
            if self.layer == "group":
                made = spline_cases.group(
                    setting, *shape, grid_size=self.grid, spline_order=self.degree
                )
            elif self.layer == "rbf":
                made = gaussian_cases.rbf(setting, *shape)
            else:
                made = gaussian_cases.fastkan(setting, *shape, self.grid)
            ours, peers = made.ours, made.peers
        left_out = ["broadcast", "cdist"]  # the slow forms of an RBF layer
        if self.mode == "second" or not compile_peers:  # torch.compile cannot differentiate twice
            left_out.append("compiled")
        if self.dtype == "float64":  # oneDNN has no such product
            left_out.append("oneDNN")
        peers = {name: peer for name, peer in peers.items() if not any(w in name for w in left_out)}
        x = x.T.contiguous().T if self.strided else x
        return Case(
            str(self),
            x,
            compiled(ours) if self.compiled else ours,
            peers,
            modes={self.mode: _MODES[self.mode]},
        )

    def least_work(self, layer: nn.Module) -> tuple[float, float]:
        """Multiply-adds and bytes: each term of each edge, and each needed value moved once."""
        terms = {"spline": self.degree + 2, "fastkan": min(self.grid, 10) + 1}.get(self.layer, 1)
        passes, edges = _PASSES[self.mode], self.inputs * self.outputs
        weights = sum(parameter.numel() for parameter in layer.parameters())
        values = self.batch * (self.inputs + self.outputs) + min(
            weights, self.batch * edges * terms
        )
        if self.mode != "inference":
            values += self.batch * (2 * self.inputs + self.outputs) + weights
        return passes * self.batch * edges * terms, values * getattr(torch, self.dtype).itemsize
