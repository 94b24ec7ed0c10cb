import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline

import kan_kernels as kk
from tests.workflow.helpers import QUIET

rng = np.random.default_rng


def edge(model, level, source, target, x):
    return model.blocks[level].edge_values(source, torch.tensor(x))[:, target].numpy()


@pytest.mark.parametrize("degree", [1, 3, 5])
def test_a_plain_spline_is_scipys_b_spline(degree):
    model = kk.KAN([2, 3], 7, degree, seed=0, base_fun="zero", dtype=torch.float64)
    splines, x = model.blocks[0].splines, np.linspace(-1, 1, 200)
    theirs = BSpline(splines.knots[1].numpy(), splines.coefficients[1, :, 2].detach(), degree)
    ours = model.edge_spline(0, 1, 2)
    assert ours.c.shape == (degree + 1, 7 + 2)
    np.testing.assert_allclose(ours(x), theirs(x), atol=1e-14)
    assert ours.integrate(-1, 0.5) == pytest.approx(theirs.integrate(-1, 0.5), abs=1e-14)
    assert ours(1000) == pytest.approx(theirs(1) + 999 * theirs(1, nu=1), rel=1e-10)


@pytest.mark.parametrize("outside", ["linear", "taper"])
@pytest.mark.parametrize("base", ["silu", "relu", "gelu", "tanh", "identity"])
def test_every_base_is_followed_along_the_whole_line(base, outside):
    model = kk.KAN([1, 1], 5, seed=0, base_fun=base, outside=outside)
    x = np.r_[np.linspace(-50, 50, 4001), -1e4, 1e4]
    np.testing.assert_allclose(model.edge_spline(0, 0, 0)(x), edge(model, 0, 0, 0, x), 1e-10, 1e-11)


def test_the_edges_add_up_to_the_model_in_the_datas_units():
    x = np.c_[1.7e9 + rng(0).uniform(0, 100, 300), rng(1).lognormal(0, 3, 300), np.zeros(300)]
    y = 1e6 + 1e3 * (np.sin((x[:, 0] - 1.7e9) / 20) + np.log(x[:, 1]) + rng(2).normal(size=300))
    model = kk.KAN([3, 1], 5, seed=0, dtype=torch.float64)
    model.fit(x, y, opt="Adam", steps=30, **QUIET)
    total = sum(model.edge_spline(0, i, 0)(x[:, i]) for i in range(3))
    assert np.ptp(model.predict(x)[:, 0] - total) < 1e-10 * y.std()


def test_a_formula_is_followed_where_it_is_defined():
    model = kk.KAN([1, 2, 1], seed=0, dtype=torch.float64)
    model.blocks[0].offset += 2
    model.fix_symbolic(1, 1, 0, "log", fit_params_bool=False)
    model.remove_edge(1, 0, 0)
    logarithm, x = model.edge_spline(1, 1, 0), np.geomspace(1e-6, 50, 500)
    np.testing.assert_allclose(logarithm(x), np.log(x), atol=1e-11)
    assert np.isnan(logarithm([-0.5, 1e9])).all()
    assert not model.edge_spline(1, 0, 0)(x).any()
    with pytest.raises(IndexError, match="no edge"):
        model.edge_spline(1, 2, 0)
