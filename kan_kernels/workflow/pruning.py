"""Remove edges, nodes and inputs. What each contributed on average moves into a bias."""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kan_kernels.data.datasets import Data
from kan_kernels.layers.stack import KANStack, Sample, Stack, check_plain_weights
from kan_kernels.workflow.data import points_for
from kan_kernels.workflow.importance import Importance, importance

NODE_THRESHOLD = 1e-2
EDGE_THRESHOLD = 3e-2
_ALLOWED_GROWTH = 1.1  # of the error, under thresholds that the user did not choose
_ALLOWED_CHANGE = 1e-2  # of the outputs' spread, where there are no labels to measure an error by
# The shares of the default thresholds that are tried, from the boldest cut down.
_SHARES = (1, 0.5, 0.2, 0.1, 0.03, 0.01, 1e-3, 1e-4)
_INPUT_SHARES = (1, 0.3, 0.1, 0.01, 0)


class PruneReport(NamedTuple):
    """Measured on the rows that guided the pruning. The errors are None without their labels."""

    edges_before: int
    edges_after: int
    change: float  # the root mean square change of the outputs
    error_before: float | None  # RMSE, or cross-entropy for classes
    error_after: float | None

    def __str__(self) -> str:
        text = f"kept {self.edges_after} of {self.edges_before} edges; "
        text += f"outputs moved by {self.change:.2e}"
        if self.error_before is None:
            return text
        return f"{text}; error {self.error_before:.2e} -> {self.error_after:.2e}"


class Pruner:
    """Chooses edges to cut from one model, and measures what that costs."""

    def __init__(self, stack: KANStack, x: Data | None = None) -> None:
        check_plain_weights(stack)
        self.stack = stack
        self.x = points_for(stack, x)
        self.labelled = stack.sample if x is None else None
        self.scores: Importance = importance(stack, self.x)
        self.output = stack.activations(self.x)[-1].double()

    def weak_edges(self, threshold: float) -> list[Tensor]:
        return [scores <= threshold for scores in self.scores.edges]

    def weak_nodes(self, threshold: float) -> list[Tensor]:
        """The edges out of hidden nodes whose best incoming or best outgoing edge is too weak."""
        kept = []
        for before, into, out in zip(
            self.stack.blocks, self.scores.edges, self.scores.edges[1:], strict=False
        ):
            by_sum = into.amax(0)
            incoming = torch.stack([by_sum[list(factors)].max() for factors in before.factors])
            kept.append((incoming > threshold) & (out.amax(1) > threshold))
        return self.edges_from([torch.ones_like(self.scores.nodes[0], dtype=torch.bool), *kept])

    def edges_from(self, kept_nodes: Sequence[Tensor]) -> list[Tensor]:
        """The edges that leave the other nodes; levels past the end of the list keep all."""
        cuts = [torch.zeros_like(block.mask) for block in self.stack.blocks]
        for cut, kept in zip(cuts, kept_nodes, strict=False):
            cut[~kept] = True
        return cuts

    def choose(self, node_th: float | None, edge_th: float | None) -> list[Tensor]:
        """A threshold of None is pykan's, lowered until the cut does no harm."""
        for name, threshold in (("node_th", node_th), ("edge_th", edge_th)):
            if threshold is not None and not threshold >= 0:
                raise ValueError(f"{name} must be a number of at least 0, got {threshold!r}")

        def cuts_at(share: float) -> list[Tensor]:
            nodes = self.weak_nodes(NODE_THRESHOLD * share if node_th is None else node_th)
            edges = self.weak_edges(EDGE_THRESHOLD * share if edge_th is None else edge_th)
            return [a | b for a, b in zip(nodes, edges, strict=True)]

        if node_th is None or edge_th is None:
            least = self.report(self.cut(self.stack, cuts_at(0)))
            for share in _SHARES:
                if self.is_harmless(self.report(self.cut(self.stack, cuts_at(share))), least):
                    return cuts_at(share)
        return cuts_at(0)

    def is_harmless(self, report: PruneReport, least: PruneReport) -> bool:
        spread = float(self.output.var(0, correction=0).mean().sqrt())
        if report.error_after is None or least.error_after is None:
            return report.change <= least.change + _ALLOWED_CHANGE * spread
        return report.error_after <= _ALLOWED_GROWTH * least.error_after

    def cut(self, stack: Stack, cuts: list[Tensor]) -> Stack:
        """A copy without these edges, nor any that they leave constant or leading nowhere."""
        pruned = copy.deepcopy(stack)
        self.cut_in_place(pruned, cuts)
        for block in pruned.blocks:
            block.symbolic.drop_removed()
        return pruned

    @torch.no_grad()
    def cut_in_place(self, stack: KANStack, cuts: list[Tensor]) -> None:
        blocks, x = stack.blocks, stack.used_columns(self.x)
        constant = torch.zeros_like(cuts[0][:, 0])
        for block, cut in zip(blocks, cuts, strict=True):
            block.remove_edges(cut | constant[:, None], block.edge_moments(x)[0])
            fed = block.active.any(0).tolist()
            constant = constant.new_tensor([not any(fed[i] for i in f) for f in block.factors])
            x = block(x)
        for block, after in zip(blocks[-2::-1], blocks[::-1], strict=False):
            unused = torch.zeros_like(block.mask)
            for node in (~after.active.any(1)).nonzero()[:, 0].tolist():
                unused[:, list(block.factors[node])] = True
            block.remove_edges(unused, torch.zeros_like(block.splines.spline_scale))

    def report(self, pruned: KANStack) -> PruneReport:
        output = pruned.activations(self.x)[-1].double()
        return PruneReport(
            self.stack.edge_count,
            pruned.edge_count,
            _rms(output - self.output),
            _error(self.output, self.labelled),
            _error(output, self.labelled),
        )

    def finish(self, pruned: Stack, verbose: bool) -> Stack:
        if not pruned.edge_count:
            best = max(float(scores.max()) for scores in self.scores.edges)
            raise ValueError(
                f"pruning would leave no path from an input to an output; the best edge scores "
                f"{best:.3g}, so lower the threshold"
            )
        pruned.prune_report = self.report(pruned)
        if verbose:
            print(pruned.prune_report)
        return pruned


