"""The cases for the B-spline layer. A shape is (batch, in, out, grid)."""

import copy
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn

import kan_kernels as kk
from benchmarks.case import Case, Contender, Setting, compiled, inference, parameters_of, training
from benchmarks.measure import Job
from benchmarks.products import products
from benchmarks.spline_peers import (
    ClosedFormKANLayer,
    DenseKANLayer,
    PlainGroupKANLayer,
    PykanLayer,
    dense_basis,
    inkan_layer,
)
from kan_kernels.backends import cpu

_PYKAN_MOST_EDGE_VALUES = 2e7  # it keeps several batch x in x out tensors


def spline_layer(setting: Setting, *shape: int, **options: object) -> kk.FusedKANLayer:
    """Without a bias, which the peers lack, and with splines as large as the base branch."""
    _, in_features, out_features, grid = shape
    layer = kk.FusedKANLayer(
        in_features, out_features, False, grid_size=grid, **setting.like, **options
    )
    nn.init.normal_(layer.coefficients, std=in_features**-0.5 * 5 / grid)
    return layer


def is_even_cubic(layer: kk.FusedKANLayer | kk.GroupKANLayer) -> bool:
    steps = layer.knots.diff()
    return layer.spline_order == 3 and torch.allclose(steps, steps.mean(), rtol=1e-2)


def closed_form_peers(layer: kk.FusedKANLayer) -> dict[str, Contender]:
    """The strongest peers, for the layers that have a closed form."""
    each = products(layer.knots.device.type).items() if is_even_cubic(layer) else ()
    return {
        f"closed form compiled{ending}": compiled(ClosedFormKANLayer(layer, product))
        for ending, product in each
    }


def fast_peers(layer: kk.FusedKANLayer, thorough: bool) -> dict[str, Contender]:
    peers: dict[str, Contender] = {"dense": DenseKANLayer(layer)}
    if find_spec("inkan") and is_even_cubic(layer):
        peers["inkan"] = inkan_layer(layer)
        if thorough:
            peers["inkan dense"] = inkan_layer(layer, basis_mode="dense", contraction="dense")
    return peers


def eager_peers(layer: kk.FusedKANLayer, batch: int, thorough: bool) -> dict[str, Contender]:
    peers = fast_peers(layer, thorough)
    small = batch * layer.spline_scale.numel() <= _PYKAN_MOST_EDGE_VALUES
    if find_spec("kan") and small:
        peers["pykan"] = PykanLayer(layer)
    return peers


def all_peers(layer: kk.FusedKANLayer, batch: int, thorough: bool) -> dict[str, Contender]:
    peers = eager_peers(layer, batch, thorough)
    eager_only = ("pykan",) if thorough else ("pykan", "dense")
    peers |= {f"{name} compiled": compiled(peers[name]) for name in peers if name not in eager_only}
    return peers | closed_form_peers(layer)


def spline(setting: Setting, *shape: int) -> Case:
    layer = spline_layer(setting, *shape)
    peers = all_peers(layer, shape[0], setting.thorough)
    linear = nn.Linear(*shape[1:3], **setting.like)
    return Case(str(shape), setting.uniform(*shape[:2]), layer, peers, {"nn.Linear": linear})


class _OnBackend(nn.Module):
    def __init__(self, layer: nn.Module, backend: str) -> None:
        super().__init__()
        self.layer, self.backend = layer, backend

    def forward(self, x: Tensor) -> Tensor:
        with kk.use_backend(self.backend):
            return self.layer(x)


def candidates(setting: Setting, *shape: int) -> Case:
    """A training step on the back end that is chosen, on each one forced, and of the best peers."""
    layer = spline_layer(setting, *shape)
    peers = fast_peers(layer, thorough=False) | {"closed form": ClosedFormKANLayer(layer)}
    peers |= {f"{name} compiled": compiled(peer) for name, peer in peers.items()}
    backends = ("cpu", "dense") if setting.device == "cpu" else ("triton", "cuda", "dense")
    yardsticks: dict[str, Contender] = {f"on {name}": _OnBackend(layer, name) for name in backends}
    yardsticks["nn.Linear"] = nn.Linear(*shape[1:3], **setting.like)
    x = setting.uniform(*shape[:2])
    return Case(str(shape), x, layer, peers, yardsticks, {"training": training})


def no_compiler(setting: Setting, *shape: int) -> Case:
    """Ours as an install without a compiler runs it, against the peer that needs none either."""

    def training_without_cpp(contender: Contender, x: Tensor) -> Job:
        job = training(contender, x)

        def run() -> Tensor:
            absence, cpu.ABSENCE = cpu.ABSENCE, "this benchmark turns the C++ kernels off"
            try:
                return job()
            finally:
                cpu.ABSENCE = absence

        return run

    layer = spline_layer(setting, *shape)
    x, modes = setting.uniform(*shape[:2]), {"training": training_without_cpp}
    return Case(str(shape), x, layer, {"dense": DenseKANLayer(layer)}, modes=modes)


