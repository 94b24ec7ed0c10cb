"""How a KAN's blocks appear in a file's header, in each version of the format."""

from itertools import pairwise

from torch import Tensor

from kan_kernels.data.archive import Header
from kan_kernels.data.sampling import seeded
from kan_kernels.layers.block import KANBlock
from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.layers.stack import KANStack
from kan_kernels.layers.state import RECORD_KEY
from kan_kernels.workflow.storage import DTYPES, dtype_name, named_activation

_SPLINE_OPTIONS = ("spline_order", "grid_range", "base_activation", "outside")


def describe_blocks(stack: KANStack) -> Header:
    layers = []
    for level, block in enumerate(stack.blocks):
        for source, target, function in block.symbolic.edges:
            if not function.is_registered:
                raise ValueError(
                    f"cannot save edge ({level}, {source}, {target}): its function is code, which "
                    "a file does not hold. Name it with add_symbolic, and fix the edge to that name"
                )
        splines = block.splines
        named_activation(splines.base_activation, level)
        options = {name: getattr(splines, name) for name in _SPLINE_OPTIONS}
        layers.append(
            {"dtype": dtype_name(splines.coefficients), "arities": block.arities, **options}
        )
    return {"layers": layers}


def empty_blocks(header: Header, tensors: dict[str, Tensor]) -> list[KANBlock]:
    """Blocks on the CPU that these tensors can be loaded into."""
    blocks = []
    for level, layer in enumerate(header["layers"]):
        inputs, count, sums = tensors[f"layers.{level}.splines.coefficients"].shape
        splines = FusedKANLayer(
            inputs,
            sums,
            device="cpu",
            dtype=DTYPES[layer["dtype"]],
            grid_size=count - layer["spline_order"],
            generator=seeded(0),
            **{name: layer[name] for name in _SPLINE_OPTIONS},
        )
        block = KANBlock(splines, layer["arities"])
        if block.plain_count < 0 or any(arity < 2 for arity in block.arities):
            raise ValueError(f"{sums} sums cannot feed products of {block.arities}")
        blocks.append(block)
    if any(before.out_features != after.in_features for before, after in pairwise(blocks)):
        raise ValueError("the layers' widths do not match")
    return blocks


def upgrade_version_1(stack: KANStack, header: Header, tensors: dict[str, Tensor]) -> None:
    """Add to `tensors` the records of the facts that version 1 kept in its header."""
    shared = ("in_features", "input_id", "feature_names", "fit_count")
    facts = stack.facts() | {name: header[name] for name in shared}
    tensors[RECORD_KEY] = stack.record(facts | {"is_fitted": not header["untrained"]})
    for level, (block, layer) in enumerate(zip(stack.blocks, header["layers"], strict=True)):
        edges = [[i, j, name, header["functions"].get(name)] for i, j, name in layer["symbolic"]]
        tensors[f"layers.{level}.{RECORD_KEY}"] = block.record(block.facts() | {"symbolic": edges})
