"""The user's terms: a residual, and the points at which it should vanish."""

import inspect
import math
import re
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from kan_kernels.data.sampling import seeded
from kan_kernels.data.tables import as_tensor

Residual = Callable[[nn.Module, Tensor], Tensor]
Points = Tensor | ArrayLike
Sampler = Callable[[], Points] | Callable[[int], Points]

_HELD_OUT_SHARE = 0.1  # of fixed points: enough to notice overfitting, and little to lose
_MOST_COMPONENTS = 16  # a square result with more columns than this comes from broadcasting


class Batch(NamedTuple):
    """Some points. The residual gets all of them, and only `rows` of its result count.

    A residual may pair fixed points with measurements of its own, so those are never split up.
    """

    points: Tensor
    rows: Tensor | None = None

    @property
    def size(self) -> int:
        return len(self.points if self.rows is None else self.rows)

    def select(self, values: Tensor) -> Tensor:
        return values if self.rows is None else values[self.rows]

    def subset(self, index: Tensor, is_fixed: bool) -> "Batch":
        if not is_fixed:
            return Batch(self.points[index])
        return Batch(self.points, index if self.rows is None else self.rows[index])


class Term:
    """One residual with its points, converted to the dtype and the device of `like`."""

    def __init__(
        self,
        index: int,
        residual: Residual,
        points: Points | Sampler,
        model: nn.Module,
        like: Tensor,
    ) -> None:
        name = getattr(residual, "__name__", "<lambda>")
        self.name = f"terms[{index}]" + ("" if name == "<lambda>" else f" ({name})")
        self.residual, self.model, self.like = residual, model, like
        self.sampler: Callable[..., Points] | None = None
        self.fixed: Tensor | None = None
        if callable(points):
            self.sampler, self._takes_count = points, _has_required_argument(points)
        else:
            self.fixed = self._read(points)

    def draw(self, count: int) -> Batch:
        """`count` fresh points, or all the fixed ones."""
        if self.sampler is None:
            assert self.fixed is not None
            return Batch(self.fixed)
        parts: list[Tensor] = []
        missing = count
        while missing > 0:
            parts.append(self._read(self.sampler(missing) if self._takes_count else self.sampler()))
            missing -= len(parts[-1])
        points = torch.cat(parts)
        if missing:  # a draw may list one edge of the domain after another
            points = points[torch.randperm(len(points), generator=seeded(len(points)))[:count]]
        return Batch(points)

    def split(self, least: int, generator: torch.Generator) -> tuple[Batch, Batch | None]:
        """The fixed points to train on, and those to hold out, if there are `least`."""
        assert self.fixed is not None
        count = len(self.fixed)
        if count < least:
            return Batch(self.fixed), None
        priority = torch.rand(count, generator=generator, device="cpu").to(self.fixed.device)
        columns = self.fixed.reshape(count, -1)
        priority[torch.cat([columns.argmin(0), columns.argmax(0)])] = -1  # train on the extremes
        order, kept = priority.argsort(), count - int(_HELD_OUT_SHARE * count)
        return Batch(self.fixed, order[:kept]), Batch(self.fixed, order[kept:])

    def __call__(self, batch: Batch) -> Tensor:
        """The `(rows, components)` residuals, with their graph."""
        with torch.enable_grad():
            values = self._call_residual(batch.points.clone().requires_grad_())
            if not isinstance(values, Tensor) or not values.is_floating_point():
                got = values.dtype if isinstance(values, Tensor) else type(values).__name__
                raise TypeError(
                    f"{self.name} must return one real tensor, got {got}; stack several equations, "
                    "or real and imaginary parts, as columns"
                )
            if values.dim() not in (1, 2) or len(values) != len(batch.points) or not values.numel():
                raise ValueError(
                    f"{self.name} must return one row for each of its {len(batch.points)} points, "
                    f"as (rows,) or (rows, k), got shape {tuple(values.shape)}; do not sum or "
                    "average the rows"
                )
            return batch.select(values.reshape(len(values), -1)).to(self.like.dtype)

    def _call_residual(self, x: Tensor) -> Tensor:
        try:
            return self.residual(self.model, x)
        except RuntimeError as error:
            # torch words this differently for each operation, but always names both dtypes.
            if not {"double", "float"} <= set(re.findall(r"[a-z]+", str(error).lower())):
                raise
            raise TypeError(
                f"{self.name} combines a float32 tensor with the float64 ones that solve works in; "
                "call .double() on any matrix or module that it uses besides the model"
            ) from error

    def check(self, points: Tensor, generator: torch.Generator) -> None:
        """Refuse a residual that is not finite, or whose row n depends on other points than n."""
        values = self(Batch(points))
        self._check_graph(values, points)
        values = values.detach()
        if not values.isfinite().all():
            point = points[~values.isfinite().all(1)][0].tolist()
            raise ValueError(f"{self.name} is not finite at the point {point}")
        if _is_broadcast(values):
            raise ValueError(
                f"{self.name} mixes rows: it returns shape {tuple(values.shape)}, as when a "
                "(rows,) tensor meets a (rows, 1) tensor; give both the same shape"
            )
        if len(points) < 2:
            return
        order = torch.randperm(len(points), generator=generator, device="cpu").to(points.device)
        for kept, replaced in (order.chunk(2), order.chunk(2)[::-1]):
            others = points.clone()
            others[replaced] = points[kept[0]]
            change = (self(Batch(others)).detach() - values)[kept].abs().amax(0)
            rounding = math.sqrt(torch.finfo(points.dtype).eps) * values.abs().amax()
            if not (change <= rounding).all():
                raise ValueError(
                    f"{self.name} mixes rows, or is random: row n of a residual must depend on "
                    "point n alone, but it changed when other points did"
                )

    def _check_graph(self, values: Tensor, points: Tensor) -> None:
        if values.grad_fn is None:
            raise ValueError(
                f"{self.name} cannot be differentiated: use only torch operations on the model's "
                "output, and pass create_graph=True to torch.autograd.grad"
            )
        # The model's own parameters are frozen, so any other leaf was left out by mistake.
        nodes, seen = [values.grad_fn], set()
        while nodes:
            if (node := nodes.pop()) not in seen:
                seen.add(node)
                nodes += [child for child, _ in node.next_functions if child is not None]
        leaves = (getattr(node, "variable", None) for node in seen)
        if any(
            leaf is not None and leaf.numel() == 1 and leaf.shape != points.shape for leaf in leaves
        ):
            warnings.warn(
                f"{self.name} uses a number that requires a gradient but is not a parameter of the "
                "model, so it stays as it is; to solve for it, set model.name = nn.Parameter()",
                RuntimeWarning,
                stacklevel=5,
            )

    def _read(self, points: Points) -> Tensor:
        values = as_tensor(f"the points of {self.name}", points).detach().to(self.like)
        if values.dim() == 0 or not values.numel():
            raise ValueError(
                f"the points of {self.name} must have at least one row, got shape "
                f"{tuple(values.shape)}"
            )
        if not values.isfinite().all():
            raise ValueError(f"the points of {self.name} are not all finite")
        return values


def read_terms(
    model: nn.Module, pairs: Iterable[tuple[Residual, Points | Sampler]], like: Tensor
) -> list[Term]:
    terms = []
    for index, pair in enumerate(pairs):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and callable(pair[0])):
            raise TypeError(
                f"terms must be a list of (residual, points) pairs, but terms[{index}] is not one"
            )
        terms.append(Term(index, *pair, model, like))
    if not terms:
        raise ValueError("terms must hold at least one (residual, points) pair")
    return terms


def _has_required_argument(function: Callable[..., Points]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # a built-in function, such as a partial of torch.rand, has no signature
        pass
    return False


def _is_broadcast(values: Tensor) -> bool:
    """Whether this looks like the sum of a row and a column."""
    if not len(values) == values.shape[1] > 1:
        return False
    additive = torch.allclose(values + values[0, 0], values[:, :1] + values[:1])
    return len(values) > _MOST_COMPONENTS or (additive and bool(values.diff().any()))
