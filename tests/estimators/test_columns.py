"""Tables as users bring them."""

import datetime
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kan_kernels.estimators import KANRegressor
from kan_kernels.estimators.columns import Encoder, as_frame

rng = np.random.default_rng
NUMBERS = [float(n) for n in range(20)]
DAYS = pd.Series(pd.date_range("2024-03-01", periods=20))


def encoded(train, test=None):
    encoder = Encoder.fitted_to(pd.DataFrame({"a": train}))
    return encoder.input_names, encoder.encode(pd.DataFrame({"a": train if test is None else test}))


@pytest.mark.parametrize("values", [
    pd.array([*NUMBERS, None], "Float32"),
    pd.array([*range(20), None], "Int64"),
    pd.Series([*NUMBERS, pd.NA], dtype=object),
    pd.Series([*map(str, NUMBERS), None], dtype="string"),
    [*map(str, NUMBERS), "?"],
    pd.to_timedelta([*NUMBERS, None], unit="s"),
])  # fmt: skip
def test_numbers_however_they_are_stored(values):
    names, inputs = encoded(values)
    assert names == ["a", "a missing"]
    assert inputs.tolist() == [[n, 0] for n in NUMBERS] + [[9, 1]]


@pytest.mark.parametrize("values", [
    DAYS,
    DAYS.astype("M8[s]"),
    DAYS.dt.date,
    DAYS.dt.strftime("%Y-%m-%d"),
    DAYS.dt.to_period("D"),
    DAYS.dt.tz_localize(datetime.timezone(datetime.timedelta(hours=9))),
])  # fmt: skip
def test_dates_however_they_are_stored(values):
    names, inputs = encoded(values)
    first = (datetime.date(2024, 3, 1) - datetime.date(1970, 1, 1)).days
    assert names == ["a", "a day_of_week"]
    assert inputs.tolist() == [[first + n, (4 + n) % 7] for n in range(20)]


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_rare_and_unseen_levels_get_the_average(dtype):
    train = pd.Series(["x"] * 4 + ["y", "y", None, None, "once"], dtype=dtype)
    names, inputs = encoded(train, pd.Series(["y", None, "once", "new"], dtype=dtype))
    assert names == ["a=x", "a=y", "a=missing"]
    assert inputs.tolist() == [[0, 1, 0], [0, 0, 1], [0.5, 0.25, 0.25], [0.5, 0.25, 0.25]]


def test_many_rare_levels_share_one():
    names, inputs = encoded([None] * 9 + [f"cabin {n}" for n in range(5)], [None, "cabin 2", "new"])
    assert (names, inputs.tolist()) == (["a=(other)"], [[0], [1], [1]])


def test_numbered_categories_stay_categories():
    names, inputs = encoded(pd.Categorical([30, 10, 20] * 2), [20.0, np.nan])
    assert names == ["a=10", "a=20", "a=30"]
    np.testing.assert_allclose(inputs, [[0, 1, 0], [1 / 3] * 3])


@pytest.mark.parametrize("train, test, message", [
    (NUMBERS, ["many"], "'a' must hold numbers.*many"),
    (NUMBERS, [np.inf], "'a' holds infinity"),
    (NUMBERS, DAYS, "'a' must hold real numbers"),
    (DAYS, ["soon"], "'a' must hold dates"),
    (DAYS, [20240301], "'a' must hold dates"),
    ([1j, 2j], None, "'a' must hold real numbers"),
    ([[1], [2]], None, "in column 'a'"),
    ([f"{n},5" for n in range(20)], None, "'a' holds numbers as text, such as '0,5'"),
    ([f"${n}.50" for n in range(20)], None, "'a' holds numbers as text"),
    (DAYS.dt.strftime("%d/%m/%Y"), None, "'a' holds dates as text, such as '01/03/2024'"),
])  # fmt: skip
def test_an_error_names_the_column(train, test, message):
    with pytest.raises((TypeError, ValueError), match=message):
        encoded(train, test)


CELLS = [st.floats(-1e300, 1e300), st.integers(-5, 5), st.booleans(), st.text("ab$ ", max_size=2)]
COLUMNS = st.one_of([st.lists(st.none() | cells, min_size=12, max_size=12) for cells in CELLS])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(COLUMNS, min_size=1, max_size=4))
def test_any_small_table_gives_predictions_near_its_labels(columns):
    rows, y = [list(row) for row in zip(*columns, strict=True)], rng(0).normal(size=12).round()
    fitted = KANRegressor(random_state=0).fit(rows, y)
    assert fitted.encode(rows).shape[1] == fitted.model_.in_features
    assert np.abs(fitted.predict(rows)).max() < 2 * np.abs(y).max()


def test_a_list_keeps_its_numbers_beside_text():
    assert as_frame([[1.5, "a"], [None, "b"]]).iloc[0].tolist() == [1.5, "a"]


def test_every_kind_of_column_is_used_and_a_csv_file_gives_the_same():
    draw, rows = rng(0), 600
    frame = pd.DataFrame({
        "size": draw.integers(0, 100, rows).astype(float),
        "shop": draw.choice(list("abcde"), rows),
        "member": draw.random(rows) < 0.4,
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(draw.integers(0, 300, rows), "D"),
        "name": [f"customer {n}" for n in range(rows)],
        "empty": np.nan,
    })  # fmt: skip
    gaps = draw.random(rows) < 0.1
    truth = np.where(gaps, 4, frame["size"] / 50) + 2 * (frame.shop == "c") + frame.member
    truth += 2 * (frame.day.dt.day_of_week >= 5) + frame.day.dt.day_of_year / 200
    frame.loc[gaps, "size"] = np.nan
    y = (truth + 0.3 * draw.normal(size=rows)).round(1)
    fitted = KANRegressor(random_state=0).fit(frame[:500], y[:500])
    assert np.std(fitted.predict(frame[500:]) - truth[500:]) < 0.15
    assert fitted.feature_importances_[-2:].tolist() == [0, 0]
    saved = pd.read_csv(io.StringIO(frame.to_csv(index=False)))
    np.testing.assert_allclose(fitted.predict(saved), fitted.predict(frame))
