"""Autograd and `torch.library` registration, written once for all back ends."""
