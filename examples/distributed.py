"""Several processes: `torchrun --standalone --nproc-per-node=2 examples/distributed.py`."""

import os

import torch
import torch.distributed as dist
from torch import nn

import kan_kernels as kk

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")

torch.manual_seed(dist.get_rank())  # each rank has rows of its own
x = 6 * torch.rand(1000, 2, device=device) - 3
y = torch.sin(x[:, :1]) + 0.2 * x[:, 1:] ** 2

layers = nn.Sequential(kk.FusedKANLayer(2, 5), kk.FusedKANLayer(5, 1)).to(device)
model = nn.parallel.DistributedDataParallel(layers)
optimiser = torch.optim.Adam(model.parameters(), 0.01)

for step in range(300):
    if step in (0, 50):  # with the group, every rank gets the same knots, from all the rows
        hidden = x
        for layer in layers:
            layer.update_grid(hidden, process_group=dist.group.WORLD)
            hidden = layer(hidden)
    optimiser.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimiser.step()

if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} ranks reached an RMSE of {loss.sqrt():.4f}")
assert loss.sqrt() < 0.05
dist.destroy_process_group()
