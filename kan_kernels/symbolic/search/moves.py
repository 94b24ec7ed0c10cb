"""Improve a formula by one change: add a term, multiply by one, or swap a function.

A small change at any place in the tree moves the output in proportion to that place's influence.
So one matrix product ranks every term at that place, net of what refitting alone would gain.
"""

import math
from collections.abc import Iterator

import numpy as np

from kan_kernels.symbolic import tree as trees
from kan_kernels.symbolic.algebra import loosened
from kan_kernels.symbolic.polish import Linearisation, normalised
from kan_kernels.symbolic.search.pool import Entry, Pool
from kan_kernels.symbolic.search.terms import Terms
from kan_kernels.symbolic.tree import Array, Path, Tree, add, call, exact, free, mul, power

_SKELETON_LIMITS = (4, 7, 10, 14, 6, 9, 17)
_MOST_CONSTANTS = 9  # a formula that needs more is an approximation
_SHORT = 7
_TRIALS = 6


def improve(pool: Pool, terms: Terms, rounds: int) -> None:
    """Try changes to the most promising formulas that have not had their turn."""
    for _ in range(rounds):
        if pool.is_solved or (entry := _next(pool)) is None:
            return
        for tree in _changes(pool, terms, entry):
            pool.rules.tick()
            pool.offer(tree, steps=10)
            if pool.is_solved:
                return


def challenge_best(pool: Pool, terms: Terms) -> None:
    """Under noise, a look-alike function can fit as well as the right, simpler one."""
    best = pool.best
    if best.error > 1e-4 and trees.outline(best.tree) not in pool.challenged:
        pool.challenged.add(trees.outline(best.tree))
        for tree in _changes(pool, terms, best, swaps=6):
            pool.rules.tick()
            pool.offer(tree, steps=10)


def _next(pool: Pool) -> Entry | None:
    """Short formulas take turns with long ones, which could otherwise crowd them out."""
    for _ in _SKELETON_LIMITS:
        limit = _SKELETON_LIMITS[pool.turns % len(_SKELETON_LIMITS)]
        pool.turns += 1
        while waiting := [
            (math.log10(entry.error + 1e-30) + (0.13, 0.06)[pool.turns % 2] * entry.skeleton, key)
            for key, entry in pool.entries.items()
            if entry.skeleton <= limit and entry.error < 0.7 * pool.expanded.get(key, math.inf)
        ]:
            key = min(waiting)[1]
            entry = pool.entries[key]
            pool.expanded[key] = entry.error
            if not entry.simplified:
                pool.rules.tick()
                entry = pool.simplify(entry)
                pool.keep(entry)
                new_key = trees.outline(entry.tree)
                if new_key != key and entry.error >= 0.7 * pool.expanded.get(new_key, math.inf):
                    continue
                pool.expanded[new_key] = entry.error
            if len(trees.constants(entry.tree)) <= _MOST_CONSTANTS:
                return entry
    return None


def _changes(pool: Pool, terms: Terms, entry: Entry, swaps: int = 2) -> Iterator[Tree]:
    tree, (x, y) = loosened(entry.tree), pool.target
    tree = _free_powers(tree, x) if entry.skeleton <= _SHORT else tree
    linearisation = Linearisation(tree, pool.target)
    outputs, jacobian = linearisation.at(linearisation.values)
    _, strengths, axes = np.linalg.svd(normalised(jacobian)[0], full_matrices=False)
    axes = axes[strengths > 1e-6]
    misses = y - outputs
    residuals = misses - axes.T @ (axes @ misses)
    squares, total = np.square(terms.values), residuals @ residuals + 1e-300
    options, influences = [], {}
    for path, part, scales in _places(tree):
        influences[path] = _influence(tree, path, part, x, outputs)
        reach = influences[path] * (trees.evaluate(part, x) if scales else 1)
        products = terms.values @ np.vstack([residuals * reach, axes * reach]).T
        whole = squares @ np.square(reach)
        lengths = np.maximum(whole - np.square(products[:, 1:]).sum(1), 1e-9 * whole + 1e-300)
        left = np.maximum(1 - np.square(products[:, 0]) / lengths / total, 1e-8)
        costs = 0.5 * np.log10(left) + (0.02, 0.007)[pool.turns % 2] * terms.sizes
        for place, index in enumerate(np.argsort(costs, kind="stable")[:3]):
            amount = products[index, 0] / lengths[index] / terms.scales[index]
            options.append((costs[index] + 0.1 * place, path, scales, int(index), amount))

    parts = dict(trees.walk(tree))
    for rank, (_, path, scales, index, amount) in enumerate(sorted(options)[:_TRIALS]):
        for new in _variants(parts[path], terms.trees[index], amount, scales, rank < 3, x):
            yield trees.replace(tree, path, new)
    yield from _swaps(pool, tree, influences, misses, swaps)


