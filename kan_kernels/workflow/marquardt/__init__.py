"""Levenberg-Marquardt for a stack of blocks: the accurate way to fit a small KAN."""
