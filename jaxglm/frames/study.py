"""A formula, its data and its options, turned into the arrays of a fit."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import identity

from jaxglm.estimation.problem import Problem
from jaxglm.families.base import Family
from jaxglm.families.categorical import Multinomial
from jaxglm.families.discrete import Binomial
from jaxglm.fit import fit_batch, fit_problem
from jaxglm.frames.encoding import Encoding, factors_of, variables
from jaxglm.frames.factors import Factor, from_scope
from jaxglm.frames.response import Response, is_one_response, left_columns, read_response
from jaxglm.frames.syntax import Parsed
from jaxglm.frames.tables import Table, as_column, complete, numbers, restored, stored
from jaxglm.methods.gee.api import gee_arguments
from jaxglm.methods.paths.api import CrossValidation, cross_validate
from jaxglm.numerics.pickling import picklable
from jaxglm.penalties.shrinkage import Shrinkage
from jaxglm.result import Fit
from jaxglm.runtime.arguments import resolve
from jaxglm.runtime.axes import resolve_batch
from jaxglm.runtime.failures import RowError

BY_ROW = (
    "offset",
    "exposure",
    "weights",
    "frequency",
    "trials",
    "cluster",
    "groups",
    "time",
    "folds",
)


@dataclass(frozen=True)
class Study:
    """All that a model is made from. The rest follows from these fields, and is not stored."""

    formula: str
    available: list[str]
    """What a `.` in the formula stands for."""
    context: dict[str, Any]
    index: pd.Index
    frame: pd.DataFrame
    """The columns that the right side reads, in every row."""
    left: pd.DataFrame
    many: bool
    by_row: pd.DataFrame
    """A column for each option that has a value in every row."""
    sources: dict[str, str]
    """The columns that such options named."""
    family: Family
    options: dict[str, Any]
    max_columns: int

    @staticmethod
    def of(
        formula: str,
        data: Any,
        family: Family,
        responses: Any,
        scope: Mapping[str, Any],
        max_columns: int,
        options: dict[str, Any],
    ) -> "Study":
        table, given = Table(data), {name: options.pop(name) for name in BY_ROW}
        given = {name: value for name, value in given.items() if value is not None}
        sources = {name: value for name, value in given.items() if isinstance(value, str)}
        listed = isinstance(responses, list | tuple | pd.Index)
        responses = [str(name) for name in responses] if listed else responses
        parsed, context = Parsed.of(formula), {}
        if bool(parsed.left) == (responses is not None):
            raise ValueError("Name the response once: left of the ~, or as responses=.")
        outcomes = [Factor(factor, table.names, context) for factor in parsed.responses()]
        taken = {*sources.values(), *(responses if listed else variables(outcomes))}
        available = [name for name in table.names if name not in taken]
        parsed.refuse_arithmetic(table.names)
        factors = factors_of(parsed.designs(available), table.names, context).values()
        context |= from_scope([*outcomes, *factors], table, scope)
        if listed:
            table.require(responses, "responses has")
            left = table.columns(responses)
        elif responses is not None:
            others = Table(responses)
            if not others.index.equals(table.index):
                raise ValueError("responses must have the rows of data, in the same order.")
            left = others.columns(others.names)
        else:
            left = left_columns(outcomes, table.columns(variables(outcomes)))
        if "trials" in given and not isinstance(family, Binomial | Multinomial):
            raise ValueError(f"trials is for a Binomial, not a {type(family).__name__}.")
        by_row = pd.DataFrame({k: table.values(k, v) for k, v in given.items()}, range(len(left)))
        many = responses is not None or not is_one_response(family, left.shape[1])
        frame = table.columns(variables(factors))
        return Study(
            formula, available, context, table.index, frame, left, many, by_row, sources, family,
            options, max_columns,
        )  # fmt: skip

    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for name in ("frame", "left", "by_row"):
            state[name] = {key: stored(column) for key, column in state[name].items()}
        state["context"] = picklable(self.context)
        return state | {"index": (self.index.tolist(), list(self.index.names)), "format": 2}

    def __setstate__(self, state: dict[str, Any]) -> None:
        (labels, names), version = state["index"], state["format"]
        state = {key: value for key, value in state.items() if key != "format"}
        state["index"] = pd.Index(labels).set_names(names)
        for name in ("frame", "left", "by_row"):
            columns = {key: restored(*column) for key, column in state[name].items()}
            state[name] = pd.DataFrame(columns, range(len(labels)))
        self.__dict__.update(state)
        if version == 1:
            self.__dict__.update(_from_format_1(self))

    def alone(self, response: Any) -> "Study":
        """The study of one of many responses, on the rows that they all share."""
        study = dataclasses.replace(self, left=self.left[[response]], many=False)
        strength: Any = getattr(self.options["penalty"], "strength", None)
        return (
            study.at_strength(strength[self.left.columns.get_loc(response)])
            if np.ndim(strength)
            else study
        )

    def at_strength(self, strength: Any) -> "Study":
        penalty = dataclasses.replace(self.options["penalty"], strength=strength)
        return dataclasses.replace(self, options=self.options | {"penalty": penalty})

    def along_a_path(self) -> dict[str, Any]:
        """The arguments of `path` that this study has."""
        penalty = self.options["penalty"]
        given = (
            self.arrays | {"family": self.family} | {k: self.options[k] for k in ("link", "dtype")}
        )
        if not isinstance(penalty, Shrinkage):
            return given
        shape = {"factors": penalty.factors, "standardize": penalty.standardize}
        return given | shape | {"l1_ratio": getattr(penalty, "l1_ratio", 0.0)}

    def cross_validate(self) -> CrossValidation:
        labels = self.by_row["folds"][self.kept] if "folds" in self.by_row else None
        found = cross_validate(
            **self.along_a_path(), folds=self.options["fold_count"] if labels is None else labels
        )
        # Where no strength could be validated, the model is fitted at the greatest, for its status.
        best = np.where(
            np.isnan(found.best_strength), np.max(found.strengths, -1), found.best_strength
        )
        return dataclasses.replace(found, best_strength=best[()])

    @cached_property
    def kept(self) -> np.ndarray:
        """The rows without a gap. Among many responses, a gap in one concerns that one alone."""
        parts = [self.frame, self.by_row, *([] if self.many else [self.left])]
        kept = np.all([part.notna().all(axis=1) for part in parts], axis=0)
        if not kept.any():
            empty = [str(name) for part in parts for name in part if part[name].isna().all()]
            named = (
                f" {self.sources.get(empty[0], empty[0])!r} has no value at all." if empty else ""
            )
            raise ValueError(f"No row is complete in the columns used.{named}")
        return kept

    @cached_property
    def rows(self) -> pd.DataFrame:
        return complete(self.frame, self.kept)

    @cached_property
    def encoding(self) -> Encoding:
        right = Parsed.of(self.formula).designs(self.available)
        return Encoding(right, self.rows, self.context, self.max_columns)

    def _numbers(self, name: str) -> np.ndarray | None:
        return numbers(name, self.by_row[name][self.kept]) if name in self.by_row else None

    @cached_property
    def response(self) -> Response:
        trials = self._numbers("trials")
        if not self.many:
            return read_response(self.family, complete(self.left, self.kept), trials)
        left = self.left[self.kept]
        if trials is None and all(dtype.kind in "bif" for dtype in left.dtypes):
            return Response(left.to_numpy(float).T, None, f"{left.shape[1]:,} responses")
        Y = np.full(left.shape[::-1], np.nan)
        for y, name in zip(Y, left, strict=True):
            there = left[name].notna().to_numpy()
            own = None if trials is None else trials[there]
            y[there] = read_response(self.family, complete(left[[name]], there), own).y
        return Response(Y, trials, f"{left.shape[1]:,} responses")

    def offset_of(self, offset: np.ndarray | None, exposure: np.ndarray | None) -> Any:
        """The two together."""
        if exposure is not None:
            with np.errstate(all="ignore"):
                offset = np.log(exposure) + (0 if offset is None else offset)
        return offset

    @cached_property
    def arrays(self) -> dict[str, Any]:
        """X, y, offset, weights and frequency, as `fit` takes them."""
        X, (y, trials, *_) = self.encoding.X, self.response
        weights, frequency, exposure = map(self._numbers, ("weights", "frequency", "exposure"))
        if trials is not None:
            weights = trials * (1 if weights is None else weights)
        used = np.all(
            [np.ones(len(X)), *(a for a in (weights, frequency) if a is not None)], axis=0
        )
        if exposure is not None and np.any(wrong := used & ~(exposure > 0)):
            raise ValueError(
                f"exposure must be above 0, but {self._row(wrong)} has {exposure[wrong][0]:g}."
            )
        if np.any(wrong := used[:, None] & ~np.isfinite(X)):
            name = self.encoding.names[np.argwhere(wrong)[0, 1]]
            raise ValueError(
                f"The term {name} is {X[wrong][0]} in {self._row(wrong.any(axis=1))}. Drop such "
                "rows from the data, or change the term so that it covers them."
            )
        if self.many and np.isnan(y).any():
            weights = np.where(np.isnan(y), 0, 1 if weights is None else weights)
        arrays = {"X": self.encoding.designs(X), "y": y, "weights": weights, "frequency": frequency}
        offset = self.offset_of(self._numbers("offset"), exposure)
        if offset is not None:
            axes = {"y": 0} if self.many else None
            like = resolve(**arrays, family=self.family, link=self.options["link"], in_axes=axes)
            offset = on_first_predictor(offset, like.family, like.layout)
        return arrays | {"offset": offset}

    def _row(self, where: Any) -> str:
        position = np.argmax(where) if np.ndim(where) else where
        return f"row {self.index[self.kept].tolist()[position]!r}"

    def fit(self, columns: np.ndarray | None = None, **changes: Any) -> Fit:
        """The fit, without a warning; with `columns`, that of those columns alone."""
        given: dict[str, Any] = self.arrays | {"family": self.family} | self.options | changes
        if columns is not None:
            # Zeros in place of the others keep the shape, and so the compiled program.
            given |= {"X": self.encoding.designs(self.encoding.X * columns), "start": None}
        ids = complete(
            self.by_row[[k for k in ("cluster", "groups", "time") if k in self.by_row]], self.kept
        )
        for name, series in ids.items():
            given[str(name)] = (
                _times(series) if name == "time" and given["correlation"] == "ar1" else _ids(series)
            )
        if "groups" in given:
            given = gee_arguments(**given | {"correlation": given["correlation"] or "independence"})
        dtype, given = given["dtype"], {k: v for k, v in given.items() if k in Problem._fields}
        try:
            if self.many:
                return fit_batch(resolve_batch(**given, in_axes={"y": 0}), dtype, warn=False)
            return fit_problem(resolve(**given), dtype, warn=False)
        except RowError as error:
            message = str(error).replace(f"row {error.row}", self._row(error.row), 1)
            raise ValueError(message) from None


def on_first_predictor(offset: np.ndarray, family: Family, layout: Any) -> np.ndarray:
    """One offset for each row, in the shape of η: it belongs to the first predictor."""
    if layout is None or not layout.predictor:
        return offset
    if layout.response or isinstance(family, Multinomial):
        raise ValueError(f"One offset for each row has no meaning for a {type(family).__name__}.")
    return np.pad(offset[:, None], ((0, 0), (0, layout.predictors - 1)))


def _ids(series: Any) -> np.ndarray:
    if isinstance(series.dtype, pd.CategoricalDtype):
        return series.cat.remove_unused_categories().cat.codes.to_numpy()
    return series.to_numpy()


def _times(series: Any) -> np.ndarray:
    """Times whose distances count: a category's value, never its code."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = as_column(series.astype(object))
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        series = series.dt.tz_convert(None)
    return series.to_numpy() if series.dtype.kind in "iumM" else numbers("time", series)


def _from_format_1(study: Study) -> dict[str, Any]:
    """The fields under which a formula means what it did when jaxglm 0.2 fitted it."""
    frame = study.frame.copy()
    for name in frame.select_dtypes("category"):
        used = frame[name][study.kept].cat.remove_unused_categories().cat.categories
        frame[name] = frame[name].cat.set_categories(used)
    return {
        "frame": frame,
        "available": [name for name in study.available if name in frame],
        "context": study.context
        | {"exp10": _tenth_power, "_number": identity, "_levels": _all_levels},
    }


def _tenth_power(x: Any) -> Any:
    return x**10


def _all_levels(_: str, series: Any) -> list[Any]:
    return series.astype("category").cat.categories.tolist()
