import pickle

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from sklearn.inspection import partial_dependence

from kan_kernels.estimators import KANClassifier, KANRegressor

matplotlib.use("Agg")
rng = np.random.default_rng


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def shop():
    draw, rows = rng(0), 600
    x = pd.DataFrame({
        r"$ in $\frac": draw.lognormal(10, 1.5, rows),
        "age": draw.uniform(20, 80, rows),
        "region": draw.choice([r"$\frac$", "east", "north"], rows),
        "member": draw.random(rows) < 0.25,
        "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(draw.integers(0, 10, rows), "D"),
    })  # fmt: skip
    y = 100 + np.log(x.iloc[:, 0]) + np.sin(x.age / 10) + 3 * (x.region == "north") + 2 * x.member
    x.loc[::15, "age"] = np.nan
    y = (y + 0.3 * draw.normal(size=rows)).round(1).rename("spend")
    return KANRegressor((), random_state=0).fit(x, y), x


def panels(figure):
    figure.canvas.draw()
    return {axes.get_xlabel(): axes for axes in figure.axes}


def test_curves_are_the_centred_effects_inside_their_bands(shop):
    fitted, x = shop
    figure = fitted.plot_effects()
    drawn = panels(figure)
    assert figure.get_supylabel() == "effect on spend"
    assert drawn[r"\$ in \$\frac"].get_xscale() == "log"
    assert drawn["age"].get_xscale() == "linear"
    ages, effect = drawn["age"].lines[0].get_data()
    np.testing.assert_allclose(effect, np.sin(ages / 10) - np.sin(x.age / 10).mean(), atol=0.2)
    band, density = drawn["age"].collections
    assert band.get_paths()[0].contains_points(np.c_[ages, effect][1:-1]).all()
    assert 0.01 < np.ptp(band.get_paths()[0].vertices[:, 1]) - np.ptp(effect) < 0.6
    assert density.get_label() == "density"
    assert drawn["age"].child_axes[0].get_xticklabels()[0].get_text() == "missing"
    assert matplotlib.dates.num2date(drawn["day"].lines[0].get_xdata()[0]).year == 2020


def test_levels_and_flags_are_points(shop):
    fitted, x = shop
    drawn = panels(fitted.plot_effects(features=["region", 3]))
    for name, labels, effects in [
        (
            "region",
            [r"\$\frac\$", "east", "north"],
            3 * (np.r_[0, 0, 1] - (x.region == "north").mean()),
        ),
        ("member", ["False", "True"], 2 * (np.r_[0, 1] - x.member.mean())),
    ]:
        points = drawn[name].lines[0]
        assert [label.get_text() for label in drawn[name].get_xticklabels()] == labels
        assert points.get_linestyle() == "None"
        np.testing.assert_allclose(points.get_ydata(), effects, atol=0.12)
    with pytest.raises(ValueError, match="no feature 'height'"):
        fitted.plot_effects(features=["height"])


def test_a_pickle_draws_without_the_training_rows(shop):
    fitted, _ = shop
    loaded = pickle.loads(pickle.dumps(fitted))
    assert loaded.model_.sample is None
    before, after = (each.plot_effects(features="region").axes[0] for each in (fitted, loaded))
    np.testing.assert_allclose(after.lines[0].get_ydata(), before.lines[0].get_ydata(), atol=0.1)


def test_a_networks_effect_is_scikit_learns_partial_dependence():
    x = rng(0).uniform(0, 1, (400, 2))
    fitted = KANRegressor(random_state=0).fit(
        x, (x.prod(1) + 0.05 * rng(1).normal(size=400)).round(2)
    )
    assert fitted.model_.depth == 3
    places, effect = fitted.plot_effects(x[:50], features=[1]).axes[0].lines[0].get_data()
    theirs = partial_dependence(fitted, x[:50], [1], custom_values={1: places})["average"][0]
    assert np.ptp(effect - theirs) < 1e-9


@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifiers_effects_are_log_odds(classes):
    x = rng(0).uniform(-1, 1, (2000, 1))
    y = (2 * x * np.arange(classes) + rng(1).gumbel(size=(2000, classes))).argmax(1)
    figure = KANClassifier((), random_state=0).fit(x, y).plot_effects()
    places, effect = figure.axes[0].lines[classes - 1 if classes > 2 else 0].get_data()
    assert np.polyfit(places, effect, 1)[0] == pytest.approx(2, abs=0.3)
    assert len(figure.legends) == (classes > 2)
