"""The functions that a symbolic edge can take."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal, SupportsIndex

import torch
from torch import Tensor

if TYPE_CHECKING:
    from sympy import Expr

# Builds a function's SymPy form from its argument's.
Writer = Callable[["Expr"], "Expr"]
# Where a function is defined and smooth. "nonzero" and "branch" allow either side of a pole, or
# any one branch of tan, but no range that crosses to another.
Domain = Literal["real", "positive", "nonzero", "unit", "branch"]
# Which of a and b in `c·f(a·x + b) + d` change the curve in a way that c and d cannot.
Shape = Literal["neither", "shift", "scale", "periodic", "both"]


@dataclass(frozen=True, eq=False)
class SymbolicFunction:
    """An element-wise function, as torch computes it and as SymPy writes it."""

    name: str
    apply: Callable[[Tensor], Tensor]
    write: Writer
    complexity: float = 1
    domain: Domain = "real"
    shape: Shape = "both"

    def covers(self, low: Tensor, high: Tensor) -> Tensor:
        """Whether each range of arguments lies inside the domain."""
        if self.domain == "positive":
            return low >= 0
        if self.domain == "nonzero":
            return (low > 0) | (high < 0)
        if self.domain == "unit":
            return (low >= -1) & (high <= 1)
        if self.domain == "branch":
            return (low / math.pi).round() == (high / math.pi).round()
        return low <= high

    @property
    def is_registered(self) -> bool:
        return LIBRARY.get(self.name) is self

    def __deepcopy__(self, memo: dict[int, object]) -> "SymbolicFunction":
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if self.is_registered:
            return find_function, (self.name,)
        return super().__reduce_ex__(protocol)


def _in_sympy(name: str) -> Writer:
    def write(argument: "Expr") -> "Expr":
        import sympy

        return getattr(sympy, name)(argument)

    return write


def _power(name: str, exponent: float, complexity: int) -> SymbolicFunction:
    def write(argument: "Expr") -> "Expr":
        import sympy

        return argument ** sympy.Rational(exponent)

    domain: Domain = "positive" if exponent % 1 else "nonzero" if exponent < 0 else "real"
    shape: Shape = "neither" if exponent == 1 else "shift"
    return SymbolicFunction(name, lambda x: x**exponent, write, complexity, domain, shape)


_exp = _in_sympy("exp")

# The names and complexities are pykan's, plus the last four.
_BUILT_IN = [
    SymbolicFunction("0", lambda x: x * 0, lambda x: x * 0, 0, shape="neither"),
    _power("x", 1, 1),
    _power("x^2", 2, 2),
    _power("x^3", 3, 3),
    _power("x^4", 4, 3),
    _power("x^5", 5, 3),
    _power("1/x", -1, 2),
    _power("1/x^2", -2, 2),
    _power("1/x^3", -3, 3),
    _power("1/x^4", -4, 4),
    _power("1/x^5", -5, 5),
    _power("sqrt", 0.5, 2),
    _power("x^1.5", 1.5, 4),
    _power("1/sqrt(x)", -0.5, 2),
    SymbolicFunction("exp", torch.exp, _exp, 2, shape="scale"),
    SymbolicFunction("log", torch.log, _in_sympy("log"), 2, "positive", "shift"),
    SymbolicFunction("abs", torch.abs, _in_sympy("Abs"), 3, shape="shift"),
    SymbolicFunction("sin", torch.sin, _in_sympy("sin"), 2, shape="periodic"),
    SymbolicFunction("cos", torch.cos, _in_sympy("cos"), 2, shape="periodic"),
    SymbolicFunction("tan", torch.tan, _in_sympy("tan"), 3, "branch"),
    SymbolicFunction("tanh", torch.tanh, _in_sympy("tanh"), 3),
    SymbolicFunction("sgn", torch.sign, _in_sympy("sign"), 3, shape="shift"),
    SymbolicFunction("arcsin", torch.asin, _in_sympy("asin"), 4, "unit"),
    SymbolicFunction("arccos", torch.acos, _in_sympy("acos"), 4, "unit"),
    SymbolicFunction("arctan", torch.atan, _in_sympy("atan"), 4),
    SymbolicFunction("arctanh", torch.atanh, _in_sympy("atanh"), 4, "unit"),
    SymbolicFunction("gaussian", lambda x: torch.exp(-x * x), lambda x: _exp(-(x**2)), 3),
    SymbolicFunction("sigmoid", torch.sigmoid, lambda x: 1 / (1 + _exp(-x)), 4),
    SymbolicFunction("1/(1+x^2)", lambda x: 1 / (1 + x * x), lambda x: 1 / (1 + x**2), 4),
    SymbolicFunction("sinh", torch.sinh, _in_sympy("sinh"), 4),
    SymbolicFunction("cosh", torch.cosh, _in_sympy("cosh"), 4),
]
SYNONYMS = {"x^0.5": "sqrt", "1/x^0.5": "1/sqrt(x)"}

LIBRARY = {function.name: function for function in _BUILT_IN}
BUILT_IN_NAMES = frozenset(LIBRARY)
SYMBOLIC_LIB = MappingProxyType(LIBRARY)  # for users to read; `add_symbolic` adds to it

FunctionLike = str | SymbolicFunction | Callable[[Tensor], Tensor]


def add_symbolic(
    name: str,
    fun: Callable[[Tensor], Tensor],
    c: float = 1,
    *,
    sympy_fun: Writer | None = None,
) -> None:
    """Add a function to the library, for symbolic edges and for `discover`.

    Args:
        name: what `fix_symbolic` and `lib` call it.
        fun: an element-wise torch function. It must give NaN or an infinity outside its domain.
        c: its complexity; sin has 2 and arcsin 4.
        sympy_fun: writes it in formulas; without one it appears as `name(...)`.

    Example:
        >>> import sympy
        >>> kk.add_symbolic("erf", torch.erf, c=3, sympy_fun=sympy.erf)
    """
    if not isinstance(name, str) or not name or not callable(fun):
        raise TypeError(f"add_symbolic needs a name and a function, got {name!r} and {fun!r}")
    if name in BUILT_IN_NAMES or name in SYNONYMS:
        raise ValueError(f"{name!r} is a built-in function; choose another name")
    LIBRARY[name] = _user_function(name, fun, c, sympy_fun)


def find_function(function: FunctionLike) -> SymbolicFunction:
    if isinstance(function, SymbolicFunction):
        return function
    if callable(function):
        name = getattr(function, "__name__", "")
        return _user_function(name if name.isidentifier() else "f", function, 1, None)
    if (name := SYNONYMS.get(function, function)) not in LIBRARY:
        raise ValueError(
            f"there is no symbolic function {function!r}: add it with add_symbolic, or choose "
            f"from {', '.join(LIBRARY)}"
        )
    return LIBRARY[name]


def _user_function(
    name: str, fun: Callable[[Tensor], Tensor], c: float, write: Writer | None
) -> SymbolicFunction:
    probe = torch.linspace(0.1, 0.9, 6, dtype=torch.float64).view(2, 3)
    if getattr(fun(probe), "shape", None) != probe.shape:
        raise ValueError(f"{name} must map a tensor to a tensor of the same shape")

    def by_name(argument: "Expr") -> "Expr":
        import sympy

        return sympy.Function(name)(argument)

    return SymbolicFunction(name, fun, write or by_name, c)
