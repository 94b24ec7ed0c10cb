"""The map from a table's columns to the numbers near 1 that layers work well on."""

import torch
from torch import Tensor

from kan_kernels.data.units import Units, Warp, fits_float32
from kan_kernels.layers.base import FusedLayer
from kan_kernels.layers.state import Facts, ResizableModule, Tensors

_UNITS = ("input_shift", "input_scale")
_OPEN = 1e30  # stands for no limit, since a moving average of infinite buffers is NaN


class InputWarp(ResizableModule):
    """A `Warp` as buffers: it compresses heavy tails, and holds each column within its limits."""

    compressed: Tensor
    gain: Tensor
    bias: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, warp: Warp, like: Tensor, compresses: bool) -> None:
        super().__init__()
        self.compresses = compresses  # known on the host, so that a call need not ask the device
        warp = warp._replace(low=warp.low.clamp(min=-_OPEN), high=warp.high.clamp(max=_OPEN))
        for name, value in warp._asdict().items():
            dtype = like.dtype if value.is_floating_point() else value.dtype
            self.register_buffer(name, value.to(like.device, dtype, copy=True))

    @property
    def warp(self) -> Warp:
        low, high = (
            limit.where(limit.abs() < _OPEN / 2, limit * torch.inf)
            for limit in (self.low, self.high)
        )
        return Warp(self.compressed, self.gain, self.bias, low, high)

    def forward(self, input: Tensor) -> Tensor:
        warp = Warp(self.compressed, self.gain, self.bias, self.low, self.high)
        return (warp.compress(input) if self.compresses else input).clamp(warp.low, warp.high)


class ScaledLayer(FusedLayer):
    """A module that first takes its inputs to `input_warp((x - input_shift) / input_scale)`.

    `input_warp` is None unless a column needs one. The shifts and scales are float64, whatever the
    module's dtype, if float32 could not hold them, as with dates.
    """

    input_shift: Tensor
    input_scale: Tensor
    input_warp: InputWarp | None

    def add_units(self, like: Tensor) -> None:
        """Register units that change nothing, with this tensor's dtype and device."""
        self.register_buffer("input_shift", like.new_zeros(self.in_features))
        self.register_buffer("input_scale", like.new_ones(self.in_features))
        self.input_warp = None

    @property
    def weight_dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @property
    def units(self) -> Units:
        warp = self.input_warp
        return Units(self.input_shift, self.input_scale, None if warp is None else warp.warp)

    def set_units(self, units: Units) -> None:
        """Copy these in. The function of x changes."""
        self._make_room(units.shift, units.scale)
        self.input_shift.copy_(units.shift)
        self.input_scale.copy_(units.scale)
        warp = units.warp
        self.input_warp = warp and self._new_warp(warp, bool(warp.compressed.any()))

    def normalise(self, x: Tensor) -> Tensor:
        """`(..., in)` values in the user's units, as the weights see them."""
        # Shifting first keeps the digits of float64 data that a float32 model could not hold.
        values = (x - self.input_shift) / self.input_scale
        if self.input_warp is not None:
            values = self.input_warp(values)
        dtype = self.weight_dtype
        return values if values.dtype is dtype else values.to(dtype)

    def denormalise(self, values: Tensor) -> Tensor:
        """The inverse of `normalise`, in float64."""
        return self.units.invert(values.double())

    def facts(self) -> Facts:
        warp = self.input_warp
        kind = None if warp is None else "compress" if warp.compresses else "clamp"
        return {**super().facts(), "warp": kind}

    def infer_facts(self, tensors: Tensors) -> Facts:
        facts = super().infer_facts(tensors)
        if "input_warp.compressed" in tensors:
            facts["warp"] = "compress" if tensors["input_warp.compressed"].any() else "clamp"
        elif "input_scale" in tensors:
            facts["warp"] = None
        return facts

    def check_facts(self, facts: Facts, tensors: Tensors) -> None:
        super().check_facts(facts, tensors)
        for name in Warp._fields:
            value = tensors.get(f"input_warp.{name}")
            if value is not None and value.shape != (self.in_features,):
                raise ValueError(f"input_warp.{name} must have {self.in_features} entries")

    def restore(self, facts: Facts, tensors: Tensors) -> None:
        super().restore(facts, tensors)
        if all(name in tensors for name in _UNITS):
            self._make_room(*(tensors[name] for name in _UNITS))
        if facts["warp"] is None:
            self.input_warp = None
        elif self.input_warp is None:
            neutral = Warp.neutral(self.in_features)
            self.input_warp = self._new_warp(neutral, facts["warp"] == "compress")
        else:
            self.input_warp.compresses = facts["warp"] == "compress"

    def upgrade_pickle(self) -> None:
        super().upgrade_pickle()
        self.input_warp = None

    def buffer_dtypes(self, buffers: dict[str, Tensor], dtype: torch.dtype) -> list[torch.dtype]:
        dtypes = dict(zip(buffers, super().buffer_dtypes(buffers, dtype), strict=True))
        if "input_shift" in buffers and not fits_float32(*(buffers[name] for name in _UNITS)):
            dtypes |= dict.fromkeys(_UNITS, torch.float64)
        return list(dtypes.values())

    def _new_warp(self, warp: Warp, compresses: bool) -> InputWarp:
        dtype = torch.promote_types(self.weight_dtype, torch.float32)
        return InputWarp(warp, self.input_shift.new_empty(0, dtype=dtype), compresses)

    def _make_room(self, shift: Tensor, scale: Tensor) -> None:
        """Give the units' buffers a dtype that can hold these values."""
        dtypes = self.buffer_dtypes(
            dict(zip(_UNITS, (shift, scale), strict=True)), self.weight_dtype
        )
        for name, dtype in zip(_UNITS, dtypes, strict=True):
            setattr(self, name, getattr(self, name).to(dtype))
