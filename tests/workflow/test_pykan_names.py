import io
import pickle

import kan
import numpy as np
import pandas as pd
import pytest
import sympy
import torch
from matplotlib import pyplot

import kan_kernels as kk
from kan_kernels.models.pykan_names import MODEL_ADVICE, PACKAGE_ADVICE
from kan_kernels.workflow.importance import edge_scores
from tests.workflow.helpers import QUIET, fitted_exp_sin, model64


def theirs(width, x):
    model = kan.KAN(width, auto_save=False)
    model(x)
    return model


def test_a_split_keeps_each_row_once_with_its_label():
    x = np.arange(46.0).reshape(23, 2)
    data = kk.create_dataset_from_data(x, x[:, 0].astype(int), 0.7, seed=1)
    assert (len(data["train_input"]), len(data["test_input"])) == (16, 7)
    inputs, labels = (
        torch.cat([data[f"train_{k}"], data[f"test_{k}"]]) for k in ("input", "label")
    )
    assert inputs[:, 0].equal(labels.double()) and labels.dtype == torch.int64
    assert sorted(labels.tolist()) == x[:, 0].tolist() != labels.tolist()
    again = kk.create_dataset_from_data(x, x, 0.7, seed=1)
    assert again["test_input"].equal(data["test_input"])
    with pytest.raises(ValueError, match="as many rows"):
        kk.create_dataset_from_data(x, x[1:])
    with pytest.raises(ValueError, match="train_ratio"):
        kk.create_dataset_from_data(x, x, 1)


def test_a_split_frame_keeps_its_names():
    frame = pd.DataFrame(np.random.default_rng(0).random((40, 2)), np.arange(40)[::-1], ["a", "b"])
    model = kk.KAN([2, 1], seed=0)
    history = model.fit(kk.create_dataset_from_data(frame, 2 * frame["b"], seed=0), **QUIET)
    assert model.feature_names == ["a", "b"] and history["test_loss"][-1] < 1e-3


def test_augment_input_puts_the_formulas_first():
    a, b = sympy.symbols("a b")
    x = torch.rand(9, 2) + 1
    data = {"train_input": x, "train_label": x[:, 0]}
    wider = kk.augment_input([a, b], [a / b, sympy.exp(b)], data)
    torch.testing.assert_close(
        wider["train_input"], kan.augment_input([a, b], [a / b, sympy.exp(b)], x)
    )
    assert data["train_input"] is x and wider["train_label"] is data["train_label"]
    frame = pd.DataFrame({"b": [4], "a": [1]})
    assert kk.augment_input(["a", "b"], [a / b], frame).tolist() == [[0.25, 1, 4]]
    with pytest.raises(ValueError, match="not a real number"):
        kk.augment_input([a, b], [sympy.log(-a)], x)
    with pytest.raises(ValueError, match="not among"):
        kk.augment_input([a, b], [sympy.Symbol("c")], x)
    with pytest.raises(TypeError, match="SymPy"):
        kk.augment_input([a, b], ["a / b"], x)


def test_batch_derivatives_match_torchs_and_can_be_trained_on():
    x = torch.randn(7, 3, dtype=torch.float64)
    one, two = model64([3, 2, 1]), model64([3, 2, 2])
    close, vmap = torch.testing.assert_close, torch.func.vmap
    close(kk.batch_jacobian(one, x), vmap(torch.func.jacrev(one))(x)[:, 0])
    close(kk.batch_jacobian(two, x, mode="vector"), vmap(torch.func.jacrev(two))(x))
    close(kk.batch_hessian(one, x), vmap(torch.func.hessian(one))(x)[:, 0])
    assert not kk.batch_hessian(lambda x: x.sum(1), x).any()
    assert not kk.batch_hessian(one, x).requires_grad
    kk.batch_hessian(one, x, create_graph=True).square().sum().backward()
    assert one.layers[0].splines.coefficients.grad.any()
    with pytest.raises(ValueError, match="2 outputs"):
        kk.batch_jacobian(two, x)