def _free_powers(tree: Tree, x: Array) -> Tree:
    """The outer terms' positive variables, with exponents that can move."""

    def freed(factor: Tree) -> Tree:
        base, exponent = factor.parts if factor.kind == "pow" else (factor, exact(1))
        can_move = base.kind == "variable" and exponent.is_number and x[base.label].min() > 0
        return power(base, free(exponent.value)) if can_move else factor

    terms = trees.members(tree, "add")
    return add(*(mul(*map(freed, trees.members(term, "mul"))) for term in terms))


def _places(tree: Tree) -> Iterator[tuple[Path, Tree, bool]]:
    """Every sum can gain a term, and every term or whole sum a factor."""
    for path, part in trees.walk(tree):
        if part.kind == "add":
            yield path, part, False
            if len(part.parts) > 2:
                yield path, part, True
            for index, term in enumerate(part.parts):
                if not term.is_number:
                    yield (*path, index), term, True
    if tree.is_number:
        yield (), tree, False


def _influence(tree: Tree, path: Path, part: Tree, x: Array, outputs: Array) -> Array:
    """The output's derivative by this part's value."""
    step = 1e-7 * (float(np.abs(trees.evaluate(part, x)).mean()) or 1.0)
    nudged = trees.evaluate(trees.replace(tree, path, add(part, free(step))), x)
    return np.nan_to_num((nudged - outputs) / step, posinf=0, neginf=0)


def _variants(
    part: Tree, term: Tree, amount: float, scales: bool, widely: bool, x: Array
) -> Iterator[Tree]:
    """Changes that agree to first order. Each starts small, and the fit lets it grow."""
    values = trees.evaluate(term, x)
    amount *= min(1, 0.3 / (abs(amount) * np.abs(values).max() + 1e-300)) if scales else 0.1
    if not scales:
        yield add(part, mul(free(amount), term))
        return
    yield mul(part, add(free(1), mul(free(amount), term)))
    if widely:
        yield mul(part, power(add(exact(1), mul(free(-amount), term)), free(-1)))
        yield mul(part, call("exp", mul(free(amount), term)))


def _swaps(
    pool: Pool, tree: Tree, influences: dict[Path, Array], misses: Array, most: int
) -> Iterator[Tree]:
    """Put the library's best curve around the formula, or in place of one factor's function."""
    x, y = pool.target
    if tree.is_number:
        return
    options: list[tuple[Path, Tree, Tree]] = [((), tree, tree)]
    for path, term in trees.walk(tree):
        if term.kind != "mul" or path not in influences:
            continue
        if len(factors := trees.split_coefficient(term)[1]) == 1:
            options.append((path, term, factors[0].parts[0] if factors[0].parts else factors[0]))
            continue
        for index, factor in enumerate(term.parts):
            if not factor.is_number:
                inside = factor.parts[0] if factor.kind in ("call", "pow") else factor
                options.append(((*path, index), factor, inside))
                influences[(*path, index)] = _influence(tree, (*path, index), factor, x, y - misses)
    options.sort(key=lambda option: -_unexplained(x, option[2], influences[option[0]], misses))
    for path, part, argument in options[:most]:
        influence = influences[path]
        weights = np.square(influence) + 1e-4 * np.square(influence).mean() + 1e-300
        wanted = trees.evaluate(part, x) + misses * influence / weights
        for curve in pool.curves(argument, wanted, 2, weights):
            yield trees.replace(tree, path, curve)


def _unexplained(x: Array, argument: Tree, influence: Array, misses: Array) -> float:
    """How much of the error a smooth function of this argument could remove."""
    values = trees.evaluate(argument, x)
    angles = np.pi * np.argsort(np.argsort(values)) / len(values)
    basis = np.linalg.qr(np.cos(angles[:, None] * np.arange(10)) * influence[:, None])[0]
    return float(np.square(misses @ basis).sum())