def uneven(setting: Setting, *shape: int) -> Case:
    x = setting.uniform(*shape[:2])
    even = spline_layer(setting, *shape)
    layer = copy.deepcopy(even)
    layer.update_grid(x**3)
    return Case(str(shape), x, layer, {}, {"even knots": even})


def basis(setting: Setting, batch: int, in_features: int, grid: int) -> Case:
    knots = spline_layer(setting, batch, in_features, 1, grid).knots

    def dense(x: Tensor) -> Tensor:
        return dense_basis(x.to(knots.dtype), knots, 3).to(x.dtype)

    ours = partial(kk.functional.bspline_basis, knots=knots, spline_order=3)
    peers = {"dense": dense, "dense compiled": compiled(dense)}
    return Case(str((batch, in_features, grid)), setting.uniform(batch, in_features), ours, peers)


def laplacian_step(network: Contender, x: Tensor) -> Job:
    """The gradient of the mean squared Laplacian by every parameter."""
    x = x.detach().requires_grad_()
    parameters = parameters_of(network)

    def step() -> Tensor:
        (slope,) = torch.autograd.grad(network(x).sum(), x, create_graph=True)
        laplacian = sum(
            torch.autograd.grad(slope[:, axis].sum(), x, create_graph=True)[0][:, axis]
            for axis in range(x.shape[1])
        )
        torch.autograd.grad(laplacian.square().mean(), parameters, allow_unused=True)
        return laplacian.detach()

    return step


def pinn(setting: Setting, batch: int, *width: int) -> Case:
    """torch.compile cannot differentiate twice, so the peers run eagerly."""
    layers = [
        spline_layer(setting, batch, *pair, 5) for pair in zip(width, width[1:], strict=False)
    ]
    for layer in layers:  # keeps the hidden values on the grid
        layer.spline_scale.data.mul_(0.2)
        layer.base_weight.data.mul_(0.2)
    stacks = [eager_peers(layer, batch, thorough=True) for layer in layers]
    names = [name for name in stacks[0] if all(name in stack for stack in stacks)]
    peers = {name: nn.Sequential(*(stack[name] for stack in stacks)) for name in names}
    x, modes = setting.uniform(batch, width[0]), {"Laplacian step": laplacian_step}
    return Case(f"{batch}, {list(width)}", x, nn.Sequential(*layers), peers, modes=modes)


def grid_update(setting: Setting, *shape: int) -> Case:
    def update(layer: nn.Module, x: Tensor) -> Job:
        def job() -> Tensor:
            is_pykan = isinstance(layer, PykanLayer)
            (layer.peer.update_grid_from_samples if is_pykan else layer.update_grid)(x)
            return layer(x[:64]).detach()

        return job

    layer = spline_layer(setting, *shape)
    layer.coefficients.data.copy_(layer.coefficients[:, :1])  # every grid holds a constant exactly
    peers = {"pykan": PykanLayer(layer)} if find_spec("kan") else {}
    return Case(str(shape), setting.uniform(*shape[:2]), layer, peers, modes={"update": update})


class _Penalised(nn.Module):
    def __init__(self, layer: kk.FusedKANLayer) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x).square().mean() + 1e-3 * self.layer.sparsity_penalty(x)


class _Unpenalised(_Penalised):
    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x).square().mean()


def penalty(setting: Setting, *shape: int) -> Case:
    layer = spline_layer(setting, *shape)
    x, plain = setting.uniform(*shape[:2]), {"no penalty": _Unpenalised(layer)}
    return Case(str(shape), x, _Penalised(layer), {}, plain, {"training": training})


def group(setting: Setting, batch: int, *sizes: int, **options: int) -> Case:
    layer = kk.GroupKANLayer(*sizes, **setting.like, **options)
    peers: dict[str, Contender] = {"plain": PlainGroupKANLayer(layer)}
    for ending, product in products(setting.device).items():
        peer = PlainGroupKANLayer(layer, is_even_cubic(layer), product)
        peers[f"plain compiled{ending}"] = compiled(peer)
    x, linear = setting.uniform(batch, sizes[0]), nn.Linear(*sizes, **setting.like)
    return Case(str((batch, *sizes)), x, layer, peers, {"nn.Linear": linear})


def network(setting: Setting, batch: int, *width: int) -> Case:
    """A `KAN` beside its own layers, without the units, masks and gains around them."""
    model = kk.KAN(list(width), seed=0, **setting.like)
    bare = {"bare layers": nn.Sequential(*(block.splines for block in model.blocks))}
    return Case(f"{batch}, {list(width)}", setting.uniform(batch, width[0]), model, {}, bare)


def onnx(setting: Setting, batch: int, grid: int, *width: int) -> Case:
    """A `KAN` in ONNX Runtime, beside the same model on our kernels."""
    import onnxruntime

    model, x = kk.KAN(list(width), grid=grid, seed=0).eval(), setting.uniform(batch, width[0])
    program = torch.onnx.export(model, (x,), input_names=["x"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin through the other contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)

    def exported(x: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"x": x.numpy()})[0])

    torch.testing.assert_close(exported(x), model(x))
    label, modes = f"{batch}, {list(width)}, grid {grid}", {"forward": inference}
    return Case(label, x, exported, {}, {"our kernels": model}, modes)
