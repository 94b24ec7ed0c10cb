"""Each private name of torch still means what `compat.py` takes it to mean."""

import ast
import ctypes
import threading
from pathlib import Path

import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import kan_kernels
from kan_kernels import compat

X = torch.ones(2)


def inside(transform, question):
    """The answer to `question(x)` under the transform."""
    answers = []
    transform(lambda x: (answers.append(question(x)), x.sum())[1])(X)
    return answers[0]


def jvp(function):
    return lambda x: func.jvp(function, (x,), (x,))[0]


def dual(function):
    def run(x):
        with forward_ad.dual_level():
            function(forward_ad.make_dual(x, x))

    return run


def test_is_transformed():
    assert not compat.is_transformed()
    for transform in (func.vmap, func.grad, func.functionalize, jvp, dual):
        assert inside(transform, lambda _: compat.is_transformed())


def test_is_observed():
    assert not compat.is_observed()
    for watcher in (FlopCounterMode(display=False), torch.profiler.profile()):
        with watcher:
            assert compat.is_observed()


def test_active_transforms():
    def nested(function):
        return func.functionalize(func.vmap(func.grad(jvp(function))))

    assert compat.active_transforms() == []
    found = inside(nested, lambda _: compat.active_transforms())
    assert found == ["Functionalize", "Vmap", "Grad", "Jvp"]


def test_is_differentiated():
    for transform in (func.grad, jvp, dual, lambda f: func.grad(lambda x: func.vmap(f)(x).sum())):
        assert inside(transform, compat.is_differentiated)
        assert not inside(transform, lambda _: compat.is_differentiated(X))
    assert not inside(func.vmap, compat.is_differentiated)


def test_node_numbers():
    x, running = torch.ones(2, requires_grad=True), []
    number = compat.next_node_number()
    y = x.sum()
    assert compat.next_node_number() > number
    y.grad_fn.register_prehook(lambda _: running.append(compat.running_node_number()))
    y.backward()
    assert running == [number] and compat.running_node_number() is None


def test_torchs_parallel_for_covers_a_range_on_its_threads():
    body = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    signature = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, body, ctypes.c_void_p)
    parallel_for = signature(compat.stable_function_address("torch_parallel_for"))
    calls, before = [], torch.get_num_threads()
    record = body(lambda begin, end, _: calls.append((begin, end, threading.get_ident())))
    torch.set_num_threads(2)
    try:
        assert parallel_for(0, 2, 1, record, None) == 0
    finally:
        torch.set_num_threads(before)
    *ranges, threads = zip(*sorted(calls), strict=True)
    assert ranges == [(0, 1), (1, 2)] and len(set(threads)) == 2


def test_no_other_module_names_a_private_part_of_torch():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__")

    def private_uses(tree):
        """Private attributes that the package does not define, and private imports from torch."""
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                if node.attr not in own:
                    yield node.attr
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                    if parts[0] == "torch":
                        yield from filter(is_private, parts)

    root = Path(kan_kernels.__file__).parent
    trees = {path: ast.parse(path.read_text()) for path in root.rglob("*.py")}
    assert list(trees.pop(root / "compat.py").body)
    own = {"_replace", "_make", "_asdict", "_fields", "_gamma"}  # named tuples', and an SVM's
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            own.add(getattr(node, "attr", None) or getattr(node, "id", None))
    own -= {*dir(torch.nn.Module()), *dir(torch.Tensor)}
    found = {str(path.relative_to(root)): list(private_uses(tree)) for path, tree in trees.items()}
    assert {path: names for path, names in found.items() if names} == {}


def test_a_converted_module_chooses_its_buffers_dtypes():
    class Exact(compat.ConvertedModule):
        def buffer_dtypes(self, buffers, dtype):
            return [torch.float64] * len(buffers)

    module = Exact()
    module.register_buffer("third", torch.tensor(1 / 3, dtype=torch.float64))
    module.linear = torch.nn.Linear(1, 1)
    torch.nn.Sequential(module).half()
    assert (module.third.item(), module.linear.weight.dtype) == (1 / 3, torch.float16)


def test_hooks_are_seen():
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        module = torch.nn.Identity()
        assert not (compat.has_own_hooks(module) or compat.has_global_hooks())
        with getattr(torch.nn.modules.module, f"register_module_{kind}_hook")(print):
            assert compat.has_global_hooks()
        getattr(module, f"register_{kind}_hook")(print)
        assert compat.has_own_hooks(module)


def test_own_parameters_follow_the_module():
    linear = torch.nn.Linear(1, 1)
    table = compat.own_parameters(linear)
    linear.weight = torch.nn.Parameter(torch.ones(1, 1))
    assert table["weight"] is linear.weight
