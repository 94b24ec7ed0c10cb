"""Formulas of one variable, and of several that act through one product of powers."""

import numpy as np

from kan_kernels.symbolic import tree as trees
from kan_kernels.symbolic.algebra import loosened
from kan_kernels.symbolic.polish import Target
from kan_kernels.symbolic.search import ratios
from kan_kernels.symbolic.search.moves import improve
from kan_kernels.symbolic.search.pool import EXACT, Entry, Pool, Rules
from kan_kernels.symbolic.search.terms import algebraic_terms, exponent_sets, monomial, shaped_terms
from kan_kernels.symbolic.tree import Array, Tree, call, mul, power, variable

_POINTS = 128


def library_curves(pool: Pool) -> None:
    for tree in pool.curves(variable(0), pool.target.y, 3):
        pool.offer(tree)


def composed_curves(pool: Pool) -> None:
    """Library functions of a simple function, simple functions of those, and products with x."""
    x, y = variable(0), pool.target.y
    inners = [
        power(x, 2),
        power(x, -1),
        power(x, 0.5),
        *(call(name, x) for name in ("sin", "cos", "exp", "log")),
    ]
    sign = float(np.sign(np.median(y)))
    ways: list[tuple[Tree, Array, Tree]] = [(inner, y, x) for inner in inners]
    with np.errstate(all="ignore"):
        ways.insert(1, (x, 1 / y, power(x, -1)))
        for outer in (ratios.ROOT, ratios.EXPONENTIAL):
            ways.insert(2, (x, outer.inverse(y), outer.build(x, sign)))
        for exponent in (2, -1, 1):
            around = mul(x, power(variable(1), exponent))
            ways.insert(4, (x, y / pool.target.x[0] ** exponent, around))
    for inner, values, around in ways:
        if pool.best.error <= 0.1 * pool.goal + EXACT and pool.best.skeleton < 5:
            return
        pool.rules.tick()
        for tree in pool.curves(inner, values, 1) if pool.rules.allows(inner) else ():
            pool.offer(trees.substitute(around, [tree, x]))


def read_curve(x: Array, y: Array, rules: Rules, goal: float, effort: int) -> Entry:
    """The best formula for y(x), in variable 0. `effort` 0 tries only the library."""
    pool = Pool(Target(x[None], y).rows(slice(_POINTS)), rules, max(goal, EXACT))
    library_curves(pool)
    if effort and not pool.is_solved:
        terms = algebraic_terms(pool.target.x, rules, with_functions=False)
        for outer in (ratios.PLAIN, ratios.ROOT, ratios.EXPONENTIAL, *ratios.RARER[-2:]):
            ratios.search_ratios(pool, terms, outer, divide=True, depth=3)
        terms = algebraic_terms(pool.target.x, rules, with_functions=True)
        for outer in (ratios.PLAIN, ratios.EXPONENTIAL):
            ratios.search_ratios(pool, terms, outer, divide=False, depth=3)
        composed_curves(pool)
        improve(pool, shaped_terms(pool.target.x, rules), 2 * effort)
    return pool.best


def reread(pool: Pool) -> None:
    """Where the best formula has a long stretch in one variable, look for a short one.

    A patched-up formula often has the right outline, and is accurate enough to be read like data.
    """
    entry = pool.best
    least, effort = (2.5, 0) if pool.is_solved else (4, 1)

    def shorter(tree: Tree) -> Tree:
        columns = trees.columns(tree)
        if len(columns) == 1 and trees.skeleton_size(tree) > least:
            (column,), values = columns, trees.evaluate(tree, pool.target.x)
            curve = read_curve(pool.target.x[column], values, pool.rules, 5 * entry.error, effort)
            if curve.skeleton < trees.skeleton_size(tree):
                return trees.substitute(curve.tree, [variable(column)])
        if len(columns) < 2:
            return tree
        if tree.kind not in ("add", "mul"):
            return tree._replace(parts=tuple(map(shorter, tree.parts)))
        groups: dict[object, list[Tree]] = {}
        for part in tree.parts:
            own = trees.columns(part)
            groups.setdefault(own if len(own) == 1 else part, []).append(part)
        join = trees.add if tree.kind == "add" else mul
        return join(*(shorter(join(*group)) for group in groups.values()))

    if (tree := shorter(entry.tree)) != entry.tree:
        pool.offer(loosened(tree), steps=30)