def prune(
    stack: Stack,
    node_th: float | None = None,
    edge_th: float | None = None,
    x: Data | None = None,
    verbose: bool = True,
) -> Stack:
    """A smaller copy, without the edges and hidden nodes that score at most these thresholds.

    Args:
        node_th, edge_th: None starts from 0.01 and 0.03, and lowers them until little is lost.
        x: `(rows, in)` data to judge by; by default the rows that `fit` kept.
        verbose: whether to print the change in error, which `prune_report` also holds.

    Example:
        >>> x = torch.linspace(-1, 1, 60)
        >>> model = kk.KAN([1, 3, 1], seed=0)
        >>> history = model.fit(x, x**2, lamb=1e-2, restarts=1, progress=False)
        >>> model.prune(verbose=False).width_in
        [1, 1, 1]
    """
    pruner = Pruner(stack, x)
    return pruner.finish(compact(pruner.cut(stack, pruner.choose(node_th, edge_th))), verbose)


def prune_node(
    stack: Stack,
    threshold: float | None = None,
    mode: str = "auto",
    active_neurons_id: Sequence[Sequence[int]] | None = None,
    x: Data | None = None,
    verbose: bool = True,
) -> Stack:
    """A copy without the weak hidden nodes, or with only those listed for each hidden level.

    Args:
        threshold: a node goes if its best incoming or outgoing edge scores at most this.
        mode: pykan's switch; "manual" needs `active_neurons_id`.
        active_neurons_id: the nodes to keep, as a list for each hidden level.
        x, verbose: as for `prune`.

    Example:
        >>> kk.KAN([2, 5, 1]).prune_node(active_neurons_id=[[0, 3]], verbose=False).width_in
        [2, 2, 1]
    """
    if active_neurons_id is None:
        if mode != "auto":
            raise ValueError(f"mode={mode!r} needs active_neurons_id")
        return prune(stack, threshold, 0, x, verbose)
    pruner = Pruner(stack, x)
    inputs, *hidden, _ = pruner.scores.nodes
    if len(active_neurons_id) != len(hidden):
        raise ValueError(
            f"active_neurons_id must hold {len(hidden)} lists, one for each hidden level, got "
            f"{active_neurons_id!r}"
        )
    kept = [
        _marks("active_neurons_id", *pair) for pair in zip(active_neurons_id, hidden, strict=True)
    ]
    cuts = pruner.edges_from([torch.ones_like(inputs, dtype=torch.bool), *kept])
    return pruner.finish(compact(pruner.cut(stack, cuts)), verbose)


def prune_edge(
    stack: Stack, threshold: float | None = None, x: Data | None = None, verbose: bool = True
) -> Stack:
    """Remove the weak edges in place, and return the model. Its nodes and Parameters stay.

    Args:
        threshold: an edge goes if it scores at most this. None chooses as `prune` does.
        x, verbose: as for `prune`.

    Example:
        >>> model = kk.KAN([4, 4, 1], seed=0)
        >>> model.prune_edge(0.2, verbose=False) is model and model.edge_count < 20
        True
    """
    pruner = Pruner(stack, x)
    cuts = pruner.choose(0, threshold)
    # The trial on a copy raises, before anything has changed, if no path would remain.
    stack.prune_report = pruner.finish(pruner.cut(stack, cuts), verbose).prune_report
    pruner.cut_in_place(stack, cuts)
    return stack


