"""What `discover` returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple

from kan_kernels.layers.stack import Stack

if TYPE_CHECKING:
    from sympy import Expr

Status = Literal["exact", "empirical", "none"]


class Constant(NamedTuple):
    value: float  # as the formula has it
    error: float  # its standard error


class Candidate(NamedTuple):
    formula: "Expr"
    size: float
    rmse: float


@dataclass(frozen=True)
class Discovery(Generic[Stack]):
    """The outcome of a search for one output.

    Attributes:
        formula: a SymPy expression, or None if the status is "none".
        status: "exact" if only rounding error is left, "empirical" if the formula fits within the
            noise, and "none" if no formula found does.
        constants: the formula's fitted numbers, each with its standard error.
        rivals: other formulas that the data cannot tell from this one, the likeliest first.
        rmse: the model's root mean square error.
        model: a network that computes the formula; without a formula, the best spline network.
        variables: the symbols of the columns.
        candidates: the other formulas worth a look, the shortest first. Without a formula, the
            best attempt is among them.
        source: what the formula is, or what the local search grew it from: "mean", "power law",
            "linear regression", "components" or "KAN".
        message: the outcome in words.
    """

    formula: "Expr | None"
    status: Status
    constants: list[Constant]
    rivals: list["Expr"]
    rmse: float
    model: Stack = field(repr=False)
    variables: list["Expr"]
    candidates: list[Candidate] = field(repr=False)
    source: str = field(repr=False)
    message: str = field(repr=False)

    def __str__(self) -> str:
        return self.message


class Discoveries(tuple[Discovery[Stack], ...]):
    """One `Discovery` for each output. Their attributes can be read here too, as lists."""

    @property
    def variables(self) -> list["Expr"]:
        return self[0].variables

    @property
    def message(self) -> str:
        return "\n".join(f"output {index}: {each}" for index, each in enumerate(self))

    def __getattr__(self, name: str) -> list[object]:
        if name not in Discovery.__dataclass_fields__:
            raise AttributeError(f"'Discoveries' has no attribute {name!r}")
        return [getattr(each, name) for each in self]

    def __str__(self) -> str:
        return self.message
