"""Checked operators and their derivatives, written once for all back ends."""
