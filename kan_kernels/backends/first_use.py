"""Compares a GPU kernel with the reference before its first use in a process.

A kernel is compiled for its configuration: dtypes, basis, tiles and so on. Each configuration is
checked once, on the smallest problem that still has it.
"""

import importlib
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from kan_kernels.backends.costs import allows_tf32_products
from kan_kernels.backends.interface import KernelCall, Options, Tensors
from kan_kernels.backends.problems import Sizes, example, shapes
from kan_kernels.backends.reference.derivatives import exact_results
from kan_kernels.backends.registry import kernels
from kan_kernels.backends.tracing import is_capturing
from kan_kernels.bases.bspline import BSpline
from kan_kernels.bases.options import EdgeOptions

# The least sizes that span two tiles each way, so that every loop repeats.
_LEAST_SIZES = {"batch": 150, "in_features": 9, "out_features": 1}
_ALIGNMENT = 16  # Triton compiles a kernel apart for sizes that are multiples of this
# As a share of the largest value. These tell a broken kernel from a right one; the sharp bounds are
# those of `python -m kan_kernels check`.
_TOLERANCES = {
    torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2
}  # fmt: skip

_faults: dict[Hashable, str | None] = {}
_checking = threading.Lock()


def applies(name: str, x: Tensor) -> bool:
    """Whether that back end's kernels would run on a GPU."""
    return not x.is_cpu and name in ("triton", "cuda")


def fault(name: str, call: KernelCall) -> str | None:
    """Why the kernels that would run this call cannot be trusted, if they cannot."""
    configuration = _configuration(name)(call.op, call.options, call.inputs)
    key = (name, configuration, *call.signature())
    if key in _faults:
        return _faults[key]
    if is_capturing(call.x):
        return (
            "a kernel cannot be checked while a CUDA graph is captured; run the same step once "
            "before the capture"
        )
    # A new thread is outside any tracer, transform, autocast or saved-tensor hook.
    with _checking, ThreadPoolExecutor(1) as thread:
        if key not in _faults:
            _faults[key] = thread.submit(_check, name, call).result()
    return _faults[key]


@cache
def _configuration(name: str) -> Callable[[str, Options, Tensors], Hashable]:
    return importlib.import_module(f"kan_kernels.backends.{name}.configuration").configuration


def _check(name: str, call: KernelCall) -> str | None:
    """A kernel may take a shortcut for even knots, so splines are tried on both kinds."""
    sizes = _smallest_sizes(name, call)
    is_spline = isinstance(call.options, EdgeOptions) and call.options.basis in BSpline.numbers
    calls = (_small_call(call, sizes, even) for even in ((False, True) if is_spline else (False,)))
    return next(filter(None, (_compare(name, small) for small in calls)), None)


def _compare(name: str, call: KernelCall) -> str | None:
    direction = "forward" if call.grad is None else "backward"
    kernel = f"its {call.op} {direction} kernel for {call.weights.dtype}"
    expected = exact_results(call)
    try:
        found = [each if each is None else each.cpu() for each in call.run(kernels(name, call.op))]
    except torch.OutOfMemoryError:  # that says nothing about the kernel
        raise
    except Exception as error:  # compilers and drivers raise all kinds
        return (
            f"{kernel} does not compile or run ({type(error).__name__}: {error})"
            + ". Triton needs a C compiler and Python.h" * (name == "triton")
        )
    tolerance = _TOLERANCES[call.dtype or _coarsest_dtype(call)]
    for result, exact in zip(found, expected, strict=True):
        if exact is not None and (
            result is None or not (result - exact).abs().max() <= tolerance * exact.abs().max()
        ):
            return f"{kernel} gives other results than the reference"
    return None


def _coarsest_dtype(call: KernelCall) -> torch.dtype:
    dtype = min(call.x.dtype, call.weights.dtype, key=lambda each: each.itemsize)
    is_tf32 = dtype is torch.float32 and allows_tf32_products()
    return torch.float16 if is_tf32 else dtype  # the two keep as many digits


def _small_call(call: KernelCall, sizes: Sizes, even: bool) -> KernelCall:
    """A call like this one, on seeded values of those sizes."""
    values = example(call.op, call.options, sizes, even).values()
    inputs = [
        None if like is None else value.to(like)
        for value, like in zip(values, call.inputs, strict=False)
    ]
    small = call._replace(inputs=inputs)
    if call.grad is None:
        return small
    (y,) = exact_results(small._replace(grad=None))
    assert y is not None
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1), dtype=y.dtype)
    kept = [y.to(like) for like in call.inputs[len(inputs) :] if like is not None]
    return small._replace(inputs=inputs + kept, grad=grad.to(call.grad))


def _smallest_sizes(name: str, call: KernelCall) -> Sizes:
    def configuration(sizes: Sizes) -> Hashable:
        stand_ins = [
            None if like is None else like.new_empty(()).expand(shape)
            for shape, like in zip(
                shapes(call.op, call.options, sizes).values(), call.inputs, strict=False
            )
        ]
        return _configuration(name)(call.op, call.options, stand_ins)

    sizes = _sizes(call)
    sizes = sizes._replace(batch=max(sizes.batch, 1))
    wanted = configuration(sizes)
    for field, least in _LEAST_SIZES.items():
        size = getattr(sizes, field)
        while size > 2 * _ALIGNMENT:
            size = size // (2 * _ALIGNMENT) * _ALIGNMENT + size % _ALIGNMENT
            smaller = sizes._replace(**{field: size})
            if size < least or configuration(smaller) != wanted:
                break
            sizes = smaller
    return sizes


def _sizes(call: KernelCall) -> Sizes:
    batch, in_features = call.x.shape
    named = dict(zip(shapes(call.op, call.options, Sizes(1, 1, 1)), call.inputs, strict=False))
    if not isinstance(call.options, EdgeOptions):
        log_sigmas = named["log_sigmas"]
        assert log_sigmas is not None
        return Sizes(batch, in_features, len(call.weights), 0, log_sigmas.dim() == 2)
    knots = named["knots"]
    assert knots is not None
    out_features = 1 if call.op == "basis" else call.weights.shape[2]
    return Sizes(batch, in_features, out_features, knots.shape[1])
