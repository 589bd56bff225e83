"""Columns of any data frame as plain pandas ones: floats, booleans, text and categories."""

from collections.abc import Iterable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd


class Table:
    """A pandas or polars frame, or a mapping of columns, read one column at a time."""

    def __init__(self, data: Any):
        data = pd.DataFrame(data) if isinstance(data, Mapping) else data
        if isinstance(data, pd.DataFrame):
            self.native, self.index = data, data.index
        else:
            try:
                self.native = nw.from_native(data, eager_only=True)
            except TypeError:
                raise TypeError(
                    f"data must be a pandas or polars DataFrame; got {type(data).__name__}."
                ) from None
            self.index = pd.RangeIndex(len(self.native))
        self.names = [str(name) for name in self.native.columns]

    def require(self, names: Iterable[str], purpose: str) -> None:
        if absent := [name for name in names if name not in self.names]:
            shown = ", ".join(map(repr, self.names[:20])) + ", …" * (len(self.names) > 20)
            raise ValueError(f"{purpose} {absent[0]!r}, which is not a column. There are: {shown}.")

    def column(self, name: str) -> pd.Series:
        """The column, numbered from 0."""
        if self.names.count(name) > 1:
            raise ValueError(f"The data has more than one column named {name!r}.")
        if isinstance(self.native, pd.DataFrame):
            return plain(self.native.iloc[:, self.names.index(name)])
        series = self.native[name]
        if isinstance(series.dtype, nw.Enum):
            return pd.Series(pd.Categorical(series.to_list(), series.dtype.categories))
        return plain(
            pd.Series(series.to_numpy() if series.dtype.is_numeric() else series.to_list())
        )

    def columns(self, names: Iterable[str]) -> pd.DataFrame:
        return pd.DataFrame({name: self.column(name) for name in names}, range(len(self.index)))

    def values(self, option: str, given: Any) -> pd.Series:
        """An option's value for each row: a column's name, or values in the order of the rows."""
        if isinstance(given, str):
            self.require([given], f"{option} is")
            return self.column(given)
        if isinstance(given, pd.Series) and not given.index.equals(self.index):
            raise ValueError(
                f"{option} has another index than the data, so its rows could be matched by label "
                "or by position. Make it a column, or pass its values as an array."
            )
        if np.ndim(given) != 1 or len(given) != len(self.index):
            raise ValueError(
                f"{option} must name a column, or have a value for each of the {len(self.index)} "
                f"rows; got shape {np.shape(given)}."
            )
        return plain(given if isinstance(given, pd.Series) else pd.Series(list(given)))


def plain(series: Any) -> pd.Series:
    """NumPy's types for nullable ones. Integers and booleans with a gap are held as objects."""
    series = series.reset_index(drop=True)
    if isinstance(series.dtype, pd.CategoricalDtype) or series.dtype.kind in "mM":
        return series
    kind, gaps = pd.api.types.infer_dtype(series, skipna=True), series.isna().to_numpy()
    if kind in ("floating", "mixed-integer-float", "decimal") or gaps.all():
        return pd.Series(
            series.astype(object).where(~gaps, np.nan) if gaps.any() else series, dtype=float
        )
    if kind in ("integer", "boolean") and not gaps.any():
        return series.astype(bool if kind == "boolean" else np.int64)
    return series.astype(object).where(~gaps, None)


def complete(frame: pd.DataFrame, kept: Any) -> pd.DataFrame:
    """The rows `kept`, which have no gaps, without the categories that they do not use."""
    columns = {name: plain(frame[name][kept]) for name in frame}
    for name, series in columns.items():
        if isinstance(series.dtype, pd.CategoricalDtype):
            columns[name] = series.cat.remove_unused_categories()
    return pd.DataFrame(columns, range(int(np.sum(kept))))


def is_text(series: Any) -> bool:
    """Whether a column with no gaps is text or categories."""
    return series.dtype.kind == "O"


def numbers(name: str, series: Any) -> np.ndarray:
    """A column as floats, with NaN for a gap."""
    known = plain(series.dropna())
    if is_text(known) or known.dtype.kind in "mM":
        raise ValueError(f"{name} must hold numbers, but it holds {known.iloc[0]!r}.")
    return series.astype(object).where(series.notna(), np.nan).to_numpy(float)
