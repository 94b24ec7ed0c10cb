"""Radial basis functions: `(batch, in) -> (batch, centres)`."""

import torch
from torch import Tensor

from kan_kernels.backends import choice
from kan_kernels.backends.cpu import rbf as cpu_rbf
from kan_kernels.backends.interface import (
    KernelCall,
    Needs,
    RbfFields,
    RbfInputs,
    Tensors,
    as_needed,
)
from kan_kernels.backends.reference import rbf as reference_rbf
from kan_kernels.backends.tracing import is_final
from kan_kernels.bases.options import RBF_KERNELS, RbfOptions
from kan_kernels.bases.radial import profile_slope, slope_law
from kan_kernels.ops.checks import check_centres, check_rows, check_tensor
from kan_kernels.ops.fused_op import FusedOp
from kan_kernels.ops.interface import Call, Layout, add

_CPU_VALUES, _GPU_VALUES = 1 << 19, 1 << 23  # in one chunk of rows
_LEAST_ROWS = 128  # each chunk reads all the centres


class RbfOp(FusedOp[RbfOptions]):
    name = "rbf"
    inputs = ("x", "centres", "log_sigmas")
    make_options = RbfOptions._make
    make_needs = RbfFields._make
    keeps_output = True  # each profile's slope is a power of its value

    def check(self, options: RbfOptions, inputs: Tensors) -> Tensor:
        x, centres, log_sigmas = RbfInputs._make(inputs)
        if not 0 <= options.kernel < len(RBF_KERNELS):
            raise ValueError(f"no kernel takes {options}")
        check_centres(centres, log_sigmas)
        check_rows(x, centres.shape[1], centres.dtype, centres.device)
        return centres

    def output_layout(self, options: RbfOptions, inputs: Tensors) -> Layout:
        x, centres, _ = RbfInputs._make(inputs)
        return Layout((x.shape[0], centres.shape[0]), centres.dtype)

    def reference(self, options: RbfOptions, inputs: Tensors) -> Tensor:
        return reference_rbf.forward(options, *RbfInputs._make(inputs))

    def multiply_adds(self, options: RbfOptions, inputs: Tensors) -> int:
        x, centres, _ = RbfInputs._make(inputs)
        return x.shape[0] * centres.numel()

    def jvp(self, call: Call[RbfOptions], inputs: Tensors, directions: Tensors) -> Tensor:
        z = RbfInputs._make(inputs)
        y = self(call.backend, call.options, *widened(z))
        rate = _distance_jvp(call, z, directions).to(y.dtype)
        return (profile_slope(call.options, y) * rate).to(z.centres.dtype)

    def hvp(
        self,
        call: Call[RbfOptions],
        needs: Needs,
        grad: Tensor,
        inputs: Tensors,
        directions: Tensors,
    ) -> Tensors:
        """A chunk of rows at a time, since each takes many passes over its pairs."""
        x, centres, log_sigmas = RbfInputs._make(widened(inputs))
        grad, (dx, *dweights) = grad.to(x.dtype), widened(directions)
        by_x_alone = log_sigmas.dim() == 1 and all(each is None for each in dweights)
        rule = self._hvp_along_x if by_x_alone else super().hvp
        size = chunk_rows(centres, x.shape[1])

        def chunk(tensor: Tensor, start: int) -> Tensor:
            return tensor if size >= x.shape[0] else tensor[start : start + size]

        by_rows: list[Tensor] = []
        by_weights: Tensors = (None, None)
        for start in range(0, max(x.shape[0], 1), size):
            layer = (chunk(x, start), centres, log_sigmas)
            moved = (None if dx is None else chunk(dx, start), *dweights)
            by_x, *parts = rule(call, needs, chunk(grad, start), layer, moved)
            by_rows += [] if by_x is None else [by_x]
            by_weights = list(map(add, by_weights, parts))
        by_x = torch.cat(by_rows) if len(by_rows) > 1 else next(iter(by_rows), None)
        return as_needed((by_x, *by_weights), needs, inputs)

    def sample_gradients(
        self, call: Call[RbfOptions], samples: int, grad: Tensor, saved: Tensors
    ) -> Tensors | None:
        """Only for samples of one row, whose differences are no larger than the result."""
        if len(grad) != samples:
            return None
        self.check_backward(call.options, call.needs, grad, saved)
        inputs = widened(saved[:-1])
        y = self(call.backend, call.options, *inputs)  # the saved output has no graph
        x, centres, log_sigmas = RbfInputs._make(inputs)
        wanted: RbfFields[bool] = RbfFields._make(call.needs)
        differences = x.unsqueeze(1) - centres
        precisions = torch.exp(-log_sigmas).view(len(centres), -1)
        # d = Σ_i p (x - c)² falls as a centre comes closer, and as a width grows.
        pulls = (grad * profile_slope(call.options, y)).unsqueeze(2) * (-2 * precisions)
        by_centres, by_log_sigmas = pulls * differences, None
        if wanted.log_sigmas and log_sigmas.dim() == 1:
            by_log_sigmas = torch.einsum("sci,sci->sc", by_centres, differences) / 2
        elif wanted.log_sigmas:
            by_log_sigmas = by_centres * differences / 2
        return as_needed((None, by_centres, by_log_sigmas), wanted, saved[:-1])

    def _hvp_along_x(
        self,
        call: Call[RbfOptions],
        needs: Needs,
        grad: Tensor,
        inputs: Tensors,
        directions: Tensors,
    ) -> Tensors:
        """What a loss on the slopes by x needs, with one width per centre."""
        z, dx = RbfInputs._make(inputs), RbfInputs._make(directions).x
        y = self(call.backend, call.options, *z)
        # Constants go into the small factors, which saves passes over the pairs.
        constant, power = slope_law(call.options)
        rates = _distance_jvp(call, z, (constant * power * dx, None, None)).to(y.dtype)
        scaled = grad if power == 1 else grad * y ** (power - 1)
        # The profile's slope changes with d, which the backward kernel can follow.
        bend = scaled * rates
        by_x, by_centres, by_log_sigmas = self.gradients(call, needs, bend, (*z, y.detach()))
        # The rest is from d's own rate of change, `2 Σ_i p (x - c) dx`, which is linear in x and c.
        by_distance, weights = scaled * y, 2 * constant * torch.exp(-z.log_sigmas)
        if by_x is not None:
            by_x = by_x.addcmul(dx, (by_distance @ weights).unsqueeze(1))
        if by_centres is not None:
            by_centres = by_centres.addcmul(weights.unsqueeze(1), by_distance.T @ dx, value=-1)
        if by_log_sigmas is not None:
            by_log_sigmas = by_log_sigmas.sub((bend * y).sum(0), alpha=1 / power)
        return by_x, by_centres, by_log_sigmas