def prune_input(
    stack: Stack,
    threshold: float | None = None,
    active_inputs: Sequence[int] | None = None,
    x: Data | None = None,
    verbose: bool = True,
) -> Stack:
    """A copy that reads only the important or the listed columns. It takes the same x as before.

    Args:
        threshold: a column goes if it scores at most this. None chooses one that loses little.
        active_inputs: the columns to keep, in place of a threshold.
        x, verbose: as for `prune`.

    Example:
        >>> kk.KAN([3, 1]).prune_input(active_inputs=[0, 2], verbose=False).input_id
        [0, 2]
    """
    pruner = Pruner(stack, x)
    scores = pruner.scores.nodes[0]
    if active_inputs is not None:
        kept = _marks("active_inputs", active_inputs, pruner.scores.features)[stack.input_id]
    elif threshold is not None:
        kept = scores > threshold
    else:
        least = pruner.report(stack)
        for share in _INPUT_SHARES:
            kept = scores > NODE_THRESHOLD * share
            report = pruner.report(pruner.cut(stack, pruner.edges_from([kept])))
            if pruner.is_harmless(report, least):
                break
    pruned = pruner.finish(pruner.cut(stack, pruner.edges_from([kept])), verbose)
    first, columns = pruned.blocks[0], kept.nonzero()[:, 0].tolist()
    pruned.layers[0] = first.subset(columns, list(range(first.out_features)))
    pruned.input_id = [stack.input_id[column] for column in columns]
    return pruned


def remove_edge(stack: KANStack, l: int, i: int, j: int, x: Data | None = None) -> None:  # noqa: E741
    """Replace edge (l, i, j) by its mean, in place.

    Args:
        l, i, j: the layer, the node that the edge leaves, and the sum that it enters.
        x: `(rows, in)` data for the mean; by default the rows that `fit` kept.

    Example:
        >>> model = kk.KAN([2, 1])
        >>> model.remove_edge(0, 1, 0)
        >>> model.edge_count
        1
    """
    block = stack.block_with(l, i, j)
    removed = torch.zeros_like(block.mask)
    removed[i, j] = True
    _remove(stack, l, removed, x)


def remove_node(stack: KANStack, l: int, i: int, x: Data | None = None) -> None:  # noqa: E741
    """Replace the edges that leave node i of level l by their means, and cut those into it.

    Args:
        l, i: the level, where 0 is the inputs, and the node.
        x: `(rows, in)` data for the means; by default the rows that `fit` kept.

    Example:
        >>> model = kk.KAN([2, 2, 1])
        >>> model.remove_node(1, 0)
        >>> model.edge_count
        3
    """
    removed = torch.zeros_like(stack.block_with(l, i, 0).mask)
    removed[i] = True
    _remove(stack, l, removed, x)
    if l > 0:
        before = stack.blocks[l - 1]
        removed = torch.zeros_like(before.mask)
        removed[:, list(before.factors[i])] = True
        _remove(stack, l - 1, removed, x)


def compact(stack: Stack) -> Stack:
    """Drop, in place, the hidden nodes that no edge leaves."""
    blocks = stack.blocks
    used = [block.active.any(1).nonzero()[:, 0].tolist() or [0] for block in blocks[1:]]
    levels = [list(range(blocks[0].in_features)), *used, list(range(stack.out_features))]
    for level, block in enumerate(blocks):
        stack.layers[level] = block.subset(levels[level], levels[level + 1])
    return stack


def _remove(stack: KANStack, level: int, removed: Tensor, x: Data | None) -> None:
    check_plain_weights(stack)
    block, inputs = stack.blocks[level], stack.activations(points_for(stack, x))[level]
    block.remove_edges(removed, block.edge_moments(inputs)[0])


def _marks(name: str, indices: Sequence[int], like: Tensor) -> Tensor:
    chosen = [int(index) for index in indices]
    if not chosen or not all(0 <= index < len(like) for index in chosen):
        raise ValueError(f"{name} must list indices from 0 to {len(like) - 1}, got {chosen}")
    marks = torch.zeros_like(like, dtype=torch.bool)
    marks[chosen] = True
    return marks


def _rms(values: Tensor) -> float:
    return math.sqrt(values.square().mean())


def _error(output: Tensor, sample: Sample | None) -> float | None:
    if sample is None or sample.y is None:
        return None
    labels = sample.y.to(output.device)
    if sample.classes:
        return float(torch.nn.functional.cross_entropy(output, labels))
    return _rms(output - labels)
