"""Every layer passes the tests in this folder: add a new one here."""

from functools import partial

import torch

import kan_kernels as kk

LAYERS = {
    "kan": kk.FusedKANLayer,
    "fastkan": partial(kk.FusedFastKANLayer, num_grids=5),
    "basis": lambda *sizes, **options: kk.BasisKANLayer(
        *sizes, **options, basis=kk.bases.BSpline()
    ),
    "rbf": kk.FusedRBFLayer,
    "group": partial(kk.GroupKANLayer, groups=2),
}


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
