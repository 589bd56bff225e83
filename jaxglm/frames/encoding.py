"""From a formula and a frame to a design, and from new rows to one in the same encoding."""

import math
import warnings
from collections import Counter, UserString
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser import types
from formulaic.utils.cast import as_columns

from jaxglm.frames.factors import Factor, Values
from jaxglm.frames.probes import RowCheck
from jaxglm.frames.tables import complete, is_text, levels_of, like


class Term(NamedTuple):
    """A term of a formula, and where its columns lie in the designs side by side."""

    name: str
    part: int
    factors: frozenset[str]
    """Empty for the intercept."""
    columns: slice


def factors_of(
    parts: Iterable[Any], columns: Iterable[str], context: Mapping[str, Any]
) -> dict[str, Factor]:
    """The factors in these parts of a formula, each by a name that no other has."""
    parsed, columns = _parsed_factors(parts), set(columns)
    factors = [Factor(factor, columns, context) for factor in parsed]
    # As in R, backticks tell a column from the intercept, or from the term that it is named like.
    taken = {"1", "Intercept", *(factor.name for factor in factors if not factor.is_column)}
    return {f"`{f.name}`" if f.is_column and f.name in taken else f.name: f for f in factors}


def _parsed_factors(parts: Iterable[Any]) -> list[Any]:
    every = (factor for part in parts for term in part for factor in term.factors)
    return list(dict.fromkeys(f for f in every if f.eval_method.value != "literal"))


def variables(factors: Iterable[Factor]) -> list[str]:
    """The columns that these factors read."""
    return list(dict.fromkeys(name for factor in factors for name in factor.variables))


class Encoding:
    """The right side of a formula, as it was fitted to a frame that has no gaps.

    Each factor is evaluated here. formulaic then takes its values by name, and makes the contrasts
    and the products.
    """

    def __init__(
        self, parts: tuple[Any, ...], frame: pd.DataFrame, context: Mapping[str, Any], limit: int
    ):
        self.rows, self.factors = frame, factors_of(parts, frame.columns, context)
        self.variables = variables(self.factors.values())
        levelled = {name for factor in self.factors.values() for name in factor.as_levels}
        bare = [factor.name for factor in self.factors.values() if factor.is_column]
        for name in bare:
            if name not in levelled:
                _refuse_if_ambiguous(name, frame[name])
        self.levels = {
            name: levels_of(name, frame[name])
            for name in self.variables
            if name in levelled or (name in bare and is_text(frame[name]))
        }
        """Those of each column that is a factor as it stands, or in `C(...)`."""
        for name in bare:
            if len(levels := self.levels.get(name, [])) == 1:
                raise ValueError(f"{name!r} has only the level {levels[0]!r} in the rows used.")
        self.numeric = [name for name in self.variables if frame[name].dtype.kind in "biuf"]

        values = {name: factor(frame) for name, factor in self.factors.items()}
        listed = context.get("_levels", levels_of)
        self.categories = {k: listed(k, own.data) for k, own in values.items() if own.encoder}
        """The levels of each categorical factor."""
        self.checks = {
            name: RowCheck(factor, frame, values[name])
            for name, factor in self.factors.items()
            if not factor.is_column
        }
        names = dict(zip(_parsed_factors(parts), self.factors, strict=True))
        parts = tuple(_by_name(part, names) for part in parts)
        self._refuse_if_wide(parts, limit)
        matrices = self._matrices(parts, values, len(frame), na_action="ignore", output="numpy")
        self.specs = [matrix.model_spec for matrix in matrices]
        self.widths = [len(spec.column_names) for spec in self.specs]
        self.names = [str(name) for spec in self.specs for name in spec.column_names]
        self.terms = [
            Term(
                str(term),
                part,
                frozenset(f.expr for f in term.factors if f.eval_method.value != "literal"),
                slice(sum(self.widths[:part]) + span.start, sum(self.widths[:part]) + span.stop),
            )
            for part, spec in enumerate(self.specs)
            for term, span in spec.term_slices.items()
        ]
        for spec in self.specs:
            for name, count in Counter(spec.column_names).items():
                if count > 1:
                    raise ValueError(f"Two coefficients would be named {name!r}: rename a column.")
        self.X = self._joined(matrices, values)

    def _refuse_if_wide(self, parts: tuple[Any, ...], limit: int) -> None:
        for term in (term for part in parts for term in part):
            size = math.prod(len(self.categories.get(f.expr, [0])) for f in term.factors)
            if size > limit:
                raise ValueError(
                    f"The term {term} would expand to about {size:,} columns, past the limit of "
                    f"{limit:,}. If it holds numbers, convert it; if ids, use it as cluster=; or "
                    "raise max_columns."
                )

    def _matrices(
        self, parts: Iterable[Any], values: dict[str, Values], rows: int, **options: Any
    ) -> list[Any]:
        """formulaic's matrix for each formula or spec."""
        given = {
            name: _categorical(name, own, self.categories[name])
            if name in self.categories
            else own.data
            for name, own in values.items()
        }
        blank = pd.DataFrame(index=range(rows))
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            try:
                return [part.get_model_matrix(blank, context=given, **options) for part in parts]
            except DataMismatchWarning as warning:
                levels = str(warning).partition("): ")[2].partition(". They")[0]
                raise ValueError(
                    f"A term has a level that the fit did not see, or that levels= lacks: {levels}."
                ) from None
            except FormulaicError as error:
                raise ValueError(f"The formula cannot be evaluated on this data. {error}") from None

    def _joined(self, matrices: list[Any], values: dict[str, Values]) -> np.ndarray:
        """The designs side by side, with NaN where a row has no level, as outside every band."""
        X = np.concatenate([np.asarray(matrix, float) for matrix in matrices], axis=1)
        for term in self.terms:
            for name in term.factors & self.categories.keys():
                X[np.asarray(pd.isna(values[name].data)), term.columns] = np.nan
        return X

    def designs(self, X: np.ndarray) -> Any:
        """X as `fit` takes it."""
        parts = np.split(X, np.cumsum(self.widths)[:-1], axis=1)
        return tuple(parts) if len(parts) > 1 else X

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        """The design of new rows, with NaN in those that have a gap or that a term cannot take."""
        kept = frame[self.variables].notna().all(axis=1).to_numpy()
        X = np.full((len(kept), len(self.names)), np.nan)
        if not kept.any():
            return X
        frame = complete(frame[self.variables], kept)
        for name in self.variables:
            frame[name] = like(name, frame[name], self.rows[name], self.levels.get(name))
        for check in self.checks.values():
            check.require(frame)
        values = {name: factor(frame) for name, factor in self.factors.items()}
        X[kept] = self._joined(self._matrices(self.specs, values, len(frame)), values)
        return X


