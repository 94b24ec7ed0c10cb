"""The default fit: a linear model, an additive model and networks, blended on held-out rows."""

import itertools

import numpy as np
from scipy.special import softmax

from kan_kernels.estimators.additive import WAVES, fit_additive
from kan_kernels.estimators.assembly import additive_kan, blended_kan
from kan_kernels.estimators.columns import Array
from kan_kernels.estimators.fitted import Fitted, Jackknife, outputs_of
from kan_kernels.estimators.grid import Grid
from kan_kernels.estimators.networks import fit_networks
from kan_kernels.estimators.problem import FOLDS, Problem

_LEAST_ROWS = 30  # with fewer, a fold is too small to stop a network by
_PARTS = 10  # the blends that are tried give out the shares in tenths
_SCORED_VALUES = 10_000  # held-out scores; they pin down three shares and a temperature
_SHARPNESS = np.exp(np.linspace(-0.75, 0.75, 7))  # the factors on the logits that are tried
# The prior on such a factor's logarithm. Stopping on the held-out rows flatters a network a little.
_SHARPNESS_MEAN, _SHARPNESS_SPREAD = -0.1, 0.25
_TEMPERING = 2.0  # held-out rows also stopped the networks, so their evidence counts for less
_LEAST_NETWORK_SHARE = 0.15  # below it the networks are left out, for a model that is easy to read
# A held-out row has one network and a new row all six, so a classifier multiplies their odds by
# this. A regressor does not, since its linear part is what carries a trend beyond the data.
_ENSEMBLE_GAIN = 2.0
# Members also differ by their random starts, which their mean does not inherit. On functions that
# are known, this much of their disagreement gives a standard error of the right size.
_DISAGREEMENT = 0.8


def fit_blend(
    problem: Problem, grid: Grid, random: np.random.Generator, networks: bool, progress: bool
) -> Fitted:
    """Without `networks`, the model has no hidden level."""
    additives = [fit_additive(problem, grid, waves) for waves in (0, WAVES)]
    held_out, trained = [each.held_out for each in additives], None
    if networks and len(problem.x) >= _LEAST_ROWS and len(grid.curved) + len(grid.straight):
        trained = fit_networks(problem, grid, random, progress)
        shares = blend_shares(problem.tuning, [*held_out, trained.held_out])
        if shares[-1] >= _LEAST_NETWORK_SHARE * shares.sum():
            held_out.append(trained.held_out)
            if problem.has_classes:
                favoured = np.append(shares[:-1], _ENSEMBLE_GAIN * shares[-1])
                shares = favoured * shares.sum() / favoured.sum()
    if len(held_out) == len(additives):
        trained, shares = None, blend_shares(problem.tuning, held_out)
    scores = np.tensordot(shares, held_out, 1)
    curves = np.tensordot(shares[: len(additives)], [each.curves for each in additives], 1)
    biases = np.tensordot(shares[: len(additives)], [each.bias for each in additives], 1)

    if trained is None:
        models = [additive_kan(problem, grid, *each) for each in zip(curves, biases, strict=True)]
        tuning, history = problem.tuning, {"reg": [0.0]}
        seen = tuning.scores(outputs_of(models[-1], tuning.x))
        for name, own in (("train_loss", seen), ("test_loss", scores)):
            history[name] = [tuning.reported(tuning.losses(own).mean())]
    else:
        members = [*trained.weights.split(1), trained.weights]
        sizes = shares[-1] * np.array([_DISAGREEMENT] * FOLDS + [1])
        models = [
            blended_kan(problem, grid, own, bias, trained.ensemble, weights, size)
            for own, bias, weights, size in zip(curves, biases, members, sizes, strict=True)
        ]
        history = trained.history
    return Fitted(models[-1], Jackknife(models[:-1]), problem.outputs(scores), history)


def blend_shares(problem: Problem, held_out: list[Array]) -> Array:
    """Each candidate's share, from its `(rows, scores)` held-out scores.

    This is the mean of all blends, weighted by their likelihood, so few rows give even shares.
    For classes the shares' sum is free, which calibrates the probabilities.
    """
    rows = slice(max(_SCORED_VALUES // problem.score_count, _SCORED_VALUES // _PARTS))
    problem, scores = problem.rows(rows), np.stack([each[rows] for each in held_out])
    parts = itertools.product(range(_PARTS + 1), repeat=len(held_out))
    blends = np.array([each for each in parts if sum(each) == _PARTS]) / _PARTS

    def losses(blends: Array) -> Array:
        return problem.losses(np.tensordot(blends, scores, 1)).sum(1)

    if not problem.has_classes:
        surprise = len(problem.x) / 2 * np.log(losses(blends) + np.finfo(float).tiny)
        return softmax(-surprise / _TEMPERING) @ blends
    surprise = np.concatenate([losses(factor * blends) for factor in _SHARPNESS])
    prior = np.square((np.log(_SHARPNESS) - _SHARPNESS_MEAN) / _SHARPNESS_SPREAD) / 2
    return softmax(-surprise / _TEMPERING - prior.repeat(len(blends))) @ np.kron(
        _SHARPNESS[:, None], blends
    )
