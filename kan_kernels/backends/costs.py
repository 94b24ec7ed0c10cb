"""The cost model: which back ends to try for a call, the fastest first.

For a layer of edges on a GPU it estimates the time of a training step, from the work that each back
end does and the card's published rates. No figure here comes from a run on a GPU. `autotune`
measures instead.
"""

import functools
from typing import NamedTuple

import torch

from kan_kernels.backends.dense.chunks import cpu_multiplies_bfloat16
from kan_kernels.backends.interface import KernelCall
from kan_kernels.bases.options import LINEAR_SPLINE, EdgeOptions
from kan_kernels.bases.registry import FUSED_BASES

_CLOCK = 1.6e9
_LANES = 128  # instructions that a multiprocessor issues in one cycle
_BYTES_PER_CYCLE = 12  # of memory traffic, for each multiprocessor
# Half-precision multiply-adds in one cycle of a multiprocessor's tensor cores, by capability.
_TENSOR_CORES = {(8, 0): 1024, (9, 0): 2048, (10, 0): 4096, (10, 3): 4096}
_OTHER_TENSOR_CORES = 512
_TRITON_LAUNCH, _LAUNCH = 15e-6, 5e-6  # the host's seconds for a Triton kernel, and for any other
_PRODUCTS = 3  # in a training step: the output, and the gradients by x and by the weights

# How many of a CPU's bfloat16 multiply-adds take as long as one in the float32 kernels. The first
# was measured on Zen 4, and the second is an estimate.
_AVX512_BFLOAT16_SPEED, _AMX_SPEED = 1.3, 4.0
_LEAST_DENSE_ROWS, _LEAST_DENSE_OUTPUTS = 64, 256  # below these, the basis costs more than it saves


class Card(NamedTuple):
    multiprocessors: int
    capability: tuple[int, int]

    def cycles(self) -> float:
        """In one second, over all multiprocessors."""
        return self.multiprocessors * _CLOCK

    def plain_rate(self, dtype: torch.dtype) -> float:
        """Instructions a second. Only the data-centre cards are quick in float64."""
        slowness = 1 if dtype is not torch.float64 else 2 if self.capability[1] == 0 else 64
        return self.cycles() * _LANES / slowness

    def tensor_rate(self, dtype: torch.dtype) -> float:
        """Multiply-adds a second on the tensor cores; float32 stands for TF32."""
        if dtype is torch.float64:
            return self.plain_rate(dtype)
        per_cycle = _TENSOR_CORES.get(self.capability, _OTHER_TENSOR_CORES)
        return self.cycles() * per_cycle * 2 / dtype.itemsize

    def bandwidth(self) -> float:
        return self.cycles() * _BYTES_PER_CYCLE


class Work(NamedTuple):
    """A call of a layer of edges, as far as its cost goes."""

    batch: int
    in_features: int
    functions: int  # in the basis
    out_features: int
    window: int  # how many of them are not zero at a point
    dtype: torch.dtype  # of the products' operands
    tails: int  # further columns that a half-precision product needs
    allows_tf32: bool

    def points(self) -> int:
        return self.batch * self.in_features

    def weight_bytes(self) -> int:
        return self.in_features * self.functions * self.out_features * self.dtype.itemsize

    def is_full_float32(self) -> bool:
        return self.dtype is torch.float32 and not self.allows_tf32


def ranked(call: KernelCall) -> tuple[str, ...]:
    if call.x.is_cpu:
        is_bfloat16_layer = call.weights.dtype is torch.bfloat16 and call.op == "edges"
        if is_bfloat16_layer and _dense_wins_on_cpu(_work(call)):
            return "dense", "cpu"
        return "cpu", "dense"
    if not call.x.is_cuda:
        return ("dense",)
    if call.op != "edges":  # these are bound by memory, where the cheapest launch wins
        return "cuda", "triton", "dense"
    return _ranked_on_gpu(_work(call), card(call.x.device))


