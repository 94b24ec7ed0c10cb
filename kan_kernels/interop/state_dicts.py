"""Layers and networks from the state dicts of efficient-kan, fast-kan, ChebyKAN and FourierKAN."""

import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from kan_kernels.bases import Chebyshev, Fourier, FusedBasis
from kan_kernels.functional.activations import Activation
from kan_kernels.layers.base import FusedLayer
from kan_kernels.layers.basis import BasisKANLayer
from kan_kernels.layers.fastkan import FusedFastKANLayer
from kan_kernels.layers.kan import FusedKANLayer


def from_efficient_kan(
    state_dict: Mapping[str, Tensor], base_activation: Activation = "silu"
) -> FusedKANLayer | nn.Sequential:
    """A `FusedKANLayer` from a `KANLinear`'s state dict, or a sequence of them from a `KAN`'s.

    Args:
        state_dict: from efficient-kan.
        base_activation: what the layers used, which their state dict does not record.

    Example:
        >>> state = {"grid": torch.arange(12.0).repeat(3, 1), "base_weight": torch.rand(2, 3)}
        >>> kk.interop.from_efficient_kan(state | {"spline_weight": torch.rand(2, 3, 8)}).grid_size
        5
    """

    def convert(state: _State) -> FusedKANLayer:
        knots, weight = state.take("grid", 2), state.take("spline_weight", 3)
        out_features, in_features, count = weight.shape
        degree = knots.shape[1] - count - 1
        layer = FusedKANLayer(
            in_features, out_features, False, "meta", weight.dtype, grid_size=count - degree,
            spline_order=degree, base_activation=base_activation, outside="taper",
        )  # fmt: skip
        has_scale = "spline_scaler" in state.tensors
        scale = state.take("spline_scaler", 2) if has_scale else torch.ones_like(weight[..., 0])
        own = {
            "knots": knots,
            "coefficients": weight.permute(1, 2, 0),
            "spline_scale": scale.T,
            "base_weight": state.take("base_weight", 2).T,
        }
        layer.to_empty(device=weight.device).load_state_dict(own)
        layer.spline_scale.requires_grad_(has_scale)
        layer.grid_range = (float(knots[:, degree].min()), float(knots[:, -1 - degree].max()))
        return layer

    return _convert("efficient-kan", state_dict, convert)  # type: ignore[return-value]


def from_fastkan(
    state_dict: Mapping[str, Tensor], base_activation: Activation = "silu"
) -> FusedFastKANLayer | nn.Sequential:
    """A `FusedFastKANLayer` from a `FastKANLayer`'s state dict, or a sequence from a `FastKAN`'s.

    Args:
        state_dict: from fast-kan.
        base_activation: what the layers used, which their state dict does not record.

    Example:
        >>> state = {"rbf.grid": torch.arange(8.0), "spline_linear.weight": torch.rand(2, 24)}
        >>> kk.interop.from_fastkan(state).in_features
        3
    """

    def convert(state: _State) -> FusedFastKANLayer:
        centres, weight = state.take("rbf.grid", 1), state.take("spline_linear.weight", 2)
        in_features, left_over = divmod(weight.shape[1], len(centres))
        if left_over:
            raise ValueError(
                f"spline_linear.weight has {weight.shape[1]} columns, which is not a multiple of "
                f"the {len(centres)} centres"
            )
        own = {"centres": centres, "coefficients": weight.T.unflatten(0, (in_features, -1))}
        has_base = "base_linear.weight" in state.tensors
        if has_base:
            own["base_weight"] = state.take("base_linear.weight", 2).T
            own["bias"] = state.take("base_linear.bias", 1)
        has_norm = "layernorm.weight" in state.tensors
        if has_norm:
            own |= {name: state.take(name, 1) for name in ("layernorm.weight", "layernorm.bias")}
        layer = FusedFastKANLayer(
            in_features, len(weight), has_base, "meta", weight.dtype, num_grids=len(centres),
            grid_range=(float(centres[0]), float(centres[-1])), layernorm=has_norm,
            base_activation=base_activation if has_base else None,
        )  # fmt: skip
        layer.to_empty(device=weight.device).load_state_dict(own)
        return layer

    return _convert("fast-kan", state_dict, convert)  # type: ignore[return-value]


