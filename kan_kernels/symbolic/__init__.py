"""Symbolic edges, and the formulas that they add up to."""
