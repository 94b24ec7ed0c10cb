"""Networks of radial basis functions."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kan_kernels.data.datasets import read_dataset
from kan_kernels.data.sampling import bounded_rows
from kan_kernels.layers.base import Device
from kan_kernels.layers.rbf import FusedRBFLayer
from kan_kernels.models.network import Network
from kan_kernels.optim.loop import History, Step, run_steps
from kan_kernels.optim.losses import Loss

CONNECTIONS = ("plain", "residual", "dense")
MAX_SOLVED_CENTRES = 20_000  # the classic fit's two matrices then take 6.4 GB
_PAIRS_AT_ONCE = 1 << 22


class MRBFN(Network):
    """RBF layers of the sizes `width[1:-1]`, and a linear read-out; `options` go to each layer.

    With `connections="residual"`, each block adds its input, through a Linear where the widths
    differ. With "dense", each block reads the input and all earlier blocks' outputs, and all of
    them together go through a Linear and Mish before the read-out.
    """

    def __init__(
        self,
        width: Sequence[int],
        connections: str = "plain",
        *,
        seed: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(width, 3, dtype)
        if connections not in CONNECTIONS:
            raise ValueError(f"connections must be one of {CONNECTIONS}, got {connections!r}")
        self.connections = connections
        with self.building(seed, device):
            self.layers, self.shortcuts = nn.ModuleList(), nn.ModuleList()
            size = self.in_features
            for count in self.width[1:-1]:
                self.layers.append(FusedRBFLayer(size, count, dtype=dtype, **options))
                if connections == "residual":
                    same = size == count
                    self.shortcuts.append(
                        nn.Identity() if same else nn.Linear(size, count, dtype=dtype)
                    )
                size = size + count if connections == "dense" else count
            if connections == "dense":
                self.mix = nn.Linear(size, count, dtype=dtype)
            self.read_out = nn.Linear(count, self.out_features, dtype=dtype)

    def standard_forward(self, x: Tensor) -> Tensor:
        last: Any = self.layers[-1]
        if self.connections == "plain" and type(self.read_out) is nn.Linear:
            return last.read_out(self._through(x, len(self.layers) - 1), self.read_out)
        x = self._through(x, len(self.layers))
        return self.read_out(F.mish(self.mix(x)) if self.connections == "dense" else x)

    @torch.no_grad()
    def init_from_data(self, x: Any) -> None:
        """Put each layer's centres, by k-means, on what `(..., in)` data becomes before it."""
        self.adapt(self.standardised(x).reshape(-1, self.in_features))

    def adapt(self, x: Tensor) -> None:
        x = x[bounded_rows(x, max(4096, 64 * max(self.width[1:-1])))]
        self._place(x, lambda layer, rows: layer.init_from_data(rows, self.seed))

    @torch.no_grad()
    def initialise(self) -> None:
        """A deeper layer's inputs lie on a thin sheet, which standard-normal centres would miss."""

        def on_the_sheet(layer: FusedRBFLayer, rows: Tensor) -> None:
            if layer is not self.layers[0]:
                layer.centres.copy_(rows[: layer.out_features])
                layer.log_sigmas.copy_(rows.float().var(0).sum().clamp(min=1e-6).log())

        if len(self.layers) > 1:
            x = torch.randn(max(64, *self.width[2:-1]), self.in_features)
            self._place(x.to(self.read_out.weight), on_the_sheet)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, connections={self.connections!r}"

    def _place(self, x: Tensor, place: Callable[[Any, Tensor], None]) -> None:
        for index, layer in enumerate(self.layers):
            place(layer, x)
            x = self._block(index, x) if index + 1 < len(self.layers) else x

    def _through(self, x: Tensor, count: int) -> Tensor:
        for index in range(count):
            x = self._block(index, x)
        return x

    def _block(self, index: int, x: Tensor) -> Tensor:
        y = self.layers[index](x)
        if self.connections == "residual":
            y = y + self.shortcuts[index](x)
        return torch.cat([x, y], -1) if self.connections == "dense" else y


class RBFN(MRBFN):
    """One RBF layer and a linear read-out: `width` is `[in, centres, out]`."""

    def __init__(self, width: Sequence[int], **options: Any) -> None:
        super().__init__(width, "plain", **options)
        if len(self.width) != 3:
            raise ValueError(f"width must be [in, centres, out], got {width!r}: use MRBFN")

    def fit(
        self, dataset: Any, labels: Any = None, *, ridge: float = 1e-8, **options: Any
    ) -> History:
        """The classic fit, from scratch: centres by k-means, then the read-out by least squares.

        `ridge` is relative to the features' mean square. Any of `opt`, `steps`, `lr`, `batch` and
        `loss_fn` trains every parameter by gradient instead, as `MRBFN.fit` does.
        """
        if options.keys() - {"metrics", "progress"}:
            return super().fit(dataset, labels, **options)
        if not 0 <= ridge < math.inf:
            raise ValueError(f"ridge must be a number from 0 up, got {ridge!r}")
        if self.width[1] > MAX_SOLVED_CENTRES:
            raise ValueError(
                f"the classic fit takes at most {MAX_SOLVED_CENTRES} centres, not {self.width[1]}; "
                'use opt="Adam"'
            )
        like = self.read_out.weight
        data = read_dataset(dataset, labels, self.in_features, like.device)
        loss = Loss(data, self.out_features, like.dtype, None)

        def solve() -> Iterator[Step]:
            self.meet_data(loss)
            self._solve(loss, ridge)
            yield Step()

        return run_steps(self, loss, solve(), 1, options.get("metrics"), progress=False)

    @torch.no_grad()
    def _solve(self, loss: Loss, ridge: float) -> None:
        x, labels, _ = loss.data.train
        count = self.width[1]
        sums = x.new_zeros(count + 1, count + 1 + self.out_features, dtype=torch.float64)
        size = max(_PAIRS_AT_ONCE // count, 256)
        for rows, targets in zip(x.split(size), labels.split(size), strict=True):
            features = F.pad(self.layers[0](self.standardised(rows)).double(), (0, 1), value=1)
            targets = (loss.dense_labels(targets) - self.output_shift) / self.output_scale
            sums.addmm_(features.T, torch.cat([features, targets], 1))
        gram, right = sums.tensor_split([count + 1], 1)
        diagonal = gram.diagonal()[:count]
        diagonal += max(ridge, 1e-12) * diagonal.mean()  # the floor keeps equal centres solvable
        solution = right.cholesky_solve(torch.linalg.cholesky(gram))
        self.read_out.weight.copy_(solution[:count].T)
        self.read_out.bias.copy_(solution[count])
