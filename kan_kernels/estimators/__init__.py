"""KANs with scikit-learn's interface, for tables as they come."""

from kan_kernels.estimators.classifier import KANClassifier
from kan_kernels.estimators.regressor import KANRegressor

__all__ = ["KANClassifier", "KANRegressor"]
