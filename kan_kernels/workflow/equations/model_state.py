"""A user's model during a solve: made ready, remembered at its best, and handed back."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from kan_kernels.layers.kan import FusedKANLayer


def trained_names(model: nn.Module) -> list[str]:
    """The parameters that require a gradient, less the scales that coefficients make redundant."""
    layers = (module for module in model.modules() if isinstance(module, FusedKANLayer))
    redundant = {layer.spline_scale for layer in layers if layer.coefficients.requires_grad}
    named = {n: p for n, p in model.named_parameters() if p.requires_grad and p not in redundant}
    if not named:
        raise ValueError("the model has no parameter that requires a gradient")
    for name, parameter in named.items():
        if parameter.is_complex():
            raise TypeError(f"{name} is complex: store its real and imaginary parts instead")
    return list(named)


@contextmanager
def prepared(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, float64 and frozen parameters, with all three undone afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    dtypes = {name: tensor.dtype for name, tensor in _named_tensors(model)}
    first = next(model.parameters()).dtype
    try:
        model.eval().requires_grad_(False).double()
        with model.register_forward_pre_hook(_widen_inputs):
            yield
    finally:
        if {tensor.dtype for tensor in model.parameters()} != {
            dtypes[n] for n, _ in model.named_parameters()
        }:
            converted = dict(_named_tensors(model))
            wide = {name: converted[name].data for name, dtype in dtypes.items() if dtype != first}
            model.to(first)  # which lets each module keep the buffers that need more digits
            for name, tensor in _named_tensors(model):
                if name in wide:
                    tensor.data = wide[name].to(dtypes[name])
        for parameter, flag in flags:
            parameter.requires_grad_(flag)
        for module, mode in modes:
            module.training = mode


class Snapshot:
    """A model's tensors and grid sizes, which `restore` puts back into the same objects."""

    def __init__(self, model: nn.Module) -> None:
        self.values = [(tensor, tensor.detach().clone()) for _, tensor in _named_tensors(model)]
        self.sizes = {m: m.grid_size for m in model.modules() if isinstance(m, FusedKANLayer)}

    def restore(self) -> None:
        for tensor, value in self.values:
            if tensor.shape == value.shape:
                tensor.copy_(value)
            else:
                tensor.data = value
        for layer, size in self.sizes.items():
            layer.grid_size = size


def _named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def _widen_inputs(_: nn.Module, args: tuple[object, ...]) -> tuple[object, ...]:
    """A residual may make points of its own, in the default dtype."""
    return tuple(x.double() if isinstance(x, Tensor) and x.is_floating_point() else x for x in args)