def from_chebykan(state_dict: Mapping[str, Tensor]) -> BasisKANLayer | nn.Sequential:
    """A `BasisKANLayer` from the state dict of ChebyKAN's `ChebyKANLayer`.

    Args:
        state_dict: one layer's, or that of several under `layers.0.`, `layers.1.` and so on.

    Example:
        >>> kk.interop.from_chebykan({"cheby_coeffs": torch.randn(3, 2, 5)}).basis
        Chebyshev(degree=4)
    """

    def convert(state: _State) -> BasisKANLayer:
        coefficients = state.take("cheby_coeffs", 3).transpose(1, 2)
        state.tensors.pop("arange", None)  # the degrees, which follow from the shape
        return _basis_layer(Chebyshev(coefficients.shape[1] - 1), coefficients, None)

    return _convert("ChebyKAN", state_dict, convert)  # type: ignore[return-value]


def from_fourierkan(state_dict: Mapping[str, Tensor]) -> BasisKANLayer | nn.Sequential:
    """A `BasisKANLayer` from the state dict of FourierKAN's `NaiveFourierKANLayer`.

    Args:
        state_dict: one layer's, or that of several under `layers.0.`, `layers.1.` and so on.

    Example:
        >>> kk.interop.from_fourierkan({"fouriercoeffs": torch.randn(2, 4, 3, 8)}).basis
        Fourier(frequencies=8)
    """

    def convert(state: _State) -> BasisKANLayer:
        weights = state.take("fouriercoeffs", 4)
        bias = state.take("bias", 2).flatten() if "bias" in state.tensors else None
        coefficients = weights.permute(2, 0, 3, 1).flatten(1, 2)
        return _basis_layer(Fourier(weights.shape[3]), coefficients, bias)

    return _convert("FourierKAN", state_dict, convert)  # type: ignore[return-value]


def _basis_layer(basis: FusedBasis, coefficients: Tensor, bias: Tensor | None) -> BasisKANLayer:
    in_features, _, out_features = coefficients.shape
    layer = BasisKANLayer(
        in_features, out_features, bias is not None, "meta", coefficients.dtype, basis=basis,
        base_activation=None,
    )  # fmt: skip
    knots = basis.knots(coefficients.dtype).expand(in_features, -1)
    own = {"knots": knots, "coefficients": coefficients} | ({} if bias is None else {"bias": bias})
    layer.to_empty(device=coefficients.device).load_state_dict(own)
    return layer


class _State:
    """One layer's tensors, which a converter must use up."""

    def __init__(self, library: str, prefix: str) -> None:
        self.library, self.prefix = library, prefix
        self.tensors: dict[str, Tensor] = {}

    def take(self, name: str, dims: int) -> Tensor:
        if name not in self.tensors:
            raise ValueError(
                f"this is no {self.library} state dict: it lacks {self.prefix + name!r}, and has "
                f"{[self.prefix + key for key in self.tensors]}"
            )
        tensor = torch.as_tensor(self.tensors.pop(name))
        if tensor.dim() != dims:
            raise ValueError(
                f"{self.prefix}{name} must have {dims} dimensions, got shape {tuple(tensor.shape)}"
            )
        return tensor


def _convert(
    library: str, state_dict: Mapping[str, Tensor], convert: Callable[[_State], FusedLayer]
) -> nn.Module:
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict must be a mapping of names to tensors, got {type(state_dict).__name__}"
        )
    states: dict[int, _State] = {}  # by layer number; a bare layer is -1
    for key, tensor in state_dict.items():
        # DistributedDataParallel and torch.compile put their own names in front.
        parts = re.split(r"^(?:module\.|_orig_mod\.)*(layers\.(\d+)\.)?", key, maxsplit=1)
        _, prefix, number, name = parts
        states.setdefault(int(number or -1), _State(library, prefix or "")).tensors[name] = tensor

    layers = []
    for _, state in sorted(states.items()) or [(-1, _State(library, ""))]:
        layers.append(convert(state))
        if state.tensors:
            unknown = [state.prefix + name for name in state.tensors]
            raise ValueError(f"{library}'s layers have no {unknown}, which would be lost")
    if list(states) == [-1]:
        return layers[0]
    outputs, inputs = [one.out_features for one in layers], [one.in_features for one in layers]
    if sorted(states) != list(range(len(layers))) or outputs[:-1] != inputs[1:]:
        raise ValueError(
            f"layers {sorted(states)}, with inputs {inputs} and outputs {outputs}, form no network"
        )
    return nn.Sequential(*layers)
