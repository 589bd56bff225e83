"""Columns of any data frame as plain pandas ones: numbers, booleans, times, text and categories."""

import datetime
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

Foreign = Any
"""A frame or a vector from any library."""


class Table:
    """A pandas, polars or Arrow frame, or a mapping of columns, read one column at a time."""

    def __init__(self, data: Foreign):
        if isinstance(data, Mapping):
            data = pd.DataFrame(
                {
                    name: values
                    if isinstance(values, pd.Series | dict) or np.ndim(values) != 1
                    else as_column(values).array
                    for name, values in data.items()
                }
            )
        if isinstance(data, pd.DataFrame):
            self.native, self.index = data, data.index
        else:
            try:
                self.native = nw.from_native(data, eager_only=True)
            except TypeError:
                raise TypeError(
                    f"data must be a pandas, polars or Arrow frame; got {type(data).__name__}."
                ) from None
            self.index = pd.RangeIndex(len(self.native))
        self.names = [str(name) for name in list(self.native.columns)]
        self._counts = Counter(self.names)
        self._positions = {name: k for k, name in enumerate(self.names)}

    def require(self, names: Iterable[str], purpose: str) -> None:
        if absent := [name for name in names if name not in self._positions]:
            shown = ", ".join(map(repr, self.names[:20])) + ", …" * (len(self.names) > 20)
            raise ValueError(f"{purpose} {absent[0]!r}, which is not a column. There are: {shown}.")

    def _position(self, name: str) -> int:
        if self._counts[name] > 1:
            raise ValueError(f"The data has more than one column named {name!r}.")
        return self._positions[name]

    def column(self, name: str) -> pd.Series:
        """The column, numbered from 0."""
        position = self._position(name)
        if isinstance(self.native, pd.DataFrame):
            return as_column(self.native.iloc[:, position])
        return as_column(self.native[name].to_native())

    def columns(self, names: Iterable[str]) -> pd.DataFrame:
        return pd.DataFrame({name: self.column(name) for name in names}, range(len(self.index)))

    def responses(self, names: Iterable[str]) -> pd.DataFrame:
        """`columns`. If they all hold numbers they are read in one go, as one array."""
        names = list(dict.fromkeys(names))
        part, positions = self.native, list(map(self._position, names))
        if isinstance(part, pd.DataFrame):
            part = part.iloc[:, positions]
            types = set(part.dtypes)
            numeric = all(dtype.kind in "iuf" for dtype in types)
            plain = all(isinstance(dtype, np.dtype) for dtype in types)
        else:
            part = part[:, positions]
            numeric, plain = all(a.is_integer() or a.is_float() for a in part.schema.values()), True
        if not numeric:
            return self.columns(names)
        values = part.to_numpy() if plain else part.to_numpy(float, na_value=np.nan)  # pyright: ignore
        values = values.astype(np.int64 if values.dtype.kind == "i" else float)
        return pd.DataFrame(values, columns=pd.Index(names), copy=False)

    def values(self, option: str, given: Foreign) -> pd.Series:
        """An option's value for each row: a column's name, or values in the order of the rows."""
        if isinstance(given, str):
            self.require([given], f"{option} is")
            return self.column(given)
        if isinstance(given, pd.Series) and not given.index.equals(self.index):
            raise ValueError(
                f"{option} has another index than the data, so its rows could be matched by label "
                "or by position. Make it a column, or pass its values as an array."
            )
        if np.shape(given) != (len(self.index),):
            raise ValueError(
                f"{option} must name a column, or have a value for each of the {len(self.index)} "
                f"rows; got shape {np.shape(given)}."
            )
        return as_column(given)


def as_column(values: Foreign) -> pd.Series:
    """A vector of any library, as `plain` gives it, with dates and durations in NumPy's types."""
    series = _as_series(values)
    kind = pd.api.types.infer_dtype(series, skipna=True) if series.dtype == object else None
    if kind in ("date", "datetime", "datetime64"):
        series = pd.to_datetime(series)
    elif kind in ("timedelta", "timedelta64"):
        series = pd.to_timedelta(series)
    return plain(series)


