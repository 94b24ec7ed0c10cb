"""The three problems, with standardised inputs."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits, make_circles
from torch import Tensor


class Task(NamedTuple):
    name: str
    outputs: int
    train: tuple[Tensor, Tensor]
    validation: tuple[Tensor, Tensor]  # chooses the learning rate
    test: tuple[Tensor, Tensor]

    @property
    def inputs(self) -> int:
        return self.train[0].shape[1]

    @property
    def error_name(self) -> str:
        return "RMSE" if self.outputs == 1 else "error rate"

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        return (F.mse_loss if self.outputs == 1 else F.cross_entropy)(output, labels)

    def error(self, output: Tensor, labels: Tensor) -> float:
        if self.outputs == 1:
            return float(F.mse_loss(output.double(), labels.double()).sqrt())
        return float((output.argmax(1) != labels).double().mean())


def make_tasks(device: str, dtype: torch.dtype) -> list[Task]:
    generator = torch.Generator().manual_seed(0)

    def task(name: str, outputs: int, x: Any, y: Any) -> Task:
        x, y = torch.as_tensor(x).double(), torch.as_tensor(y)
        parts = torch.randperm(len(x), generator=generator).tensor_split(
            [len(x) * 6 // 10, len(x) * 7 // 10]
        )
        x = (x - x[parts[0]].mean(0)) / x[
            parts[0]
        ].std()  # one scale, since rare pixels barely vary
        x, y = x.to(device, dtype), y.to(device, dtype if outputs == 1 else torch.int64)
        return Task(name, outputs, *((x[rows], y[rows]) for rows in parts))

    points = 2 * torch.rand(8000, 2, generator=generator, dtype=torch.float64) - 1
    smooth = torch.exp(torch.sin(math.pi * points[:, :1]) + points[:, 1:] ** 2)
    return [
        task("smooth", 1, points, smooth),
        task("circles", 2, *make_circles(8000, noise=0.12, factor=0.5, random_state=0)),
        task("digits", 10, *load_digits(return_X_y=True)),
    ]
