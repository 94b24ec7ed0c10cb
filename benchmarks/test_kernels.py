"""Single kernels under pytest-benchmark: `make bench-kernels`."""

import pytest
import torch

import kan_kernels as kk
from kan_kernels.backends.choice import AUTO, kernels_for
from kan_kernels.backends.interface import KernelCall
from kan_kernels.bases.options import GAUSSIAN, LINEAR_SPLINE, EdgeOptions, RbfOptions
from kan_kernels.ops.basis import basis
from kan_kernels.ops.edge_sums import edge_sums
from kan_kernels.ops.edges import edges
from kan_kernels.ops.rbf import rbf

OPS = {op.name: op for op in (edges, basis, edge_sums, rbf)}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def calls(batch, in_features, out_features):
    """For each kernel: its op, options and inputs, and which input is its main weight."""
    x = torch.randn(batch, in_features, device=DEVICE)
    spline, fast, rbf = (
        kind(in_features, out_features, device=DEVICE)
        for kind in (kk.FusedKANLayer, kk.FusedFastKANLayer, kk.FusedRBFLayer)
    )
    cubic, edges = EdgeOptions(LINEAR_SPLINE, 3), (spline.knots, *spline.parameters())
    gaussians = (fast.centres.repeat(in_features, 1), fast.coefficients, None, None, None)
    return {
        "spline": ("edges", cubic, (x, None, *edges), 3),
        "gaussian": ("edges", EdgeOptions(GAUSSIAN, 0), (x, None, *gaussians), 3),
        "basis": ("basis", cubic, (x, spline.knots), 1),
        "edge_sums": (
            "edge_sums",
            cubic,
            (x, *edges[:4], torch.zeros_like(spline.spline_scale)),
            2,
        ),
        "rbf": ("rbf", RbfOptions(0), (x, rbf.centres, rbf.log_sigmas), 1),
    }


@pytest.mark.parametrize("shape", [(1000, 2, 5), (4096, 64, 64)], ids=str)
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("name", ["spline", "gaussian", "basis", "edge_sums", "rbf"])
@torch.no_grad()
def test_kernel(benchmark, name, direction, shape):
    op, options, inputs, main = calls(*shape)[name]
    module = kernels_for(AUTO, KernelCall(op, options, inputs[0], inputs[main], inputs))
    y = module.forward(options, *inputs)
    needs = (True, *(value is not None and value.requires_grad for value in inputs[1:]))
    backward = (
        options,
        OPS[op].make_needs(needs),
        torch.randn_like(y),
        *inputs,
        *[y] * (op == "rbf"),
    )

    def run():
        forward = direction == "forward"
        result = module.forward(options, *inputs) if forward else module.backward(*backward)[0]
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return result

    assert benchmark(run).isfinite().all()
