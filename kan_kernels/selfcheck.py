"""Compares a back end's kernels with the reference, on this machine and on small seeded cases."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kan_kernels.accuracy import derivatives, mismatches
from kan_kernels.backends.choice import choose, refusal
from kan_kernels.backends.forcing import use_backend
from kan_kernels.bases.options import (
    GAUSSIAN,
    LINEAR_SPLINE,
    TAPERED_SPLINE,
    EdgeOptions,
    RbfOptions,
    compute_dtype,
)
from kan_kernels.functional.arguments import FLOAT_DTYPES
from kan_kernels.ops.basis import basis
from kan_kernels.ops.edge_sums import edge_sums
from kan_kernels.ops.edges import edges
from kan_kernels.ops.fused_op import FusedOp
from kan_kernels.ops.rbf import rbf


@dataclass(frozen=True)
class Case:
    name: str
    op: FusedOp
    options: Any
    shape: tuple[int, int, int]  # batch, in, out
    knot_count: int = 0
    per_dimension_sigma: bool = False
    order: int = 1  # of the highest derivative that is compared

    def inputs(self, dtype: torch.dtype, device: str) -> list[Any]:
        """The op's arguments, with the same values on every device."""
        batch, in_features, out_features = self.shape
        generator = torch.Generator().manual_seed(0)

        def leaf(*shape: int, scale: float = 1.0, shift: float = 0.0) -> Tensor:
            values = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
            return (scale * values + shift).to(device, dtype).requires_grad_()

        x = leaf(batch, in_features, scale=0.8)
        if self.op is rbf:
            widths = (out_features, in_features)[: 1 + self.per_dimension_sigma]
            shift = float(torch.tensor(in_features).log())
            return [x, leaf(out_features, in_features), leaf(*widths, scale=0.3, shift=shift)]

        places = torch.arange(self.knot_count, device="cpu").expand(in_features, -1).double()
        if self.options.basis != GAUSSIAN:  # uneven, and different for each input
            places = places + 0.6 * torch.rand(places.shape, generator=generator, device="cpu")
        intervals = self.knot_count - 1 - 2 * self.options.degree
        knots = (2 * (places - self.options.degree) / intervals - 1).to(
            device, compute_dtype(dtype)
        )
        if self.op is basis:
            return [x, knots]
        count = self.options.basis_count(self.knot_count)
        coefficients = leaf(in_features, count, out_features, scale=1 / intervals)
        weights = [coefficients, leaf(in_features, out_features), leaf(in_features, out_features)]
        if self.op is edges:
            return [x, None, knots, *weights, leaf(out_features)]
        return [x, knots, *weights, leaf(in_features, out_features).detach().to(knots.dtype)]

    def weights(self, inputs: Any) -> Tensor:
        """The argument that back ends judge a call by."""
        names = self.op.inputs
        return inputs[names.index("coefficients") if "coefficients" in names else 1]

    def run(self, *inputs: Any) -> Tensor:
        return self.op(choose(self.op.name, inputs[0], self.weights(inputs)), self.options, *inputs)

    def mismatches(self, inputs: list[Any]) -> list[str]:
        # Half precision rounds between derivatives, so only first ones have a sharp tolerance.
        order = self.order if inputs[0].dtype.itemsize > 2 else 1
        return mismatches(derivatives(self.run, order), inputs)


CUBIC = EdgeOptions(LINEAR_SPLINE, 3)
CASES = (
    Case("narrow spline layer", edges, CUBIC, (300, 3, 5), 12, order=2),
    Case("wide spline layer", edges, CUBIC, (150, 20, 72), 12),
    Case("fine tapered quintic layer", edges, EdgeOptions(TAPERED_SPLINE, 5), (270, 3, 24), 51),
    Case("Gaussian layer", edges, EdgeOptions(GAUSSIAN, 0), (100, 6, 20), 16),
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
    return "cuda" if backend in ("triton", "cuda") and torch.cuda.is_available() else "cpu"


def why_unavailable(backend: str) -> str | None:
    weights = torch.empty(1, 4, 1, dtype=torch.float32, device=device_of(backend))
    return refusal(backend, "edges", weights[0], weights)


def check(backend: str) -> Iterator[Outcome]:
    for case in CASES:
        for dtype in FLOAT_DTYPES:
            faults, declined = [], None
            try:
                inputs = case.inputs(dtype, device_of(backend))
                declined = refusal(backend, case.op.name, inputs[0], case.weights(inputs))
                if not declined:
                    with use_backend(backend):
                        faults = case.mismatches(inputs)
            except Exception as error:  # one broken kernel must not hide the others
                faults = [f"{type(error).__name__}: {error}"]
            yield Outcome(case.name, dtype, declined, faults)