def descend(make, steps=15, resume_at=None):
    """The last loss on a quadratic whose curvatures span four orders."""
    x = torch.ones(20, dtype=torch.float64, requires_grad=True)
    settings = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    optimiser = make([x], **settings)

    def closure():
        optimiser.zero_grad()
        loss = x.square() @ torch.logspace(-4, 0, 20, dtype=torch.float64) * 1e-9
        loss.backward()
        return loss

    for step in range(steps):
        if step == resume_at:
            torch.save(optimiser.state_dict(), saved := io.BytesIO())
            optimiser = make([x], **settings)
            optimiser.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
        before = closure().item()
        assert optimiser.step(closure).item() == before
    return closure().item()


def test_lbfgs_goes_on_where_torchs_stalls():
    stalled = descend(torch.optim.LBFGS)
    assert descend(kk.LBFGS) < 1e-6 * stalled
    assert descend(kk.LBFGS) == descend(kk.LBFGS, resume_at=5)
    assert descend(lambda *a, **k: kk.LBFGS(*a, tolerance_ys=1e-10, **k)) == stalled


@pytest.mark.parametrize("width", [[5, 5, 1], [3, 7, 3], [9, [1, 2], 1]])
def test_sparse_init_has_pykans_edges_and_a_fit_adds_none(width):
    model = kk.KAN(width, sparse_init=True, seed=0)
    model.fit(x := torch.rand(60, width[0]), x[:, : model.out_features], steps=2, **QUIET)
    for block in model.blocks:
        assert block.mask.equal(kan.sparse_mask(*block.mask.shape).bool())


def test_edges_and_their_scores_match_pykans():
    x = torch.randn(200, 2)
    original = theirs([2, 3, 1], x)
    model = kk.interop.from_pykan(original)
    model.get_act(x)
    np.testing.assert_allclose(model.get_fun(1, 2, 0), original.get_fun(1, 2, 0), atol=1e-5)
    np.testing.assert_allclose(model.get_range(0, 1, 2), original.get_range(0, 1, 2), atol=1e-5)
    values, backward = model.activations(x), model.attribute()
    for level in range(2):
        spreads = original.edge_actscale[level].T.detach()
        expected = {"forward_u": spreads, "forward_n": spreads / values[level].std(0)[:, None]}
        for metric, scores in expected.items():
            own = edge_scores(metric, model, values, backward)[level]
            torch.testing.assert_close(own, scores, rtol=5e-3, atol=0)
    pyplot.close("all")


def test_the_metric_changes_the_picture():
    model = model64([2, 2, 1])
    model.get_act(torch.randn(50, 2) * torch.tensor([0.2, 3]))
    pictures = set()
    for metric in ("backward", "forward_u", "forward_n"):
        model.plot(metric=metric, tick=False).savefig(picture := io.BytesIO(), format="raw", dpi=20)
        pictures.add(picture.getvalue())
    pyplot.close("all")
    assert len(pictures) == 3
    with pytest.raises(ValueError, match="metric"):
        model.plot(metric="act")


def test_get_act_keeps_the_labels_of_the_training_rows_only():
    model, data = fitted_exp_sin()
    model.get_act(data)
    assert model.prune(verbose=False).prune_report.error_before is not None
    model.get_act(data["test_input"][:20])
    assert model.prune(verbose=False).prune_report.error_before is None
    assert len(model.get_fun(0, 0, 0)[0]) == 20


def test_each_of_pykans_names_exists_or_says_what_to_use():
    model = kk.KAN([2, 1])
    methods = set(dir(theirs([2, 1], torch.rand(5, 2))))
    methods = {name for name in methods if not (name.startswith("_") or name[-1].isdigit())}
    functions = {
        name
        for name, value in vars(kan).items()
        if getattr(value, "__module__", "").startswith("kan.") and value.__name__ != "<lambda>"
    }
    assert {name for name in methods if not hasattr(model, name)} <= MODEL_ADVICE.keys()
    assert functions - set(kk.__all__) <= PACKAGE_ADVICE.keys()
    assert not any(hasattr(model, name) for name in MODEL_ADVICE)
    assert not any(hasattr(kk, name) for name in PACKAGE_ADVICE)
    with pytest.raises(AttributeError, match="kk.kanpiler"):
        kk.expr2kan  # noqa: B018
    with pytest.raises(AttributeError, match="model.activations"):
        model.acts  # noqa: B018
    with pytest.raises(ImportError, match="kk.FusedKANLayer"):
        from kan_kernels import KANLayer  # noqa: F401
    with pytest.raises(ImportError, match="from kan_kernels itself"):
        from kan_kernels.utils import create_dataset  # noqa: F401
    with pytest.raises(ImportError, match="use kk.KAN"):
        from kan_kernels.MultKAN import MultKAN  # noqa: F401


