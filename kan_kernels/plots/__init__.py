"""Plots. Each returns a matplotlib figure, and writes nothing."""

from kan_kernels.plots.charts import plot_edge, plot_history, plot_importance
from kan_kernels.plots.network import plot_network

__all__ = ["plot_edge", "plot_history", "plot_importance", "plot_network"]
