"""What a fit minimises, and the labels in the form that it needs."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kan_kernels.bases.options import compute_dtype
from kan_kernels.data.datasets import Dataset, Split

LossFunction = Callable[[Tensor, Tensor], Tensor]


class Loss:
    """Squared error, cross-entropy, or the user's function. `data` has the converted labels.

    Squared errors are taken in units of each output's spread, `scale`, so that neither `lamb` nor
    the balance between outputs depends on the labels' units.
    """

    def __init__(
        self, data: Dataset, out_features: int, dtype: torch.dtype, function: LossFunction | None
    ) -> None:
        if isinstance(function, type) or not (function is None or callable(function)):
            raise TypeError(f"loss_fn must be a function of (output, labels), got {function!r}")
        self.function = function
        self.out_features = out_features
        self.dtype = compute_dtype(dtype)
        self.kind = self._kind(data.train.y)
        train = Split(data.train.x, self._labels(data.train.y))
        test = data.test and Split(data.test.x, self._labels(data.test.y))
        self.data = Dataset(train, test, data.names)
        self.centre = train.x.new_zeros(out_features, dtype=torch.float64)
        self.scale = torch.ones_like(self.centre)
        if self.kind != "classes" and train.y.shape[1:] == (out_features,):
            self.centre, spread = train.y.double().mean(0), train.y.double().std(0, correction=0)
            varies = train.y.amax(0) > train.y.amin(0)
            self.scale = spread.where(varies, self.centre.abs().where(self.centre != 0, 1))
            largest, limits = train.y.abs().amax(0), torch.finfo(self.dtype)
            too_fine = (self.scale < 30 * limits.eps * largest) | (largest > limits.max / 1e3)
            if self.dtype != torch.float64 and too_fine.any():
                raise ValueError(
                    f"{dtype} cannot resolve labels of size {float(largest.max()):.3g} that vary "
                    f"by {float(spread.min()):.3g}: use model.double(), or rescale them"
                )

    def __call__(self, output: Tensor, labels: Tensor) -> Tensor:
        """The value to minimise."""
        output = output.to(compute_dtype(output.dtype))
        if self.kind == "squared":
            return ((output - labels) / self.scale).square().mean()
        if self.kind == "classes":
            return F.cross_entropy(output, labels.to(output.dtype) if labels.dim() > 1 else labels)
        assert self.function is not None
        value = self.function(output, labels)
        if not isinstance(value, Tensor) or value.numel() != 1:
            got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"loss_fn must return a tensor of one number, got {got}")
        return value.reshape(())

    def reported(self, output: Tensor, labels: Tensor) -> float:
        """The value for the history: the RMSE under the default squared error, else the loss."""
        if self.kind != "squared":
            return float(self(output.detach(), labels))
        mean_square = float((output.detach().double() - labels).square().mean())
        return mean_square if self.function else float(mean_square**0.5)

    def dense_labels(self, labels: Tensor) -> Tensor:
        """`(rows, out)` in float64: the values, or each class's probability."""
        return (labels if labels.dim() > 1 else F.one_hot(labels, self.out_features)).double()

    def _kind(self, labels: Tensor) -> Literal["squared", "classes", "custom"]:
        if self.function is None:
            one_column = labels.numel() == len(labels)
            is_class = one_column and self.out_features > 1 and not labels.is_floating_point()
            return "classes" if is_class else "squared"
        if _is_plain(self.function, F.mse_loss, nn.MSELoss):
            return "squared"
        if _is_plain(self.function, F.cross_entropy, nn.CrossEntropyLoss):
            if self.out_features == 1:
                raise ValueError("cross-entropy needs one output per class, but the model has one")
            return "classes"
        return "custom"

    def _labels(self, labels: Tensor) -> Tensor:
        rows, outputs = len(labels), self.out_features
        one_column = labels.numel() == rows
        if one_column and outputs == 1:
            labels = labels.reshape(rows, 1)
        elif one_column and (
            self.kind == "classes" or isinstance(self.function, nn.CrossEntropyLoss)
        ):
            return self._class_numbers(labels.reshape(rows))
        elif one_column and self.kind == "custom" and not labels.is_floating_point():
            return labels.reshape(rows).long()
        if self.kind == "custom":
            return labels.to(self.dtype)
        if labels.shape != (rows, outputs):
            raise ValueError(
                f"the model has {outputs} outputs, but the labels have shape {tuple(labels.shape)}"
                + ("; class numbers must have an integer dtype" if one_column else "")
            )
        labels = labels if labels.is_floating_point() else labels.double()
        if self.kind == "classes" and (
            (labels < 0).any() or (labels.sum(1) - 1).abs().max() > 0.01
        ):
            raise ValueError("for cross-entropy, each row of labels must be one-hot or sum to 1")
        return labels

    def _class_numbers(self, labels: Tensor) -> Tensor:
        numbers = labels.long()
        wrong = (numbers != labels) | (numbers < 0) | (numbers >= self.out_features)
        if self.kind == "custom":
            wrong &= numbers != getattr(self.function, "ignore_index", 0)
        if wrong.any():
            raise ValueError(
                f"with {self.out_features} outputs, class labels must be integers from 0 to "
                f"{self.out_features - 1}, got {labels[wrong][0].item()}"
            )
        return numbers


def _is_plain(function: LossFunction, functional: object, module: type[nn.Module]) -> bool:
    """Whether this is one of torch's losses, at its default settings."""
    if type(function) is not module:
        return function is functional
    defaults = {"reduction": "mean", "weight": None, "label_smoothing": 0, "ignore_index": -100}
    found = {name: getattr(function, name, value) for name, value in defaults.items()}
    return found["weight"] is None and found == defaults
