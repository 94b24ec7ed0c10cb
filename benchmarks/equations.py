"""Recover each equation of a table from points: `python -m benchmarks.equations TABLE.csv`.

The table has the columns `name`, `formula` and `variables`. The last lists `name:low:high` for
each variable, with spaces between them.
"""

import argparse
import csv
import io
import itertools
import re
import time
import zlib
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import sympy
import torch
from scipy.optimize import least_squares
from sympy.parsing.sympy_parser import convert_xor, parse_expr, standard_transformations
from threadpoolctl import threadpool_limits

import kan_kernels as kk
from benchmarks.report import write_results
from benchmarks.tables import equations as equations_table
from kan_kernels.symbolic.search import rules

_NAMES = "pi exp log sqrt sin cos tan sinh cosh tanh asin acos atan arcsin arccos arctan"
FUNCTIONS = {name: getattr(sympy, name.replace("arc", "a")) for name in _NAMES.split()}
FUNCTIONS |= {"ln": sympy.log, "abs": sympy.Abs}
EQUAL = 1e-6  # the relative error below which two formulas are the same function


class Equation(NamedTuple):
    name: str
    formula: sympy.Expr
    variables: list[sympy.Symbol]
    ranges: np.ndarray  # (variables, 2)


def read_equations(path: Path) -> list[Equation]:
    reader = csv.DictReader(io.StringIO(path.read_text("utf-8-sig"), newline=""))
    reader.fieldnames = [name.strip().lower() for name in reader.fieldnames or ()]
    if any(reader.fieldnames.count(name) != 1 for name in ("name", "formula", "variables")):
        raise ValueError(
            f"{path} must start with the comma-separated columns name, formula and variables, "
            f"but starts with {reader.fieldnames}"
        )
    equations = []
    for row in reader:
        cells = [(row[name] or "").strip() for name in ("name", "formula", "variables")]
        try:
            if any(row.get(None) or ()):
                raise ValueError("it has more cells than the header")
            if any(cells):
                equations.append(_equation(*cells))
        except ValueError as error:
            raise ValueError(f"{path}, line {reader.line_num}: {error}") from None
    if not equations:
        raise ValueError(f"{path} holds no equation")
    return equations


