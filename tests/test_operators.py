"""No route to a kernel skips the checks, and tools that watch the operators see their work."""

import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import kan_kernels as kk
from kan_kernels.ops.basis import basis
from kan_kernels.ops.edge_sums import edge_sums
from kan_kernels.ops.edges import edges
from kan_kernels.ops.groups import groups
from kan_kernels.ops.rbf import rbf
from kan_kernels.ops.rbf_readout import rbf_readout
from tests.drop_in.layers import LAYERS
from tests.drop_in.test_compile import op_samples

each_op = pytest.mark.parametrize(
    "op", [edges, groups, basis, edge_sums, rbf, rbf_readout], ids=lambda op: op.name
)
REFUSED = (ValueError, TypeError)


def spoiled(tensors):
    """Each tensor in turn with another shape, rank, dtype or device."""
    for place, tensor in enumerate(tensors):
        if tensor is None:
            continue
        longer = [torch.cat([tensor, tensor], dim) for dim in range(tensor.dim())]
        others = [tensor[None], tensor.sum(), tensor.double(), tensor.long(), tensor.to("meta")]
        for other in longer + others:
            yield place, other, [*tensors[:place], other, *tensors[place + 1 :]]


def sample(op):
    *inputs, options = op_samples()[op.name]
    return [each if each is None else each.detach() for each in inputs], options


@each_op
@pytest.mark.parametrize("route", ["operator", "direct", "reference"])
def test_the_forward_kernel_refuses_tensors_that_do_not_fit(op, route):
    inputs, options = sample(op)
    named = op.make_options(options)
    for place, other, wrong in spoiled(inputs):
        if (
            other.dim() == 2
            and other.shape != inputs[place].shape
            and (
                (place == 0 and op not in (edges, groups) and other.shape[1] == 3)  # more rows
                or (op is basis and place == 1 and len(other) == 3)  # more knots
                or (op is rbf_readout and place == 3 and other.shape[1] == 4)  # more outputs
            )
        ):
            continue
        with pytest.raises(REFUSED):
            if route == "operator":
                op.forward_op(*wrong, options, "auto")
            else:
                op("auto" if route == "direct" else route, named, *wrong)


@each_op
def test_the_backward_kernel_refuses_tensors_that_do_not_fit(op):
    inputs, options = sample(op)
    y = op.forward_op(*inputs, options, "auto")
    needs = [True] + [False] * (len(inputs) - 1)
    for place, other, wrong in spoiled([y, *inputs, *[y] * op.keeps_output]):
        if op.sums_rows and place == 1 and other.shape[1:] == (3,) and len(other) > 5:  # more rows
            continue
        with pytest.raises(REFUSED):
            op.backward_op(*wrong, options, "auto", needs)


@each_op
def test_unknown_options_and_back_ends_are_refused(op):
    inputs, options = sample(op)
    for place in range(len(options)):
        with pytest.raises(ValueError, match="no kernel takes"):
            op.forward_op(*inputs, [*options[:place], -1, *options[place + 1 :]], "auto")
    with pytest.raises(ValueError, match="'gpu' is no back end"):
        op.forward_op(*inputs, options, "gpu")
    with pytest.raises(RuntimeError, match="'cuda' back end cannot serve"):
        op.forward_op(*inputs, options, "cuda")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", LAYERS)
def test_a_traced_layer_refuses_another_width(kind):
    traced = torch.jit.trace(LAYERS[kind](8, 4), torch.randn(5, 8), check_trace=False)
    for x in (torch.randn(5, 9), torch.randn(5, 7)):
        with pytest.raises(RuntimeError), torch.no_grad():
            traced(x)


def test_weights_that_change_shape_before_the_backward_pass_are_refused():
    layer = kk.FusedKANLayer(3, 2)
    y = layer(torch.randn(4, 3))
    layer.coefficients.data = torch.zeros(3, 2, 2)
    with pytest.raises(ValueError, match="coefficients must have"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("layer", "products"),
    [(kk.FusedKANLayer, 5), (kk.FusedFastKANLayer, 9), (kk.FusedRBFLayer, 1)],
)
def test_flops_are_counted_as_for_so_many_linear_layers(layer, products):
    def count(module, backward):
        with FlopCounterMode(display=False) as counter:
            y = module(torch.randn(32, 6, requires_grad=True))
            if backward:
                y.sum().backward()
        return counter.get_total_flops()

    for backward in (False, True):
        assert count(layer(6, 7), backward) == products * count(torch.nn.Linear(6, 7), backward)


def test_tracing_and_counting_work_in_a_new_process():
    code = """
import torch, kan_kernels as kk
layer, x = kk.FusedKANLayer(8, 4), torch.ones(5, 8)
torch.jit.trace(layer, x)
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    layer(x)
print(counter.get_total_flops())
"""
    assert int(subprocess.check_output([sys.executable, "-c", code])) == 2 * 5 * 8 * 4 * 5
