"""A table's columns, as the numbers that a KAN takes.

Each column gives one or more inputs. An indicator is an input that marks a level or a gap.
"""

import datetime
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum
from numbers import Real

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from pandas.api.types import infer_dtype, is_bool_dtype, is_numeric_dtype
from sklearn.utils.validation import check_array

from kan_kernels.data.tables import column_names

Array = NDArray[np.floating]

MISSING = "missing"
_LEAST_RARE_ROWS = 5  # from so many on, the rows of rare levels share a level of their own
_MOST_LEVELS = 256  # each is an input, so only the commonest get an effect of their own
# A column of text that holds many different numbers and a few other words is one of numbers, in
# which those words, such as "?" or "n.a.", mark the gaps.
_MOST_GAP_MARKS = 3
_LEAST_NUMBERS_PER_MARK = 8
_ISO_DATE = r"\d{4}-\d\d-\d\d($|[ T]\d)"
# As categories, many such values would silently lose their order, and most of their effect.
_AMBIGUOUS = {
    "dates": r"\d{1,4}[-/.](\d\d?|[A-Za-z]{3})[-/.]\d{1,4}([ T].*)?",
    "numbers": r"[-+−(]?[$€£¥]? ?[-−]?\d[\d,.'\s]*[$€£¥%)]?",
}
_MOST_SPELLED_LEVELS = 16
_EPOCH = pd.Timestamp(0)
_DAY = pd.Timedelta(days=1)
# A date's place in each cycle is an input if the training rows span two cycles. In days:
_CYCLES = {"hour": 1, "day_of_week": 7, "day_of_year": 365}


class Pooled(Enum):
    """The level that stands for all rare ones. No value in a table equals it."""

    RARE = "(other)"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class NumberColumn:
    """Numbers, booleans, or durations in seconds. A gap is read as the median."""

    name: str
    median: float
    has_gaps: bool
    gap_marks: frozenset[Hashable] = frozenset()
    is_boolean: bool = False

    @property
    def inputs(self) -> dict[str, bool]:
        """Each input's name, and whether it is an indicator."""
        return {self.name: False} | ({f"{self.name} {MISSING}": True} if self.has_gaps else {})

    def encode(self, values: pd.Series) -> Array:
        if self.gap_marks:
            values = values.mask(values.isin(self.gap_marks))
        numbers = _numbers(self.name, values)
        gaps = np.isnan(numbers)
        return np.column_stack([np.where(gaps, self.median, numbers), *[gaps] * self.has_gaps])


@dataclass(frozen=True)
class DateColumn:
    """Days since 1970, and the date's place in some cycles. A gap is read as the medians."""

    name: str
    medians: tuple[float, ...]
    has_gaps: bool
    cycles: tuple[str, ...]
    zone: datetime.tzinfo | None

    @property
    def inputs(self) -> dict[str, bool]:
        names = [self.name, *(f"{self.name} {cycle}" for cycle in self.cycles)]
        gaps = {f"{self.name} {MISSING}": True} if self.has_gaps else {}
        return dict.fromkeys(names, False) | gaps

    def encode(self, values: pd.Series) -> Array:
        parts = _date_parts(_dates(self.name, values), self.cycles, self.zone)
        gaps = np.isnan(parts)
        return np.column_stack([np.where(gaps, self.medians, parts), *[gaps[:, 0]] * self.has_gaps])


@dataclass(frozen=True)
class CategoryColumn:
    """An indicator for each level; None is the level of the gaps. Two levels need only one.

    A rare or unseen level is read as `Pooled.RARE`, if that is a level. Otherwise it is read as the
    training rows' shares, which gives it the average effect.
    """

    name: str
    levels: tuple[Hashable, ...]
    shares: tuple[float, ...]

    @property
    def labels(self) -> list[str]:
        return [MISSING if level is None else str(level) for level in self.levels]

    @property
    def inputs(self) -> dict[str, bool]:
        names = [f"{self.name}={label}" for label in self.labels[self._first :]]
        # Levels such as 1 and "1" print alike.
        if len(set(names)) < len(names):
            names = [f"{self.name}={level!r}" for level in self.levels[self._first :]]
        return dict.fromkeys(names, True)

    @property
    def _first(self) -> int:
        return int(len(self.levels) == 2)

    def encode(self, values: pd.Series) -> Array:
        return self.encode_places(self.places(values))

    def places(self, values: pd.Series) -> NDArray[np.intp]:
        """Each value's place among the levels, or -1."""
        codes, found = _factorize(self.name, values)
        known = {level: place for place, level in enumerate(self.levels)}
        unknown = known.get(Pooled.RARE, -1)
        return np.array([known.get(level, unknown) for level in (*found, None)])[codes]

    def encode_places(self, places: NDArray[np.intp]) -> Array:
        return np.vstack([np.eye(len(self.levels)), self.shares])[:, self._first :][places]


