"""What a search may use: functions and time."""

import time
from collections.abc import Callable

import numpy as np

from kan_kernels.layers.library import SymbolicFunction
from kan_kernels.optim.least_squares import Array
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.conversion import template
from kan_kernels.symbolic.evaluation import Points, evaluate
from kan_kernels.symbolic.expressions import Sum

WAVES = ("sin", "cos", "tan")


def clock() -> float:
    """The seconds that a time limit counts."""
    return time.monotonic()


class OutOfTime(Exception):
    pass


class Rules:
    def __init__(self, functions: list[SymbolicFunction], time_limit: float) -> None:
        self.functions, self.time_limit, self.start = functions, time_limit, clock()
        factors = (factor for each in functions for factor in ex.all_factors(template(each)))
        self.calls = {factor.function for factor in factors} | {None}
        if self.calls & {"sin", "cos"}:  # each is the other with a phase
            self.calls |= {"sin", "cos"}
        self.usable_share = 1.0  # of the time
        self.on_tick: Callable[[float], None] = lambda share: None

    def allows(self, formula: Sum) -> bool:
        return all(factor.function in self.calls for factor in ex.all_factors(formula))

    def tick(self) -> None:
        """Raise `OutOfTime` if the time is up."""
        share = (clock() - self.start) / self.time_limit
        self.on_tick(share)
        if share > self.usable_share:
            raise OutOfTime


def nyquist(values: Array) -> float:
    """The highest angular frequency that samples at these values can show."""
    gaps = np.diff(np.sort(values))
    gaps = gaps[gaps > 1e-9 * gaps.sum()]  # closer values are one value, rounded in two ways
    return float(np.pi / np.sort(gaps)[len(gaps) // 2]) if len(gaps) else 0.0


def is_aliased(formula: Sum, points: Points) -> bool:
    """Whether a wave in it turns by more than half a period between neighbouring samples."""
    waves = (f.inner for f in ex.all_factors(formula) if f.function in WAVES and f.inner)
    phases = (
        evaluate(Sum((term,)), points) for wave in waves for term in wave.terms if term.factors
    )
    return any(np.ptp(phase) > np.pi and nyquist(phase) < 1 - 1e-6 for phase in phases)
