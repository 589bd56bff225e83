"""A fit with the names of its terms: what one model and many have in common."""

import copy
import dataclasses
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
import pandas as pd
from jax.typing import ArrayLike
from scipy import sparse

from jaxglm.estimation.status import Status
from jaxglm.frames.anova import analysis_of_deviance
from jaxglm.frames.formula import Column
from jaxglm.frames.model_frame import ModelFrame
from jaxglm.frames.specification import Specification, total_offset
from jaxglm.frames.tables import Table, numbers
from jaxglm.methods.paths.api import CrossValidation, Path, path
from jaxglm.result import Fit
from jaxglm.runtime.hypotheses import wald_table

Pandas: TypeAlias = pd.Series | pd.DataFrame
Columns = TypeVar("Columns", dict[str, np.ndarray], pd.DataFrame)


def label_text(label: object) -> str:
    """A term's name, or "predictor: term"."""
    return ": ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def exponentiated(table: Columns, name: str) -> Columns:
    """A table of estimates as ratios, whose standard errors are by the delta method."""
    ratios = copy.copy(table)
    with np.errstate(over="ignore", invalid="ignore"):
        for column in (name, "low", "high"):
            ratios[column] = np.exp(table[column])
        ratios["stderr"] = table["stderr"] * ratios[name]
    return ratios