def chunk_rows(centres: Tensor, others: int = 0) -> int:
    """How many rows make a chunk, if each has a value per centre and so many others."""
    most = _CPU_VALUES if centres.is_cpu else _GPU_VALUES
    return max(most // (centres.shape[0] + others), _LEAST_ROWS)


def widened(tensors: Tensors) -> Tensors:
    """Each in the dtype that the kernels compute in."""
    return [each if each is None or each.itemsize > 2 else each.float() for each in tensors]


def _distance_jvp(call: Call[RbfOptions], inputs: RbfInputs, directions: Tensors) -> Tensor:
    """The rate of change of `d = Σ_i p (x - c)²`."""
    dx, *by_weights = directions
    by_x_alone = dx is not None and all(each is None for each in by_weights)
    if by_x_alone and is_final((*inputs, dx)):
        assert dx is not None
        x, centres, _ = inputs
        if choice.is_cpu_kernel(call.backend, KernelCall("rbf", call.options, x, centres, inputs)):
            check_tensor("the direction", dx, x.shape, dx.dtype, x.device)
            return cpu_rbf.distance_rates(call.options, inputs, dx)
    return _multiplied_out_jvp(inputs, directions)


def _multiplied_out_jvp(inputs: RbfInputs, directions: Tensors) -> Tensor:
    """The same as one matrix product, which autograd can follow on any device.

    Multiplying out cancels, so it is done in float64 and about the centres' mean.
    """
    x, centres, log_sigmas = inputs
    dx, dcentres, dlog_sigmas = (None if d is None else d.double() for d in directions)
    origin = centres.detach().mean(0).double()
    x, centres = x - origin, centres - origin
    precision = torch.exp(-log_sigmas.double()).reshape(centres.shape[0], -1)

    def per_width(values: Tensor) -> Tensor:
        return values if log_sigmas.dim() == 2 else values.sum(1, keepdim=True)

    pairs = []  # of a factor from the samples and one from the centres
    ones = x.new_ones(x.shape[0], 1)
    if dx is not None:
        twice = 2 * precision
        pairs += [(per_width(x * dx), twice), (-dx, twice * centres)]
    if dcentres is not None:
        pull = 2 * precision * dcentres
        pairs += [(x, -pull), (ones, (pull * centres).sum(1, keepdim=True))]
    if dlog_sigmas is not None:
        change = -precision * dlog_sigmas.reshape(precision.shape)
        constant = (change * centres.square()).sum(1, keepdim=True)
        pairs += [(per_width(x.square()), change), (x, -2 * change * centres), (ones, constant)]
    left, right = (torch.cat(side, 1) for side in zip(*pairs, strict=True))
    return left @ right.T


rbf = RbfOp()
