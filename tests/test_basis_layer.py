"""`BasisKANLayer`, above all on a basis of the user's own."""

import copy

import pytest
import torch
from torch import func, nn

import kan_kernels as kk
from kan_kernels.backends.dense import chunks
from tests.drop_in.layers import gradients, lively
from tests.targets import kernels_used


class Wavelets(kk.bases.Basis):
    size = 3

    def __init__(self):
        super().__init__()
        self.shifts = nn.Parameter(torch.tensor([-1.0, 0.0, 1.0]))

    def forward(self, x):
        u = x.unsqueeze(-1) - self.shifts
        return (1 - u * u) * torch.exp(-u * u / 2)


@pytest.fixture
def layer(monkeypatch):
    monkeypatch.setattr(chunks, "CPU_VALUES", 30)  # two rows at a time
    return lively(kk.BasisKANLayer(4, 2, dtype=torch.float64, basis=Wavelets()))


def as_function(layer):
    names, values = zip(*layer.named_parameters(), strict=True)
    inputs = [torch.randn(5, 4).double(), *(1.1 * value.detach() for value in values)]

    def function(x, *values):
        return func.functional_call(layer, dict(zip(names, values, strict=True)), x)

    return function, [each.requires_grad_() for each in inputs]


@pytest.mark.parametrize("leading", [(), (0,), (3, 5)], ids=str)
def test_it_equals_its_formula(layer, leading):
    x = torch.randn(*leading, 4).double()
    expected = torch.einsum("...ic,ico->...o", layer.basis(x), layer.coefficients)
    expected = expected + nn.functional.silu(x) @ layer.base_weight + layer.bias
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(torch.no_grad()(layer)(x), expected)


def test_every_derivative_by_x_the_weights_and_the_basis(layer):
    function, inputs = as_function(layer)
    assert "basis.shifts" in dict(layer.named_parameters())
    assert torch.autograd.gradcheck(
        function, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, check_fwd_over_rev=True)
    x = inputs[0].detach()
    rows = torch.stack([torch.autograd.functional.hessian(lambda r: layer(r).sum(), r) for r in x])
    torch.testing.assert_close(func.vmap(func.hessian(lambda r: layer(r).sum()))(x), rows)


def test_backward_keeps_no_basis_and_no_call_holds_all_of_it(layer):
    saved, sizes = [], []
    layer.basis.register_forward_hook(lambda _, x, values: sizes.append(values.numel()))
    x = torch.randn(50, 4).double().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(x)
    y.sum().backward()
    assert max(sizes) <= 30
    kept = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in saved}
    assert sum(kept.values()) < 3 * x.nbytes  # x, its activation and the weights


def test_a_random_basis_is_recomputed_with_the_same_draws():
    class Noisy(kk.bases.Basis):
        size = 2

        def forward(self, x):
            return nn.functional.dropout(torch.stack([x, x * x], -1))

    layer = kk.BasisKANLayer(3, 1, False, basis=Noisy(), base_activation=None)
    y = layer(torch.randn(20, 3)).sum()
    y.backward()
    torch.testing.assert_close((layer.coefficients.grad * layer.coefficients).sum(), y)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_recorded_graphs_serve_any_batch(layer):
    first, x = torch.randn(5, 4).double(), torch.randn(9, 4).double()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(gradients(compiled, x), gradients(layer, x))
    for strict in (False, True):
        shapes = ({0: torch.export.Dim("batch")},)
        program = torch.export.export(layer, (first,), dynamic_shapes=shapes, strict=strict)
        torch.testing.assert_close(program.module()(x), layer(x))
    torch.testing.assert_close(torch.jit.trace(layer, first)(x), layer(x))


def test_autocast_rounds_only_the_product(layer):
    layer, x, seen = layer.float(), torch.randn(6, 4), set()
    expected = gradients(layer, x)
    layer.basis.register_forward_hook(lambda _, inputs, values: seen.add(values.dtype))
    with torch.autocast("cpu"):
        found = gradients(layer, x)
    assert found[0].dtype is torch.bfloat16 and seen == {torch.float32}
    assert all((a - b).norm() < 0.05 * b.norm() for a, b in zip(found, expected, strict=True))


def test_its_state_includes_the_basis(layer):
    layer.basis.shifts.data += 0.3
    fresh, x = kk.BasisKANLayer(4, 2, basis=Wavelets()).double(), torch.randn(5, 4).double()
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(fresh(x), layer(x)) and torch.equal(copy.deepcopy(layer)(x), layer(x))


def test_only_the_dense_back_end_and_the_reference_serve_it(layer):
    x = torch.randn(5, 4).double()
    expected = gradients(layer, x)
    for name in ("dense", "reference"):
        with kk.use_backend(name):
            torch.testing.assert_close(gradients(layer, x), expected)
    with kk.use_backend("cpu"), pytest.raises(RuntimeError, match="Wavelets has no fused kernels"):
        layer(x)


@pytest.mark.parametrize(
    "basis", [kk.bases.BSpline(7, 2, (-2, 1), "taper"), kk.bases.Gaussian(6)], ids=str
)
def test_a_built_in_basis_runs_fused_and_a_subclass_that_changes_it_does_not(basis):
    class Doubled(type(basis)):
        def forward(self, x):
            return 2 * super().forward(x)

    layer = kk.BasisKANLayer(4, 2, False, dtype=torch.float64, basis=basis, base_activation=None)
    x = torch.randn(5, 4).double()
    expected = basis(x).flatten(1) @ layer.coefficients.flatten(0, 1)
    with kernels_used() as used:
        torch.testing.assert_close(layer(x), expected)
        torch.testing.assert_close(
            kk.functional.basis_linear(x, basis, layer.coefficients), expected
        )
    assert used == {"cpu"}
    layer.basis = copy.deepcopy(basis)
    layer.basis.__class__ = Doubled
    torch.testing.assert_close(layer(x), 2 * expected)


def test_a_faulty_basis_is_named(layer):
    with pytest.raises(TypeError, match="must be an instance"):
        kk.BasisKANLayer(4, 2, basis=Wavelets)
    with pytest.raises(ValueError, match=r"Basis.size must be an integer"):
        kk.BasisKANLayer(4, 2, basis=kk.bases.Basis())
    layer.basis.shifts.data = torch.zeros(2).double()
    with pytest.raises(ValueError, match=r"Wavelets has size 3.*\(2, 4, 2\)"):
        layer(torch.randn(2, 4).double())