def _by_name(part: Any, names: dict[Any, str]) -> Any:
    """The same terms, with factors that formulaic only has to look up."""
    return formulaic.SimpleFormula(
        [
            types.Term(
                types.Factor(names[f], eval_method="lookup") if f in names else f
                for f in term.factors
            )
            for term in part
        ]
    )


def _categorical(name: str, values: Values, levels: list[Any]) -> FactorValues:
    """A factor with the fit's levels. The first stands in where a row has none."""
    if not levels:
        raise ValueError(f"The term {name} has no value in any row.")
    if len(set(map(str, levels))) < len(levels):
        raise ValueError(f"{name!r} has two levels that print alike: rename one.")
    codes, seen = pd.factorize(values.data)
    seen, known = list(seen), {level: code for code, level in enumerate(levels)}
    # A level that the fit did not see goes to formulaic, which refuses it unless it was declared.
    recoded = np.array([*(known.setdefault(level, len(known)) for level in seen), 0])[codes]
    data = pd.Series(pd.Categorical.from_codes(recoded, pd.Index(list(known), tupleize_cols=False)))

    def encoder(*args: Any, **options: Any) -> Any:
        assert values.encoder is not None
        columns = as_columns(values.encoder(*args, **options))
        # formulaic leaves out a column whose key is a str that starts with two underscores.
        keyed = {UserString(k) if isinstance(k, str) else k: v for k, v in columns.items()}
        return FactorValues(keyed, metadata=columns.__formulaic_metadata__)

    return FactorValues(
        data, kind="categorical", spans_intercept=values.spans_intercept, encoder=encoder
    )


def _refuse_if_ambiguous(name: str, series: Any) -> None:
    """A column of measurements that was read as text would otherwise become a factor."""
    if not is_text(series) or isinstance(series.dtype, pd.CategoricalDtype):
        return
    distinct = pd.Series(series.unique()).astype(str)
    parsed: Any = pd.to_numeric(distinct.str.replace(",", "."), errors="coerce")
    if parsed.notna().mean() > 0.8 and (
        len(distinct) > 20 or (len(distinct) > 5 and (parsed % 1 > 0).any())
    ):
        stray = distinct[parsed.isna()].tolist()
        raise ValueError(
            f"{name!r} is text with {len(distinct):,} levels that look like numbers"
            f"{f', and {stray[0]!r}' if stray else ''}. Convert it to numbers, or write C(...) "
            "around it to take it as a factor."
        )