def _as_series(values: Foreign) -> pd.Series:
    if isinstance(getattr(values, "dtype", None), pd.ArrowDtype):
        values = pd.Series(values).array.__arrow_array__()
    if type(values).__module__.startswith("pyarrow"):
        return values.to_pandas(integer_object_nulls=True)
    if isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(values)
    if np.ma.is_masked(values):
        return pd.Series(values.data).astype(object).mask(values.mask)
    series = nw.from_native(values, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        typed = hasattr(values, "__array__")
        return pd.Series(np.asarray(values)) if typed else pd.Series(list(values), dtype=object)
    if isinstance(series.dtype, nw.Enum):
        return pd.Series(pd.Categorical(series.to_list(), series.dtype.categories, ordered=True))
    if isinstance(series.dtype, nw.Categorical):
        return pd.Series(pd.Categorical(series.to_list()))
    # With a null, NumPy would hold integers as floats, in which large ids merge.
    exact = series.dtype.is_float() or (series.dtype.is_integer() and not series.null_count())
    return pd.Series(series.to_numpy()) if exact else pd.Series(series.to_list(), dtype=object)


def plain(series: pd.Series) -> pd.Series:
    """NumPy's types for nullable ones. Integers and booleans become objects if any is missing."""
    series = series.reset_index(drop=True)
    if isinstance(series.dtype, pd.CategoricalDtype) or series.dtype.kind in "mM":
        return series
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    kind, missing = pd.api.types.infer_dtype(series, skipna=True), series.isna().to_numpy()
    if kind in ("floating", "mixed-integer-float", "decimal") or missing.all():
        objects = missing.any() and series.dtype != float
        return pd.Series(
            series.astype(object).where(~missing, np.nan) if objects else series, dtype=float
        )
    if kind == "boolean" and not missing.any():
        return series.astype(bool)
    if kind == "integer" and not missing.any():
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= int(series.min()) <= int(series.max()) <= np.iinfo(dtype).max:
                return series.astype(dtype)
        return series.astype(float)
    return series.astype(object).where(~missing, None)


def complete(frame: pd.DataFrame, kept: np.ndarray) -> pd.DataFrame:
    """The rows `kept`, which are complete, numbered from 0."""
    return pd.DataFrame({name: plain(frame[name][kept]) for name in frame}, range(np.sum(kept)))


def is_text(series: pd.Series) -> bool:
    """Whether a column with no missing values is text or categories."""
    return series.dtype.kind == "O"


def holds_numbers(series: pd.Series) -> bool:
    """Whether a column is numbers or booleans, but for any missing values."""
    return series.dtype.kind in "biuf" or plain(series.dropna()).dtype.kind in "biuf"


def numbers(name: str, series: pd.Series) -> np.ndarray:
    """A column as floats, with NaN where a value is missing."""
    if not holds_numbers(series):
        raise ValueError(f"{name} must hold numbers, but it holds {series.dropna().iloc[0]!r}.")
    return series.to_numpy(float, na_value=np.nan)


def levels_of(name: str, series: pd.Series) -> list[object]:
    """The values that a column takes: in the order of its categories, or else sorted."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        counts = np.bincount(series.cat.codes.astype(int) + 1, None, len(series.cat.categories) + 1)
        return series.cat.categories[counts[1:] > 0].tolist()
    try:
        return sorted(series.dropna().drop_duplicates().tolist())
    except TypeError:
        raise ValueError(f"{name!r} mixes numbers and text; make it one or the other.") from None


def like(name: str, series: pd.Series, fitted: pd.Series, levels: list[object] | None) -> pd.Series:
    """A new column with no missing values, in the type that it had in the fit."""
    dtype = fitted.dtype
    if dtype.kind in "mM":
        zones = [getattr(own, "tz", None) is None for own in (dtype, series.dtype)]
        if series.dtype.kind != dtype.kind or zones[0] != zones[1]:
            raise ValueError(f"{name!r} held {dtype} in the fit, but now holds {series.dtype}.")
        series = series.astype(dtype)
    elif series.dtype.kind == "M" and type(fitted.iloc[0]) is datetime.date:
        series = series.dt.date
    categorical = isinstance(dtype, pd.CategoricalDtype)
    if levels is not None or categorical:
        allowed = dtype.categories.tolist() if levels is None else levels
        known = set(allowed)
        if unseen := [value for value in series.drop_duplicates().tolist() if value not in known]:
            raise ValueError(
                f"{name!r} has the level {unseen[0]!r}, which the fit did not see. It saw "
                f"{', '.join(map(repr, allowed[:20]))}{', …' * (len(allowed) > 20)}."
            )
        return series.astype(object).astype(dtype)
    if dtype.kind in "biuf" and series.dtype.kind not in "biuf":
        raise ValueError(f"{name!r} held numbers in the fit, but now holds {series.iloc[0]!r}.")
    if dtype.kind == "b" and series.isin([0, 1]).all():
        return series.astype(bool)
    return series.astype(object) if dtype.kind == "O" else series


def stored(series: pd.Series) -> tuple[object, ...]:
    """A column as NumPy and lists, which open under any version of pandas."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        return series.cat.codes.to_numpy(), series.cat.categories.tolist(), series.cat.ordered
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        return series.dt.tz_convert(None).to_numpy(), None, False, series.dt.tz
    return series.to_numpy(), None


def restored(
    values: np.ndarray, categories: list[object] | None, ordered: bool = False, zone: object = None
) -> pd.Series:
    """The column that was `stored`."""
    if categories is not None:
        return pd.Series(pd.Categorical.from_codes(values, pd.Index(categories), ordered))
    series = pd.Series(values, dtype=values.dtype)
    return series if zone is None else series.dt.tz_localize("UTC").dt.tz_convert(zone)