Column = NumberColumn | DateColumn | CategoryColumn


class Encoder:
    """What the training rows showed about each column."""

    def __init__(self, columns: list[Column]) -> None:
        self.columns = columns

    @classmethod
    def fitted_to(cls, frame: pd.DataFrame) -> "Encoder":
        """Columns without names are called `x_1`, `x_2` and so on, as in formulas."""
        names = column_names(frame) or [f"x_{index + 1}" for index in range(frame.shape[1])]
        if frame.columns.has_duplicates:
            name = frame.columns[frame.columns.duplicated()][0]
            raise ValueError(f"X has more than one column named {name!r}")
        columns = zip(names, frame.items(), strict=True)
        return cls([_describe(name, values) for name, (_, values) in columns])

    @property
    def input_names(self) -> list[str]:
        return [name for column in self.columns for name in column.inputs]

    @property
    def is_indicator(self) -> NDArray[np.bool_]:
        return np.array([flag for column in self.columns for flag in column.inputs.values()])

    @property
    def owners(self) -> NDArray[np.intp]:
        """For each input, the column that it comes from."""
        return np.repeat(np.arange(len(self.columns)), [len(c.inputs) for c in self.columns])

    def encode(self, frame: pd.DataFrame) -> Array:
        """`(rows, inputs)`, all finite."""
        columns = zip(self.columns, frame.items(), strict=True)
        return np.hstack([column.encode(values) for column, (_, values) in columns])


def as_frame(table: ArrayLike) -> pd.DataFrame:
    """A data frame of any library, an array or nested lists, with every value as it was."""
    if isinstance(table, pd.DataFrame):
        frame = table
    elif hasattr(table, "columns") and hasattr(table, "to_dict"):
        frame = pd.DataFrame({name: np.asarray(table[name]) for name in table.columns})  # type: ignore[call-overload, index]
    else:
        if isinstance(table, np.ma.MaskedArray):
            table = np.ma.filled(table.astype(np.float64), np.nan)
        # NumPy would turn the numbers in a list into text, if it held any text.
        dtype = object if isinstance(table, list | tuple) else None
        frame = pd.DataFrame(check_array(table, dtype=dtype, ensure_all_finite=False), copy=False)
    if 0 in frame.shape:
        raise ValueError(f"X must have at least one row and one column, got shape {frame.shape}")
    return frame