def test_an_option_that_would_change_pykans_result_is_not_dropped_silently():
    x = torch.rand(9, 2)
    with pytest.warns(UserWarning, match="ignores grid_eps") as caught:
        model = kk.KAN([2, 1], grid_eps=1.0, save_act=False)
    with pytest.warns(UserWarning, match="ignores y_th") as more:
        model.fit(x, x[:, 0], steps=1, y_th=5, reg_metric="edge_forward_spline_n", **QUIET)
    assert [warning.filename for warning in (*caught, *more)] == [__file__] * 2
    with pytest.raises(ValueError, match="reg_metric must be"):
        model.fit(x, x[:, 0], reg_metric="node_backward")
    with pytest.raises(TypeError, match="kk.solve"):
        model.fit(x, x[:, 0], pred_fn=None)
    with pytest.raises(TypeError, match="unexpected arguments: reg_metric"):
        kk.KAN([2, 1], reg_metric="node_backward")


def test_rewind_gives_each_version_back_and_overwrites_none():
    x, model = torch.rand(40, 2), kk.KAN([2, 2, 1], seed=0, auto_save=True)
    outputs = [model(x)]
    model.fit(x, x.sum(1), steps=2, restarts=1, **QUIET)
    outputs.append(model(x))
    model = model.prune_node(active_neurons_id=[[0]], verbose=False)
    outputs.append(model(x))
    model.fix_symbolic(0, 0, 0, "sin", fit_params_bool=False, verbose=False)
    outputs.append(model(x))
    branch = model.rewind("0.1")
    branch.remove_edge(0, 0, 0)
    assert list(model.history().items())[3:] == [
        ("0.3", "0.2 -> fix_symbolic"),
        ("1.2", "0.1 -> remove_edge"),
    ]
    assert all(branch.checkout(f"0.{step}")(x).equal(y) for step, y in enumerate(outputs))
    assert model.rewind("1.2")(x).equal(branch(x))
    with pytest.raises(ValueError, match="no version '0.9'"):
        model.rewind("0.9")

    loaded = pickle.loads(pickle.dumps(model))
    assert model.auto_save and not loaded.auto_save and loaded(x).equal(outputs[-1])
    with pytest.raises(ValueError, match="auto_save=True"):
        model.speed().rewind("0.0")
    loaded.auto_save = True
    assert loaded.refine(6).history() == {"0.0": "new", "0.1": "0.0 -> refine"}


def test_frames_show_the_steps_and_leave_the_fit_as_it_is(tmp_path):
    x, options = torch.rand(30, 1), {"opt": "Adam", "steps": 3, "beta": 10, **QUIET}
    options |= {"img_folder": tmp_path / "frames", "save_fig_freq": 2}
    plain = kk.KAN([1, 1], seed=0).fit(x, x**2, **options)
    assert not list(tmp_path.iterdir())
    assert kk.KAN([1, 1], seed=0).fit(x, x**2, save_fig=True, **options) == plain
    frames = sorted(tmp_path.glob("frames/*"))
    assert [path.name for path in frames] == ["0.jpg", "2.jpg"]
    assert frames[0].read_bytes() != frames[1].read_bytes()


def test_the_loss_derivatives_match_differences():
    x, model = torch.rand(20, 2, dtype=torch.float64), model64([2, 2, 1])
    y, start = x.sum(1), torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    slopes, hessian = kk.get_derivative(model, x, y, "jacobian"), kk.get_derivative(model, x, y)
    step, ends = 1e-5 * torch.randn_like(start), []
    for sign in (1, -1):
        torch.nn.utils.vector_to_parameters(start + sign * step, model.parameters())
        loss = (model(x)[:, 0] - y).square().mean().detach()
        ends.append(torch.cat([loss[None], kk.get_derivative(model, x, y, "jacobian")[0]]))
    expected = torch.cat([slopes, hessian[0]]) @ step
    torch.testing.assert_close((ends[0] - ends[1]) / 2, expected, rtol=1e-4, atol=1e-10)
    with pytest.raises(ValueError, match="labels must have shape"):
        kk.get_derivative(model, x, x)
