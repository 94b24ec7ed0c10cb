"""Replace fitted constants by 0, 1, 1/2, π and the like, where the error allows."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import sympy
from sympy.simplify.fu import TR8

from kan_kernels.symbolic import tree as trees
from kan_kernels.symbolic.algebra import Rewriter
from kan_kernels.symbolic.polish import Fit, Linearisation, Target, normalised, polish
from kan_kernels.symbolic.tree import Array, Path, Tree, exact

# From the current mean square error, the largest that one more snap may leave.
Allowance = Callable[[float], float]

MAX_CONSTANTS = 60  # past this, a formula is not for reading, and snapping costs their cube
_ATTEMPTS = 5
# The most that a form's rank times a constant's relative leeway may be. Past that, some form
# would match by chance.
_COINCIDENCE = 0.6


def significance(target: Target, floor: float, noise: float) -> Allowance:
    """Allow what noise of this variance cannot tell from no change."""
    return lambda error: max(error + min(8 / len(target.y), 0.1) * noise, floor)


def effective_noise(tree: Tree, target: Target) -> float:
    """The residuals' variance at the rows that decide the constants, if it is larger there."""
    error, linearisation = target.error(tree), Linearisation(tree, target)
    if not 0 < len(linearisation.values) <= MAX_CONSTANTS or error == math.inf:
        return error
    outputs, jacobian = linearisation.at(linearisation.values)
    _, strengths, axes = np.linalg.svd(normalised(jacobian)[0], full_matrices=False)
    leverage = np.square(axes[strengths > 1e-6]).sum(0).clip(1e-12, 0.8)
    left_out = np.square((target.y - outputs) / (1 - leverage))
    return max(error, float(np.average(left_out, weights=leverage)))


def snap(
    fit: Fit, target: Target, allowed: Allowance, rewriter: Rewriter, only_shape: bool = False
) -> Fit:
    """With `only_shape`, only drop terms and round exponents: the rest may still have to move."""
    fit = fit._replace(tree=rewriter.tidy(fit.tree))
    for shape_stage in (True,) if only_shape else (True, False):
        changed = False
        while (snapped := _one_snap(fit, target, allowed(fit.error), shape_stage)) is not None:
            fit, changed = snapped, True
            if shape_stage:  # a lost term can leave other constants redundant
                fit = fit._replace(tree=rewriter.tidy(fit.tree))
        if changed and not shape_stage:
            fit = fit._replace(tree=rewriter.through_sympy(fit.tree))
    return fit


def _one_snap(fit: Fit, target: Target, limit: float, only_shape: bool) -> Fit | None:
    options = sorted(_options(fit, target, limit, only_shape), key=lambda option: option[0])
    for _, path, number, moved in options[:_ATTEMPTS]:
        # Start from where the other constants make up for this one, to first order.
        trial = polish(trees.replace(moved, path, number), target, steps=6, least_gain=0.05)
        if trial.error > limit:
            trial = polish(trees.replace(fit.tree, path, number), target, 8, least_gain=0.05)
        if trial.error <= limit:
            return trial
    return None


def _options(
    fit: Fit, target: Target, limit: float, only_shape: bool
) -> Iterator[tuple[tuple[float, float], Path, Tree, Tree]]:
    """Each plausible snap: its rank, place and number, and the tree adjusted to make up for it."""
    tree = fit.tree
    paths = [path for path, part in trees.walk(tree) if part.kind == "free"]
    if not 0 < len(paths) <= MAX_CONSTANTS or fit.error == math.inf:
        return
    exponents = {(*path, 1) for path, part in trees.walk(tree) if part.kind == "pow"}
    linearisation = Linearisation(tree, target)
    values = linearisation.values
    jacobian, lengths = normalised(linearisation.at(values)[1])
    inverse = np.linalg.inv(jacobian @ jacobian.T + 1e-13 * np.eye(len(values)))
    room = 4 * (limit - fit.error) * len(target.y)
    for index, (path, value) in enumerate(zip(paths, values, strict=True)):
        leeway = math.sqrt(room * abs(inverse[index, index])) / lengths[index]
        leeway = math.inf if lengths[index] == math.inf else leeway
        redundant = abs(inverse[index, index]) > 1e11
        for rank, number in _near(value, leeway, path in exponents, only_shape, redundant):
            shift = number.value - value
            with np.errstate(all="ignore"):
                moves = inverse[index] / inverse[index, index] * lengths[index] / lengths * shift
            moved = trees.with_constants(tree, values + np.nan_to_num(moves, posinf=0, neginf=0))
            yield (rank, abs(shift) / (leeway + 1e-300)), path, number, moved


