import copy
import functools
import math

import torch

from kan_kernels.models.kan import KAN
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
