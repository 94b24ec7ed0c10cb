"""Calls that between them reach every way in which the Triton kernels can be compiled."""

import itertools
from typing import NamedTuple

import torch

from kan_kernels.backends.interface import BasisFields, EdgeFields, EdgeSumFields, RbfFields
from kan_kernels.bases.options import (
    CHEBYSHEV,
    FOURIER,
    GAUSSIAN,
    LEGENDRE,
    LINEAR_SPLINE,
    TAPERED_SPLINE,
    EdgeOptions,
    RbfOptions,
    compute_dtype,
)

CUBIC = EdgeOptions(LINEAR_SPLINE, 3)
FIELDS = {"edges": EdgeFields, "basis": BasisFields, "edge_sums": EdgeSumFields, "rbf": RbfFields}
_FIXED = ("factor", "knots", "pivot")


class Call(NamedTuple):
    """A layer's shapes and dtypes."""

    op: str
    dtype: torch.dtype
    outputs: int = 64
    options: EdgeOptions | RbfOptions = CUBIC
    knots: int = 12
    tf32: bool = False
    autocast: bool = False
    bare: bool = False  # no scale, base weight or bias; or one width for each centre
    batch: int = 65536
    in_features: int = 64

    def inputs(self):
        def empty(*shape, dtype=self.dtype):
            return torch.empty(shape, dtype=dtype, device="meta")

        wide = compute_dtype(self.dtype)
        x = empty(self.batch, self.in_features, dtype=wide if self.autocast else self.dtype)
        edges = empty(self.in_features, self.outputs)
        if self.op == "rbf":
            return [x, edges.T, edges[0] if self.bare else edges.T]
        knots = empty(self.in_features, self.knots, dtype=wide)
        if self.op == "basis":
            return [x, knots]
        coefficients = empty(self.in_features, self.options.basis_count(self.knots), self.outputs)
        scale, base_weight, bias = [None] * 3 if self.bare else [edges, edges, edges[0]]
        if self.op == "edge_sums":
            return [x, knots, coefficients, scale, base_weight, edges.to(wide)]
        factor = x if self.options.derivative else None
        return [x, factor, knots, coefficients, scale, base_weight, bias]

    def needs(self):
        fields = FIELDS[self.op]
        pairs = zip(fields._fields, self.inputs(), strict=True)
        return fields._make(each is not None and name not in _FIXED for name, each in pairs)


# One for each set of tiles and each kind of product, on a cubic layer at grid 5.
ARITHMETIC = {
    "narrow": Call("edges", torch.bfloat16, 64),
    "medium": Call("edges", torch.bfloat16, 128),
    "wide": Call("edges", torch.bfloat16, 256),
    "float16": Call("edges", torch.float16, autocast=True),
    "tf32": Call("edges", torch.float32, tf32=True),
    "float32": Call("edges", torch.float32),
}

# The other shapes of the products' loops: each family of basis in one chunk, and in several.
_BASES = {
    "fine": {"knots": 27},
    "tapered": {"options": EdgeOptions(TAPERED_SPLINE, 3)},
    "gaussian": {"options": EdgeOptions(GAUSSIAN, 0), "knots": 8, "bare": True},
    "fine-gaussian": {"options": EdgeOptions(GAUSSIAN, 0), "knots": 16, "bare": True},
    "chebyshev": {"options": EdgeOptions(CHEBYSHEV, 4), "knots": 0},
    "legendre": {"options": EdgeOptions(LEGENDRE, 12), "knots": 0},
    "fourier": {"options": EdgeOptions(FOURIER, 8), "knots": 0},
}

OTHER_OPS = {
    "float64": Call("edges", torch.float64),
    "basis": Call("basis", torch.float32),
    "sums": Call("edge_sums", torch.float32),
    "sums-float64": Call("edge_sums", torch.float64),
    "rbf-differences": Call("rbf", torch.float32, 16, RbfOptions(1), in_features=16),
    "rbf-expanded": Call("rbf", torch.float32, 64, RbfOptions(0)),
}

_RARE = {
    "derivative": Call("edges", torch.float32, options=EdgeOptions(TAPERED_SPLINE, 2, 0, 2)),
    "derivative-tf32": Call("edges", torch.float32, options=CUBIC.differentiated(), tf32=True),
    "derivative-half": Call("edges", torch.bfloat16, options=CUBIC.differentiated(), tf32=True),
    "fine-quintic": Call("edges", torch.bfloat16, 128, EdgeOptions(LINEAR_SPLINE, 5), 51),
    "fine-sums": Call("edge_sums", torch.float16, 1, EdgeOptions(LINEAR_SPLINE, 1), 14),
    "gaussian-float64": Call("basis", torch.float64, options=EdgeOptions(GAUSSIAN, 0)),
    "legendre-float64": Call("basis", torch.float64, options=EdgeOptions(LEGENDRE, 9), knots=0),
    "fourier-float64": Call("basis", torch.float64, options=EdgeOptions(FOURIER, 5), knots=0),
    "few-rows": Call("edges", torch.bfloat16, batch=512, in_features=784),
    # Triton makes a constant of a size of 1.
    "one-edge": Call("edges", torch.float32, 1, EdgeOptions(LINEAR_SPLINE, 1), 4, in_features=1),
    "one-centre": Call("rbf", torch.float64, 1, RbfOptions(0), in_features=1),
    "rbf-one-width": Call("rbf", torch.bfloat16, 20, RbfOptions(2), bare=True, in_features=20),
}


# With every kind of product, these would make the scan twice as long. TF32 is the only one that
# has an operand in registers and no addition after it to wait for, so it gets them all.
_USUAL_PAIRS = {
    "narrow": ["ragged", "fine", "fine-gaussian"],
    "medium": ["fine", "tapered", "gaussian", "chebyshev", "legendre", "fourier"],
    "wide": ["fine"],
    "float16": ["ragged", "fine", "fine-gaussian"],
    "tf32": ["ragged", *_BASES],
    "float32": ["ragged", "fine", "fine-gaussian"],
}
_OTHER_CARDS = ["narrow", "medium", "float16", "float32", "float64", "sums", "rbf-expanded"]


def every_call(full=False):
    """(name, call, compute capability). Only Hopper has wgmma, so it gets the most."""
    calls = ARITHMETIC | OTHER_OPS | _RARE
    for name, call in ARITHMETIC.items():
        # Rows of the gradient that are not aligned are fetched in another way.
        variants = _BASES | {"ragged": {"outputs": call.outputs - 1}}
        for variant in variants if full else _USUAL_PAIRS[name]:
            calls[f"{name}-{variant}"] = call._replace(**variants[variant])
    yield from ((name, call, 90) for name, call in calls.items())
    for capability, name in itertools.product((80, 100), calls if full else _OTHER_CARDS):
        yield name, calls[name], capability
