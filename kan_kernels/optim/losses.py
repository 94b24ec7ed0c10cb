"""What a fit minimises, and the labels in the form that it needs."""

import copy
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kan_kernels.bases.options import compute_dtype
from kan_kernels.data.datasets import Dataset, Split
from kan_kernels.data.tables import column_label

LossFunction = Callable[[Tensor, Tensor], Tensor]

_RAREST_CLASS = 1e-12  # keeps the logarithm of an absent class finite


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
        self.device = data.train.x.device
        train = self.read(data.train)
        self.data = data._replace(train=train, test=data.test and self.read(data.test))
        self.centre = train.x.new_zeros(out_features, dtype=torch.float64)
        self.scale = torch.ones_like(self.centre)
        if self.kind != "classes" and train.y.shape[1:] == (out_features,):
            self._measure_labels()

    def __call__(self, output: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """The value to minimise: a mean over the rows, in which each counts by its weight."""
        output = output.to(compute_dtype(output.dtype))
        if self.kind == "squared":
            return _mean(((output - labels) / self.scale).square(), weights)
        if self.kind == "classes":
            labels = labels.to(output.dtype) if labels.dim() > 1 else labels
            return _mean(F.cross_entropy(output, labels, reduction="none"), weights)
        assert self.function is not None
        value = self.function(output, labels)
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        if weights is not None:
            if not isinstance(value, Tensor) or value.shape[:1] != weights.shape:
                raise ValueError(
                    "with sample_weight, loss_fn must return each row's loss, as reduction="
                    f'"none" does; got {got}'
                )
            return _mean(value, weights)
        if self.data.train.weights is not None:  # test rows all count alike
            return value.mean()
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ValueError(f"loss_fn must return a tensor of one number, got {got}")
        return value.reshape(())

    def reported(self, output: Tensor, labels: Tensor, weights: Tensor | None = None) -> float:
        """The value for the history: the RMSE under the default squared error, else the loss."""
        if self.kind != "squared":
            return float(self(output.detach(), labels, weights))
        mean_square = float(_mean((output.detach().double() - labels).square(), weights))
        return mean_square if self.function else float(mean_square**0.5)

    def best_constant(self, output: Tensor) -> Tensor:
        """`(out,)`: what does best without the inputs. A custom loss gets `output`'s mean."""
        if self.kind == "custom":
            return output.mean(0)
        _, labels, weights = self.data.train
        if self.kind == "squared":
            return self.centre
        if labels.dim() > 1:
            return _column_means(labels.double(), weights).clamp(min=_RAREST_CLASS).log()
        weights = torch.ones_like(labels, dtype=torch.float64) if weights is None else weights
        shares = self.centre.new_zeros(self.out_features).index_add(0, labels, weights) / len(
            labels
        )
        return shares.clamp(min=_RAREST_CLASS).log()

    def read(self, split: Split) -> Split:
        """More rows on this loss's device, with their labels checked and converted."""
        split = split.to(self.device)
        return split._replace(y=self._labels(split.y))

    def to(self, device: torch.device) -> "Loss":
        """The same loss, with its data on `device`."""
        moved, (train, test) = copy.copy(self), self.data[:2]
        moved.data = self.data._replace(train=train.to(device), test=test and test.to(device))
        moved.device, moved.centre, moved.scale = (
            device,
            self.centre.to(device),
            self.scale.to(device),
        )
        return moved

    def dense_labels(self, labels: Tensor) -> Tensor:
        """`(rows, out)` in float64: the values, or each class's probability."""
        return (labels if labels.dim() > 1 else F.one_hot(labels, self.out_features)).double()

    def _measure_labels(self) -> None:
        _, labels, weights = self.data.train
        self.centre = _column_means(labels.double(), weights)
        spread = _column_means((labels - self.centre).square(), weights).sqrt()
        varies = labels.amax(0) > labels.amin(0)
        self.scale = spread.where(varies, self.centre.abs().where(self.centre != 0, 1))
        largest, limits = labels.abs().amax(0), torch.finfo(self.dtype)
        too_fine = (self.scale < 30 * limits.eps * largest) | (largest > limits.max / 1e3)
        if self.dtype != torch.float64 and too_fine.any():
            column = int(too_fine.nonzero()[0])
            raise ValueError(
                f"{self.dtype} cannot resolve {column_label(column, self.data.target_names)} of "
                f"the labels, whose values of size {float(largest[column]):.3g} vary by "
                f"{float(spread[column]):.3g}: use model.double(), or rescale them"
            )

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


def _mean(values: Tensor, weights: Tensor | None) -> Tensor:
    """The mean of `(rows, ...)` values. The weights' own mean over all the data is 1."""
    if weights is None:
        return values.mean()
    return (values.reshape(len(values), -1).mean(1) * weights).mean()


def _column_means(values: Tensor, weights: Tensor | None) -> Tensor:
    return values.mean(0) if weights is None else weights @ values / len(values)


def _is_plain(function: LossFunction, functional: object, module: type[nn.Module]) -> bool:
    """Whether this is one of torch's losses, at its default settings."""
    if type(function) is not module:
        return function is functional
    defaults = {"reduction": "mean", "weight": None, "label_smoothing": 0, "ignore_index": -100}
    found = {name: getattr(function, name, value) for name, value in defaults.items()}
    return found["weight"] is None and found == defaults