def reread_around_sums(pool: Pool) -> None:
    """Try `y = powers of the other variables · g(u)`, for the best formula's innermost sums u."""
    best, x, y = pool.best.tree, *pool.target
    sums = {
        trees.columns(part): part
        for _, part in trees.walk(best)
        if part.kind == "add" and 1 < len(trees.columns(part)) < len(trees.columns(best))
    }
    for inside, argument in list(sums.items())[:3]:
        exponents = []
        for column in sorted(trees.columns(best) - inside):
            scaled = x * np.where(np.arange(len(x)) == column, 1.1, 1)[:, None]
            with np.errstate(all="ignore"):
                growth = np.median(np.log(np.abs(trees.evaluate(best, scaled) / y))) / np.log(1.1)
            exponents.append((column, round(2 * float(growth)) / 2 if np.isfinite(growth) else 0))
        factor = monomial(tuple(exponents))
        with np.errstate(all="ignore"):
            rest = y / trees.evaluate(factor, x)
        for curve in pool.curves(argument, rest, 2):
            pool.offer(mul(factor, curve))


def search_products(pool: Pool, wide: Target, effort: int) -> None:
    """`y = outer · g(inner)`, for products of powers `outer` and `inner`, as physics often has.

    Between rows of nearly equal `inner`, log |y| changes as log |outer| does, whatever g is.
    """
    usable = (wide.x != 0).all(0) & (wide.y != 0)
    x, y = wide.rows(np.flatnonzero(usable)[:600])
    inners = [
        each
        for each in exponent_sets(x, (1, -1, 2, -2), 600)
        if each and each[0][1] > 0 and any(abs(exponent) == 1 for _, exponent in each)
    ]
    if len(y) < 20 or not inners:
        return
    logs = np.log(np.abs(np.vstack([x, y]))).T
    values = np.array([trees.evaluate(monomial(each), x) for each in inners])
    order = np.argsort(values)
    # Each row against the line through its neighbours, so that g's slope drops out as well.
    places, rows = np.log(np.abs(np.take_along_axis(values, order, 1)))[..., None], logs[order]
    with np.errstate(all="ignore"):
        share = np.nan_to_num((places[:, 1:-1] - places[:, :-2]) / (places[:, 2:] - places[:, :-2]))
    steps = rows[:, 1:-1] - rows[:, :-2] - share.clip(0, 1) * (rows[:, 2:] - rows[:, :-2])
    weights = np.ones(steps.shape[:2])
    for _ in range(4):
        moments = (steps * weights[..., None]).transpose(0, 2, 1) @ steps
        matrices = moments[:, :-1, :-1]
        ridge = (1e-9 * np.trace(matrices, axis1=1, axis2=2) + 1e-30)[:, None, None]
        outers = np.linalg.solve(matrices + ridge * np.eye(len(x)), moments[:, :-1, -1:])
        misses = np.abs(steps[..., -1] - (steps[..., :-1] @ outers)[..., 0])
        typical = np.median(misses, axis=1)
        weights = 1 / (np.square(misses) + np.square(typical)[:, None] + 1e-24)
    best = int(np.argmin(np.log10(typical + 1e-9) + 0.02 * np.array(list(map(len, inners)))))
    if typical[best] > 0.3 * np.median(typical):
        return

    # Any power of `inner` can move between `outer` and g, so try those that clear a variable.
    inner, outer = np.zeros(len(x)), outers[best, :, 0]
    for column, exponent in inners[best]:
        inner[column] = exponent
    choices = {
        tuple(np.round(2 * (outer - inner * outer[column] / exponent)) / 2 + 0.0)
        for column, exponent in inners[best]
    }
    argument = monomial(inners[best])
    for level in sorted({0, effort}):
        for exponents in sorted(choices, key=lambda each: (np.abs(each).sum(), each)):
            factor = monomial(tuple((column, p) for column, p in enumerate(exponents) if p))
            with np.errstate(all="ignore"):
                rest = y / trees.evaluate(factor, x)
            for flip in (1, -1) if level == 0 else (1,):
                if np.isfinite(rest).all() and not pool.is_solved:
                    curve = read_curve(values[best] ** flip, rest, pool.rules, pool.goal, level)
                    pool.offer(mul(factor, trees.substitute(curve.tree, [power(argument, flip)])))