def _equation(name: str, formula: str, variables: str) -> Equation:
    parts = [each.split(":") for each in variables.split()]
    if not parts or any(len(each) != 3 for each in parts):
        raise ValueError(f"each variable must be name:low:high, got {variables!r}")
    ranges = np.array([[float(low), float(high)] for _, low, high in parts])
    symbols = {label: sympy.Symbol(label) for label, _, _ in parts}
    if len(symbols) < len(parts) or not (np.isfinite(ranges).all() and (np.diff(ranges) > 0).all()):
        raise ValueError(f"variables need different names and rising ranges, got {variables!r}")
    # SymPy's parser runs Python, so it gets only arithmetic, and names of its own choosing.
    known = {label: f"v{index}" for index, label in enumerate(FUNCTIONS | symbols)}
    meanings = dict(zip(known.values(), (FUNCTIONS | symbols).values(), strict=True))
    tokens = re.findall(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\w+|\*\*|\S", formula)
    for token in tokens:
        if token not in known and not re.fullmatch(r"\.?[0-9][-+.0-9eE]*|\*\*|[-+*/^()]", token):
            raise ValueError(f"{token!r} in {formula!r} is no variable, number or known function")
    try:
        text = " ".join(known.get(token, token) for token in tokens)
        expression = parse_expr(text, meanings, (*standard_transformations, convert_xor))
    except Exception:  # the parser raises many kinds
        expression = None
    if not isinstance(expression, sympy.Expr):
        raise ValueError(f"{formula!r} is not a formula")
    return Equation(name, expression, list(symbols.values()), ranges)


def values(formula: sympy.Expr, variables: list[sympy.Symbol], x: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.broadcast_to(sympy.lambdify(variables, formula, dummify=True)(*x.T), len(x))


def draw(
    equation: Equation, rows: int, random: np.random.Generator, wider: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Points where the equation is defined. `wider` ranges are half as wide again."""
    low, high = equation.ranges.T
    if wider:
        reach = (high - low) / 4
        low, high = np.where(low >= 0, np.maximum(low - reach, low / 2), low - reach), high + reach
    x = random.uniform(low, high, (4 * rows, len(low)))
    y = values(equation.formula, equation.variables, x)
    (defined,) = np.nonzero(np.isfinite(y))
    if len(defined) < rows:
        raise ValueError(f"{equation.name} is undefined on most of its ranges")
    return x[defined[:rows]], y[defined[:rows]]


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """At the row that nine in ten are better than, since a law may have poles."""
    errors = np.abs(found - expected) / (np.abs(expected) + 1e-3 * np.median(np.abs(expected)))
    return float(np.quantile(np.nan_to_num(errors, nan=1e9, posinf=1e9), 0.9))


def is_the_law(formula: sympy.Expr, equation: Equation) -> bool:
    """Whether it equals the equation, also beyond the ranges."""
    x, y = draw(equation, 500, np.random.default_rng(0), wider=True)
    return relative_error(values(formula, equation.variables, x), y) < EQUAL


def has_the_structure(formula: sympy.Expr, equation: Equation, allow_spare: bool = False) -> bool:
    """Whether other values of its coefficients make it the law, with none of them vanishing.

    A fitted exponent counts as a coefficient only if the law has such an exponent too.
    """
    exponents = [{p.exp for p in f.atoms(sympy.Pow)} for f in (formula, equation.formula)]
    fitted = [sum(e.is_number and not (2 * e).is_Integer for e in each) for each in exponents]
    if fitted[0] > fitted[1]:
        return False
    numbers: dict[sympy.Dummy, float] = {}

    def freed(part: sympy.Expr) -> sympy.Expr:
        if part.is_number:
            numbers[symbol := sympy.Dummy()] = float(part)
            return symbol
        if part.is_Pow and (2 * part.exp).is_Integer:
            return freed(part.base) ** part.exp
        return part.func(*map(freed, part.args)) if part.args else part

    x, y = draw(equation, 300, np.random.default_rng(0))
    general = freed(formula)
    function = sympy.lambdify([list(numbers), *equation.variables], general, dummify=True)
    start = np.array(list(numbers.values()))

    def misses(shares: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.nan_to_num((function(shares * start, *x.T) - y) / y.std(), nan=1e3).clip(
                -1e3, 1e3
            )

    shares = np.ones(len(start))
    if len(start):
        shares = least_squares(misses, shares, xtol=1e-14, ftol=1e-14, gtol=1e-14, max_nfev=100).x
    refitted = general.xreplace(dict(zip(numbers, (shares * start).tolist(), strict=True)))
    return bool(allow_spare or (shares > 0.1).all()) and is_the_law(refitted, equation)


class Answer(NamedTuple):
    formulas: list[sympy.Expr]  # any of them may be the right one
    status: str = ""
    source: str = ""


def ours(x: np.ndarray, y: np.ndarray, variables: list[sympy.Symbol], seconds: float) -> Answer:
    found = kk.discover(x, y, seed=0, time_limit=seconds, var=variables, progress=False)
    return Answer([] if found.formula is None else [found.formula], found.status, found.source)


def operon(x: np.ndarray, y: np.ndarray, variables: list[sympy.Symbol], seconds: float) -> Answer:
    """Operon with two objectives and fitted constants, for about this much time."""
    from pyoperon.sklearn import SymbolicRegressor

    model = SymbolicRegressor(
        allowed_symbols="add,sub,mul,div,constant,variable,square,sqrt,exp,log,sin,cos,tanh,asin",
        objectives=["r2", "length"],
        optimizer_iterations=5,
        max_length=30,
        population_size=500,
        pool_size=500,
        generations=5,
        max_evaluations=10**9,
        warm_start=True,
        n_threads=1,
    )
    start, names = rules.clock(), [f"v{index}" for index in range(len(variables))]
    for seed in itertools.count():  # its own limit is on the wall clock
        model.set_params(random_state=seed).fit(np.asfortranarray(x), y)
        if rules.clock() - start > seconds:
            break
    meanings = dict(zip(names, variables, strict=True))
    front = sorted(model.pareto_front_, key=lambda each: each["length"])
    texts = (model.get_model_string(each["tree"], 9, names) for each in front)
    return Answer([sympy.sympify(text, meanings) for text in texts])


METHODS = {"kan_kernels": ours, "operon": operon}


def run(
    equation: Equation, method: str, noise: float, rows: int, seconds: float
) -> dict[str, object]:
    """The noise is Gaussian, and `noise` times the labels' root mean square, as in SRBench."""
    random = np.random.default_rng(zlib.crc32(equation.name.encode()))
    x, y = draw(equation, rows, random)
    y = y + noise * np.sqrt(np.square(y).mean()) * random.normal(size=rows)
    start = rules.clock()
    formulas, status, source = METHODS[method](x, y, equation.variables, seconds)
    taken = rules.clock() - start
    if method == "operon":  # it works in float32, and pads every formula with an intercept
        right = (each for each in formulas if has_the_structure(each, equation, allow_spare=True))
    else:
        right = (
            each
            for each in formulas
            if (has_the_structure if noise else is_the_law)(each, equation)
        )
    found = next(right, None)
    shown = str(formulas[-1] if found is None and formulas else found)
    outcome = {"met": found is not None, "status": status, "source": source, "formula": shown[:300]}
    return {
        "name": equation.name,
        "method": method,
        "noise": noise,
        "seconds": round(taken, 2),
    } | outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, nargs="?", default=Path(__file__).with_suffix(".csv"))
    parser.add_argument("--method", nargs="+", choices=METHODS, default=["kan_kernels"])
    parser.add_argument("--noise", nargs="+", type=float, default=[0, 0.01, 0.1])
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--sample", type=int, help="run only so many equations, drawn with seed 0")
    parser.add_argument("--cpu-clock", action="store_true", help="count this process's CPU seconds")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    options = parser.parse_args()
    try:
        equations = read_equations(options.table)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"cannot read {options.table}: {error}")
    if options.sample is not None:
        chosen = np.random.default_rng(0).permutation(len(equations))[: options.sample]
        equations = [equations[index] for index in sorted(chosen)]
    torch.set_num_threads(1)
    kk.discover(np.arange(9.0), np.arange(9.0), seed=0, progress=False)  # loads the modules

    results = []
    clock = time.process_time if options.cpu_clock else rules.clock
    with mock.patch.object(rules, "clock", clock), threadpool_limits(1):
        for method, noise, equation in itertools.product(options.method, options.noise, equations):
            results.append(run(equation, method, noise, options.rows, options.seconds))
            print(*results[-1].values(), sep="\t", flush=True)
    print(equations_table(results))
    settings = {name: getattr(options, name) for name in ("rows", "seconds", "sample", "cpu_clock")}
    name = "-".join(["equations", options.table.stem, *options.method])
    write_results(options.output / f"{name}.json", results, **settings)


if __name__ == "__main__":
    main()
