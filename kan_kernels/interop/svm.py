"""scikit-learn's support vector machines as trainable modules."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from kan_kernels.layers.rbf import FusedRBFLayer
from kan_kernels.layers.state import StatefulModule

if TYPE_CHECKING:
    from sklearn.svm import SVC, SVR, NuSVC, NuSVR


class GaussianMachine(nn.Module):
    """`Σ_s weight[s] · exp(-gamma |x - support[s]|²) + bias`: `(..., in) -> (...)`."""

    def __init__(self, rbf: FusedRBFLayer, read_out: nn.Linear) -> None:
        super().__init__()
        self.rbf, self.read_out = rbf, read_out

    def forward(self, input: Tensor) -> Tensor:
        return self.rbf.read_out(input, self.read_out).squeeze(-1)


class PolynomialMachine(StatefulModule):
    """`Σ_s weight[s] · (gamma x · support[s] + coef0)^degree + bias`: `(..., in) -> (...)`."""

    options = ("degree",)

    def __init__(self, products: nn.Linear, degree: int, read_out: nn.Linear) -> None:
        super().__init__()
        self.products, self.degree, self.read_out = products, degree, read_out

    def forward(self, input: Tensor) -> Tensor:
        return self.read_out(self.products(input) ** self.degree).squeeze(-1)


class LinearMachine(nn.Module):
    """`weight · x + bias`: `(..., in) -> (...)`."""

    def __init__(self, read_out: nn.Linear) -> None:
        super().__init__()
        self.read_out = read_out

    def forward(self, input: Tensor) -> Tensor:
        return self.read_out(input).squeeze(-1)


def from_sklearn(svm: "SVC | SVR | NuSVC | NuSVR") -> nn.Module:
    """A float64 module that gives a binary `SVC`'s `decision_function`, or an `SVR`'s `predict`.

    Args:
        svm: a fitted machine, or its `Nu` form, with a linear, polynomial or Gaussian kernel.

    Returns:
        A trainable module: `(..., in) -> (...)`.

    Example:
        >>> from sklearn.svm import SVR
        >>> module = kk.interop.from_sklearn(SVR().fit([[0], [1], [2]], [0, 1, 4]))
        >>> module(torch.ones(5, 1).double()).shape
        torch.Size([5])
    """
    from sklearn.svm import SVC, SVR, NuSVC, NuSVR
    from sklearn.utils.validation import check_is_fitted

    if not isinstance(svm, SVC | SVR | NuSVC | NuSVR):
        raise TypeError(f"svm must be a scikit-learn SVC or SVR, got {type(svm).__name__}")
    check_is_fitted(svm)
    if len(getattr(svm, "classes_", ())) > 2:
        raise ValueError(f"the SVC must be binary, but has {len(svm.classes_)} classes")
    if svm.kernel not in ("linear", "poly", "rbf"):
        raise ValueError(f'the kernel must be "linear", "poly" or "rbf", got {svm.kernel!r}')

    support, weights = _tensor(svm.support_vectors_), _tensor(svm.dual_coef_)
    if not len(support):  # an SVR whose tube holds all the data is a constant
        support, weights = support.new_zeros(1, svm.n_features_in_), weights.new_zeros(1, 1)
    bias, gamma = _tensor(svm.intercept_), float(svm._gamma)  # `gamma` may be "scale" or "auto"
    if svm.kernel == "linear":
        return LinearMachine(_linear(weights @ support, bias))
    if svm.kernel == "poly":
        products = _linear(gamma * support, support.new_full((len(support),), svm.coef0))
        return PolynomialMachine(products, int(svm.degree), _linear(weights, bias))
    rbf = FusedRBFLayer(support.shape[1], len(support), "meta", torch.float64)
    log_sigmas = support.new_full((len(support),), -math.log(gamma) if gamma else math.inf)
    rbf.load_state_dict({"centres": support, "log_sigmas": log_sigmas}, assign=True)
    return GaussianMachine(rbf, _linear(weights, bias))


def _tensor(array: Any) -> Tensor:
    return torch.tensor(
        array.toarray() if hasattr(array, "toarray") else array, dtype=torch.float64
    )


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    return linear