class NamedFit:
    """`fit` holds the arrays. Its attributes that need no names are attributes of this too."""

    def __init__(self, specification: Specification, fit: Fit, cv: CrossValidation | None = None):
        self._specification, self.fit, self.cv = specification, fit, cv

    def __getstate__(self) -> dict[str, object]:
        return {"_specification": self._specification, "fit": self.fit, "cv": self.cv}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "fit" or hasattr(type(self), name):
            return object.__getattribute__(self, name)
        return getattr(self.fit, name)

    @property
    def _frame(self) -> ModelFrame:
        return self._specification.frame

    @property
    def formula(self) -> str:
        return self._frame.formula

    @property
    def rows_dropped(self) -> int:
        """How many rows had a missing value."""
        return int(np.sum(~self._frame.kept))

    @property
    def coef(self) -> Pandas:
        """By term. It is a frame for many responses, or for predictors that share one design."""
        return self._named(self.fit.coef)

    @property
    def stderr(self) -> Pandas:
        return self._named(self.fit.stderr)

    @property
    def pvalues(self) -> Pandas:
        return self._named(self.fit.pvalues)

    def _named(self, values: ArrayLike) -> Pandas:
        flat, layout = np.asarray(self.fit._flat(values)), self.fit._layout
        if self._frame.many:
            responses = pd.Index(self._frame.left.columns, name="response")
            return pd.DataFrame(flat, responses, self._labels)
        if not self._predictors or layout is None or layout.widths:
            return pd.Series(flat, self._labels)
        terms = pd.Index(self._frame.encoding.names, name="term")
        return pd.DataFrame(np.asarray(values), terms, pd.Index(self._predictors, name="predictor"))

    @cached_property
    def _predictors(self) -> list:
        """A name for each element of η; none if it is a number."""
        layout, family = self.fit._layout, self.fit.family
        if layout is None or not layout.predictor:
            return []
        if layout.added:
            return list(family.predictor_names or [])
        names = list(family.predictor_names or self._frame.response.levels or [])
        names = names[1:] if family.response_type == "class" else names
        return names if len(names) == layout.predictors else list(range(layout.predictors))

    @cached_property
    def _labels(self) -> pd.Index:
        """A label for each coefficient, in the order of `cov`."""
        names, layout = self._frame.encoding.names, self.fit._layout
        if not self._predictors or layout is None:
            return pd.Index(names, name="term")
        pairs = zip(
            layout.owners(len(names))[layout.given], layout.columns(len(names)), strict=True
        )
        labels = [(self._predictors[owner], names[column]) for owner, column in pairs]
        return pd.MultiIndex.from_tuples(labels, names=["predictor", "term"])

    def _names_where(self, flags: ArrayLike) -> list[str]:
        return [label_text(label) for label in self._labels[np.asarray(self.fit._flat(flags))]]

    def _columns(self, level: float, exponentiate: bool = False) -> dict[str, np.ndarray]:
        """The table of coefficients, flat, with any models' axis first."""
        fit, given = self.fit, slice(None) if self.fit._layout is None else self.fit._layout.given
        flags = {name: fit._whole(name) for name in ("aliased", "diverging")}
        table = wald_table(*fit._tested, level, "coef") | flags
        table = {name: np.asarray(values)[..., given] for name, values in table.items()}
        return exponentiated(table, "coef") if exponentiate else table

    @cached_property
    def null_deviance(self) -> np.ndarray:
        """The deviance of a refit with the intercept, if there is one, and the offset alone."""
        encoding = self._frame.encoding
        columns = encoding.without([term for term in encoding.terms if term.factors])
        options, X = {"family": self.fit.family, "penalty": None}, self._frame.X
        if sparse.issparse(X):
            # Its columns of zeros would cost as much as the levels do.
            options |= {"X": X[:, [np.argmax(columns)]].toarray() * columns.any(), "start": None}
        null = self._specification.fit(None if "X" in options else columns, **options)
        return np.where(null.status < Status.NOT_CONVERGED, null.deviance, np.nan)[()]

    def anova(self, kind: Literal["sequential", "drop"] = "sequential") -> pd.DataFrame:
        """The deviance of each term: added in turn, as by R's `anova`, or left out, as by `drop1`.

        The tests are F where a dispersion is estimated, and χ² otherwise. A GEE or a fit with a
        robust covariance has Wald tests, since its deviances have no χ² distribution.
        """
        return analysis_of_deviance(self._specification, self.fit, kind, self._predictors)

    def path(self, **options) -> Path:
        """This model's `jaxglm.path`: under its own kind of penalty, or else the lasso."""
        fits = path(**self._specification.path_arguments() | options)
        return dataclasses.replace(fits, names=tuple(map(label_text, self._labels)))

    def predict(
        self,
        frame: object = None,
        *,
        offset: Column = None,
        exposure: Column = None,
        scale: Literal["response", "link"] = "response",
    ) -> Pandas:
        """The mean in each row of a frame, or of the fit's own data; NaN where a value is missing.

        An offset or an exposure is read from the column that the fit used, unless it is given.
        Many responses have a column each, or one for each element of a vector.
        """
        if scale not in ("response", "link"):
            raise ValueError(f"scale must be 'response' or 'link'; got {scale!r}.")
        X, total, index = self._new_rows(frame, offset, exposure)
        method = self.fit.predict if scale == "response" else self.fit.linear_predictor
        values = np.asarray(method(X, total))
        if self._frame.many and values.ndim == 3:
            names = self._predictors if scale == "link" else None
            each = {
                key: by_row(a, index, names) for key, a in zip(self.responses, values, strict=True)
            }
            return pd.concat(each, axis=1, names=["response", "element"])
        if self._frame.many:
            return pd.DataFrame(values.T, index, self.responses)
        names = self._frame.response.levels if scale == "response" else self._predictors
        return by_row(values, index, names)

    def _new_rows(
        self, data: object, offset: Column, exposure: Column
    ) -> tuple[Any, np.ndarray | None, pd.Index]:
        """The designs, the offset and the index of a frame, or of the fit's own rows."""
        frame, encoding = self._frame, self._frame.encoding
        if data is None:
            if offset is not None or exposure is not None:
                raise ValueError("An offset or an exposure goes with a frame to predict for.")
            total = self._specification.arrays["offset"]
            total = None if total is None else frame.in_all_rows(total)
            return encoding.designs(frame.in_all_rows(frame.X)), total, frame.index
        table = Table(data)
        table.require(encoding.variables, "The model uses")
        given = self._option(table, "offset", offset), self._option(table, "exposure", exposure)
        total = total_offset(*given, self.fit.family, self.fit._layout)
        X = encoding.encode(table.columns(encoding.variables), frame.rows)
        return encoding.designs(X), total, table.index

    def _option(self, table: Table, name: str, given: Column) -> np.ndarray | None:
        """An option's values in new rows: as given, or from the column that the fit used."""
        source = self._frame.sources.get(name)
        given = source if given is None and source in table.names else given
        if given is None and name in self._frame.by_row:
            column = f"the column {source!r}, or " if source else ""
            raise ValueError(
                f"The model was fitted with {name if name == 'weights' else f'an {name}'}, so new "
                f"rows need the same: give {column}{name}= as a column, an array or a number."
            )
        if given is not None and not isinstance(given, str) and np.ndim(given) == 0:
            given = np.full(len(table.index), given)
        return None if given is None else numbers(name, table.values(name, given))


def by_row(values: ArrayLike, index: pd.Index, columns: list | None) -> Pandas:
    """A Series, or a frame whose columns have these names if there is one for each."""
    if np.ndim(values) == 1:
        return pd.Series(values, index)
    named = columns is not None and len(columns) == np.shape(values)[1]
    return pd.DataFrame(values, index, pd.Index(columns) if named else None)
