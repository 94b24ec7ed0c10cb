"""The one place that chooses a back end.

A layer first makes a request, which is all that a compiler or tracer records. The back end is
picked when a kernel is about to run, with the real sizes at hand.
"""

import warnings

from torch import Tensor

from kan_kernels.backends import cpu, first_use, tuning
from kan_kernels.backends.costs import ranked
from kan_kernels.backends.forcing import forced_backend, is_tuning
from kan_kernels.backends.interface import KernelCall, Kernels
from kan_kernels.backends.registry import BACKENDS, kernels, refusal
from kan_kernels.backends.tracing import is_capturing, needs_plain_torch

AUTO, AUTOTUNE = "auto", "autotune"

_NO_CPU_KERNELS = "kan_kernels runs CPU tensors on its slower dense back end: {}."
_warned: set[str] = set()


def request(knots: Tensor | None = None, obstacle: str | None = None) -> str:
    """What to pass to an op as its back end: a name, `AUTO` or `AUTOTUNE`.

    `obstacle` is the caller's own reason, if it has one, why only the reference will do.
    """
    forced = forced_backend()
    if forced == "reference":
        return forced
    obstacle = obstacle or needs_plain_torch(knots)
    if obstacle:
        if forced is not None:
            raise cannot_serve(forced, obstacle)
        return "reference"
    return forced or (AUTOTUNE if is_tuning() else AUTO)


def kernels_for(requested: str, call: KernelCall) -> Kernels:
    return kernels(choose(requested, call), call.op)


def is_cpu_kernel(requested: str, call: KernelCall) -> bool:
    """Whether the C++ back end is to run this call. It has a few kernels that the others lack."""
    may_be = call.x.is_cpu and requested in (AUTO, AUTOTUNE, "cpu")
    return may_be and choose(requested, call) == "cpu"


def choose(requested: str, call: KernelCall) -> str:
    """Name the back end that is to run this call."""
    if requested != AUTO and requested != AUTOTUNE:
        _check_forced(requested, call)
        return requested
    if tuning.winners and (winner := tuning.winners.get(tuning.size_class(call))):
        if _can_serve(winner, call):
            return winner
    elif requested == AUTOTUNE and not is_capturing(call.x):
        return tuning.tune(call, [name for name in ranked(call) if _can_serve(name, call)])
    for name in ranked(call):
        if _can_serve(name, call):
            return name
    raise RuntimeError(f"no back end can serve {call.op} on {call.x.device}")


def cannot_serve(name: str, reason: str) -> RuntimeError:
    return RuntimeError(f"the {name!r} back end cannot serve this call: {reason}")


def _can_serve(name: str, call: KernelCall) -> bool:
    if refusal(name, call.op, call.x, call.weights, call.options):
        if name == "cpu" and cpu.ABSENCE:
            _warn_once(_NO_CPU_KERNELS.format(cpu.ABSENCE))
        return False
    if not first_use.applies(name, call.x):
        return True
    fault = first_use.fault(name, call)
    if fault:
        _warn_once(f"kan_kernels uses another back end in place of {name!r}: {fault}")
    return not fault


def _check_forced(name: str, call: KernelCall) -> None:
    if name not in BACKENDS or name == "reference":
        raise ValueError(f"{name!r} is no back end with kernels")
    reason = refusal(name, call.op, call.x, call.weights, call.options)
    if not reason and first_use.applies(name, call.x):
        reason = first_use.fault(name, call)
    if reason:
        raise cannot_serve(name, reason)


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=2)
