"""The one rule for how far a kernel may be from the truth."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kan_kernels.backends.forcing import use_backend

FLOAT64_TOLERANCE = 1e-12
FLOOR_ULPS = 4


def tolerance(exact: Tensor, plain: Tensor) -> float:
    """The largest error allowed where float64 gives `exact` and plain torch gives `plain`.

    Twice plain torch's own error, and at least a few units in the last place of the largest value.
    """
    largest = float(exact.abs().max()) if exact.numel() else 0.0
    if plain.dtype is torch.float64:
        return FLOAT64_TOLERANCE * largest
    plain_error = float((plain - exact).abs().max()) if exact.numel() else 0.0
    info = torch.finfo(plain.dtype)
    return max(2 * plain_error, FLOOR_ULPS * info.eps * max(largest, info.tiny))


def mismatches(
    compute: Callable[..., dict[str, Tensor]], inputs: Sequence[Tensor | None]
) -> list[str]:
    """Describe each result of `compute(*inputs)` that the back end in force gets wrong.

    The truth is the reference in float64 on the same rounded inputs.
    """

    def run(convert: Callable[[Tensor], Tensor] = torch.detach) -> dict[str, Tensor]:
        copies = (x if x is None else convert(x).requires_grad_(x.requires_grad) for x in inputs)
        return {name: value.detach().cpu() for name, value in compute(*copies).items()}

    results = run()
    with use_backend("reference"):  # Apple's MPS has no float64
        plain, exact = run(), run(lambda x: (x.cpu() if x.is_mps else x).detach().double())
    found = []
    for name, result in results.items():
        if (result.shape, result.dtype) != (plain[name].shape, plain[name].dtype):
            found.append(f"{name} is {result.dtype} of shape {tuple(result.shape)}")
        elif result.numel():
            error = float((result - exact[name]).abs().max())
            allowed = tolerance(exact[name], plain[name])
            if not error <= allowed:
                found.append(f"{name} is off by {error:.3g}, more than {allowed:.3g}")
    return found


def derivatives(
    function: Callable[..., Tensor], order: int = 1
) -> Callable[..., dict[str, Tensor]]:
    """For `mismatches`: a function's value, and gradients up to `order` along fixed directions."""

    def compute(*inputs: Tensor | None) -> dict[str, Tensor]:
        leaves = {i: x for i, x in enumerate(inputs) if x is not None and x.requires_grad}
        results = latest = {"y": function(*inputs)}
        for level in range(1, order + 1):
            outputs = [value for value in latest.values() if value.requires_grad]
            directions = [_direction(value) for value in outputs]
            gradients = torch.autograd.grad(
                outputs,
                list(leaves.values()),
                directions,
                create_graph=level < order,
                materialize_grads=True,
            )
            latest = {
                f"derivative {level} by input {i}": gradient
                for i, gradient in zip(leaves, gradients, strict=True)
            }
            results = results | latest
        return results

    return compute


def _direction(like: Tensor) -> Tensor:
    """Random, the same for equal shapes, and exact in every dtype."""
    values = torch.randint(-32, 33, like.shape, generator=torch.Generator().manual_seed(0))
    return (values / 32).to(like)
