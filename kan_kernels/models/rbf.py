"""Networks of radial basis functions."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kan_kernels.bases.options import compute_dtype
from kan_kernels.data.archive import Header
from kan_kernels.data.datasets import Data, Split
from kan_kernels.data.kmeans import rows_for_centres
from kan_kernels.data.loaders import Loader
from kan_kernels.data.sampling import bounded_rows, seeded
from kan_kernels.data.tables import Table
from kan_kernels.layers.base import Device, Generator, is_editable, new_linear, reset_linear
from kan_kernels.layers.rbf import FusedRBFLayer
from kan_kernels.models.network import Network, drawing_device
from kan_kernels.optim.loop import History, Reporting, Step, outputs_of
from kan_kernels.optim.losses import Loss
from kan_kernels.workflow import training
from kan_kernels.workflow.storage import DTYPES

CONNECTIONS = ("plain", "residual", "dense")
MAX_SOLVED_CENTRES = 20_000  # the classic fit's two matrices then take 6.4 GB
_PAIRS_AT_ONCE = 1 << 22
_SHEET_ROWS = 256  # random inputs that show where a new network's hidden values lie
_LARGEST_SPREAD = 1.1  # of those inputs, so that standard-normal ones are well among them
_NARROWEST = 0.1  # a deeper unit's squared width, as a share of the widest one's
_LEAST_VARIANCE = 1e-6
_FACTORS = [2 ** (step / 4) for step in range(25)]  # tried between class scores and logits


class MRBFN(Network):
    """Layers of radial basis functions, and then a linear read-out.

    Args:
        width: the inputs, each layer's number of centres, and the outputs.
        connections: "plain" chains the layers. With "residual", each adds its input, through a
            Linear where the widths differ. With "dense", each reads the input and all earlier
            outputs, and all of those go through a Linear and Mish before the read-out.
        seed: fixes the starting weights and every later fit. None draws it from torch's generator.
        options: go to each `FusedRBFLayer`.

    Example:
        >>> kk.MRBFN([4, 16, 16, 2], "residual")(torch.rand(10, 4)).shape
        torch.Size([10, 2])
    """

    kind = "MRBFN"
    options = ("connections",)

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
        super().__init__(width, 3, seed, dtype)
        if connections not in CONNECTIONS:
            raise ValueError(f"connections must be one of {CONNECTIONS}, got {connections!r}")
        self.connections = connections
        place, generator = drawing_device(device), seeded(self.seed)

        def linear(inputs: int, outputs: int) -> nn.Linear:
            layer = new_linear(inputs, outputs, True, place, dtype)
            reset_linear(layer, generator)
            return layer

        self.layers, self.shortcuts = nn.ModuleList(), nn.ModuleList()
        size = self.in_features
        for count in self.width[1:-1]:
            self.layers.append(
                FusedRBFLayer(size, count, place, dtype, generator=generator, **options)
            )
            if connections == "residual":
                self.shortcuts.append(nn.Identity() if size == count else linear(size, count))
            size = size + count if connections == "dense" else count
        if connections == "dense":
            self.mix = linear(size, count)
        self.read_out = linear(count, self.out_features)
        self._start_deeper_layers(generator)
        self.finish_building(device)

    @property
    def rbf_layers(self) -> list[FusedRBFLayer]:
        return list(self.layers)  # type: ignore[arg-type]

    def standard_forward(self, x: Tensor) -> Tensor:
        last = self.layers[-1]
        if self.connections == "plain" and isinstance(last, FusedRBFLayer):
            return last.read_out(self._through(x, len(self.layers) - 1), self.read_out)
        x = self._through(x, len(self.layers))
        return self.read_out(F.mish(self.mix(x)) if self.connections == "dense" else x)

    @torch.no_grad()
    def init_from_data(self, x: Table) -> None:
        """Put each layer's centres, by k-means, on what the data has become before that layer.

        Args:
            x: `(..., in)` data. `fit` does this itself, so call it only before a loop of your own.

        Example:
            >>> model = kk.RBFN([1, 2, 1])
            >>> model.init_from_data([[10.0], [10.0], [30.0]])
            >>> sorted(model.layers[0].centres.round().flatten().tolist())
            [10.0, 30.0]
        """
        self._place_centres(self.read(x).reshape(-1, self.in_features), self.rbf_layers)

    def adapt(self, x: Tensor) -> None:
        editable = [each for each in self.rbf_layers if is_editable(each, "centres", "log_sigmas")]
        self._place_centres(x, [layer for layer in editable if layer.centres.requires_grad])

    def resume(self, x: Tensor) -> None:
        """Centres that agree on a column, as it was constant, are at a saddle once it varies."""
        super().resume(x)
        first = self.rbf_layers[0]
        if first.out_features > 1 and is_editable(first, "centres") and first.centres.requires_grad:
            centres = first.centres
            rows = torch.randint(len(x), (len(centres),), generator=seeded(self.seed), device="cpu")
            centres.copy_(self.normalise(x[rows]).where((centres == centres[0]).all(0), centres))

    def reset_layers(self, generator: Generator) -> None:
        for module in self.modules():
            if isinstance(module, FusedRBFLayer):
                module.reset_parameters(generator)
            elif isinstance(module, nn.Linear):
                reset_linear(module, generator)
        self._start_deeper_layers(generator)

    def architecture(self) -> Header:
        first = self.rbf_layers[0]
        options = {"kernel": first.kernel, "per_dimension_sigma": first.log_sigmas.dim() == 2}
        return {**super().architecture(), "connections": self.connections, "options": options}

    @classmethod
    def from_architecture(cls, header: Header, tensors: dict[str, Tensor]) -> "MRBFN":
        model, dtype = cls.__new__(cls), DTYPES[header["dtype"]]
        shape = (header["width"], header["connections"])
        MRBFN.__init__(model, *shape, seed=0, device="cpu", dtype=dtype, **header["options"])
        return model

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, connections={self.connections!r}"

    def _place_centres(self, x: Tensor, layers: list[FusedRBFLayer]) -> None:
        x = self.normalise(x[bounded_rows(x, rows_for_centres(max(self.width[1:-1])))])
        for layer, rows in self._layer_inputs(x):
            if layer in layers:
                layer.init_from_data(rows, self.seed)

    @torch.no_grad()
    def _start_deeper_layers(self, generator: Generator) -> None:
        """Put the deeper layers' centres near what inputs of any size up to normal ones become.

        Such values lie on a thin sheet that standard-normal centres would miss. The widths vary:
        wide units answer wherever on the sheet the data falls, and narrow ones amplify its detail.
        """
        weight = self.read_out.weight
        if len(self.layers) == 1 or weight.is_meta:
            return

        def empty(*shape: int) -> Tensor:
            return weight.new_empty(shape, dtype=compute_dtype(weight.dtype))

        count = max(_SHEET_ROWS, *self.width[2:-1])
        sizes = empty(count, 1).uniform_(0, _LARGEST_SPREAD, generator=generator)
        x = sizes * empty(count, self.in_features).normal_(generator=generator)
        for layer, rows in itertools.islice(self._layer_inputs(x.to(weight)), 1, None):
            shares = _NARROWEST ** empty(layer.out_features, 1).uniform_(generator=generator)
            variances = shares * rows.to(shares).var(0).sum().clamp(min=_LEAST_VARIANCE)
            # Off the sheet, each centre has a slope in a direction of its own.
            directions = F.normalize(empty(*layer.centres.shape).normal_(generator=generator))
            layer.centres.copy_(rows[: layer.out_features] + variances.sqrt() * directions)
            layer.log_sigmas.view(layer.out_features, -1).copy_((2 * variances).log())

    def _layer_inputs(self, x: Tensor) -> Iterator[tuple[FusedRBFLayer, Tensor]]:
        """Each layer with its inputs. Changes to a layer reach the inputs of the later ones."""
        for index, layer in enumerate(self.rbf_layers):
            x = self._block(index - 1, x) if index else x
            yield layer, x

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
    """One layer of radial basis functions and a linear read-out.

    Args:
        width: `[in, centres, out]`.
        options: those of `MRBFN`, but for `connections`.

    Example:
        >>> x = torch.linspace(0, 6, 100)
        >>> kk.RBFN([1, 12, 1], seed=0).fit(x, x.sin())["train_loss"][-1] < 0.01
        True
    """

    kind = "RBFN"

    def __init__(self, width: Sequence[int], **options: Any) -> None:
        super().__init__(width, "plain", **options)
        if len(self.width) != 3:
            raise ValueError(f"width must be [in, centres, out], got {width!r}: use MRBFN")

    def fit(
        self,
        dataset: Data | Loader,
        labels: Table | None = None,
        *,
        sample_weight: Table | None = None,
        ridge: float = 1e-8,
        **options: Any,
    ) -> History:
        """The classic fit, from scratch: centres by k-means, then the read-out by least squares.

        Args:
            dataset, labels, sample_weight: as for `MRBFN.fit`.
            ridge: the penalty on the read-out's weights, relative to the features' mean square.
            options: any of `opt`, `steps`, `lr`, `batch`, `weight_decay` and `loss_fn` trains every
                parameter by gradient instead, as `MRBFN.fit` does. So does a parametrized read-out.
        """
        is_solvable = isinstance(self.read_out, nn.Linear) and is_editable(
            self.read_out, "weight", "bias"
        )
        if options.keys() - {"metrics", "progress"} or not is_solvable:
            return super().fit(dataset, labels, sample_weight=sample_weight, **options)
        if not 0 <= ridge < math.inf:
            raise ValueError(f"ridge must be a number from 0 up, got {ridge!r}")
        if self.width[1] > MAX_SOLVED_CENTRES:
            raise ValueError(
                f"the classic fit takes at most {MAX_SOLVED_CENTRES} centres, not {self.width[1]}; "
                'use opt="Adam"'
            )
        task = training.read_task(
            self, self.out_features, dataset, labels, sample_weight, None, None
        )
        loss = task.loss.to(self.device)

        def solve() -> Iterator[Step]:
            parts = (
                [loss.data.train] if task.stream is None else map(loss.read, task.stream.batches())
            )
            self._solve(loss, parts, ridge)
            yield Step()

        reporting = Reporting(options.get("metrics"), progress=False)
        return training.train(self, loss, lambda: self.take_units(loss), solve, 1, reporting)

    @torch.no_grad()
    def _solve(self, loss: Loss, parts: Iterable[Split], ridge: float) -> None:
        count = self.width[1]
        sums = loss.centre.new_zeros(count + 1, count + 1 + self.out_features)
        size = max(_PAIRS_AT_ONCE // count, 256)
        for part in parts:
            for start in range(0, len(part.x), size):
                x, labels, weights = part.rows(slice(start, start + size))
                features = F.pad(self.layers[0](self.normalise(x)).double(), (0, 1), value=1)
                targets = (loss.dense_labels(labels) - self.output_shift) / self.output_scale
                weighted = features.T if weights is None else features.T * weights
                sums.addmm_(weighted, torch.cat([features, targets], 1))
        gram, right = sums.tensor_split([count + 1], 1)
        diagonal = gram.diagonal()[:count]
        diagonal += max(ridge, 1e-12) * diagonal.mean()  # the floor keeps equal centres solvable
        solution = right.cholesky_solve(torch.linalg.cholesky(gram))
        self.read_out.weight.copy_(solution[:count].T)
        self.read_out.bias.copy_(solution[count])
        if loss.kind == "classes":
            self._sharpen(loss)

    def _sharpen(self, loss: Loss) -> None:
        """Scale least-squares scores, which lie near 0 and 1, into logits. The classes stay."""
        train = loss.data.train
        x, labels, weights = train.rows(bounded_rows(train.x))
        # As in Platt's scaling, softened labels keep the factor finite if no row is wrong.
        doubt = self.out_features / (len(x) + self.out_features)
        labels = (1 - doubt) * loss.dense_labels(labels) + doubt / self.out_features
        scores = outputs_of(self, x)
        losses = torch.stack([loss(factor * scores, labels, weights) for factor in _FACTORS])
        for weight in self.read_out.parameters():
            weight.mul_(_FACTORS[int(losses.argmin())])
