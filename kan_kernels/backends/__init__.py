"""The kernels, one package per back end, and the choice among them.

A back end's `__init__` imports nothing heavy and defines

    ABSENCE: str | None                                 why it is not installed
    decline(op, x, weights, options) -> str | None      why it cannot serve this call

It serves the op named `op` from a module of the same name, which defines

    forward(options, *inputs) -> Tensor
    backward(options, needs, grad, *inputs) -> one gradient or None per input

`interface.py` names each op's inputs. They are checked already, and may have any strides. Kernels
return fresh contiguous tensors, each gradient in its input's dtype. The reference has only
`forward`: autograd differentiates it.
"""
