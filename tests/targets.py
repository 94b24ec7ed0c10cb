"""The back ends that this machine can run, and proof of which one did."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import kan_kernels as kk
from kan_kernels.backends import choice, registry
from kan_kernels.backends.cpu import native
from tests.cuda import harness

GPU = "cuda" if torch.cuda.is_available() else None


@contextlib.contextmanager
def kernels_used():
    """Collects the name of each back end whose kernels run, and poisons what they allocate."""
    used = set()

    def spy(name, op):
        used.add(name)
        return registry.kernels(name, op)

    def spy_on_extras(requested, call, ask=choice.is_cpu_kernel):
        if found := ask(requested, call):
            used.add("cpu")
        return found

    # In deterministic mode torch fills new tensors with NaN, so an unwritten output fails.
    was_deterministic = torch._C._get_deterministic_algorithms()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        with mock.patch.multiple(choice, kernels=spy, is_cpu_kernel=spy_on_extras):
            yield used
    finally:
        torch._C._set_deterministic_algorithms(was_deterministic)


@dataclass(frozen=True)
class Target:
    name: str
    device: str = "cpu"
    instruction_set: str | None = None

    def __str__(self):
        return f"{self.name}-{self.instruction_set}" if self.instruction_set else self.name

    @property
    def is_default(self):
        return self.instruction_set in (None, native.instruction_sets()[-1])

    @property
    def is_interpreted(self):
        return self.name == "triton" and self.device == "cpu"

    def require(self, op, dtype, weights_shape=(1, 1, 1), options=()):
        """Skip the test where the back end says that it does not serve this."""
        weights = torch.empty((), dtype=dtype, device=self.device).expand(weights_shape)
        x = weights.new_empty(1, weights_shape[-1])
        reason = registry.refusal(self.name, op, x, weights, options)
        if reason:
            pytest.skip(reason)

    @contextlib.contextmanager
    def forced(self):
        with contextlib.ExitStack() as stack:
            if self.instruction_set:
                module = native.load(self.instruction_set)
                stack.enter_context(mock.patch.object(native, "module", module))
            if self.name == "dense":  # tests/test_dense.py gives it a fused basis
                stack.enter_context(mock.patch.object(registry.cpu, "decline", lambda *_: "off"))
            if (self.name, self.device) == ("cuda", "cpu"):
                stack.enter_context(harness.standing_in())
            stack.enter_context(kk.use_backend(self.name))
            yield

    @contextlib.contextmanager
    def running(self):
        """Asserts that this back end's kernels, and no others, run inside."""
        with kernels_used() as used:
            yield
        assert used == {self.name} - {"reference"}


def _installed():
    yield Target("reference")
    yield Target("dense")
    if registry.BACKENDS["cpu"].ABSENCE is None:
        yield from (Target("cpu", "cpu", name) for name in native.instruction_sets())
    if registry.BACKENDS["triton"].ABSENCE is None:
        yield Target("triton", GPU or "cpu")
    if registry.BACKENDS["cuda"].ABSENCE is None and GPU:
        yield Target("cuda", GPU)
    elif harness.AVAILABLE and not GPU:
        yield Target("cuda")  # the same kernels, compiled for the host


TARGETS = list(_installed())
