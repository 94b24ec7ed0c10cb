import copy
import functools
import math

import numpy as np
import pytest
import torch

from kan_kernels.models.fastkan import FastKAN
from kan_kernels.models.kan import KAN
from kan_kernels.models.rbf import MRBFN, RBFN
from kan_kernels.workflow.data import create_dataset

QUIET = {"progress": False}


def exp_sin(x):
    return torch.exp(torch.sin(math.pi * x[:, 0]) + x[:, 1] ** 2)


def dataset(f, n_var, rows=300, seed=0, **options):
    options = {"dtype": torch.float64, "train_num": rows, "test_num": rows} | options
    return create_dataset(f, n_var, seed=seed, **options)


def model64(width, grid=5, seed=0, **options):
    return KAN(width, grid, seed=seed, dtype=torch.float64, **options)


def rmse(model, x, y):
    with torch.no_grad():
        output = model(x).double()
    return float((output - torch.as_tensor(y).reshape(output.shape)).square().mean().sqrt())


def held_out_rmse(model, data):
    return rmse(model, data["test_input"], data["test_label"])


def state(model):
    return copy.deepcopy(model.state_dict())


def same_state(model, before):
    now = model.state_dict()
    return now.keys() == before.keys() and all(torch.equal(now[k], before[k]) for k in now)


@functools.cache
def _fitted_exp_sin():
    data, model = dataset(exp_sin, 2, 500), model64([2, 1, 1], 20)
    model.fit(data, **QUIET)
    return model, data


def fitted_exp_sin():
    return copy.deepcopy(_fitted_exp_sin())


NETWORKS = {
    "KAN": lambda inputs, seed=0: KAN([inputs, 2, 1], 4, seed=seed),
    "FastKAN": lambda inputs, seed=0: FastKAN([inputs, 3, 1], seed=seed, layernorm=False),
    "RBFN": lambda inputs, seed=0: RBFN([inputs, 40, 1], seed=seed),
    "MRBFN": lambda inputs, seed=0: MRBFN([inputs, 16, 8, 1], seed=seed),
}
each_network = pytest.mark.parametrize("build", NETWORKS.values(), ids=NETWORKS)


def quick_fit(model, x, y, **options):
    """The model after its default kind of fit, cut short."""
    short = {KAN: {"restarts": 1, "steps": 15}, RBFN: {}}.get(type(model), {"steps": 4})
    model.fit(x, y, **short | options, **QUIET)
    return model


def table(rows=300, seed=0):
    """Two tame columns, and smooth labels."""
    x = np.random.default_rng(seed).uniform(-1, 1, (rows, 2))
    return x, np.cos(2 * x[:, 0]) + x[:, 1]


def unexplained(model, x, y):
    """The share of the labels' variance that the predictions miss."""
    return np.mean((model.predict(x)[:, 0] - y) ** 2) / np.var(y)
