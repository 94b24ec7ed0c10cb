"""`y[b,o] = bias[o] + Σ_i factor[b,i] φ[i,o](x[b,i])`, with φ differentiated any number of times.

`φ = base_weight · activation + scale · Σ_c coefficients[c] · B_c`. Every derivative of this op is
the same op at a higher order, with another factor or other weights.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.reference import edges as reference_edges
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.ops.call import Call, Needs, Tensors, add
from kan_kernels.ops.fused_op import FusedOp

_ONLY_X = (True, False, False, False, False, False, False)


class _Edges(FusedOp):
    name = "edges"
    inputs = ("x", "factor?", "knots", "coefficients", "scale?", "base_weight?", "bias?")
    options_type = EdgeOptions
    reference = reference_edges.forward
    row_inputs = 2

    def empty_output(self, options: EdgeOptions, *inputs: Any) -> Tensor:
        x, _, _, coefficients, *_ = inputs
        return torch.empty(
            x.shape[0], coefficients.shape[2], dtype=coefficients.dtype, device=x.device
        )

    def run_backward(self, call: Call, needs: Needs, grad: Tensor, saved: Tensors) -> Tensors:
        if needs[2]:
            raise RuntimeError('only the "reference" back end differentiates by the knots')
        if not needs[1]:
            return super().run_backward(call, needs, grad, saved)
        # The factor's gradient is the input's gradient one order down, so no kernel computes it.
        lower = Call(self, call.backend, call.options.differentiated(-1))
        by_factor = super().run_backward(lower, _ONLY_X, grad, (saved[0], None, *saved[2:]))[0]
        needs = (needs[0], False, *needs[2:])
        found = super().run_backward(call, needs, grad, saved) if any(needs) else [None] * 7
        return (found[0], by_factor, *found[2:])

    def tangent(self, call: Call, inputs: Any, directions: Any) -> Tensor:
        x, factor, knots, *weights, _ = inputs
        dx, dfactor, _, *dweights, dbias = directions
        backend, options = call.backend, call.options
        terms = []
        if dx is not None:
            higher = options.differentiated()
            terms.append(self(backend, higher, x, _times(dx, factor), knots, *weights, None))
        if dfactor is not None:
            terms.append(self(backend, options, x, dfactor, knots, *weights, None))
        if any(direction is not None for direction in (*dweights, dbias)):
            terms.append(
                self(backend, options, x, factor, knots, *_moved(weights, dweights), dbias)
            )
        return functools.reduce(torch.add, terms)

    def curvature(
        self, call: Call, needs: Needs, grad: Tensor, inputs: Any, directions: Any
    ) -> Tensors:
        """Differentiate the three terms of `tangent`, each by one backward call."""
        x, factor, knots, *weights, _ = inputs
        dx, dfactor, _, *dweights, _ = directions
        needs = (*needs[:6], False)
        terms = []
        if dx is not None:
            higher = Call(self, call.backend, call.options.differentiated())
            term = self._some(higher, needs, grad, x, _times(dx, factor), knots, *weights)
            term[1] = _times(term[1], dx)
            terms.append(term)
        if dfactor is not None:
            wanted = (needs[0], False, *needs[2:])
            terms.append(self._some(call, wanted, grad, x, dfactor, knots, *weights))
        if any(direction is not None for direction in dweights):
            dcoefficients, dscale, _ = dweights
            crossed = (needs[3] and dscale is not None, needs[4] and dcoefficients is not None)
            wanted = (*needs[:3], any(crossed), False, False, False)
            term = self._some(call, wanted, grad, x, factor, knots, *_moved(weights, dweights))
            by_product = term[3]
            term[3] = by_product * dscale.unsqueeze(1) if crossed[0] else None
            term[4] = (by_product * dcoefficients).sum(1) if crossed[1] else None
            terms.append(term)
        return [functools.reduce(add, (term[place] for term in terms), None) for place in range(7)]

    def _some(self, call: Call, needs: Needs, grad: Tensor, *inputs: Tensor | None) -> list[Any]:
        return (
            list(self.gradients(call, needs, grad, (*inputs, None))) if any(needs) else [None] * 7
        )


def _times(value: Tensor | None, factor: Tensor | None) -> Tensor | None:
    return value if value is None or factor is None else value * factor


def _moved(weights: list[Any], directions: list[Any]) -> Tensors:
    """The coefficients, scale and base weight of φ's rate of change along `directions`."""
    coefficients, scale, _ = weights
    dcoefficients, dscale, dbase_weight = directions
    product = add(
        _times(dcoefficients, None if scale is None else scale.unsqueeze(1)),
        None if dscale is None else coefficients * dscale.unsqueeze(1),
    )
    return torch.zeros_like(coefficients) if product is None else product, None, dbase_weight


edges = _Edges()
