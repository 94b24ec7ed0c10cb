"""What to use in place of each name that pykan has and this package lacks."""

from collections.abc import Iterable

_PACKAGE = {
    "use kk.KAN, which has multiplication nodes": "MultKAN",
    "use kk.FusedKANLayer": "KANLayer",
    "use KAN.fix_symbolic": "Symbolic_KANLayer fit_params",
    "use kk.kanpiler": "expr2kan sf2kan",
    "use an nn.Sequential, or import pykan's own from kan.MLP": "MLP",
    "use KAN(..., sparse_init=True)": "sparse_mask",
    "use torch.nn.utils.parameters_to_vector": "model2param",
    "use torch.func.grad or torch.func.hessian, with torch.func.functional_call": "get_derivative",
    "import pykan's own from kan.feynman": "feynman get_feynman_dataset",
    "use kk.bases.BSpline, which maps x to every basis function": "spline B_batch extend_grid",
    "use kk.FusedKANLayer, and its with_knots": "coef2curve curve2coef",
    "pykan's own works on these models too: import it from kan.hypothesis": (
        "hypothesis plot_tree detect_separability test_separability test_general_separability "
        "test_symmetry test_symmetry_var"
    ),
    "import each name from kan_kernels itself": "utils compiler",
    "import it yourself": "torch nn np plt sympy tqdm",
}
_MODEL = {
    "keep a model.copy() to go back to": "rewind checkout history log_history auto_save",
    "delete the call, as a forward pass keeps nothing here": "speed disable_symbolic_in_fit",
    "use model.auto_swap()": "auto_swap_l connection_cost",
    "use model.layers[l].splines, which has knots and coefficients": "act_fun",
    "use model.layers[l].symbolic, which has edges and affine": "symbolic_fun",
    "use model.activations(x)": "acts acts_premult cache_data",
    "use model.get_fun(l, i, j)": "spline_preacts spline_postacts spline_postsplines",
    "use model.edge_scores": "acts_scale acts_scale_spline edge_actscale",
    "use model.attribute()": "node_attribute feature_interaction",
    "use model.layers[l].gain and .offset": "node_bias node_scale subnode_bias subnode_scale",
    "use model.refine(grid)": "initialize_from_another_model initialize_grid_from_another_model",
    "use fit(lamb=), or each of model.layers' splines.sparsity_penalty(x)": "reg get_reg",
    "use model.parameters()": "get_params",
    "use model.edge_count": "n_edge",
    "use model.width": "n_sum n_mult",
    "use model.predict(x), or the test_loss that fit returns": "evaluate",
    "use model.remove_edge(l, i, j) for each edge that leaves the module": "module",
    "use pykan's own kan.hypothesis.plot_tree(model, x)": "tree",
}
_OPTIONS = {
    "use noise_scale and scale_base_sigma": "noise_scale_base",
    "call model.plot().savefig(path) from a metric, which then returns any number": (
        "save_fig save_fig_freq img_folder in_vars out_vars beta"
    ),
    "use kk.solve, or a loop of your own with kk.LBFGS": "pred_fn",
}


def _by_name(groups: dict[str, str]) -> dict[str, str]:
    return {name: advice for advice, names in groups.items() for name in names.split()}


PACKAGE_ADVICE, MODEL_ADVICE, OPTION_ADVICE = map(_by_name, (_PACKAGE, _MODEL, _OPTIONS))


def refuse_options(caller: str, names: Iterable[str]) -> None:
    """Raise TypeError for the first of these that only pykan has."""
    for name in names:
        if name in OPTION_ADVICE:
            raise TypeError(f"{caller} has no option {name!r}: {OPTION_ADVICE[name]}")
