import matplotlib
import numpy as np
import pytest
import sympy
import torch
from matplotlib import pyplot

import kan_kernels as kk
from kan_kernels.plots.edges import edges_from
from tests.workflow.helpers import QUIET, fitted_exp_sin, same_state, state

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")
    assert not list(tmp_path.iterdir())


def drawn(figure, label):
    figure.canvas.draw()
    return next(part for part in figure.axes[0].collections if part.get_label() == label)


def texts(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def test_every_curve_of_an_untrained_network_is_large_and_has_scales():
    model = kk.KAN([4, 9, 3], seed=0)
    before, figure = state(model), model.plot()
    to_inches = figure.axes[0].transData + figure.dpi_scale_trans.inverted()
    curves = [to_inches.transform(curve) for curve in drawn(figure, "curves").get_segments()]
    assert len(curves) == 63
    assert min(np.ptp(curve, axis=0).min() for curve in curves) > 0.45
    assert (
        len({tuple(curve[0, :1].round(1)) + (curve[:, 1].min().round(1),) for curve in curves})
        == 63
    )
    assert len(drawn(figure, "scales").get_paths()) >= 4 * 63
    assert same_state(model, before)


def test_the_curves_are_the_edges_and_symbolic_ones_are_named():
    model, _ = fitted_exp_sin()
    model.fix_symbolic(0, 0, 0, "sin")
    figure = model.plot(in_vars=[sympy.Symbol("alpha"), "y"], out_vars=["$f$"], sample=True)
    assert {"sin", r"$\alpha$", "y", "$f$"} <= set(texts(figure))
    curves = drawn(figure, "curves")
    x = np.linspace(-1, 1, 120)
    for curve, truth in zip(curves.get_segments(), (np.sin(np.pi * x), x**2), strict=False):
        assert abs(np.corrcoef(curve[:, 1], truth)[0, 1]) > 0.999
    assert [red > blue for red, _, blue, _ in curves.get_colors()] == [True, False, False]
    x, y = model.plot_edge(0, 1, 0).axes[0].lines[0].get_data()
    assert abs(np.corrcoef(y, x**2)[0, 1]) > 0.99999


def test_weak_edges_fade_and_column_names_stay_text():
    x, model = torch.rand(100, 2), kk.KAN([2, 1])
    history = model.fit(x, x[:, 0] + 0.1 * x[:, 1], metrics=[lambda: 1.0], **QUIET)
    model.feature_names = [r"$ to $\frac", "a_b^c"]
    strong, weak = drawn(model.plot(), "curves").get_colors()[:, 3]
    assert strong > 0.9 > 0.4 > weak
    assert (
        drawn(model.plot(beta=100, in_vars=[r"$\frac$", "$"]), "curves").get_colors()[:, 3].min()
        > 0.9
    )
    figure = model.plot_importance()
    figure.canvas.draw()
    assert [bar.get_width() for bar in figure.axes[0].patches] == model.feature_score.tolist()
    figure = kk.plot_history(history, history)
    assert list(figure.axes[0].lines[0].get_ydata()) == 2 * history["train_loss"]
    with pytest.raises(ValueError, match="in_vars must hold 2"):
        model.plot(in_vars=["x"])


def test_a_wide_network_shows_its_strongest_edges():
    model = kk.KAN([300, [30, 4], 20], seed=0)
    model.blocks[0].splines.base_weight.data[123] *= 50
    figure = model.plot(max_edges=40)
    assert len(drawn(figure, "curves").get_segments()) == 80
    assert {"$x_{124}$", "the strongest 80 of 12080 edges"} <= set(texts(figure))
    assert max(figure.get_size_inches()) < 30


def test_edges_are_centred_and_drawn_as_their_inputs_call_for():
    draw = np.random.default_rng(0)
    x = np.c_[draw.lognormal(0, 2, 300), draw.integers(0, 2, 300), draw.normal(size=300)]
    model = kk.KAN([3, 1], seed=0)
    model.fit(x, np.log(x[:, 0]) + 3 * x[:, 1] + x[:, 2], **QUIET)
    model.blocks[0].splines.coefficients.data += 100
    model.target_names = ["$ yield $"]
    skewed, flag, plain = (model.plot_edge(0, i, 0).axes[0] for i in range(3))
    assert (skewed.get_xscale(), plain.get_xscale()) == ("log", "linear")
    places, values = plain.lines[0].get_data()
    np.testing.assert_allclose(values, places - x[:, 2].mean(), atol=0.05)
    assert flag.lines[0].get_linestyle() == "None"
    np.testing.assert_allclose(
        flag.lines[0].get_ydata(), 3 * (np.r_[0, 1] - x[:, 1].mean()), atol=0.05
    )
    figure = model.plot()
    assert len(drawn(figure, "curves").get_segments()) == 2
    assert len(drawn(figure, "points").get_offsets()) == 2
    assert r"\$ yield \$" in texts(figure)


def test_a_dead_edge_and_a_dead_node_are_drawn_as_zero():
    (block,), x = kk.KAN([1, 2], seed=0).double().blocks, torch.linspace(-1, 1, 50).double()
    with torch.no_grad():
        block.splines.coefficients[..., 1] *= 1e-150
        block.splines.base_weight[..., 1] = 0
    assert edges_from(block, 0, x, 20).y.any(0).tolist() == [True, False]
    assert edges_from(block, 0, 1e-150 * x, 20).x.tolist() == [0]
