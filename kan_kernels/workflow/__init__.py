"""Fitting, pruning, formulas and plots, as functions of a stack of layers."""
