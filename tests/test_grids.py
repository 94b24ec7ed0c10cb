"""`update_grid` and `refine` keep the learned function."""

import copy

import numpy as np
import pytest
import torch
from scipy.interpolate import make_lsq_spline
from torch.optim.swa_utils import AveragedModel

import kan_kernels as kk
from tests.drop_in.layers import gradients, lively

both_outsides = pytest.mark.parametrize("outside", ["linear", "taper"])


def learned_sine(grid):
    layer = kk.FusedKANLayer(1, 1, False, dtype=torch.float64, grid_size=grid, base_activation=None)
    points = np.linspace(-1, 1, 500)
    spline = make_lsq_spline(points, np.sin(3 * points), layer.knots[0].numpy())
    layer.spline_scale.data.fill_(4)  # applying this twice is a known way to get it wrong
    layer.coefficients.data[0, :, 0] = torch.from_numpy(spline.c) / 4
    return layer


@pytest.mark.parametrize("spread", ["uniform", "peaked"])
def test_the_error_stays_where_it_was(spread):
    layer = learned_sine(8)
    x = (
        2 * torch.rand(2000, 1) - 1
        if spread == "uniform"
        else (0.3 * torch.randn(2000, 1)).clamp(-1, 1)
    ).double()
    before = (layer(x) - torch.sin(3 * x)).std()
    layer.update_grid(x)
    assert (layer(x) - torch.sin(3 * x)).std() < 2 * before


@pytest.mark.parametrize("outputs", [2, 80])
def test_the_update_is_scipys_least_squares_fit(outputs):
    layer = lively(
        kk.FusedKANLayer(1, outputs, False, dtype=torch.float64, grid_size=60, base_activation=None)
    )
    x = (0.5 * torch.randn(40_000, 1).double()).sin().sort(0).values
    old = layer(x).detach().numpy()
    layer.update_grid(x)
    best = make_lsq_spline(x[:, 0].numpy(), old, layer.knots[0].numpy())
    np.testing.assert_allclose(layer(x).detach(), best(x[:, 0].numpy()), atol=1e-4)


def test_knots_follow_the_data_in_place_and_repeatably():
    layer = lively(kk.FusedKANLayer(2, 3, grid_size=10))
    twin, parameters = copy.deepcopy(layer), list(layer.parameters())
    x = torch.stack([50 + 10 * torch.randn(999), torch.randn(999).mul(2).exp()], 1)
    layer.update_grid(x)
    twin.update_grid(x.view(3, 333, 2).double().numpy())
    torch.testing.assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert all(a is b for a, b in zip(parameters, layer.parameters(), strict=True))
    torch.testing.assert_close(layer.knots[:, [3, -4]], torch.stack(x.aminmax(dim=0), 1))
    assert layer.knots[1, 3 + 4] < 0.05 * x[:, 1].max()  # a long tail does not take every knot


def test_one_far_value_leaves_the_rest_half_of_the_knots():
    layer, x = kk.FusedKANLayer(1, 1, grid_size=10), torch.rand(200, 1)
    x[0] = 1e6
    layer.update_grid(x)
    assert 0.5 < layer.knots[0, 3 + 4] < 1


@both_outsides
@pytest.mark.parametrize("grid", [5, 100])
@pytest.mark.parametrize(
    "column",
    [
        [2024.0] * 9,
        [1e6] * 9,
        [0.0] * 9,
        [0.0, 1.0] * 5,
        [-0.7, 0.1, 0.4],
        [0.3],
        [1e6, 1e6 + 0.0625],
    ],
    ids=["year", "million", "zero", "binary", "three rows", "one row", "one ulp"],
)
def test_degenerate_columns(column, grid, outside):
    layer = kk.FusedKANLayer(1, 3, grid_size=grid, outside=outside)
    x = torch.tensor(column).unsqueeze(1)
    before = layer(x)
    layer.update_grid(x)
    found = gradients(layer, x)
    assert all(value.isfinite().all() for value in found)
    assert (found[0] - before).abs().max() <= 1e-5 * before.abs().max()
    assert (layer.knots.diff() > 0).all()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.tensor([[0, float("nan")]]), "column 1"),
        (torch.zeros(0, 2), "at least one row"),
        (torch.zeros(4, 3), "2 features"),
        (torch.tensor([[0, 6e4]]), "not finite in torch.float16"),
    ],
)
def test_a_failed_update_changes_nothing(x, message):
    layer = lively(kk.FusedKANLayer(2, 30)).half()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=message):
        layer.update_grid(x)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@both_outsides
@pytest.mark.parametrize("degree", [1, 3, 5])
def test_refining_by_a_multiple_is_exact_everywhere(degree, outside):
    layer = lively(
        kk.FusedKANLayer(3, 2, dtype=torch.float64, spline_order=degree, outside=outside)
    )
    layer.update_grid(torch.randn(50, 3))
    before, x = copy.deepcopy(layer.state_dict()), 3 * torch.randn(200, 3).double()
    for finer in (layer.refine(15), layer.refine(120, x)):
        torch.testing.assert_close(finer(x), layer(x), rtol=1e-7, atol=1e-7)
        finer.bias.data.zero_()
    assert finer.grid_size == 120
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_the_error_of_other_sizes_falls_as_the_fourth_power():
    layer, x = learned_sine(97), torch.linspace(-1, 1, 1000, dtype=torch.float64)[:, None]
    coarse, fine = ((layer.refine(size, x)(x) - layer(x)).std() for size in (10, 20))
    assert 14 < coarse / fine < 20


def test_updates_work_in_inference_mode_and_under_autocast():
    layer, x = lively(kk.FusedKANLayer(2, 3)), torch.randn(50, 2)
    expected = copy.deepcopy(layer)
    expected.update_grid(x)
    with torch.inference_mode(), torch.autocast("cpu"):
        layer.update_grid(x + 0)
    torch.testing.assert_close(gradients(layer, x), gradients(expected, x))


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_average_whose_grid_is_updated_too_stays_the_mean_function(use_buffers):
    layer, x = learned_sine(12), 0.2 + 0.7 * torch.rand(300, 1, dtype=torch.float64)
    average, outputs = AveragedModel(layer, use_buffers=use_buffers), []
    for step in range(4):
        if step == 2:
            layer.update_grid(x)
            average.module.update_grid(x)
        layer.coefficients.data.mul_(1.3)
        average.update_parameters(layer)
        outputs.append(layer(x))
    torch.testing.assert_close(average(x), torch.stack(outputs).mean(0), rtol=0, atol=1e-3)
