import copy

import pytest
import torch
from torch.nn.utils import prune

import kan_kernels as kk
from tests.workflow.helpers import (
    QUIET,
    dataset,
    exp_sin,
    held_out_rmse,
    model64,
    same_state,
    state,
)

FAR = 3 * torch.randn(200, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def mixed(**options):
    """Units, products, formulas and a cut edge, each of which a change must carry along."""
    data = dataset(lambda x: 500 + 40 * x[:, 0] * x[:, 1], 2, 80, ranges=[[0, 3], [-2, 1]])
    model = model64([2, [2, 2], 2, [0, 1]], mult_arity=[[], [2, 3], [], [2]], **options)
    model.fit(data, opt="Adam", steps=3, **QUIET)
    for edge in ((0, 1, 3), (1, 2, 0), (2, 1, 0)):
        model.fix_symbolic(*edge, "sin", fit_params_bool=False)
    model.remove_edge(1, 0, 1)
    return model


@pytest.mark.parametrize("options", [{}, {"outside": "taper", "base_fun": "zero", "k": [1, 2, 3]}])
@pytest.mark.parametrize(
    ("change", "width"),
    [
        (lambda m: m.expand_width(1, 2), [2, 6, 2, 1]),
        (lambda m: m.expand_width(1, 2, False, [3, 2]), [2, 6, 2, 1]),
        (lambda m: m.expand_width(2, 1, False), [2, 4, 3, 1]),
        (lambda m: m.expand_depth(), [2, 4, 2, 1, 1]),
        (lambda m: m.perturb(), [2, 4, 2, 1]),
        (lambda m: m.perturb(0, "all"), [2, 4, 2, 1]),
        (lambda m: m.set_mode(1, 2, 0, "ns"), [2, 4, 2, 1]),
        (lambda m: (m.swap(1, 2, 3), m.swap(1, 0, 1), m.swap(2, 1, 0)), [2, 4, 2, 1]),
        (lambda m: m.auto_swap(), [2, 4, 2, 1]),
    ],
)
def test_the_function_stays_even_far_from_the_data(change, width, options, tmp_path):
    model = mixed(**options)
    before = model(FAR)
    change(model)
    assert model.width_in == width
    torch.testing.assert_close(model(FAR), before, rtol=1e-9, atol=1e-9)
    model.save(tmp_path / "grown.kan")
    assert kk.KAN.load(tmp_path / "grown.kan")(FAR).equal(model(FAR))


@pytest.mark.parametrize(("opt", "gain"), [("LM", 30), ("LBFGS", 5)])
def test_a_model_that_was_too_small_learns_with_what_it_gains(opt, gain):
    def product(x):
        return 1000 + 50 * (x[:, 0] * x[:, 1] + x[:, 0] ** 2)

    cases = [
        (exp_sin, [2, 1], lambda m: m.expand_depth()),
        (product, [2, 1, 1], lambda m: m.expand_width(1, 3)),
    ]
    for f, width, grow in cases:
        data, model = dataset(f, 2), model64(width, 8)
        model.fit(data, opt=opt, steps=20, **QUIET)
        before = held_out_rmse(model, data)
        grow(model)
        model.fit(data, opt=opt, steps=30, **QUIET)
        assert held_out_rmse(model, data) < before / gain


def test_growing_keeps_a_compressed_column_frozen_weights_and_pruned_inputs():
    x = torch.cat([torch.randn(300, 1).mul(3).exp(), torch.rand(300, 2)], 1)
    model = kk.KAN([3, 2, 1], seed=0, sb_trainable=False)
    model.fit(x, x[:, 0].log() + x[:, 2], opt="Adam", steps=5, **QUIET)
    model = model.prune_input(active_inputs=[0, 2], verbose=False)
    assert model.layers[0].input_warp.compresses
    before = model(x)
    model.expand_width(1, 1)
    model.expand_depth()
    torch.testing.assert_close(model(x), before, rtol=1e-4, atol=1e-4)
    assert not any(block.splines.base_weight.requires_grad for block in model.blocks)


def test_a_spline_beside_a_formula_learns_what_that_misses():
    data = dataset(lambda x: x[:, 0].exp() + 0.1 * (3 * x[:, 0]).sin(), 1, ranges=[2, 5])
    model = model64([1, 1], 20)
    model.fit(data, **QUIET)
    model.fix_symbolic(0, 0, 0, "exp", verbose=False)
    assert held_out_rmse(model, data) > 1e-2
    alone = model(FAR[:, :1])
    model.set_mode(0, 0, 0, "ns")
    model.set_mode(0, 0, 0, "s")
    assert model(FAR[:, :1]).equal(alone) and not model.layers[0].mask.any()
    model.perturb(0, "minimal")
    model.fit(data, **QUIET)
    assert held_out_rmse(model, data) < 1e-3


def test_perturb_chooses_its_edges_and_scales_their_size():
    start = mixed()
    models = {mode: copy.deepcopy(start) for mode in ("minimal", "all")}
    for mode, model in models.items():
        model.perturb(0.1, mode)
    assert all(block.mask.all() for block in models["all"].blocks)
    pairs = zip(models["minimal"].blocks, start.blocks, strict=True)
    assert all(new.mask.equal(old.active) for new, old in pairs)
    small, large = (model64([2, 2], sparse_init=True) for _ in range(2))
    before = small(FAR)
    small.perturb(0.1, "all"), large.perturb(0.3, "all")
    assert (small(FAR) - before).abs().max() > 1e-3
    torch.testing.assert_close(large(FAR) - before, 3 * (small(FAR) - before))


def test_auto_swap_untangles_a_shuffled_chain():
    model = model64([4, 4, 4, 4], sparse_init=True)
    for level, first, second in ((1, 0, 3), (1, 1, 3), (2, 0, 2)):
        model.swap(level, first, second)
    straight = torch.eye(4, dtype=torch.bool)
    assert not any(block.mask.equal(straight) for block in model.blocks)
    model.auto_swap()
    assert all(block.mask.equal(straight) for block in model.blocks)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.expand_width(0, 1), "level 0 is not hidden"),
        (lambda m: m.expand_width(3, 1), "level 3 is not hidden"),
        (lambda m: m.expand_width(1, 0), "n_added_nodes"),
        (lambda m: m.expand_width(1, 2, False, [2]), "mult_arity"),
        (lambda m: m.expand_width(1, 1, False, 1), "mult_arity"),
        (lambda m: m.expand_depth(torch.rand(5, 3)), "shape"),
        (lambda m: m.perturb(mode="best"), "mode"),
        (lambda m: m.perturb(float("nan")), "mag"),
        (lambda m: m.set_mode(0, 0, 0, "ns"), "fix_symbolic"),
        (lambda m: m.swap(1, 0, 2), "product"),
        (lambda m: m.swap(1, 0, 4), "nodes 0 to 3"),
    ],
)
def test_bad_arguments_change_nothing(call, message):
    model = mixed()
    before = state(model)
    with pytest.raises((ValueError, IndexError), match=message):
        call(model)
    assert same_state(model, before)


def test_torchs_own_masks_are_refused():
    model = model64([2, 2, 1])
    prune.l1_unstructured(model.layers[0].splines, "coefficients", 0.5)
    with pytest.raises(ValueError, match="parametrizations and pruning masks"):
        model.expand_width(1, 1)
