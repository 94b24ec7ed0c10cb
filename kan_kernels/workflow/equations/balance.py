"""Weights that put every term in the units of the solution.

The model's outputs are nudged by smooth random waves. How strongly a residual responds depends on
the equation's own units and order, and not on the model or its grids. A residual divided by that
response is about as large as the smooth error in the solution that would cause it.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kan_kernels.compat import is_transformed
from kan_kernels.data.sampling import seeded
from kan_kernels.workflow.equations.probes import InputLog, watching
from kan_kernels.workflow.equations.terms import Batch, Term

_WAVES = 4  # so that a term of one point is not judged where a single wave crosses zero
_PHASE_CHANGE = 6.0  # across the domain, in radians: about one period


class Balance(NamedTuple):
    weights: list[Tensor]  # for each term, (components,)
    size: float  # the root mean square of the model's outputs, or 1 if they are all zero


def measure_balance(terms: list[Term], batches: list[Batch]) -> Balance:
    modules, log, outputs = list(terms[0].model.modules()), InputLog(), []

    def record(module: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        if not is_transformed():
            outputs.append(y.detach().flatten())
        return log(module, x, y)

    with watching(modules, record, outermost=True):
        plain = [log.evaluate(term, batch) for term, batch in zip(terms, batches, strict=True)]
    size = (float(torch.cat(outputs).square().mean().sqrt()) if outputs else 0) or 1.0
    inputs, nudge = log.inputs(), size * torch.finfo(plain[0].dtype).eps ** (1 / 3)
    responses = [values.new_zeros(values.shape[1]) for values in plain]
    for seed in range(_WAVES):
        waves = {module: _wave(x, seed) for module, x in inputs.items()}
        with watching(modules, partial(_add_wave, waves, nudge), outermost=True):
            for term, batch, before, total in zip(terms, batches, plain, responses, strict=True):
                total += ((term(batch).detach() - before) / nudge).square().mean(0) / _WAVES
    return Balance([total.where(total > 0, 1).rsqrt() for total in responses], size)


class _Wave(NamedTuple):
    rates: Tensor  # (in,)
    phase: Tensor


def _wave(x: Tensor, seed: int) -> _Wave:
    low, high = x.aminmax(dim=0)
    signs, sizes = torch.rand(2, len(low), generator=seeded(seed), device="cpu").to(x)
    rates = (2 * signs.round() - 1) * (0.5 + sizes) * _PHASE_CHANGE / math.sqrt(len(low))
    rates = rates / (high - low).where(high > low, 1)
    return _Wave(rates, math.pi * seed / _WAVES - low @ rates)


def _add_wave(
    waves: dict[nn.Module, _Wave], nudge: float, module: nn.Module, x: Tensor, y: Tensor
) -> Tensor:
    if module not in waves or not x.dim():
        return y
    angles = x @ waves[module].rates + waves[module].phase
    if y.dim() == x.dim() and y.shape[:-1] == angles.shape:  # each output gets a wave of its own
        order = torch.arange(y.shape[-1], device=y.device)
        angles = angles[..., None] * (1 + order / (2 * y.shape[-1])) + order
    return y + math.sqrt(2) * nudge * angles.sin() if y.shape == angles.shape else y
