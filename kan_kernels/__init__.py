"""Fused Kolmogorov-Arnold and RBF layers for PyTorch, and the KAN workflow on top of them."""

import importlib
import sys
from types import ModuleType

from kan_kernels import bases, functional, hypothesis, interop
from kan_kernels.backends.forcing import autotune, use_backend
from kan_kernels.data.splitting import create_dataset_from_data
from kan_kernels.functional.derivatives import batch_hessian, batch_jacobian
from kan_kernels.layers.basis import BasisKANLayer
from kan_kernels.layers.conv import FusedKANConv1d, FusedKANConv2d, FusedKANConv3d
from kan_kernels.layers.fastkan import FusedFastKANLayer
from kan_kernels.layers.group import GroupKANLayer
from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.layers.library import SYMBOLIC_LIB, add_symbolic
from kan_kernels.layers.rbf import FusedRBFLayer
from kan_kernels.layers.replace import replace_conv, replace_linear
from kan_kernels.models.compiler import kanpiler
from kan_kernels.models.discovery import discover
from kan_kernels.models.fastkan import FastKAN
from kan_kernels.models.kan import KAN
from kan_kernels.models.pykan_names import ModuleAdvice, missing_name
from kan_kernels.models.rbf import MRBFN, RBFN
from kan_kernels.optim.lbfgs import LBFGS
from kan_kernels.plots import plot_history
from kan_kernels.symbolic.features import augment_input
from kan_kernels.symbolic.formulas import ex_round
from kan_kernels.workflow.data import create_dataset
from kan_kernels.workflow.equations.solving import solve
from kan_kernels.workflow.inspecting import get_derivative

__version__ = "0.2.0"

__all__ = [
    "KAN",
    "LBFGS",
    "MRBFN",
    "RBFN",
    "SYMBOLIC_LIB",
    "BasisKANLayer",
    "FastKAN",
    "FusedFastKANLayer",
    "FusedKANConv1d",
    "FusedKANConv2d",
    "FusedKANConv3d",
    "FusedKANLayer",
    "FusedRBFLayer",
    "GroupKANLayer",
    "add_symbolic",
    "augment_input",
    "autotune",
    "bases",
    "batch_hessian",
    "batch_jacobian",
    "create_dataset",
    "create_dataset_from_data",
    "discover",
    "ex_round",
    "functional",
    "get_derivative",
    "hypothesis",
    "interop",
    "kanpiler",
    "plot_history",
    "replace_conv",
    "replace_linear",
    "solve",
    "use_backend",
]

sys.meta_path.append(ModuleAdvice())


def __getattr__(name: str) -> ModuleType:
    if name == "estimators":  # it imports scikit-learn, which is slow and optional
        return importlib.import_module("kan_kernels.estimators")
    if name in ("KANClassifier", "KANRegressor"):
        raise AttributeError(f"{name} is in kan_kernels.estimators, as it needs scikit-learn")
    raise AttributeError(missing_name(name))
