"""The problems, with standardised inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from sklearn.datasets import load_digits, make_circles
from torch import Tensor

Model = Callable[[Tensor], Tensor]


class Rows(NamedTuple):
    x: Tensor
    y: Tensor


@dataclass
class Task:
    """Regression with one output, or classification with several."""

    title: str
    outputs: int
    train: Rows
    validation: Rows  # chooses the learning rate, and the moment whose test error is reported
    test: Rows
    compiles = True

    @property
    def inputs(self) -> int:
        return self.train.x.shape[1]

    @property
    def error_name(self) -> str:
        return "RMSE" if self.outputs == 1 else "error rate"

    def loss(self, model: Model, x: Tensor, y: Tensor) -> Tensor:
        return (F.mse_loss if self.outputs == 1 else F.cross_entropy)(model(x), y)

    def error(self, model: Model, x: Tensor, y: Tensor) -> float:
        if self.outputs == 1:
            return float(F.mse_loss(model(x).double(), y.double()).sqrt())
        return float((model(x).argmax(1) != y).double().mean())

    def validation_score(self, model: Model) -> float:
        return self.error(model, *self.validation)


class Poisson(Task):
    """`-Δu = 2π² sin(πx) sin(πy)` on (-1, 1)², with u = 0 on the boundary built into the model.

    The labels are the exact solution. Only the test error reads them as such.
    """

    compiles = False  # torch.compile cannot differentiate twice

    @torch.enable_grad()
    def loss(self, model: Model, x: Tensor, y: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(_solution(model, x).sum(), x, create_graph=True)
        laplacian = sum(
            torch.autograd.grad(slopes[:, axis].sum(), x, create_graph=True)[0][:, axis, None]
            for axis in range(2)
        )
        return F.mse_loss(laplacian / (-2 * math.pi**2), y)

    def error(self, model: Model, x: Tensor, y: Tensor) -> float:
        return super().error(lambda x: _solution(model, x), x, y)

    def validation_score(self, model: Model) -> float:
        return float(self.loss(model, *self.validation).detach())


def _solution(model: Model, x: Tensor) -> Tensor:
    return (1 - x[:, :1] ** 2) * (1 - x[:, 1:] ** 2) * model(x)


class Problem(NamedTuple):
    title: str
    x: ArrayLike
    y: ArrayLike
    classes: int = 1
    scaling: str = "columns"  # or "pixels", which share one scale as rare ones barely vary; or "no"


def _square() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return 2 * torch.rand(8000, 2, generator=generator, dtype=torch.float64) - 1


def smooth() -> Problem:
    x = _square()
    return Problem("exp(sin πx + y²)", x, torch.exp(torch.sin(math.pi * x[:, 0]) + x[:, 1] ** 2))


def circles() -> Problem:
    return Problem("two circles", *make_circles(8000, noise=0.12, factor=0.5, random_state=0), 2)


def digits() -> Problem:
    return Problem("8×8 digits", *load_digits(return_X_y=True), 10, "pixels")


def mpg() -> Problem:
    """UCI's Auto MPG, without the cars' names. The label is in units of its own spread."""
    from mlxtend.data import autompg_data

    x, y = autompg_data()
    return Problem("Auto MPG", x[:, :7], (y - y.mean()) / y.std())


def mnist() -> Problem:
    from mlxtend.data import mnist_data

    return Problem("5,000 MNIST digits", *mnist_data(), 10, "pixels")


def poisson() -> Problem:
    x = _square()
    return Problem("Poisson's equation", x, torch.sin(math.pi * x).prod(1), scaling="no")


PROBLEMS = {each.__name__: each for each in (smooth, circles, digits, mpg, mnist, poisson)}


def make_task(name: str, device: str, dtype: torch.dtype) -> Task:
    """The problem, split 60 : 10 : 30 into training, validation and test rows."""
    problem = PROBLEMS[name]()
    x, y = torch.as_tensor(problem.x).double(), torch.as_tensor(problem.y)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    parts = order.tensor_split([len(x) * 6 // 10, len(x) * 7 // 10])
    if problem.scaling != "no":
        seen = x[parts[0]]
        x = (x - seen.mean(0)) / (seen.std() if problem.scaling == "pixels" else seen.std(0))
    x = x.to(device, dtype)
    y = y[:, None].to(x) if problem.classes == 1 else y.to(device, torch.int64)
    kind = Poisson if name == "poisson" else Task
    return kind(problem.title, problem.classes, *(Rows(x[rows], y[rows]) for rows in parts))