@functools.cache
def card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, (properties.major, properties.minor))


def triton_seconds(work: Work, card: Card) -> float:
    """Whole tiles on the tensor cores, with the basis built again for each tile of outputs."""
    is_half, passes = work.dtype.itemsize == 2, 3 if work.is_full_float32() else 1
    tile = 128 if is_half and work.out_features > 64 else 64
    tiles, groups = -(-work.out_features // tile), -(-work.functions // 8)
    points = work.batch * -(-work.in_features // 8) * 8
    multiply_adds = _PRODUCTS * passes * points * (8 * groups + 2 + work.tails) * tile * tiles
    instructions = 80 * passes * points * groups * (2 * tiles + 1)  # 80 for eight functions
    device = (
        multiply_adds / (0.6 * card.tensor_rate(work.dtype))
        + instructions / card.plain_rate(work.dtype)
        + 8 * work.weight_bytes() / card.bandwidth()  # each pass packs the weights
    )
    return max(device, 4 * _TRITON_LAUNCH)


def cuda_seconds(work: Work, card: Card) -> float:
    """Only the live functions, in fours, with a load from the cache for each multiply-add."""
    multiply_adds = (-(-work.window // 4) * 4 + 2) * work.out_features
    instructions = _PRODUCTS * work.points() * (4 * multiply_adds + 150)  # 150 for the basis
    device = instructions / card.plain_rate(work.dtype) + 4 * work.weight_bytes() / card.bandwidth()
    return max(device, 4 * _LAUNCH)


def dense_seconds(work: Work, card: Card) -> float:
    """cuBLAS near its peak, after the basis has gone through memory, in many launches."""
    rate = (card.plain_rate if work.is_full_float32() else card.tensor_rate)(work.dtype)
    multiply_adds = (
        _PRODUCTS * work.points() * (work.functions + 1 + work.tails) * work.out_features
    )
    # The basis or its gradient is written three times and read three times. The rest is for the
    # steps on x, and for scaling the weights and their gradient.
    traffic = work.points() * (6 * work.functions * work.dtype.itemsize + 60 + 30 * work.tails)
    traffic += 20 * work.weight_bytes()
    device = multiply_adds / (0.8 * rate) + traffic / card.bandwidth()
    return max(device, (30 + 15 * work.tails) * _LAUNCH)


_SECONDS = {"cuda": cuda_seconds, "triton": triton_seconds, "dense": dense_seconds}


@functools.lru_cache(maxsize=1024)
def _ranked_on_gpu(work: Work, card: Card) -> tuple[str, ...]:
    return tuple(sorted(_SECONDS, key=lambda name: _SECONDS[name](work, card)))


def _dense_wins_on_cpu(work: Work) -> bool:
    if work.dtype is not torch.bfloat16 or not cpu_multiplies_bfloat16():
        return False
    speed = _AMX_SPEED if torch.cpu.get_capabilities().get("amx_bf16") else _AVX512_BFLOAT16_SPEED
    return (
        work.functions + 1 + work.tails <= speed * (work.window + 1)
        and work.batch >= _LEAST_DENSE_ROWS
        and work.out_features >= _LEAST_DENSE_OUTPUTS
    )


def _work(call: KernelCall) -> Work:
    options, dtype = call.options, call.weights.dtype
    assert isinstance(options, EdgeOptions)
    if options.derivative and dtype.itemsize == 2:
        dtype = torch.float32
    in_features, count, out_features = call.weights.shape
    window = FUSED_BASES[options.basis].window(options.degree, count)
    tails = 2 if dtype.itemsize == 2 and options.basis == LINEAR_SPLINE else 0
    allows_tf32 = dtype is torch.float32 and allows_tf32_products()
    sizes = (call.x.shape[0], in_features, count, out_features)
    return Work(*sizes, window, dtype, tails, allows_tf32)


def allows_tf32_products() -> bool:
    """`torch.set_float32_matmul_precision` sets this too."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
