"""`y[b,o] = bias[o] + Σ_i factor[b,i] φ[i,o](x[b,i])`, with φ differentiated any number of times.

`φ = base_weight · activation + scale · Σ_c coefficients[c] · B_c`. Every derivative of this op is
the same op at a higher order, with another factor or other weights.
"""

import functools
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from kan_kernels.backends.geometry import ConvOptions
from kan_kernels.backends.interface import (
    NO_EDGE_GRADIENTS,
    NO_EDGE_NEEDS,
    EdgeFields,
    EdgeInputs,
    Needs,
    Tensors,
)
from kan_kernels.backends.reference import edges as reference_edges
from kan_kernels.backends.reference import piecewise
from kan_kernels.backends.tracing import is_exporting_onnx
from kan_kernels.bases.activation import base_activation
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.bases.registry import FUSED_BASES
from kan_kernels.ops.basis import basis
from kan_kernels.ops.checks import check_edges, check_tensor
from kan_kernels.ops.fused_op import FusedOp
from kan_kernels.ops.interface import Call, Layout, add

_MOST_SAMPLE_ROWS = 64  # a sample with more rows repays a kernel call, which needs no dense basis

Gradients = EdgeFields[Tensor | None]  # or directions
OptionsT = TypeVar("OptionsT", EdgeOptions, ConvOptions)


class EdgeRules(FusedOp[OptionsT]):
    """The derivatives of any op that is a linear map of its edges' values, plus a bias."""

    inputs = ("x", "factor?", "knots", "coefficients", "scale?", "base_weight?", "bias?")
    make_needs = EdgeFields._make
    row_inputs = 2

    run_kernel_backward = FusedOp.run_backward  # for all gradients but the factor's

    def run_backward(
        self, call: Call[OptionsT], needs: Needs, grad: Tensor, saved: Tensors
    ) -> Tensors:
        wanted: EdgeFields[bool] = EdgeFields._make(needs)
        if not wanted.factor:
            return self.run_kernel_backward(call, needs, grad, saved)
        # The factor's gradient is the input's gradient one order down, so no kernel computes it.
        self.check_backward(call.options, needs, grad, saved)
        lower = Call(self, call.backend, call.options.differentiated(-1))
        without_factor = EdgeInputs._make(saved)._replace(factor=None)
        only_x = NO_EDGE_NEEDS._replace(x=True)
        by_factor, *_ = self.run_kernel_backward(lower, only_x, grad, without_factor)
        wanted = wanted._replace(factor=False)
        found = NO_EDGE_GRADIENTS
        if any(wanted):
            found = EdgeFields._make(self.run_kernel_backward(call, wanted, grad, saved))
        return found._replace(factor=by_factor)

    def jvp(self, call: Call[OptionsT], inputs: Tensors, directions: Tensors) -> Tensor:
        terms = _Terms.along(EdgeInputs._make(inputs), EdgeFields._make(directions))
        orders = (call.options.differentiated(), call.options, call.options)
        values = (
            self(call.backend, options, *term)
            for options, term in zip(orders, terms, strict=True)
            if term is not None
        )
        return functools.reduce(torch.add, values)

    def hvp(
        self,
        call: Call[OptionsT],
        needs: Needs,
        grad: Tensor,
        inputs: Tensors,
        directions: Tensors,
    ) -> Tensors:
        """Differentiate the three terms of `jvp`, each by one backward call."""

        def gradients(options: OptionsT, term: EdgeInputs, wanted: Needs) -> Gradients:
            if not any(wanted):
                return NO_EDGE_GRADIENTS
            of_term = Call(self, call.backend, options)
            return EdgeFields._make(self.gradients(of_term, wanted, grad, term))

        wanted: EdgeFields[bool] = EdgeFields._make(needs)
        dz: Gradients = EdgeFields._make(directions)
        wanted, dz = wanted._replace(bias=False), dz._replace(bias=None)
        terms, found = _Terms.along(EdgeInputs._make(inputs), dz), [NO_EDGE_GRADIENTS]
        if terms.x is not None:
            by = gradients(call.options.differentiated(), terms.x, wanted)
            found.append(by._replace(factor=_times(by.factor, dz.x)))
        if terms.factor is not None:
            found.append(gradients(call.options, terms.factor, wanted._replace(factor=False)))
        if terms.weights is not None:
            # The term's coefficients are `scale · dcoefficients + dscale · coefficients`.
            dscale = dz.scale if wanted.coefficients else None
            dcoefficients = dz.coefficients if wanted.scale else None
            crossed = dscale is not None or dcoefficients is not None
            wanted = wanted._replace(coefficients=crossed, scale=False, base_weight=False)
            by = gradients(call.options, terms.weights, wanted)
            by_coefficients = by_scale = None
            if by.coefficients is not None and dscale is not None:
                by_coefficients = by.coefficients * dscale.unsqueeze(1)
            if by.coefficients is not None and dcoefficients is not None:
                by_scale = (by.coefficients * dcoefficients).sum(1)
            found.append(by._replace(coefficients=by_coefficients, scale=by_scale))
        return [functools.reduce(add, parts) for parts in zip(*found, strict=True)]


