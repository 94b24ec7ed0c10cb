"""Every layer passes the tests in this folder: add a new one here."""

import math
from functools import partial

import torch

import kan_kernels as kk
from kan_kernels.functional.arguments import check_input, map_rows


class OnImages:
    """Lets a convolution take these tests: each row becomes an image, whose output is one pixel."""

    def forward(self, x):
        check_input(x, self.in_channels, self.coefficients)
        return map_rows(self.on_rows, x, ())

    def on_rows(self, rows):
        pixels = torch.stack([rows * (0.9 - 0.45 * n) for n in range(math.prod(self.size))], 2)
        images = pixels.unflatten(2, self.size)
        if self.axes == 3:
            images = images.movedim(1, -1).contiguous().movedim(-1, 1)  # channels-last
        return super().forward(images).flatten(1)


class Conv1d(OnImages, kk.FusedKANConv1d):
    size = (3,)

    def __init__(self, *sizes, **options):
        super().__init__(*sizes, 2, dilation=2, basis=kk.bases.Legendre(3), **options)


class Conv2d(OnImages, kk.FusedKANConv2d):
    size = (2, 2)

    def __init__(self, *sizes, **options):
        super().__init__(*sizes, 3, 2, 1, **options)


class Conv3d(OnImages, kk.FusedKANConv3d):
    size = (2, 1, 2)

    def __init__(self, *sizes, **options):
        super().__init__(*sizes, self.size, basis=kk.bases.Fourier(2), **options)


def on_basis(basis):
    return lambda *sizes, **options: kk.BasisKANLayer(*sizes, **options, basis=basis())


LAYERS = {
    "kan": kk.FusedKANLayer,
    "fastkan": partial(kk.FusedFastKANLayer, num_grids=5),
    "basis": on_basis(kk.bases.BSpline),
    "chebyshev": on_basis(partial(kk.bases.Chebyshev, 3)),
    "conv1d": Conv1d,
    "conv2d": Conv2d,
    "conv3d": Conv3d,
    "rbf": kk.FusedRBFLayer,
    "group": partial(kk.GroupKANLayer, groups=2),
}


def require(backend, layer, dtype):
    """Skip the test where that back end has no kernels for this layer."""
    op = "conv" if isinstance(layer, OnImages) else "edges"
    options = getattr(getattr(layer, "basis", None), "options", ())
    backend.require("rbf" if isinstance(layer, kk.FusedRBFLayer) else op, dtype, options=options)


def lively(layer):
    """Large splines, so that a dropped term shows."""
    for name, parameter in layer.named_parameters():
        if name.endswith(("coefficients", "spline_scale")):
            torch.nn.init.normal_(parameter)
    return layer


def gradients(module, x):
    """The output, and the gradient of its squares by x and every trainable parameter."""
    x = x.detach().requires_grad_()
    y = module(x)
    leaves = [x, *(p for p in module.parameters() if p.requires_grad)]
    return y, *torch.autograd.grad(y.double().square().sum(), leaves)
