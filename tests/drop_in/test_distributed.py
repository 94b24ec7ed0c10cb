"""Two gloo ranks on loopback against one process."""

import copy
import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import kan_kernels as kk
from tests.drop_in.layers import LAYERS, lively


def make_model():
    torch.manual_seed(0)
    return lively(nn.Sequential(*(make(5, 5) for make in LAYERS.values()))).double()


def train(model, x):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(3):
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()


def check_training(rank, x):
    alone = make_model()
    train(alone, x)

    replicated = make_model()
    replicated[0].knots.mul_(1 + rank)  # the broadcast must replace these
    train(nn.parallel.DistributedDataParallel(replicated), x.chunk(2)[rank])
    torch.testing.assert_close(replicated.state_dict(), alone.state_dict())

    sharded, mesh = make_model(), init_device_mesh("cpu", (2,))
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh)
    train(sharded, x.chunk(2)[rank])
    for name, parameter in sharded.named_parameters():
        torch.testing.assert_close(parameter.full_tensor(), alone.get_parameter(name))

    alone[0].update_grid(x, "local")
    sharded[0].update_grid(x.chunk(2)[rank], dist.group.WORLD)
    torch.testing.assert_close(sharded(x), alone(x))


def check_two_forward_passes(rank, x):
    """DDP rewrites every buffer before each forward pass, while the first one's graph is alive."""
    networks = (kk.KAN([5, [2, 1], 5], seed=0), kk.MRBFN([5, 4, 5], seed=0))
    alone = nn.Sequential(make_model(), *networks).double()
    options = {"broadcast_buffers": False} if torch.__version__ < "2.13" else {}
    replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(alone), **options)
    for model in (alone, replicated):
        (model(x) - model(-x)).square().mean().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (alone, replicated)))


def check_grid_update(rank, x):
    layer = lively(kk.FusedKANLayer(5, 3, dtype=torch.float64))
    alone = copy.deepcopy(layer)
    for cut in (7, 0):  # unequal shares, and a rank with no rows
        alone.update_grid(x + cut, "local")
        layer.update_grid((x + cut).tensor_split([cut])[rank], dist.group.WORLD)
        torch.testing.assert_close(layer.state_dict(), alone.state_dict(), rtol=0, atol=0)

    spoiled = x.clone()
    spoiled[0, 2] = torch.nan if rank else 0
    with pytest.raises(ValueError, match="column 2"):  # on both ranks, so that neither hangs
        layer.update_grid(spoiled, dist.group.WORLD)


def check_that_ranks_cannot_drift_apart(rank, x):
    model = kk.KAN([5, 3, 1], seed=0, base_fun="zero", dtype=torch.float64)
    alone = copy.deepcopy(model)
    for module in (model, kk.FusedKANLayer(5, 3), kk.FusedKANConv1d(40, 2, 3)):
        with pytest.raises(ValueError, match="needs process_group"):
            module.update_grid(x)
    alone.update_grid(x, "local")
    model.update_grid(x.chunk(2)[rank], dist.group.WORLD)
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=1e-4, atol=1e-4)
    if rank:  # a fit is this process's own, so it waits for no other
        model.fit(3 * x, x[:, 0], opt="Adam", steps=2, progress=False)


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=10)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    torch.manual_seed(1)
    x = torch.randn(40, 5, dtype=torch.float64)
    check_training(rank, x)
    check_two_forward_passes(rank, x)
    check_grid_update(rank, x)
    check_that_ranks_cannot_drift_apart(rank, x)
    dist.destroy_process_group()
    store.with_name(f"done-{rank}").touch()
    os._exit(0)  # a gloo thread that outlives the interpreter can abort the process


def test_ddp_fsdp_and_joint_grid_updates(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
    assert len(list(tmp_path.glob("done-*"))) == 2
