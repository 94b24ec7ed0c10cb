"""Each column's effect: its partial dependence, centred on the rows."""

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from kan_kernels.estimators.columns import (
    MISSING,
    Array,
    CategoryColumn,
    Column,
    DateColumn,
    Encoder,
)
from kan_kernels.estimators.fitted import Jackknife, outputs_of, standard_error
from kan_kernels.models.kan import KAN
from kan_kernels.plots.axis import axis_for, is_discrete
from kan_kernels.plots.effects import Curve, Effect, Points

_BACKGROUND_ROWS = 100  # an effect is an average over so many
_SHUFFLED_ROWS = 512
_PLACES = 50  # along the axis, and as many again at the data's quantiles
_MOST_LEVELS = 20  # the commonest are drawn


def shuffled_rows(x: Array, encoder: Encoder, random: np.random.Generator) -> Array:
    """Some of each column's values, in no relation to another's, so that no row is kept."""
    rows, owners = x[:_SHUFFLED_ROWS].copy(), encoder.owners
    for column in range(len(encoder.columns)):
        rows[:, owners == column] = random.permutation(rows[:, owners == column])
    return rows


def effect(
    model: KAN,
    jackknife: Jackknife,
    encoder: Encoder,
    index: int,
    rows: Array,
    contrasts: Array,
    level: float,
) -> Effect:
    """The effect of column `index` on the `(outputs, curves)` mixtures of the model's outputs."""
    column, inputs = encoder.columns[index], np.flatnonzero(encoder.owners == index)
    settings = _Settings(column, rows[:, inputs])
    chosen = np.random.default_rng(0).permutation(len(rows))[:_BACKGROUND_ROWS]
    models = [model, *jackknife.models]
    means = np.stack([_dependence(m, rows[chosen], inputs, settings.values) for m in models])
    means = means @ contrasts
    means -= (settings.shares @ means)[:, None]
    # Student's t allows for a standard error that comes from only a few folds.
    factor = stats.t.ppf((1 + level) / 2, max(1, len(jackknife.models) - 1))
    values, reach = means[0], factor * standard_error(means[1:])

    split, curve, points = len(settings.places), None, None
    if split:
        has_dates = isinstance(column, DateColumn)
        curve = Curve(settings.places, settings.known, values[:split], reach[:split], has_dates)
    if settings.labels:
        shown = np.sort(np.argsort(-settings.shares[split:], kind="stable")[:_MOST_LEVELS])
        labels, own = [settings.labels[place] for place in shown], split + shown
        hidden = len(settings.labels) - len(shown)
        points = Points(labels, settings.shares[own], values[own], reach[own], hidden)
    return Effect(column.name, curve, points)


class _Settings:
    """The values to give a column: first `places` along a curve, then one for each of `labels`.

    Attributes:
        values: `(settings, the column's inputs)`. NaN leaves an input as each row has it.
        shares: `(settings,)`: how much of the data each stands for.
        known: the rows' own values, without the gaps.
    """

    def __init__(self, column: Column, data: Array) -> None:
        self.places: Array = np.zeros(0)
        self.known: Array = np.zeros(0)
        if isinstance(column, CategoryColumn):
            self.labels, self.shares = column.labels, np.array(column.shares)
            self.values = column.encode_places(np.arange(len(column.levels)))
            counts = np.array([(data == value).all(1).sum() for value in self.values])
            self.shares = counts / counts.sum() if counts.any() else self.shares
            return
        gaps = data[:, -1] > 0 if column.has_gaps else np.zeros(len(data), bool)
        self.known = data[~gaps, 0]
        places, counts = np.unique(self.known, return_counts=True)
        if len(places) and (isinstance(column, DateColumn) or not is_discrete(places)):
            quantiles = np.quantile(self.known, np.linspace(0, 1, _PLACES))
            self.places = places = np.union1d(axis_for(self.known).spread(_PLACES), quantiles)
            nearest = np.interp(self.known, places, np.arange(len(places))).round().astype(np.intp)
            self.labels, counts = [], np.bincount(nearest, minlength=len(places))
        elif not isinstance(column, DateColumn) and column.is_boolean:
            self.labels = [str(bool(place)) for place in places]
        else:
            self.labels = [f"{place:.10g}" for place in places]
        self.values = np.full((len(places), data.shape[1]), np.nan)
        self.values[:, 0] = places
        if column.has_gaps:
            self.values[:, -1] = 0
        if gaps.any():
            self.values = np.vstack([self.values, data[gaps.argmax()]])
            self.labels, counts = [*self.labels, MISSING], np.append(counts, gaps.sum())
        self.shares = counts / counts.sum()


def _dependence(model: KAN, rows: Array, inputs: NDArray[np.intp], settings: Array) -> Array:
    """`(settings, outputs)`: the mean output over the rows, with each setting of these inputs."""
    if model.depth == 1:  # the other inputs only add a constant
        rows = rows[np.isnan(settings).any() | (np.arange(len(rows)) == 0)]
    changed = np.repeat(rows[None], len(settings), axis=0)
    changed[..., inputs] = np.where(np.isnan(settings[:, None]), rows[:, inputs], settings[:, None])
    outputs = outputs_of(model, changed.reshape(-1, rows.shape[1]))
    return outputs.reshape(len(settings), len(rows), -1).mean(1)
