"""What the FastKAN and RBF networks share: the data's units, `fit`, and saving."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kan_kernels.bases.arguments import positive_int
from kan_kernels.bases.options import compute_dtype
from kan_kernels.data.archive import Header
from kan_kernels.data.datasets import Data
from kan_kernels.data.loaders import Loader
from kan_kernels.data.sampling import seed_or_random
from kan_kernels.data.tables import Table
from kan_kernels.layers.base import Device, Generator
from kan_kernels.layers.model import has_units
from kan_kernels.layers.scaling import ScaledLayer
from kan_kernels.optim.descent import Descent, make_plan, optimiser_name, steps_with_early_stopping
from kan_kernels.optim.loop import History, Metric, Reporting, Step
from kan_kernels.optim.losses import Loss, LossFunction
from kan_kernels.workflow import training
from kan_kernels.workflow.storage import SavedModel, dtype_name


class Network(SavedModel, ScaledLayer):
    """Layers between the data's units. A subclass makes them, and then calls `finish_building`."""

    output_shift: Tensor
    output_scale: Tensor

    def __init__(
        self, width: Sequence[int], least_levels: int, seed: int | None, dtype: torch.dtype | None
    ) -> None:
        if not hasattr(width, "__len__") or len(width) < least_levels:
            raise ValueError(f"width must list at least {least_levels} sizes, got {width!r}")
        sizes = [positive_int("each width", size) for size in width]
        super().__init__(sizes[0], sizes[-1], dtype)
        self.width = sizes
        self.seed = positive_int("seed", seed_or_random(seed), 0)

    def finish_building(self, device: Device) -> None:
        """Add units that change nothing, and move the network to its device."""
        self._reset_units()
        self.to(torch.get_default_device() if device is None else device)

    def reset_layers(self, generator: Generator) -> None:
        """Draw all the weights anew."""
        raise NotImplementedError

    def adapt(self, x: Tensor) -> None:
        """Suit a new network, which has its units, to `(rows, in)` training inputs."""

    def resume(self, x: Tensor) -> None:
        """Prepare a fitted network for more training, on `(rows, in)` inputs."""
        training.widen_limits(self, x)

    def standard_forward(self, x: Tensor) -> Tensor:
        """The network between normalised inputs and outputs."""
        raise NotImplementedError

    def forward(self, input: Table) -> Tensor:
        """`(..., in) -> (..., out)`, in the network's dtype. Arrays and data frames work too."""
        y = self.standard_forward(self.normalise(self.read(input)))
        return torch.addcmul(self.output_shift, y, self.output_scale).to(y.dtype)

    def fit(
        self,
        dataset: Data | Loader,
        labels: Table | None = None,
        *,
        sample_weight: Table | None = None,
        opt: str = "auto",
        steps: int | None = None,
        lr: float | None = None,
        batch: int | None = None,
        weight_decay: float = 0.0,
        loss_fn: LossFunction | None = None,
        metrics: Sequence[Metric] | None = (),
        progress: bool = True,
    ) -> History:
        """Train in place. A new network first takes the data's units.

        Args:
            dataset: `(rows, in)` inputs, a dictionary as from `create_dataset`, or a `DataLoader`.
            labels: `(rows, out)` values or `(rows,)` class numbers, beside inputs.
            opt: "Adam", "LBFGS", or "auto" to choose by size. The other options are `KAN.fit`'s.

        Returns:
            "train_loss", "reg", "test_loss" if there is test data, and each metric, step by step.

        Example:
            >>> x = torch.linspace(0, 90, 100)
            >>> history = kk.FastKAN([1, 1], seed=0).fit(x, x.sqrt(), steps=5, progress=False)
            >>> history["train_loss"][-1] < 0.2
            True
        """
        task = training.read_task(
            self, self.out_features, dataset, labels, sample_weight, loss_fn, steps
        )
        opt = optimiser_name(opt, ("auto", "Adam", "LBFGS"))
        plan = make_plan(self, task.loss, opt, steps, lr, batch, weight_decay, task.stream)
        reporting, generator = Reporting(metrics, progress), training.fit_generator(self)
        is_small = training.has_small_steps(self, plan)
        with training.on_quickest_device(self, task.loss, reporting, is_small) as loss:
            decayed = training.decayed_weights(self)

            def prepare() -> None:
                if training.is_new(self, loss):
                    self.take_units(loss)
                else:
                    self.resume(loss.data.train.x)

            def all_steps() -> Iterator[Step]:
                return steps_with_early_stopping(
                    lambda loss, plan: Descent(self, loss, plan, generator, decayed), loss, plan
                )

            return training.train(self, loss, prepare, all_steps, plan.steps, reporting)

    @torch.no_grad()
    def take_units(self, loss: Loss) -> None:
        """Put the network on the training data's scales. A frozen first layer keeps its own."""
        x = loss.data.train.x
        if next(self.parameters()).requires_grad:
            self.set_units(training.input_units(x, loss))
        regression = loss.kind == "squared"  # other losses may not read the outputs as labels
        self.output_shift.copy_(loss.centre * regression)
        self.output_scale.copy_(loss.scale if regression else torch.ones_like(loss.scale))
        self.adapt(x)

    def reset_parameters(self, generator: Generator = None) -> None:
        """Forget the weights and the data's units."""
        self.reset_layers(generator)
        self._reset_units()
        self.is_fitted, self.fit_count = False, 0
        self.feature_names = self.target_names = None

    def architecture(self) -> Header:
        return {"width": self.width, "dtype": dtype_name(next(self.parameters()))}

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        state.pop(f"{prefix}starting_values", None)

    def upgrade_pickle(self) -> None:
        super().upgrade_pickle()
        del self.starting_values
        self.is_fitted = has_units(dict(self.named_buffers()))

    def extra_repr(self) -> str:
        return f"width={self.width}"

    def _reset_units(self) -> None:
        like = next(self.parameters()).new_empty(0, dtype=compute_dtype(self.dtype))
        self.add_units(like)
        self.register_buffer("output_shift", like.new_zeros(self.out_features))
        self.register_buffer("output_scale", like.new_ones(self.out_features))


def drawing_device(device: Device) -> torch.device:
    """Where to make the layers: a seed gives the same weights on every device by way of the CPU."""
    target = torch.get_default_device() if device is None else torch.device(device)
    return target if target.type == "meta" else torch.device("cpu")