class EdgesOp(EdgeRules[EdgeOptions]):
    name = "edges"
    make_options = EdgeOptions._make

    def check(self, options: EdgeOptions, inputs: Tensors) -> Tensor:
        x, factor, knots, coefficients, scale, base_weight, bias = EdgeInputs._make(inputs)
        _, out_features = check_edges(options, x, knots, coefficients, scale, base_weight)
        if bias is not None:
            check_tensor("bias", bias, (out_features,), coefficients.dtype, x.device)
        check_factor(options, x, factor)
        return coefficients

    def output_layout(self, options: EdgeOptions, inputs: Tensors) -> Layout:
        z = EdgeInputs._make(inputs)
        return Layout((z.x.shape[0], z.coefficients.shape[2]), z.coefficients.dtype)

    def reference(self, options: EdgeOptions, inputs: Tensors) -> Tensor:
        z = EdgeInputs._make(inputs)
        if is_exporting_onnx() and piecewise.suits(options, z):
            return piecewise.forward(options, z)
        return reference_edges.forward(options, *z)

    def multiply_adds(self, options: EdgeOptions, inputs: Tensors) -> int:
        z = EdgeInputs._make(inputs)
        return edge_multiply_adds(options, z.x.numel(), z.coefficients, z.base_weight)

    def sample_gradients(
        self, call: Call[EdgeOptions], samples: int, grad: Tensor, saved: Tensors
    ) -> Tensors | None:
        """The outer product of a sample's basis values and its output's gradient."""
        self.check_backward(call.options, call.needs, grad, saved)
        z = EdgeInputs._make(saved)
        wanted: EdgeFields[bool] = EdgeFields._make(call.needs)
        rows, dtype = len(grad) // samples, z.knots.dtype
        if rows > _MOST_SAMPLE_ROWS:
            return None
        x, grad = z.x.to(dtype), grad.to(dtype).unflatten(0, (samples, rows))
        scale = None if z.scale is None else z.scale.to(dtype).unsqueeze(1)

        def by_sample(values: Tensor) -> Tensor:
            """`(batch, in, n) -> (samples, in, n, rows)`, times the factor."""
            values = values if z.factor is None else values * z.factor.unsqueeze(2)
            return values.unflatten(0, (samples, rows)).permute(0, 2, 3, 1)

        found = NO_EDGE_GRADIENTS
        if wanted.coefficients or wanted.scale:
            values = basis(call.backend, call.options, x, z.knots)
            if wanted.scale:
                splines = torch.einsum(
                    "sicr,ico->siro", by_sample(values), z.coefficients.to(dtype)
                )
                by_scale = splines * grad.unsqueeze(1)
                found = found._replace(scale=by_scale.sum(2) if rows > 1 else by_scale.squeeze(2))
            if wanted.coefficients:
                # This is by far the largest tensor, so the scale goes into a factor of it.
                reaching = grad.unsqueeze(1) if scale is None else grad.unsqueeze(1) * scale
                product = torch.matmul if rows > 1 else torch.mul
                found = found._replace(coefficients=product(by_sample(values), reaching))
        if wanted.base_weight:
            values = by_sample(base_activation(call.options, x).unsqueeze(2)).squeeze(2)
            found = found._replace(base_weight=values @ grad if rows > 1 else values * grad)
        if wanted.bias:
            found = found._replace(bias=grad.sum(1))
        return [None if each is None else each.to(z.coefficients.dtype) for each in found]


class _Terms(NamedTuple):
    """The inputs of the calls whose sum is the op's rate of change, named by what moves."""

    x: EdgeInputs | None  # this call is one derivative higher
    factor: EdgeInputs | None
    weights: EdgeInputs | None

    @classmethod
    def along(cls, z: EdgeInputs, dz: Gradients) -> "_Terms":
        by_x = None if dz.x is None else z._replace(factor=_times(dz.x, z.factor), bias=None)
        by_factor = None if dz.factor is None else z._replace(factor=dz.factor, bias=None)
        if all(each is None for each in (dz.coefficients, dz.scale, dz.base_weight, dz.bias)):
            return cls(by_x, by_factor, None)
        product = add(
            _times(dz.coefficients, None if z.scale is None else z.scale.unsqueeze(1)),
            None if dz.scale is None else z.coefficients * dz.scale.unsqueeze(1),
        )
        product = torch.zeros_like(z.coefficients) if product is None else product
        moved = EdgeInputs(z.x, z.factor, z.knots, product, None, dz.base_weight, dz.bias)
        return cls(by_x, by_factor, moved)


def check_factor(options: EdgeOptions, x: Tensor, factor: Tensor | None) -> None:
    if factor is not None:
        check_tensor("factor", factor, x.shape, x.dtype, x.device)
        if not options.derivative:
            raise ValueError("only a differentiated layer takes a factor")


def edge_multiply_adds(
    options: EdgeOptions, points: int, coefficients: Tensor, base_weight: Tensor | None
) -> int:
    """One for each entry of x, output and function that is not zero there."""
    _, count, out_features = coefficients.shape
    window = FUSED_BASES[options.basis].window(options.degree, count)
    return points * out_features * (window + (base_weight is not None))


def _times(value: Tensor | None, factor: Tensor | None) -> Tensor | None:
    return value if value is None or factor is None else value * factor


edges = EdgesOp()