def _near(
    value: float, leeway: float, is_exponent: bool, only_shape: bool, redundant: bool
) -> Iterator[tuple[float, Tree]]:
    if abs(value) <= leeway:
        yield 0, exact(0)
    if is_exponent and 0 < abs(half := round(2 * value) / 2) <= 10 and abs(value - half) <= leeway:
        yield 0.5, exact(half)
    if redundant and value and not is_exponent:
        yield 0.9, exact(math.copysign(1, value))
    if only_shape or not value:
        return
    numbers, forms = _nice_numbers()
    distances = np.abs(numbers - abs(value))
    ranks = np.arange(1, len(numbers) + 1)
    plausible = (distances <= leeway) & (leeway * ranks <= _COINCIDENCE * abs(value))
    for index in np.flatnonzero(plausible)[:1]:
        sign = 1 if value > 0 else -1
        yield index + 1, exact(sign * numbers[index], sign * forms[index]())
    if not plausible.any() and abs(value) > 12 and abs(value - round(value)) <= leeway < 1e-3:
        yield len(numbers), exact(round(value))


@functools.cache
def _nice_numbers() -> tuple[Array, list[Callable[[], Any]]]:
    """Positive numbers, the plainest first, and what makes each one's SymPy form."""
    pi, root = sympy.pi, sympy.sqrt
    units = [(1, 1), (pi, 2.5), (1 / pi, 8), (root(2), 12), (root(3), 20), (pi**2, 25)]
    units += [(1 / root(2 * pi), 25), (1 / pi**2, 40), (root(pi), 40), (1 / root(pi), 40)]
    units += [(root(2 * pi), 40), (sympy.E, 40), (sympy.log(2), 60)]
    entries = sorted(
        ((cost * top * bottom, top / bottom * float(unit), top, bottom, unit)
         for unit, cost in ((sympy.sympify(unit), cost) for unit, cost in units)
         for top in range(1, 13) for bottom in (1, 2, 3, 4, 6, 8, 16, 32)
         if math.gcd(top, bottom) == 1 and top * bottom <= 32),
        key=lambda entry: entry[:2],
    )  # fmt: skip
    forms = [functools.partial(_form, *entry[2:]) for entry in entries]
    return np.array([entry[1] for entry in entries]), list(forms)


def _form(top: int, bottom: int, unit: Any) -> Any:
    return sympy.Rational(top, bottom) * unit


def shortened(fit: Fit, target: Target, limit: float) -> Fit:
    """Each free constant with as few decimal digits as keep the error within `limit`."""
    values = trees.constants(fit.tree)
    if not 0 < len(values) <= MAX_CONSTANTS:
        return fit
    for index, value in enumerate(values):
        trials = np.tile(values, (16, 1))
        trials[:-1, index] = [float(f"{value:.{digits}g}") for digits in range(1, 16)]
        errors = target.errors(trees.evaluate(fit.tree, target.x, trials))
        values = trials[np.argmax((errors <= limit) | (np.arange(16) == 15))]
    tree = trees.with_constants(fit.tree, values)
    return Fit(tree, target.error(tree))


