"""Checks of the numbers that bases, layers and models are built from."""

import math
import operator
from typing import SupportsIndex


def positive_int(name: str, value: object, least: int = 1) -> int:
    is_integer = isinstance(value, SupportsIndex) and not isinstance(value, bool)
    if not is_integer or operator.index(value) < least:  # type: ignore[arg-type]
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return operator.index(value)  # type: ignore[arg-type]


def finite_range(name: str, value: object) -> tuple[float, float]:
    try:
        low, high = map(float, value)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"{name} must be two finite numbers, the lower first, got {value!r}")
    return low, high
