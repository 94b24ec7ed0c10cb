"""What the FastKAN and RBF networks share: the data's units, and `fit`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kan_kernels.bases.options import compute_dtype
from kan_kernels.data.checks import positive_int
from kan_kernels.data.tables import as_tensor
from kan_kernels.functional.arguments import check_width
from kan_kernels.layers.base import Device, FusedLayer
from kan_kernels.optim.descent import fit_module
from kan_kernels.optim.loop import History
from kan_kernels.optim.losses import Loss
from kan_kernels.workflow.data import check_no_strays


class Network(FusedLayer):
    """Subclasses build their layers inside `building()`, and define `standard_forward`."""

    input_shift: Tensor
    input_scale: Tensor
    output_shift: Tensor
    output_scale: Tensor
    starting_values: Tensor  # one entry of each parameter, to tell whether anything trained them

    def __init__(self, width: Sequence[int], least_levels: int, dtype: torch.dtype | None) -> None:
        if not hasattr(width, "__len__") or len(width) < least_levels:
            raise ValueError(f"width must list at least {least_levels} sizes, got {width!r}")
        sizes = [positive_int("each width", size) for size in width]
        super().__init__(sizes[0], sizes[-1], dtype)
        self.width = sizes
        self.feature_names: list[str] | None = None

    @contextmanager
    def building(self, seed: int | None, device: Device) -> Iterator[None]:
        """Draws the weights on the CPU. A `seed` leaves torch's generator as it was."""
        self.seed = 0 if seed is None else positive_int("seed", seed, 0)
        target = torch.get_default_device() if device is None else torch.device(device)
        with torch.random.fork_rng([], enabled=seed is not None):
            if seed is not None:
                torch.default_generator.manual_seed(self.seed)
            with torch.device("meta" if target.type == "meta" else "cpu"):
                yield
                self._start()
        self.to(target)

    def initialise(self) -> None:
        """Improve on the layers' own starting values."""

    def adapt(self, x: Tensor) -> None:
        """Suit an untrained network to standardised training inputs."""

    def standard_forward(self, x: Tensor) -> Tensor:
        """The network between standardised inputs and outputs."""
        raise NotImplementedError

    def forward(self, input: Any) -> Tensor:
        y = self.standard_forward(self.standardised(input))
        return torch.addcmul(self.output_shift, y, self.output_scale).to(y.dtype)

    def standardised(self, input: Any) -> Tensor:
        x = input
        if not isinstance(x, Tensor):
            x = as_tensor("x", input, self.feature_names).to(self.input_shift.device)
        check_width(x, self.in_features)
        rows = (x - self.input_shift) / self.input_scale
        return rows.to(next(self.parameters()).dtype)

    def fit(self, dataset: Any, labels: Any = None, **options: Any) -> History:
        """Train in place on a dictionary as from `create_dataset`, or on inputs and labels.

        The options `opt` ("auto", "Adam" or "LBFGS"), `steps`, `lr`, `batch`, `loss_fn`, `metrics`
        and `progress` are those of `KAN.fit`. An untrained network first takes the data's units.
        """
        options = {"seed": self.seed, **options, "names": self.feature_names}
        sizes = (self.in_features, self.out_features)
        return fit_module(self, *sizes, dataset, labels, prepare=self._prepare, **options)

    @torch.no_grad()
    def meet_data(self, loss: Loss) -> None:
        x = loss.data.train.x.double()
        check_no_strays(x, loss.data.names)
        varies = x.amax(0) > x.amin(0)
        self.input_shift.copy_(x.mean(0))
        self.input_scale.copy_(x.std(0, correction=0).where(varies, 1))
        regression = loss.kind == "squared"  # other losses may not read the outputs as labels
        self.output_shift.copy_(loss.centre * regression)
        self.output_scale.copy_(loss.scale if regression else torch.ones(()))
        self.adapt(self.standardised(x))
        self.feature_names = loss.data.names

    def reset_parameters(self) -> None:
        for module in self.modules():
            if module is not self and hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]
        self._start()

    def extra_repr(self) -> str:
        return f"width={self.width}"

    def _prepare(self, loss: Loss) -> None:
        now = self._first_entries()
        if torch.equal(now, self.starting_values.to(now.dtype)):
            self.meet_data(loss)

    def _start(self) -> None:
        self.initialise()
        first = self._first_entries()
        first = first.to(compute_dtype(first.dtype))
        for side, size in (("input", self.in_features), ("output", self.out_features)):
            self.register_buffer(f"{side}_shift", first.new_zeros(size))
            self.register_buffer(f"{side}_scale", first.new_ones(size))
        self.register_buffer("starting_values", first)

    def _first_entries(self) -> Tensor:
        return torch.stack([weight.detach().flatten()[0] for weight in self.parameters()])
