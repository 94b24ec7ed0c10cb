"""Compares a back end's kernels with the reference, on this machine and on small seeded cases."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kan_kernels.accuracy import derivatives, mismatches
from kan_kernels.backends.choice import request
from kan_kernels.backends.forcing import use_backend
from kan_kernels.backends.interface import Options, Tensors
from kan_kernels.backends.problems import Sizes, example
from kan_kernels.backends.registry import refusal
from kan_kernels.bases.options import (
    CHEBYSHEV,
    FOURIER,
    GAUSSIAN,
    LINEAR_SPLINE,
    TAPERED_SPLINE,
    EdgeOptions,
    RbfOptions,
    compute_dtype,
)
from kan_kernels.ops.basis import basis
from kan_kernels.ops.checks import FLOAT_DTYPES
from kan_kernels.ops.edge_sums import edge_sums
from kan_kernels.ops.edges import edges
from kan_kernels.ops.interface import AnyOp
from kan_kernels.ops.rbf import rbf


@dataclass(frozen=True)
class Case:
    name: str
    op: AnyOp
    options: Options
    shape: tuple[int, int, int]  # batch, in, out
    knot_count: int = 0
    per_dimension_sigma: bool = False
    order: int = 1  # of the highest derivative that is compared
    even_knots: bool = False

    def inputs(self, dtype: torch.dtype, device: str) -> Tensors:
        """The op's arguments, with the same values on every device."""

        def argument(name: str, value: Tensor) -> Tensor | None:
            if name in ("knots", "pivot"):
                return value.to(device, compute_dtype(dtype))
            return None if name == "factor" else value.to(device, dtype).requires_grad_()

        sizes = Sizes(*self.shape, self.knot_count, self.per_dimension_sigma)
        values = example(self.op.name, self.options, sizes, self.even_knots)
        return [argument(*each) for each in values.items()]

    def refusal(self, backend: str, inputs: Tensors) -> str | None:
        x, weights = inputs[0], self.op.check(self.options, inputs)
        assert x is not None
        return refusal(backend, self.op.name, x, weights, self.options)

    def run(self, *inputs: Tensor | None) -> Tensor:
        return self.op(request(), self.options, *inputs)

    def mismatches(self, inputs: Tensors) -> list[str]:
        # Half precision rounds between derivatives, so only first ones have a sharp tolerance.
        is_half = any(each is not None and each.itemsize == 2 for each in inputs)
        return mismatches(derivatives(self.run, 1 if is_half else self.order), inputs)


CUBIC = EdgeOptions(LINEAR_SPLINE, 3)
CASES = (
    Case("narrow spline layer", edges, CUBIC, (300, 3, 5), 12, order=2),
    Case("wide spline layer", edges, CUBIC, (150, 20, 72), 12),
    Case("spline layer on even knots", edges, CUBIC, (150, 20, 72), 12, even_knots=True),
    Case("fine tapered quintic layer", edges, EdgeOptions(TAPERED_SPLINE, 5), (270, 3, 24), 51),
    Case("Gaussian layer", edges, EdgeOptions(GAUSSIAN, 0), (100, 6, 20), 16),
    Case("Chebyshev layer", edges, EdgeOptions(CHEBYSHEV, 6), (100, 6, 20), 1, order=2),
    Case("Fourier layer", edges, EdgeOptions(FOURIER, 5), (100, 6, 20), 1),
    Case("spline basis", basis, EdgeOptions(TAPERED_SPLINE, 3), (100, 7, 0), 12, order=2),
    Case("edge sums", edge_sums, CUBIC, (300, 3, 5), 12),
    Case("narrow RBF layer", rbf, RbfOptions(0), (100, 3, 40)),
    Case("RBF layer, a width per input", rbf, RbfOptions(1), (70, 12, 270), 0, True),
    Case("wide RBF layer", rbf, RbfOptions(2), (70, 40, 50)),
)


class Outcome(NamedTuple):
    case: str
    dtype: torch.dtype
    declined: str | None  # why the back end does not serve the case
    faults: list[str]


def device_of(backend: str) -> str:
    """The accelerator, if there is one and that back end is meant for it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if backend == "cpu" or accelerator is None else accelerator.type


def why_unavailable(backend: str) -> str | None:
    weights = torch.empty(1, 4, 1, dtype=torch.float32, device=device_of(backend))
    return refusal(backend, "edges", weights[0], weights)


def check(backend: str) -> Iterator[Outcome]:
    for case in CASES:
        for dtype in FLOAT_DTYPES:
            if dtype is torch.float64 and device_of(backend) == "mps":
                yield Outcome(case.name, dtype, "Apple's MPS has no float64", [])
                continue
            faults, declined = [], None
            try:
                inputs = case.inputs(dtype, device_of(backend))
                declined = case.refusal(backend, inputs)
                if not declined:
                    with use_backend(backend):
                        faults = case.mismatches(inputs)
            except Exception as error:  # one broken kernel must not hide the others
                faults = [f"{type(error).__name__}: {error}"]
            yield Outcome(case.name, dtype, declined, faults)
