"""Tells `FlopCounterMode` how much work each operator does.

Its module imports Triton, which takes longer than importing this package. So the formulas are
registered when the user imports that module, or at once if they have.
"""

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

from kan_kernels.ops.interface import AnyOp

_COUNTER = "torch.utils.flop_counter"
_waiting: list[AnyOp] = []


def register(op: AnyOp) -> None:
    if _COUNTER in sys.modules:
        _add_formulas(op, sys.modules[_COUNTER])
        return
    if not _waiting:
        sys.meta_path.insert(0, _AfterImport())
    _waiting.append(op)


def _add_formulas(op: AnyOp, counter: ModuleType) -> None:
    count = len(op.inputs)

    def forward(*arguments: Any, out_val: object) -> int:
        *inputs, options, _ = arguments
        return 2 * op.multiply_adds(op.make_options(options), inputs)

    def backward(_: torch.Tensor, *arguments: Any, out_val: object) -> int:
        """One product for each gradient with rows, and one for all the weights' together."""
        *saved, options, backend, needs = arguments
        products = sum(needs[: op.row_inputs]) + any(needs[op.row_inputs :])
        return products * forward(*saved[:count], options, backend, out_val=None)

    for name, formula in ((op.name, forward), (f"{op.name}_backward", backward)):
        counter.register_flop_formula(getattr(torch.ops.kan_kernels, name), get_raw=True)(formula)


class _AfterImport(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            for op in _waiting:
                _add_formulas(op, module)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