def plainest(fit: Fit, target: Target, allowed: Allowance, rewriter: Rewriter) -> Fit:
    """Snap, try a few other ways to write the result, and keep the shortest."""
    best = snap(fit, target, allowed, rewriter)
    if trees.size(best.tree) > 60:
        return best
    if rewriter.assumes_signs:
        tree = _without_abs(rewriter.through_sympy(best.tree, _roots_taken), rewriter.x)
        if trees.size(tree) < trees.size(best.tree) and target.error(tree) <= allowed(best.error):
            best = Fit(rewriter.through_sympy(tree), target.error(tree))
    for change in (_expanded, _collected, sympy.expand_log, _without_squared_waves):
        tree = rewriter.through_sympy(best.tree, change)
        if tree != best.tree and trees.size(tree) < 2 * trees.size(best.tree):
            other = snap(polish(tree, target, steps=3), target, allowed, rewriter)
            is_shorter = trees.size(other.tree) < trees.size(best.tree)
            if is_shorter and other.error <= allowed(best.error):
                best = other
    best = shortened(best, target, (best.error + allowed(best.error)) / 2)
    tree = rewriter.through_sympy(best.tree, _collected)
    return min(best, Fit(tree, target.error(tree)), key=lambda option: trees.size(option.tree))


def snap_to_labels(
    tree: Tree, outputs: Target, labels: Array | None, precision: float, rewriter: Rewriter
) -> Tree:
    """The plainest form of a model's `outputs` that does about as well on the labels."""
    fit = Fit(tree, outputs.error(tree))
    rounding = (32 * precision) ** 2 * np.square(outputs.y).mean()
    if labels is None:
        return plainest(fit, outputs, significance(outputs, rounding, 0), rewriter).tree
    known = Target(outputs.x, labels)
    noise = effective_noise(tree, known)
    for caution in (1, 0.1, 1e-3):
        plain = plainest(fit, outputs, significance(outputs, rounding, caution * noise), rewriter)
        if known.error(plain.tree) <= 1.06 * known.error(tree) + 4 * rounding:
            return plain.tree
    return tree


def _roots_taken(expression: Any) -> Any:
    """With the perfect squares moved out of every root."""

    def taken(root: Any) -> Any:
        constant, factors = sympy.factor_list(sympy.numer(sympy.together(root.base)))
        outside = sympy.Mul(*(base ** (count // 2) for base, count in factors))
        inside = constant * sympy.Mul(*(base ** (count % 2) for base, count in factors))
        inside /= sympy.denom(sympy.together(root.base))
        return root if outside == 1 else sympy.Abs(outside) ** (2 * root.exp) * inside**root.exp

    def is_root(part: Any) -> bool:
        is_half = part.is_Pow and part.exp.is_Rational and part.exp.q == 2
        return bool(is_half and part.base.is_rational_function() and not part.base.has(sympy.Float))

    try:
        return expression.replace(is_root, taken)
    except sympy.PolynomialError:
        return expression


def _without_abs(tree: Tree, x: Array) -> Tree:
    """|u| is ±u where u keeps its sign."""
    tree = tree._replace(parts=tuple(_without_abs(part, x) for part in tree.parts))
    if tree.label != "Abs":
        return tree
    signs = np.unique(np.sign(trees.evaluate(tree.parts[0], x)))
    return trees.mul(exact(signs[0]), tree.parts[0]) if len(signs) == 1 else tree


def _expanded(expression: Any) -> Any:
    """Multiplied out, unless that would give very many terms."""
    sums = [part for part in sympy.preorder_traversal(expression) if part.is_Add]
    powers = [abs(p.exp) for p in expression.atoms(sympy.Pow) if p.base.is_Add and p.exp.is_number]
    if len(sums) > 6 or math.prod(powers) > 9:
        return expression
    return sympy.expand(expression, power_exp=False, power_base=False, log=False)


def _without_squared_waves(expression: Any) -> Any:
    waves = (part.base.func in (sympy.sin, sympy.cos) for part in expression.atoms(sympy.Pow))
    return TR8(expression) if any(waves) else expression


def _collected(expression: Any) -> Any:
    forms = [
        sympy.factor_terms(expression),
        sympy.logcombine(expression),
        sympy.powsimp(expression),
    ]
    forms.append(sympy.factor_terms(sympy.together(expression, deep=True)))
    if not expression.has(sympy.Float) and sympy.count_ops(expression) < 25:
        forms.append(sympy.factor(expression))
    return min([expression, *forms], key=sympy.count_ops)
