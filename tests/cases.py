"""Random inputs for the spline functions."""

import torch

from kan_kernels.bases.options import compute_dtype

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def make_knots(in_features, grid, degree, spacing="uneven", dtype=torch.float64):
    """Knots whose grid spans about (-1, 1): "even", "uneven", or with "repeated" ones."""
    steps = torch.ones(in_features, grid + 2 * degree + 1, dtype=torch.float64)
    if spacing != "even":
        steps = 0.3 + 1.4 * torch.rand_like(steps)
    if spacing == "repeated":
        repeated = torch.rand_like(steps) < 0.35
        repeated[:, degree + 1 + grid // 2] = False
        steps[repeated] = 0
    knots = steps.cumsum(1)
    low, high = knots[:, degree, None], knots[:, -1 - degree, None]
    return (2 * (knots - low) / (high - low) - 1).to(compute_dtype(dtype))


def make_inputs(
    batch,
    in_features,
    out_features,
    grid=5,
    degree=3,
    spacing="uneven",
    dtype=torch.float32,
    device="cpu",
):
    """x, knots, coefficients, spline_scale, base_weight and bias; a fifth of x is off the grid."""

    def leaf(values):
        return values.to(device, dtype).requires_grad_()

    return [
        leaf(0.8 * torch.randn(batch, in_features)),
        make_knots(in_features, grid, degree, spacing, dtype).to(device),
        leaf(torch.randn(in_features, grid + degree, out_features) / grid),
        leaf(torch.randn(in_features, out_features)),
        leaf(torch.randn(in_features, out_features)),
        leaf(torch.randn(out_features)),
    ]
