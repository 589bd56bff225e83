"""The model frame: the columns that a formula uses, and the arrays that they become."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxglm.families.abstract import AbstractFamily
from jaxglm.families.likelihood import Likelihood
from jaxglm.frames.encoding import Encoding, Matrix, in_rows, named_terms, variables
from jaxglm.frames.factors import Factor
from jaxglm.frames.response import Response, is_one_response, left_columns, read_response
from jaxglm.frames.syntax import Parsed
from jaxglm.frames.tables import Foreign, Table, as_column, complete, numbers, restored, stored
from jaxglm.stored import stored_as


@stored_as("ModelFrame")
@dataclass
class ModelFrame:
    """Its frames have every row of the data, numbered from 0. Its arrays have those `kept`."""

    formula: str
    family: AbstractFamily
    index: pd.Index
    left: pd.DataFrame
    right: pd.DataFrame
    by_row: pd.DataFrame
    """A column for each option that has a value in every row, such as the weights."""
    sources: dict[str, str]
    """The columns that such options named."""
    many: bool
    """Whether each column of `left` is the response of a model of its own."""
    max_columns: int
    encoding: Encoding = field(init=False)

    @staticmethod
    def of(
        formula: str,
        data: object,
        family: AbstractFamily,
        scope: Mapping[str, object],
        responses: Foreign = None,
        max_columns: int | None = None,
        **by_row: object,
    ) -> "ModelFrame":
        table, parsed = Table(data), Parsed.of(formula)
        by_row = {name: value for name, value in by_row.items() if value is not None}
        sources = {name: value for name, value in by_row.items() if isinstance(value, str)}
        if bool(parsed.left) == (responses is not None):
            raise ValueError("Name the response once: left of the ~, or as responses=.")
        if "trials" in by_row and family.response_type not in ("proportion", "class"):
            raise ValueError(f"trials is for a Binomial, not a {type(family).__name__}.")
        listed = list(map(str, responses)) if isinstance(responses, list | tuple | pd.Index) else []
        outcomes = [Factor.of(factor, table.names) for factor in parsed.responses()]
        taken = {*sources.values(), *listed, *variables(outcomes)}
        parsed.refuse_arithmetic(table.names)
        designs = parsed.designs(name for name in table.names if name not in taken)
        parts, factors = named_terms(designs, set(table.names))
        added = family.ancillary_columns() if isinstance(family, Likelihood) else None
        if added is not None and len(parts) == 1:
            parts *= len(family.predictor_names or [0])
        for factor in (*outcomes, *factors.values()):
            factor.capture(table, scope)
        if responses is None:
            left = left_columns(outcomes, table.columns(variables(outcomes)))
        elif listed:
            table.require(listed, "responses has")
            left = table.responses(listed)
        elif (others := Table(responses)).index.equals(table.index):
            left = others.responses(others.names)
        else:
            raise ValueError("responses must have the rows of data, in the same order.")
        if max_columns is None:
            max_columns = min(max(len(left) // 20, 1000), 5000)
        frame = ModelFrame(
            formula,
            family,
            table.index,
            left,
            table.columns(variables(factors.values())),
            pd.DataFrame({k: table.values(k, v) for k, v in by_row.items()}, range(len(left))),
            sources,
            responses is not None or not is_one_response(family, left.shape[1]),
            max_columns,
        )
        implied = bool(added and added[0])
        frame.encoding, frame.X = Encoding.of(parts, factors, frame.rows, max_columns, implied)
        return frame

    def __getstate__(self) -> dict[str, object]:
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for name in ("left", "right", "by_row"):
            state[name] = {key: stored(column) for key, column in state[name].items()}
        return {**state, "index": (self.index.tolist(), list(self.index.names))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        labels, names = state["index"]
        vars(self).update(state, index=pd.Index(labels).set_names(names))
        for name in ("left", "right", "by_row"):
            columns = {key: restored(*column) for key, column in state[name].items()}
            setattr(self, name, pd.DataFrame(columns, range(len(labels))))

    def alone(self, response: object) -> "ModelFrame":
        """The frame of one of many responses. If that has fewer rows, it is encoded anew."""
        frame = dataclasses.replace(self, left=self.left[[response]], many=False)
        if np.array_equal(frame.kept, self.kept):
            frame.encoding, frame.X = self.encoding, self.X
            return frame
        parts, factors = self.encoding.parts, self.encoding.factors
        factors = {name: dataclasses.replace(own, states={}) for name, own in factors.items()}
        frame.encoding, frame.X = Encoding.of(
            parts, factors, frame.rows, self.max_columns, self.encoding.implied_intercept
        )
        return frame

    @cached_property
    def kept(self) -> np.ndarray:
        """The complete rows. A value missing from one of many responses concerns that one alone."""
        parts = [self.right, self.by_row, *([] if self.many else [self.left])]
        kept = np.all([part.notna().all(axis=1) for part in parts], axis=0)
        if not kept.any():
            empty = [str(name) for part in parts for name in part if part[name].isna().all()]
            named = [f" {self.sources.get(name, name)!r} has no value at all." for name in empty]
            raise ValueError(f"No row is complete in the columns used.{''.join(named[:1])}")
        return kept

    @cached_property
    def rows(self) -> pd.DataFrame:
        return complete(self.right, self.kept)

    @cached_property
    def X(self) -> Matrix:
        """The designs side by side. A stored model evaluates them when they are first needed."""
        return self.encoding.design(self.rows, self.rows)

    @cached_property
    def is_row_wise(self) -> bool:
        """Whether no factor's value in a row depends on the other rows."""
        checks, factors = self.encoding.checks, self.encoding.factors
        return all(check.holds_alone(factors[name], self.rows) for name, check in checks.items())

    def numbers(self, option: str) -> np.ndarray | None:
        return numbers(option, self.by_row[option][self.kept]) if option in self.by_row else None

    def ids(self, option: str) -> np.ndarray | None:
        if option not in self.by_row:
            return None
        series = complete(self.by_row[[option]], self.kept)[option]
        if isinstance(series.dtype, pd.CategoricalDtype):
            series = series.cat.remove_unused_categories().cat.codes
        return series.to_numpy()

    def times(self) -> np.ndarray | None:
        """Times whose distances count: a category's value, never its code."""
        if "time" not in self.by_row:
            return None
        series = complete(self.by_row[["time"]], self.kept)["time"]
        if isinstance(series.dtype, pd.CategoricalDtype):
            series = as_column(series.astype(object))
        if isinstance(series.dtype, pd.DatetimeTZDtype):
            series = series.dt.tz_convert(None)
        return series.to_numpy() if series.dtype.kind in "iumM" else numbers("time", series)

    @cached_property
    def response(self) -> Response:
        trials = self.numbers("trials")
        if not self.many:
            return read_response(self.family, complete(self.left, self.kept), trials)
        left, label = self.left[self.kept], f"{self.left.shape[1]:,} responses"
        ordered = self.family.response_type == "ordered"
        if (
            trials is None
            and not ordered
            and all(dtype.kind in "bif" for dtype in set(left.dtypes))
        ):
            return Response(left.to_numpy(float).T, None, label)
        Y = np.full(left.shape[::-1], np.nan)
        for y, name in zip(Y, left, strict=True):
            present = left[name].notna().to_numpy()
            own = None if trials is None else trials[present]
            y[present] = read_response(self.family, complete(left[[name]], present), own, False).y
        return Response(Y, trials, label)

    @cached_property
    def weights(self) -> np.ndarray | None:
        """The prior weights, times any trials."""
        weights, trials = self.numbers("weights"), self.response.trials
        return weights if trials is None else trials * (1 if weights is None else weights)

    @cached_property
    def total_weights(self) -> np.ndarray:
        """Each row's weight times its frequency."""
        given = (a for a in (self.weights, self.numbers("frequency")) if a is not None)
        return np.prod([np.ones(len(self.rows)), *given], axis=0)

    def refuse_invalid(self) -> None:
        """Raises for an exposure or a term that is invalid in a row whose weight is not 0."""
        used, exposure = self.total_weights != 0, self.numbers("exposure")
        if exposure is not None and np.any(wrong := used & ~(exposure > 0)):
            row = np.argmax(wrong)
            raise ValueError(
                f"exposure must be above 0, but {self.row(row)} has {exposure[row]:g}."
            )
        X = self.X
        if np.isfinite(X.data if sparse.issparse(X) else X).all():
            return
        entries = sparse.coo_array(X)
        if len(wrong := np.flatnonzero(used[entries.row] & ~np.isfinite(entries.data))):
            row, column = entries.row[wrong[0]], entries.col[wrong[0]]
            raise ValueError(
                f"The term {self.encoding.names[column]} is {self.X[row, column]} in "
                f"{self.row(row)}. Drop such rows from the data, or change the term so that it "
                "covers them."
            )

    def row(self, position: int | np.integer) -> str:
        """A kept row by its label, for a message."""
        return f"row {self.index[self.kept].tolist()[position]!r}"

    def in_all_rows(self, values: Matrix) -> Matrix:
        """Values for the kept rows, with NaN put in for the others."""
        return in_rows(values, self.kept)
