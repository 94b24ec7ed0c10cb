"""Builds, checks and times the package on a GPU, offline, the most valuable steps first."""
