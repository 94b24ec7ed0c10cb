"""The KAN model: a thin front for the workflow, in pykan's words."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from kan_kernels import plots
from kan_kernels.bases.arguments import positive_int
from kan_kernels.data.archive import FilePath, Header
from kan_kernels.data.datasets import Data
from kan_kernels.data.loaders import Loader
from kan_kernels.data.sampling import Ranks, gather_rows, seed_or_random, seeded, sharing_group
from kan_kernels.data.tables import Table
from kan_kernels.functional.activations import Activation
from kan_kernels.layers.base import Device
from kan_kernels.layers.stack import KANStack, check_plain_weights
from kan_kernels.models import frames, versions
from kan_kernels.models.pykan_names import MODEL_ADVICE, without_pykans_options
from kan_kernels.models.versions import versioned
from kan_kernels.optim.loop import History
from kan_kernels.plots.tree import plot_tree
from kan_kernels.symbolic import edges, formulas
from kan_kernels.workflow import (
    arranging,
    building,
    fitting,
    grids,
    growing,
    importance,
    inspecting,
    pruning,
    stack_storage,
)
from kan_kernels.workflow.data import points_for
from kan_kernels.workflow.edge_spline import edge_spline
from kan_kernels.workflow.storage import SavedModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class KAN(KANStack, SavedModel):
    """A Kolmogorov-Arnold network that can be fitted, pruned, plotted and read as a formula.

    Edge `(l, i, j)` leads from node i of level l to sum j of the next level.

    Args:
        width: the nodes of each level. `[3, 2]` in place of a number is 3 sums and 2 products.
        grid: the intervals of each spline, for all layers or for each.
        k: the splines' degree, for all layers or for each.
        seed: fixes the initial weights and every later fit. None draws it from torch's generator.
        mult_arity: the factors of each product, or a list of those for each level.
        base_fun: "silu", another name that `FusedKANLayer` knows, "zero", or a callable.
        grid_range, outside: as for `FusedKANLayer`. The first `fit` moves the grids to the data.
        noise_scale: the size of the starting splines.
        scale_base_mu, scale_base_sigma: the starting base weights' centre and reach, times √inputs.
        sp_trainable, sb_trainable: whether the splines' scales and the base weights train.
        affine_trainable: whether the sums' biases train; a spline holds a constant anyway.
        sparse_init: whether to give each node edges only to the nearest ones of the next level.
        auto_save: whether to keep a copy in memory after each fit or edit, for `rewind`.
        device, dtype: as for any module.
        idle: pykan's `ckpt_path`, `save_act` and `symbolic_enabled`, which are not needed.

    Example:
        >>> x = torch.linspace(-1, 1, 50)
        >>> model = kk.KAN([1, 1], grid=8, seed=0)
        >>> model.fit(x, x**2, progress=False)["train_loss"][-1] < 1e-4
        True
    """

    kind = "KAN"

    def __init__(
        self,
        width: building.Width,
        grid: int | Sequence[int] = 3,
        k: int | Sequence[int] = 3,
        seed: int | None = None,
        *,
        mult_arity: int | Sequence[Sequence[int]] = 2,
        base_fun: Activation = "silu",
        grid_range: Sequence[float] = (-1.0, 1.0),
        outside: str = "linear",
        noise_scale: float = 0.3,
        scale_base_mu: float = 0.0,
        scale_base_sigma: float = 1.0,
        sp_trainable: bool = True,
        sb_trainable: bool = True,
        affine_trainable: bool = False,
        sparse_init: bool = False,
        auto_save: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **idle: object,
    ) -> None:
        if unknown := without_pykans_options("KAN", idle):
            raise TypeError(f"KAN got unexpected arguments: {', '.join(sorted(unknown))}")
        blocks = building.new_blocks(
            width,
            mult_arity,
            grid,
            k,
            dtype=dtype,
            grid_range=grid_range,
            base_activation=None if base_fun == "zero" else base_fun,
            outside=outside,
        )
        seed = seed_or_random(seed)
        super().__init__(blocks, positive_int("seed", seed, 0))
        generator = seeded(seed)
        for block in blocks:
            building.randomise(block, generator, noise_scale, scale_base_mu, scale_base_sigma)
            if sparse_init:
                building.keep_nearest_edges(block)
            splines = block.splines
            weights = (splines.spline_scale, splines.base_weight, splines.bias)
            for weight, trainable in zip(
                weights, (sp_trainable, sb_trainable, affine_trainable), strict=True
            ):
                if weight is not None:
                    weight.requires_grad_(trainable)
        self.to(torch.get_default_device() if device is None else device)
        self.auto_save = auto_save

    @property
    def width(self) -> list[list[int]]:
        """`[sums, products]` for each level, as pykan gives it."""
        levels = [[block.plain_count, len(block.arities)] for block in self.blocks]
        return [[len(self.input_id), 0], *levels]

    @property
    def width_in(self) -> list[int]:
        """The nodes of each level."""
        return [sums + products for sums, products in self.width]

    @property
    def width_out(self) -> list[int]:
        """The sums of each level, counting every factor of a product."""
        return [len(self.input_id), *(block.sum_count for block in self.blocks)]

    @property
    def depth(self) -> int:
        """The number of layers of edges."""
        return len(self.layers)

    @property
    def grid(self) -> int | list[int]:
        """The splines' number of intervals, as a list if the layers differ."""
        return _one_or_all([block.splines.grid_size for block in self.blocks])

    @property
    def k(self) -> int | list[int]:
        """The splines' degree, as a list if the layers differ."""
        return _one_or_all([block.splines.spline_order for block in self.blocks])

    def train(self, mode: bool = True, *arguments: object, **options: object) -> "KAN":
        """Set the mode, as for any module. Early versions of pykan gave this name to `fit`."""
        if arguments or options or not isinstance(mode, bool):
            raise TypeError("train(mode) only sets nn.Module's mode; to train on data, call fit")
        return super().train(mode)

    @versioned
    def fit(self, dataset: Data | Loader, labels: Table | None = None, **options: Any) -> History:
        options = without_pykans_options("fit", options)
        if options.pop("save_fig", False):
            return frames.fit_with_frames(self, dataset, labels, **options)
        options = {name: options[name] for name in options if name not in frames.FRAME_OPTIONS}
        return fitting.fit(self, dataset, labels, **options)

    fit.__doc__ = fitting.fit.__doc__
    fit.__wrapped__ = fitting.fit  # type: ignore[attr-defined]

    def update_grid(self, x: Data, process_group: Ranks = None) -> None:
        """Move every layer's knots to the data, in place; the function on it stays.

        Args:
            x: `(rows, in)` inputs, or a dictionary as from `create_dataset`.
            process_group: needed among several processes, as for `FusedKANLayer.update_grid`.

        Example:
            >>> model, x = kk.KAN([2, 1]), 5 * torch.rand(100, 2)
            >>> model.update_grid(x)
            >>> bool(model.blocks[0].grid_ends[1].min() > 4)
            True
        """
        check_plain_weights(self)
        rows = self.used_columns(points_for(self, x)).detach()
        if (group := sharing_group(process_group)) is not None:
            rows = gather_rows(rows, group)  # the hidden levels' units follow the rows too
        grids.update_grids(self.blocks, rows, ranks=process_group)

    update_grid_from_samples = update_grid
    refine = versioned(grids.refine)
    expand_width = versioned(growing.expand_width)
    expand_depth = versioned(growing.expand_depth)
    perturb = versioned(growing.perturb)
    set_mode = versioned(growing.set_mode)
    swap = versioned(arranging.swap)
    auto_swap = versioned(arranging.auto_swap)

    get_act = inspecting.get_act
    get_fun = inspecting.get_fun
    get_range = inspecting.get_range

    edge_spline = edge_spline
    attribute = importance.importance

    @property
    def feature_score(self) -> Tensor:
        """`(in,)`: each column's importance. See `attribute`."""
        return self.attribute().features

    @property
    def node_scores(self) -> list[Tensor]:
        """Each level's `(nodes,)` importances. See `attribute`."""
        return self.attribute().nodes

    @property
    def edge_scores(self) -> list[Tensor]:
        """`(sums, in)` for each layer, as pykan gives them."""
        return [scores.T for scores in self.attribute().edges]

    prune = versioned(pruning.prune)
    prune_node = versioned(pruning.prune_node)
    prune_edge = versioned(pruning.prune_edge)
    prune_input = versioned(pruning.prune_input)
    remove_edge = versioned(pruning.remove_edge)
    remove_node = versioned(pruning.remove_node)

    suggest_symbolic = edges.suggest_symbolic
    fix_symbolic = versioned(edges.fix_symbolic)
    unfix_symbolic = versioned(edges.unfix_symbolic)
    unfix_symbolic_all = versioned(edges.unfix_symbolic_all)
    auto_symbolic = versioned(edges.auto_symbolic)
    symbolic_formula = formulas.symbolic_formula

    plot = plots.plot_network
    plot_edge = plots.plot_edge
    plot_importance = plots.plot_importance

    def tree(self, x: Data | None = None, **options: Any) -> "Figure":
        """Draw which inputs act together, as `kk.hypothesis.plot_tree` does.

        Args:
            x: `(rows, in)` points; by default those that `fit` kept.
            options: for `plot_tree`.

        Example:
            >>> figure = kk.KAN([2, 1]).tree(in_var=["a", "b"])
            >>> [text.get_text() for text in figure.axes[0].texts]
            ['a', 'b', '+']
        """
        return plot_tree(self, points_for(self, x), **options)

    auto_save = property(versions.keeps_versions, versions.keep_versions)
    history = versions.history
    rewind = checkout = versions.rewind

    def speed(self) -> "KAN":
        """Stop keeping versions, and return the model. Its forward pass is always the fused one.

        Example:
            >>> kk.KAN([2, 1], auto_save=True).speed().auto_save
            False
        """
        self.auto_save = False
        return self

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in MODEL_ADVICE:
                raise
        raise AttributeError(f"KAN has no {name!r}, unlike pykan's: {MODEL_ADVICE[name]}")

    def copy(self) -> "KAN":
        """A model with the same function and kept rows, which shares no weights with this one.

        Example:
            >>> model = kk.KAN([2, 1])
            >>> torch.equal(model.copy()([0.1, 0.2]), model([0.1, 0.2]))
            True
        """
        return copy.deepcopy(self)

    def architecture(self) -> Header:
        return stack_storage.describe_blocks(self)

    @classmethod
    def from_architecture(cls, header: Header, tensors: dict[str, Tensor]) -> "KAN":
        model = cls.__new__(cls)
        KANStack.__init__(model, stack_storage.empty_blocks(header, tensors))
        if header["version"] == 1:
            stack_storage.upgrade_version_1(model, header, tensors)
        return model

    saveckpt = SavedModel.save

    @classmethod
    def loadckpt(cls, path: FilePath) -> "KAN":
        """The name that pykan gives to `load`."""
        return cls.load(path)


def _one_or_all(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values
