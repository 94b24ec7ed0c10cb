"""Derivatives against finite differences, and `torch.func` against the reference."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import kan_kernels as kk
from tests.drop_in.layers import lively, require
from tests.targets import kernels_used


def test_gradcheck_and_gradgradcheck(backend, make):
    layer = lively(make(4, 2, device=backend.device, dtype=torch.float64))
    require(backend, layer, torch.float64)
    names, values = zip(*layer.named_parameters(), strict=True)
    inputs = (torch.randn(3, 4).to(values[0]).requires_grad_(), *values)

    def function(x, *values):
        return func.functional_call(layer, dict(zip(names, values, strict=True)), x)

    thorough = not backend.is_interpreted
    with backend.running():
        assert torch.autograd.gradcheck(
            function, inputs, fast_mode=True, check_forward_ad=thorough, check_batched_grad=thorough
        )
        assert torch.autograd.gradgradcheck(
            function,
            inputs,
            fast_mode=True,
            check_fwd_over_rev=thorough,
            check_undefined_grad=thorough,
            check_batched_grad=thorough,
        )


def test_a_symbolic_zero_gradient(make):
    layer, x = make(4, 2), torch.randn(3, 4, requires_grad=True)
    layer(x).sgn().sum().backward()  # its gradient is a tensor without memory
    assert not any(value.grad.any() for value in (x, *layer.parameters()))


def scalar(f):
    return lambda *arguments: f(*arguments).sin().sum()


def scaled(tree, times):
    return {name: torch.stack([value * t for t in times]) for name, value in tree.items()}


def dual(f, p, x):
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(value, value.cos()) for name, value in p.items()}
        return forward_ad.unpack_dual(f(duals, forward_ad.make_dual(x, x.sin()))).tangent


def backward_through_hessian(f, p, x):
    p = {name: value.clone().requires_grad_() for name, value in p.items()}
    hessians = func.vmap(func.hessian(scalar(f), 1), (None, 0))(p, x)
    return torch.autograd.grad(hessians.square().sum(), list(p.values()), materialize_grads=True)


# Each takes f(parameters, x), the parameters and x.
FUSED = {
    "vmap": lambda f, p, x: func.vmap(f, (None, 1))(p, x.T),
    "vmap twice": lambda f, p, x: func.vmap(func.vmap(f, (None, 0)), (None, 0))(
        p, x.expand(2, -1, -1)
    ),
    "ensemble": lambda f, p, x: func.vmap(f, (0, None))(scaled(p, (1, 0.5)), x),
    "grad": lambda f, p, x: func.grad(scalar(f), (0, 1))(p, x),
    "per-sample grad": lambda f, p, x: func.vmap(func.grad(scalar(f)), (None, 0))(p, x),
    "per-sample grad of rows": lambda f, p, x: func.vmap(func.grad(scalar(f), (0, 1)), (None, 0))(
        p, torch.stack([x, x / 2])
    ),
    "per-sample grad of slopes": lambda f, p, x: func.vmap(
        func.grad(scalar(func.hessian(scalar(f), 1))), (None, 0)
    )(p, x),
    "grad of per-sample grad": lambda f, p, x: func.grad(
        lambda p: sum(g.square().sum() for g in FUSED["per-sample grad"](f, p, x).values())
    )(p),
    "late vjp": lambda f, p, x: func.vjp(f, p, x)[1](f(p, x)),
    "jacrev": lambda f, p, x: func.jacrev(f, (0, 1))(p, x),
    "jacfwd": lambda f, p, x: func.jacfwd(f, (0, 1))(p, x[0]),
    "hessian": lambda f, p, x: func.hessian(scalar(f), (0, 1))(p, x[0]),
    "vmap hessian": lambda f, p, x: func.vmap(func.hessian(f, 1), (None, 0))(p, x),
    "jacrev jacrev": lambda f, p, x: func.jacrev(func.jacrev(f, 1), 1)(p, x[0]),
    "jacrev jacfwd": lambda f, p, x: func.jacrev(func.jacfwd(f, 1), (0, 1))(p, x[0]),
    "jacrev hessian": lambda f, p, x: func.jacrev(func.hessian(scalar(f), 1), 1)(p, x[0]),
    "backward through hessian": backward_through_hessian,
    "dual": dual,
    "vectorised jacobian": lambda f, p, x: torch.autograd.functional.jacobian(
        lambda x: f(p, x), x, vectorize=True
    ),
    "vectorised hessian": lambda f, p, x: torch.autograd.functional.hessian(
        lambda x: scalar(f)(p, x), x, vectorize=True
    ),
}
UNFUSED = {
    "jacfwd jacfwd": lambda f, p, x: func.jacfwd(func.jacfwd(f, 1), 1)(p, x[0]),
    "jacfwd hessian": lambda f, p, x: func.jacfwd(func.hessian(scalar(f), 1), 1)(p, x[0]),
    "functionalize": lambda f, p, x: func.functionalize(f)(p, x),
}


def arguments(make):
    layer = lively(make(4, 2, dtype=torch.float64))
    parameters = {name: value.detach() for name, value in layer.named_parameters()}
    return lambda p, x: func.functional_call(layer, p, x), parameters, torch.randn(3, 4).double()


@pytest.mark.parametrize("name", FUSED | UNFUSED)
def test_transforms_equal_the_reference(make, name):
    transform, given = (FUSED | UNFUSED)[name], arguments(make)
    with kk.use_backend("reference"):
        expected = transform(*given)
    torch.testing.assert_close(transform(*given), expected)
    with kk.use_backend("cpu"), kernels_used() as used:
        if name in FUSED:
            torch.testing.assert_close(transform(*given), expected)
            assert used == {"cpu"}
        else:
            with pytest.raises(RuntimeError, match="'cpu' back end cannot serve"):
                transform(*given)


@pytest.mark.parametrize("outer", [func.jacrev, func.jacfwd])
def test_knots_differentiated_at_an_outer_level_get_their_term(outer):
    layer, x = lively(kk.FusedKANLayer(2, 2, dtype=torch.float64)), torch.randn(3, 2).double()

    def slope(knots):
        return func.grad(lambda x, knots: func.functional_call(layer, {"knots": knots}, x).sum())(
            x, knots
        )

    with kk.use_backend("reference"):
        expected = outer(slope)(layer.knots)
    assert expected.any()
    torch.testing.assert_close(outer(slope)(layer.knots), expected)
