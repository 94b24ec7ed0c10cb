"""Replace fitted numbers by 0, 1, 1/2, π and the like, where their errors allow."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from kan_kernels.optim.least_squares import Array
from kan_kernels.symbolic.algebra import tidy
from kan_kernels.symbolic.evaluation import Slot
from kan_kernels.symbolic.expressions import Sum, count_constants, with_constants
from kan_kernels.symbolic.numbers import nice_numbers
from kan_kernels.symbolic.polish import RIDGE, Fit, Linearisation, Target, polish

MAX_CONSTANTS = 60  # past this, a formula is not for reading, and snapping costs their cube
_SIGMAS = 3.0  # how many standard errors a number may move
_ROUNDING_SIGMAS = 0.2  # the same for dropping digits, which unlike a snap gains nothing
_REDUNDANT = 0.001 / RIDGE  # the variance inflation of a number that others can replace entirely
_MOST_DIGITS = 10  # of a constant that somebody wrote down
_FAILURES = 2  # snaps that the linear model wrongly allowed, before the rest are given up
_LARGEST_EXPONENT = 12  # beyond it a power is an exponential in disguise
_SURE = 0.25  # an exponent's leeway that admits only one whole or half number
_NEARLY_WHOLE, _NEARER_WHOLE = 0.2, 0.35  # when rounding by force; halves are the rarer
_COMMON_EXPONENT = 4.25  # a larger one is rounded only when it is sure
# The most that a number's rank times a constant's relative leeway may be. A constant that is no
# nice number then lands on one by chance about once in forty times.
_COINCIDENCE = 0.06
_COINCIDENCE_OF_ONE = 0.5  # a coefficient of 1 is far likelier than its rank says
_LARGEST_DENOMINATOR = 100  # of a fraction such as 1/7, whose decimals never end
_WHOLE_NUMBER_LEEWAY = 1e-3  # below it, a large whole number is no coincidence


class Estimate(NamedTuple):
    slot: Slot
    value: float
    leeway: float  # how far it may move, if the other numbers make up for it
    is_redundant: bool


class Choice(NamedTuple):
    order: float  # the whole part is the stage, and within a stage the best match goes first
    value: float


Chooser = Callable[[Estimate], Choice | None]


class Snapper:
    """Snaps formulas on one set of rows.

    Args:
        target: the rows.
        positive: the columns that may be taken to stay positive.
        noise: the variance of the weighted noise. By default each fit's residuals estimate it.
    """

    def __init__(
        self, target: Target, positive: Collection[int] = (), noise: float | None = None
    ) -> None:
        self.target, self.positive, self.noise = target, positive, noise

    def allowance(self, fit: Fit, sigmas: float = _SIGMAS) -> float:
        """The rise in the mean square error that one snap may cause."""
        rows, noise = len(self.target.y), self.noise
        if noise is None:
            noise = fit.error * rows / max(rows - count_constants(fit.formula), 1)
        return max(sigmas**2 * noise / rows, self.target.floor - fit.error)

    def shape(self, fit: Fit) -> Fit:
        """Drop the terms and round the exponents that the data cannot tell from that."""
        return self._snap(fit, _choose_shape)

    def numbers(self, fit: Fit) -> Fit:
        """Snap the coefficients as well."""
        return self._snap(fit, _choose_number)

    def with_round_exponents(self, fit: Fit) -> Sum | None:
        """With every exponent rounded, whatever that costs; None if all are round already."""
        steps = self._plan(fit, _choose_any_exponent, math.inf, ())
        return tidy(_taken(fit.formula, steps), self.positive) if steps else None

    def shortened(self, fit: Fit) -> Fit:
        """Each free number with as few decimal digits as its error allows."""
        count = count_constants(fit.formula)
        if not 0 < count <= MAX_CONSTANTS or fit.error == math.inf:
            return fit
        linearisation, allowance = (
            Linearisation(fit.formula, self.target),
            self.allowance(fit, _ROUNDING_SIGMAS),
        )
        start = [slot.value for slot in linearisation.program.slots]
        # An exact law's numbers may be right only together, and so must be rounded together.
        for digits in range(1, _MOST_DIGITS) if fit.error <= self.target.floor else ():
            formula = with_constants(
                fit.formula, np.array([float(f"{v:.{digits}g}") for v in start])
            )
            if (error := self.target.error(formula)) <= self.target.floor:
                return Fit(formula, error)
        effects, values = np.sqrt(np.square(linearisation.jacobian).mean(1)), []
        for slot, effect in zip(linearisation.program.slots, effects.tolist(), strict=True):
            # Each gets an equal share of the change that the output may undergo.
            leeway = math.sqrt(allowance) / count / (effect or math.inf)
            leeway *= abs(slot.value) if slot.is_logarithmic else 1
            options = (float(f"{slot.value:.{digits}g}") for digits in range(1, 18))
            values.append(next(each for each in options if not abs(each - slot.value) > leeway))
        formula = with_constants(fit.formula, np.array(values))
        error = self.target.error(formula)
        return Fit(formula, error) if error <= fit.error + self.allowance(fit, 1) else fit

    def _snap(self, fit: Fit, choose: Chooser) -> Fit:
        """Plan many snaps in the linear model, and check them with one fit."""
        refused: list[Slot] = []
        while len(refused) < _FAILURES:
            allowance = self.allowance(fit)
            steps = self._plan(fit, choose, allowance, [slot.path for slot in refused])
            if not steps:
                break
            while True:
                formula = tidy(_taken(fit.formula, steps), self.positive)
                trial = polish(formula, self.target, steps=5, least_gain=0.2)
                if trial.error <= fit.error + sum(step.cost for step in steps[1:]) + allowance:
                    fit = trial
                    break
                if len(steps) == 1:
                    refused.append(steps[0].slot)
                    break
                steps = steps[: len(steps) // 2]
        return fit

    def _plan(
        self, fit: Fit, choose: Chooser, allowance: float, refused: Collection[tuple[int, ...]]
    ) -> list["_Step"]:
        if not 0 < count_constants(fit.formula) <= MAX_CONSTANTS or fit.error == math.inf:
            return []
        with np.errstate(all="ignore"):
            model = _LinearModel(Linearisation(fit.formula, self.target), allowance)
            waiting = {i for i, slot in enumerate(model.slots) if slot.path not in refused}
            steps: list[_Step] = []
            while choices := sorted((c, i) for i in waiting if (c := choose(model.estimate(i)))):
                for first, index in choices:
                    # Each snap moves and narrows the other estimates, so look again.
                    choice = choose(model.estimate(index))
                    if int(first.order) > int(choices[0][0].order):
                        break
                    if choice is not None and int(choice.order) <= int(first.order):
                        steps.append(model.fix(index, choice.value))
                        waiting.remove(index)
                        if choice.value == 0 and not model.slots[index].is_exponent:
                            return steps  # the numbers inside that term are gone with it
        return steps


class _Step(NamedTuple):
    position: int
    slot: Slot
    value: float
    cost: float  # the predicted rise in the mean square error
    constants: Callable[[], Array]  # all of them, once they have made up for this step


def _taken(formula: Sum, steps: list[_Step]) -> Sum:
    with np.errstate(all="ignore"):
        values = steps[-1].constants()
    for step in steps:
        values[step.position] = step.value
    return with_constants(formula, values, {step.position for step in steps})


class _LinearModel:
    """The Gaussian that approximates the constants, conditioned on one snap after another."""

    def __init__(self, linearisation: Linearisation, allowance: float) -> None:
        self.program, self.rows = linearisation.program, len(linearisation.misses)
        self.slots, self.mean = self.program.slots, self.program.start
        self.covariance, self.allowance = linearisation.covariance(), allowance
        self.strengths = np.square(linearisation.jacobian).sum(1)

    def estimate(self, index: int) -> Estimate:
        slot, variance = self.slots[index], abs(self.covariance[index, index])
        value = self.program.constant(index, float(self.mean[index]))
        leeway = (
            math.sqrt(self.allowance * self.rows * variance) if self.strengths[index] else 1e300
        )
        leeway *= abs(value) if slot.is_logarithmic else 1
        return Estimate(slot, value, leeway, variance * self.strengths[index] > _REDUNDANT)

    def fix(self, index: int, value: float) -> _Step:
        if self.slots[index].is_logarithmic and value == 0:
            shift = -1.0  # to first order, this removes the term
        else:
            shift = self.program.parameter(index, value) - self.mean[index]
        column, variance = self.covariance[index], self.covariance[index, index]
        mean = self.mean = self.mean + column * (shift / variance)
        self.covariance = self.covariance - column[:, None] * (column / variance)
        cost = float(shift * shift / abs(variance)) / self.rows
        return _Step(index, self.slots[index], value, cost, lambda: self.program.constants(mean))


def _choose_shape(estimate: Estimate) -> Choice | None:
    """Sure exponents go first, as they narrow the rest; then whatever can vanish."""
    slot, value, leeway, is_redundant = estimate
    if not math.isfinite(value):
        return None

    def within(order: int, near: float) -> Choice | None:
        distance = abs(value - near)
        return Choice(order + 0.9 * distance / leeway, near) if distance < leeway else None

    if not slot.is_exponent:
        if is_redundant and value:
            return Choice(5, math.copysign(1, value))
        return within(4 if slot.is_logarithmic else 1, 0.0)
    if abs(value) > _LARGEST_EXPONENT:
        return None
    whole = float(round(value))
    if is_redundant:
        return Choice(2, whole or math.copysign(1, value))
    if abs(value - whole) < leeway < _SURE:
        return Choice(leeway, whole)
    if abs(value) > _COMMON_EXPONENT:
        return within(1, 0.0)
    return within(1, 0.0) or within(2, whole) or within(3, round(2 * value) / 2)


def _choose_any_exponent(estimate: Estimate) -> Choice | None:
    value = estimate.value
    if not estimate.slot.is_exponent or not abs(value) <= _LARGEST_EXPONENT:
        return None
    distance = abs(value - round(value))
    if distance < _NEARLY_WHOLE:
        return Choice(distance, float(round(value)))
    return Choice(
        1 + distance,
        float(round(value))
        if distance < _NEARER_WHOLE or abs(value) > _COMMON_EXPONENT
        else round(2 * value) / 2,
    )


def _choose_number(estimate: Estimate) -> Choice | None:
    _, value, leeway, _ = estimate
    if (choice := _choose_shape(estimate)) or not value or not math.isfinite(value):
        return choice
    numbers, size = nice_numbers(), abs(value)
    if abs(size - 1) <= leeway <= _COINCIDENCE_OF_ONE:
        return Choice(6 + 0.9 * abs(size - 1) / (leeway or 1), math.copysign(1, value))
    plausible = numbers[: int(min(_COINCIDENCE * size / (leeway or 1e-300), len(numbers)))]
    for rank in np.flatnonzero(np.abs(plausible - size) <= leeway)[:1]:
        return Choice(7 + rank / len(numbers), math.copysign(numbers[rank], value))
    if abs(value - round(value)) <= leeway < _WHOLE_NUMBER_LEEWAY and round(value):
        return Choice(8, float(round(value)))
    below = round(min(1 / size, _LARGEST_DENOMINATOR))
    if below % 5 and abs(size - 1 / below) <= leeway < _WHOLE_NUMBER_LEEWAY * size**2:
        return Choice(8, math.copysign(1 / below, value))
    return None