def _describe(name: str, values: pd.Series) -> Column:
    if isinstance(values.dtype, pd.CategoricalDtype):
        return _category_column(name, values)
    kind = infer_dtype(values)
    if kind in ("datetime64", "datetime", "date", "period"):
        return _date_column(name, values)
    if is_numeric_dtype(values) or kind in ("timedelta64", "timedelta", "boolean", "empty"):
        return _number_column(name, values)
    found = pd.Series(_factorize(name, values)[1], dtype=object)
    marks = found[pd.to_numeric(found, errors="coerce").isna()]
    if len(marks) <= min(_MOST_GAP_MARKS, (len(found) - len(marks)) // _LEAST_NUMBERS_PER_MARK):
        return _number_column(name, values.mask(values.isin(marks)), frozenset(marks))
    texts = found.astype(str).str.strip()
    if texts.str.match(_ISO_DATE).all():
        return _date_column(name, values)
    for kind, pattern in _AMBIGUOUS.items():
        if len(texts) > _MOST_SPELLED_LEVELS and texts.str.fullmatch(pattern).all():
            raise ValueError(
                f"column {name!r} holds {kind} as text, such as {marks.iloc[0]!r}, which could be "
                f'read in more than one way: convert it to {kind}, or with .astype("category")'
            )
    return _category_column(name, values)


def _number_column(
    name: str, values: pd.Series, marks: frozenset[Hashable] = frozenset()
) -> NumberColumn:
    numbers = _numbers(name, values)
    known = numbers[~np.isnan(numbers)]
    is_boolean = is_bool_dtype(values) or infer_dtype(values) == "boolean"
    return NumberColumn(name, _median(known), 0 < len(known) < len(numbers), marks, is_boolean)


def _date_column(name: str, values: pd.Series) -> DateColumn:
    dates = _dates(name, values).dropna()
    parts = _date_parts(dates, tuple(_CYCLES), dates.dt.tz)
    span, *spreads = np.ptp(parts, axis=0) if len(parts) else np.zeros(parts.shape[1])
    cycles = tuple(
        cycle
        for (cycle, days), spread in zip(_CYCLES.items(), spreads, strict=True)
        if spread and span >= 2 * days
    )
    medians = tuple(map(_median, _date_parts(dates, cycles, dates.dt.tz).T))
    return DateColumn(name, medians, 0 < len(dates) < len(values), cycles, dates.dt.tz)


def _category_column(name: str, values: pd.Series) -> CategoryColumn:
    codes, found = _factorize(name, values)
    levels = [*found, None]
    counts = np.bincount(codes % len(levels), minlength=len(levels))
    if isinstance(values.dtype, pd.CategoricalDtype):
        order = list(np.argsort(values.cat.categories.get_indexer(found)))
    else:
        order = sorted(range(len(found)), key=lambda place: str(found[place]))
    commonest = sorted([*order, len(found)], key=lambda place: -counts[place])[:_MOST_LEVELS]
    # One row cannot show a level's effect. This also leaves out names and other identifiers.
    repeated = {place for place in commonest if counts[place] > 1}
    kept = [place for place in (*order, len(found)) if place in repeated]
    if (rare := len(values) - counts[kept].sum()) >= _LEAST_RARE_ROWS:
        kept, levels, counts = [*kept, len(levels)], [*levels, Pooled.RARE], np.append(counts, rare)
    kept = kept or commonest[:1]
    shares = counts[kept] / counts[kept].sum()
    return CategoryColumn(name, tuple(levels[place] for place in kept), tuple(shares.tolist()))


def _factorize(name: str, values: pd.Series) -> tuple[NDArray[np.intp], list[Hashable]]:
    """Each row's place among the distinct values, with -1 for a gap, and those values."""
    try:
        codes, found = pd.factorize(values)
    except TypeError as error:
        raise TypeError(
            f"in column {name!r}, each argument must be a string, a number or a date: {error}"
        ) from None
    return codes, found.tolist()


def _numbers(name: str, values: pd.Series) -> Array:
    """NaN marks a gap."""
    if infer_dtype(values) in ("timedelta64", "timedelta"):
        values = pd.to_timedelta(values).dt.total_seconds()
    if values.dtype.kind in "cM":
        raise ValueError(f"column {name!r} must hold real numbers, but has dtype {values.dtype}")
    try:
        numbers = values.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise type(error)(f"column {name!r} must hold numbers: {error}") from None
    if np.isinf(numbers).any():
        row = values.index[np.isinf(numbers).argmax()]
        raise ValueError(f"column {name!r} holds infinity in row {row}; use NaN for a gap")
    return numbers


def _dates(name: str, values: pd.Series) -> pd.Series:
    if isinstance(values.dtype, pd.PeriodDtype):
        return values.dt.to_timestamp()
    if values.dtype.kind == "M":
        return values
    known = values.dropna()
    try:
        if len(known) and isinstance(known.iloc[0], Real):
            raise ValueError(f"got the number {known.iloc[0]}")
        # Offsets from UTC may differ from row to row, as they do across a change of the clocks.
        has_zone = len(known) > 0 and pd.Timestamp(known.iloc[0]).tz is not None
        return pd.to_datetime(values, format="ISO8601", utc=has_zone)
    except (TypeError, ValueError) as error:
        raise ValueError(f"column {name!r} must hold dates, such as 2024-12-31: {error}") from None


def _date_parts(dates: pd.Series, cycles: tuple[str, ...], zone: datetime.tzinfo | None) -> Array:
    """`(rows, 1 + cycles)`, by the clocks of `zone`. NaN marks a gap."""
    if dates.dt.tz is not None:
        dates = dates.dt.tz_convert(zone).dt.tz_localize(None)
    days = (dates - _EPOCH.as_unit("s")) / _DAY
    parts = [days, *(getattr(dates.dt, cycle) for cycle in cycles)]
    return np.column_stack([part.to_numpy(np.float64, na_value=np.nan) for part in parts])


def _median(values: Array) -> float:
    """A value that occurs, so that filling a gap adds no new one."""
    return float(np.quantile(values, 0.5, method="lower")) if len(values) else 0.0
