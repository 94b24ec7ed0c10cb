"""What to use in place of each name that pykan has and this package lacks."""

import warnings
from collections.abc import Mapping
from typing import Any

_PACKAGE = {
    "use kk.KAN, which has multiplication nodes": "MultKAN",
    "use kk.FusedKANLayer": "KANLayer",
    "use KAN.fix_symbolic": "Symbolic_KANLayer fit_params",
    "use kk.kanpiler": "expr2kan sf2kan",
    "use an nn.Sequential, or import pykan's own from kan.MLP": "MLP",
    "use KAN(..., sparse_init=True)": "sparse_mask",
    "use torch.nn.utils.parameters_to_vector": "model2param",
    "import pykan's own from kan.feynman": "feynman get_feynman_dataset",
    "use kk.discover, whose candidates trade size for error": "experiment runner1 pareto_frontier",
    "use kk.bases.BSpline, which maps x to every basis function": "spline B_batch extend_grid",
    "use kk.FusedKANLayer, and its with_knots": "coef2curve curve2coef",
    "import it from kan_kernels.hypothesis": (
        "plot_tree detect_separability test_separability test_general_separability test_symmetry "
        "test_symmetry_var"
    ),
    "use kk.hypothesis.plot_tree or detect_separability": (
        "get_molecule get_tree_node get_dependence batch_grad_normgrad"
    ),
    "import each name from kan_kernels itself": "utils compiler",
    "import it yourself": "torch nn np plt sympy tqdm",
}
_MODEL = {
    "use KAN(..., auto_save=True), and model.history()": "log_history state_id round ckpt_path",
    "leave it out, as a forward pass keeps nothing here": (
        "disable_symbolic_in_fit save_act symbolic_enabled"
    ),
    "use model.auto_swap()": "auto_swap_l connection_cost",
    "use model.layers[l].splines, which has knots and coefficients": "act_fun",
    "use model.layers[l].splines, which has the options": (
        "base_fun base_fun_name grid_range grid_eps"
    ),
    "use the parameters' requires_grad": "sp_trainable sb_trainable affine_trainable",
    "use model.layers[l].arities": "mult_arity mult_homo",
    "use model.layers[l].symbolic, which has edges and affine": "symbolic_fun",
    "use model.activations(x)": "acts acts_premult cache_data",
    "use model.get_fun(l, i, j)": "spline_preacts spline_postacts spline_postsplines",
    "use model.edge_scores": "acts_scale acts_scale_spline edge_actscale",
    "use model.attribute()": (
        "node_attribute feature_interaction node_scores_all edge_scores_all subnode_scores "
        "subnode_scores_all subnode_actscale"
    ),
    "use model.layers[l].gain and .offset": "node_bias node_scale subnode_bias subnode_scale",
    "use model.refine(grid)": "initialize_from_another_model initialize_grid_from_another_model",
    "use fit(lamb=), or each of model.layers' splines.sparsity_penalty(x)": "reg get_reg",
    "use model.parameters()": "get_params",
    "use model.edge_count": "n_edge",
    "use model.width": "n_sum n_mult",
    "use model.predict(x), or the test_loss that fit returns": "evaluate",
    "use model.remove_edge(l, i, j) for each edge that leaves the module": "module",
}
_OPTIONS = {
    "use noise_scale and scale_base_sigma": "noise_scale_base",
    "use kk.solve, or a loop of your own with kk.LBFGS": "pred_fn",
}
# No result depends on these: pykan's switches for its caches and files, and a choice of one value.
_IDLE_OPTIONS = {"KAN": ("ckpt_path", "save_act", "symbolic_enabled"), "fit": ("reg_metric",)}
# These would change pykan's result, so the user is told what happens instead.
_SINGULARITIES = "a fit keeps the last weights at which every formula is finite"
_IGNORED_OPTIONS = {
    "KAN": {"grid_eps": "half of the knots' density always follows the data, and half is even"},
    "fit": {"singularity_avoiding": _SINGULARITIES, "y_th": _SINGULARITIES},
}
_REG_METRIC = "edge_forward_spline_n"  # pykan's default, and the only kind of penalty here


def _by_name(groups: dict[str, str]) -> dict[str, str]:
    return {name: advice for advice, names in groups.items() for name in names.split()}


PACKAGE_ADVICE, MODEL_ADVICE, OPTION_ADVICE = map(_by_name, (_PACKAGE, _MODEL, _OPTIONS))


def without_pykans_options(caller: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The other options. Of pykan's own, some raise and some give a warning."""
    ignored = _IGNORED_OPTIONS[caller]
    if caller == "fit" and options.get("reg_metric", _REG_METRIC) != _REG_METRIC:
        raise ValueError(
            f"reg_metric must be {_REG_METRIC!r}, got {options['reg_metric']!r}: the penalty "
            "always scores an edge by its spline's standard deviation"
        )
    for name, value in options.items():
        if name in OPTION_ADVICE:
            raise TypeError(f"{caller} has no option {name!r}: {OPTION_ADVICE[name]}")
        if name in ignored and value is not False:
            level = 4 if caller == "fit" else 3  # `fit` is inside a decorator
            warnings.warn(f"{caller} ignores {name}: {ignored[name]}", stacklevel=level)
    dropped = {*ignored, *_IDLE_OPTIONS[caller]}
    return {name: value for name, value in options.items() if name not in dropped}


def missing_name(name: str) -> str:
    """The text of the error for a name that the package lacks."""
    advice = f", unlike pykan: {PACKAGE_ADVICE[name]}" if name in PACKAGE_ADVICE else ""
    return f"kan_kernels has no {name!r}{advice}"


class ModuleAdvice:
    """The last finder in `sys.meta_path`.

    Both `import kan_kernels.utils` and `from kan_kernels import KANLayer` end by looking for a
    module, and neither would show the text of an AttributeError.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        package, _, module = name.partition(".")
        if package == "kan_kernels" and module in PACKAGE_ADVICE:
            raise ImportError(missing_name(module))
