"""Modules: parameters, initialisation and grids."""
