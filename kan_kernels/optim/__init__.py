"""Least squares, priors and descent. Nothing here knows a layer."""
