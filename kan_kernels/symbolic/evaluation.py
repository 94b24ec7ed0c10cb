"""A formula's values in NumPy, and their derivatives by its free numbers."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from kan_kernels.layers.library import SymbolicFunction
from kan_kernels.optim.least_squares import Array
from kan_kernels.symbolic.expressions import Factor, Path, Sum, Term

Values = Array | float  # a part without variables is one number

_LOG_OF_ZERO = -1e300  # finite, so that 0 to a positive power has a derivative of 0 and not NaN
_DIFFERENCE_STEP = 1e-6  # near the cube root of float64's precision, as central differences want


class Function(NamedTuple):
    apply: Callable[[Array], Array]
    slope: Callable[[Array, Array], Array]  # from the argument and the value


# By SymPy's names.
FUNCTIONS = {
    "sin": Function(np.sin, lambda u, _: np.cos(u)),
    "cos": Function(np.cos, lambda u, _: -np.sin(u)),
    "tan": Function(np.tan, lambda _, f: 1 + f * f),
    "exp": Function(np.exp, lambda _, f: f),
    "log": Function(np.log, lambda u, _: 1 / u),
    "Abs": Function(np.abs, lambda u, _: np.sign(u)),
    "sign": Function(np.sign, lambda u, _: 0 * u),
    "tanh": Function(np.tanh, lambda _, f: 1 - f * f),
    "sinh": Function(np.sinh, lambda u, _: np.cosh(u)),
    "cosh": Function(np.cosh, lambda u, _: np.sinh(u)),
    "asin": Function(np.arcsin, lambda u, _: (1 - u * u) ** -0.5),
    "acos": Function(np.arccos, lambda u, _: -((1 - u * u) ** -0.5)),
    "atan": Function(np.arctan, lambda u, _: 1 / (1 + u * u)),
    "atanh": Function(np.arctanh, lambda u, _: 1 / (1 - u * u)),
}


def numpy_function(function: str | SymbolicFunction) -> Function:
    if isinstance(function, str):
        return FUNCTIONS[function]

    def apply(u: Array) -> Array:
        return function.apply(torch.tensor(np.asarray(u), device="cpu")).numpy(force=True)

    def slope(u: Array, _: Array) -> Array:
        return (apply(u + _DIFFERENCE_STEP) - apply(u - _DIFFERENCE_STEP)) / (2 * _DIFFERENCE_STEP)

    return Function(apply, slope)


class Points:
    """`(columns, rows)` inputs, with the logarithms and powers that formulas keep asking for."""

    def __init__(self, x: Array) -> None:
        self.x = np.ascontiguousarray(x)
        self._powers: dict[tuple[int, float], Array] = {}

    @functools.cached_property
    def logs(self) -> Array:
        """The last row is of ones, to multiply the logarithm of a coefficient."""
        return np.vstack([np.maximum(np.log(self.x), _LOG_OF_ZERO), np.ones(self.x.shape[1])])

    def power(self, column: int, exponent: float) -> Array:
        if exponent % 0.5:  # only common exponents are kept, which bounds the memory
            return self.x[column] ** exponent
        if (column, exponent) not in self._powers:
            self._powers[column, exponent] = self.x[column] ** exponent
        return self._powers[column, exponent]


class Slot(NamedTuple):
    """One free number of a formula."""

    path: Path  # of a coefficient's term, or of an exponent's factor
    value: float
    is_exponent: bool
    is_logarithmic: bool = False  # its parameter is the logarithm of its size


class Program:
    """A formula prepared for many evaluations at the same points, in reverse-mode autodiff.

    A coefficient in front of a free power or an exponential is fitted through its logarithm. That
    straightens the valley along which the two make up for each other. Callers silence NumPy's
    floating-point warnings; undefined values are NaN.

    After `jacobian`, `sums` and `terms` hold each part's value and its influence on the output.
    """

    def __init__(self, formula: Sum, points: Points) -> None:
        self.points = points
        self.slots: list[Slot] = []
        self.sums: dict[Path, SumNode] = {}
        self.terms: dict[Path, TermNode] = {}
        self._last_parameters: Array | None = None
        self.root = SumNode(formula, (), self)
        self.start = np.array([self.parameter(i, slot.value) for i, slot in enumerate(self.slots)])

    def claim(self, slot: Slot) -> int:
        self.slots.append(slot)
        return len(self.slots) - 1

    def parameter(self, index: int, value: float) -> float:
        return math.log(abs(value)) if self.slots[index].is_logarithmic else value

    def constant(self, index: int, parameter: float) -> float:
        slot = self.slots[index]
        return math.copysign(np.exp(parameter), slot.value) if slot.is_logarithmic else parameter

    def constants(self, parameters: Array) -> Array:
        return np.array([self.constant(*each) for each in enumerate(parameters.tolist())])

    def values(self, parameters: Array) -> Array:
        """The `(rows,)` values. A call with the same array as the last one costs nothing."""
        if parameters is not self._last_parameters:
            values = self.root.forward(parameters)
            self._last_parameters = parameters
            is_array = isinstance(values, np.ndarray) and values.ndim
            self._last_values = (
                np.asarray(values) if is_array else np.full(len(self.points.x.T), values)
            )
        return self._last_values

    def jacobian(self, parameters: Array, weights: Array) -> tuple[Array, Array]:
        """The values, and the `(constants, rows)` derivatives of the values times `weights`."""
        values = self.values(parameters)
        jacobian = np.empty((len(self.slots), len(values)))
        self.root.backward(weights, jacobian)
        if not math.isfinite(jacobian.sum()):  # as at the foot of a square root
            jacobian[~np.isfinite(jacobian)] = 0
        return values, jacobian


class SumNode:
    value: Values
    influence: Array

    def __init__(self, part: Sum, path: Path, program: Program) -> None:
        program.sums[path] = self
        self.part = part
        self.terms = [TermNode(term, (*path, i), program) for i, term in enumerate(part.terms)]

    def forward(self, parameters: Array) -> Values:
        value = self.terms[0].forward(parameters) if self.terms else np.float64(0)
        for term in self.terms[1:]:
            value = value + term.forward(parameters)
        self.value = value
        return value

    def backward(self, influence: Array, jacobian: Array) -> None:
        self.influence = influence
        for term in self.terms:
            term.backward(influence, jacobian)


class TermNode:
    value: Values
    influence: Array

    def __init__(self, term: Term, path: Path, program: Program) -> None:
        program.terms[path] = self
        self.term, self.scale_slot = term, None
        self.fixed: Values = np.float64(term.coefficient)
        slots, rows = [], []  # the parameters that multiply logarithms, and which logarithms
        if term.free:
            grows = any(factor.free or factor.function == "exp" for factor in term.factors)
            slot = Slot(path, term.coefficient, False, grows and term.coefficient != 0)
            if slot.is_logarithmic:
                slots, rows = [program.claim(slot)], [-1]
                self.fixed = math.copysign(1, term.coefficient)
            else:
                self.scale_slot, self.fixed = program.claim(slot), 1.0
        self.inners: list[FactorNode] = []
        for index, factor in enumerate(term.factors):
            if not isinstance(factor.base, int):
                self.inners.append(FactorNode(factor, (*path, index), program))
            elif factor.free:
                slots.append(program.claim(Slot((*path, index), factor.exponent, True)))
                rows.append(factor.base)
            else:
                self.fixed = self.fixed * program.points.power(factor.base, factor.exponent)
        self.log_slots = np.array(slots) if slots else None
        if slots:
            self.logs = program.points.logs[rows]

    def forward(self, parameters: Array) -> Values:
        value = self.fixed
        if self.log_slots is not None:
            value = value * np.exp(parameters[self.log_slots] @ self.logs)
        self.unscaled = value
        if self.scale_slot is not None:
            value = value * parameters[self.scale_slot]
        self.outer = value
        for inner in self.inners:
            value = value * inner.forward(parameters)
        self.value = value
        return value

    def times_inners(self, values: Array, without: "FactorNode | None" = None) -> Array:
        for inner in self.inners:
            if inner is not without:
                values = values * inner.value
        return values

    def backward(self, influence: Array, jacobian: Array) -> None:
        self.influence = influence
        if self.scale_slot is not None:
            jacobian[self.scale_slot] = self.times_inners(influence * self.unscaled)
        if self.log_slots is not None:
            jacobian[self.log_slots] = self.logs * (influence * self.value)
        for inner in self.inners:
            inner.backward(self.times_inners(influence * self.outer, inner), jacobian)


class FactorNode:
    """A power of a sum, or of a function of a sum."""

    value: Array
    influence: Array

    def __init__(self, factor: Factor, path: Path, program: Program) -> None:
        assert factor.inner is not None
        self.factor, self.path, self.is_power = factor, path, factor.free or factor.exponent != 1
        self.exponent: Values = factor.exponent
        self.slot = program.claim(Slot(path, factor.exponent, True)) if factor.free else None
        self.function = None if factor.function is None else numpy_function(factor.function)
        self.inner = SumNode(factor.inner, path, program)

    def forward(self, parameters: Array) -> Array:
        base = np.asarray(self.inner.forward(parameters))
        self.base = base if self.function is None else self.function.apply(base)
        if self.slot is not None:
            self.exponent = parameters[self.slot]
        self.value = self.base**self.exponent if self.is_power else self.base
        return self.value

    def backward(self, influence: Array, jacobian: Array) -> None:
        self.influence = influence
        if self.is_power:
            influence = influence * self.value
            if self.slot is not None:
                jacobian[self.slot] = influence * np.log(self.base)
            influence = influence * self.exponent / self.base
        if self.function is not None:
            influence = influence * self.function.slope(np.asarray(self.inner.value), self.base)
        self.inner.backward(influence, jacobian)


def evaluate(formula: Sum, points: Points) -> Array:
    """The `(rows,)` values, with NaN where the formula is undefined."""
    with np.errstate(all="ignore"):
        program = Program(formula, points)
        return program.values(program.start)
