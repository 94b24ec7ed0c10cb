"""MLP against KAN, FastKAN and MRBFN, fused and in plain torch."""
