"""The order in which the sources of formulas get their turn: the cheap and the likely first."""

import functools
from collections.abc import Iterator

from kan_kernels.symbolic.polish import Target
from kan_kernels.symbolic.search import networks as kans
from kan_kernels.symbolic.search import ratios
from kan_kernels.symbolic.search.curves import (
    composed_curves,
    library_curves,
    reread,
    reread_around_sums,
    search_products,
)
from kan_kernels.symbolic.search.moves import challenge_best, improve
from kan_kernels.symbolic.search.pool import Pool
from kan_kernels.symbolic.search.terms import algebraic_terms, shaped_terms, small_stocks

# Noisy data may stop at a stage so named. Before the first, a longer look-alike could still win.
MAY_STOP = "judging"
_LAST_ROUNDS = 15


def stages(pool: Pool, train: Target, networks: kans.Networks) -> Iterator[str]:
    """Do one piece of work for each item; the item names the piece that comes next."""
    x, rules = pool.target.x, pool.rules
    shaped = functools.cache(lambda: shaped_terms(x, rules))
    several = len(x) > 1

    def improving(rounds: int) -> Iterator[str]:
        for _ in range(rounds):
            yield "shortening"
            if several and pool.best.error < min(0.02, pool.reread_at / 10):
                pool.reread_at = pool.best.error
                reread(pool)
                reread_around_sums(pool)
            yield "improving"
            improve(pool, shaped(), 1)
        challenge_best(pool, shaped())

    def reading(*shapes: kans.Shape) -> Iterator[str]:
        """Match all the networks to the library first: anything more takes far longer."""
        close = []
        for shape in shapes:
            yield f"KAN {[len(x), *shape.hidden]}"
            trained = networks.grow(shape, rules.tick)
            assert networks.best is not None
            rival = min(2 * networks.best.error, 1.5 * pool.best.error)
            if trained and trained.error < max(0.01, rival):
                error = kans.read_formula(pool, networks, trained, effort=0)
                if trained.error < 0.01 or 1.2 * trained.error < min(error, 0.15):
                    close.append(trained)
        for trained in sorted(close, key=lambda each: len(each.model.blocks)):
            yield "reading edges"
            kans.read_formula(pool, networks, trained, effort=2 if trained.error < 0.01 else 1)

    yield "powers and ratios"
    ratios.power_law(pool)
    if not several:
        library_curves(pool)
    yield "powers and ratios"
    monomials = algebraic_terms(x, rules, with_functions=False)
    for outer, divide in ((ratios.PLAIN, False), (ratios.PLAIN, True), (ratios.ROOT, True)):
        ratios.search_ratios(pool, monomials, outer, divide, depth=7)
        yield "powers and ratios"
    stocks = list(small_stocks(x, rules))
    for outer in (ratios.PLAIN, ratios.ROOT, ratios.EXPONENTIAL):
        for terms in stocks:
            ratios.search_long_sums(pool, terms, outer)
            yield "long sums"
        ratios.search_rational(pool, outer)
        yield "long sums"
    if several:
        yield from reading(kans.ADDITIVE, kans.NESTED, kans.SEPARABLE)
        yield "products of powers"
        search_products(pool, train, effort=0)
    else:
        composed_curves(pool)

    yield "sums of functions"
    mixed = algebraic_terms(x, rules, with_functions=True)
    for outer in (ratios.PLAIN, ratios.ROOT, ratios.EXPONENTIAL, *ratios.RARER):
        common = outer not in ratios.RARER
        ratios.search_ratios(pool, mixed, outer, False, depth=9 if common else 3)
        yield "sums of functions"
        ratios.search_ratios(pool, mixed if common else monomials, outer, True, 4 if common else 3)
        yield "sums of functions"
    yield from improving(10)
    yield MAY_STOP
    if several:
        search_products(pool, train, effort=3)
        yield MAY_STOP
        for shape in (kans.TWO_NESTED, kans.PRODUCT, kans.DEEP, kans.SUM_AND_PRODUCT):
            yield from reading(shape)
            yield from improving(7)
            yield MAY_STOP
    for _ in range(_LAST_ROUNDS):
        yield from improving(7)
        yield MAY_STOP
