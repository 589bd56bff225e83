"""From a formula and a frame to a design, and from new rows to one in the same encoding."""

import math
import warnings
from collections import Counter, UserString
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues, ModelSpec, SimpleFormula
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser import types
from formulaic.utils.cast import as_columns
from scipy import sparse

from jaxglm.frames.factors import Factor, Values
from jaxglm.frames.probes import RowCheck
from jaxglm.frames.tables import complete, is_text, levels_of, like
from jaxglm.stored import stored_as

Matrix = Any
"""A design: a NumPy array or, if it is large and mostly zeros, a SciPy array in rows."""
_SPARSE_CELLS, _SPARSE_LEVELS = 2**19, 24  # the fewest of each for a sparse design

Part = list[list[tuple[str, str]]]
"""One design's terms. A term lists its factors, as (name, "lookup") or (number, "literal")."""


@stored_as("Term")
class Term(NamedTuple):
    """A term of a formula, and where its columns lie in the designs side by side."""

    name: str
    part: int
    factors: frozenset[str]
    """Empty for the intercept."""
    columns: slice


def named_terms(
    formulas: Sequence[SimpleFormula], columns: Container[str]
) -> tuple[list[Part], dict[str, Factor]]:
    """The terms of each design, and their factors, each under a name that no other has."""
    every = dict.fromkeys(f for formula in formulas for term in formula for f in term.factors)
    factors = {f: Factor.of(f, columns) for f in every if f.eval_method.value != "literal"}
    # As in R, backticks tell a column from the intercept, or from the term that it is named like.
    taken = {"1", "Intercept", *(f.name for f in factors.values() if not f.is_column)}
    names = {
        parsed: f"`{f.name}`" if f.is_column and f.name in taken else f.name
        for parsed, f in factors.items()
    }

    def named(term: types.Term) -> list[tuple[str, str]]:
        return [(names[f], "lookup") if f in names else (f.expr, "literal") for f in term.factors]

    parts = [[named(term) for term in formula] for formula in formulas]
    return parts, {names[parsed]: factor for parsed, factor in factors.items()}


def variables(factors: Iterable[Factor]) -> list[str]:
    """The columns that these factors read."""
    return list(dict.fromkeys(name for factor in factors for name in factor.variables))


@stored_as("Encoding")
@dataclass(frozen=True)
class Encoding:
    """All that the right side of a formula has learnt from the rows of a fit, as plain data.

    The factors are evaluated here. formulaic takes their values by name, and makes the contrasts
    and the products.
    """

    parts: list[Part]
    factors: dict[str, Factor]
    levels: dict[str, list[object]]
    """The levels of each column that is categorical as it stands, or in `C(...)`."""
    categories: dict[str, list[object]]
    """The levels of each categorical factor."""
    checks: dict[str, RowCheck]
    terms: list[Term]
    names: list[str]
    widths: list[int]
    implied_intercept: bool = False
    """Whether the likelihood has an intercept of its own, so that the design leaves its one out."""

    @staticmethod
    def of(
        parts: list[Part],
        factors: dict[str, Factor],
        rows: pd.DataFrame,
        max_columns: int,
        implied_intercept: bool = False,
        find_levels: Callable[[str, pd.Series], list[object]] = levels_of,
    ) -> tuple["Encoding", Matrix]:
        """The encoding that these complete rows give, and their design."""
        levels = _column_levels(list(factors.values()), rows)
        values = {name: factor(rows) for name, factor in factors.items()}
        categories = {name: find_levels(name, v.data) for name, v in values.items() if v.encoder}
        checks = {
            name: RowCheck.of(values[name], rows[factor.variables])
            for name, factor in factors.items()
            if not factor.is_column
        }
        for term in (term for part in parts for term in part):
            if (size := _size(term, categories)) > max_columns:
                raise ValueError(
                    f"The term {':'.join(name for name, _ in term)} would expand to about {size:,} "
                    f"columns, past the limit of {max_columns:,}. If it holds numbers, convert it; "
                    "if ids, use it as cluster=; or raise max_columns."
                )
        if implied_intercept and parts[0][:1] != [[("1", "literal")]]:
            parts = [[[("1", "literal")], *parts[0]], *parts[1:]]
        X, specs = _model_matrix(parts, values, categories, len(rows))
        terms, names, first = [], [], int(implied_intercept)
        for part, spec in enumerate(specs):
            for term, span in spec.term_slices.items():
                own = frozenset(f.expr for f in term.factors if f.eval_method.value != "literal")
                columns = slice(len(names) + span.start - first, len(names) + span.stop - first)
                terms += [Term(str(term), part, own, columns)] * (columns.start >= 0)
            names += map(str, spec.column_names)
            if twice := [name for name, count in Counter(spec.column_names).items() if count > 1]:
                raise ValueError(f"Two coefficients would be named {twice[0]!r}: rename a column.")
        widths = [len(spec.column_names) for spec in specs]
        described = terms, names[first:], [widths[0] - first, *widths[1:]], implied_intercept
        encoding = Encoding(parts, factors, levels, categories, checks, *described)
        return encoding, encoding._with_missing_levels(X[:, 1:] if first else X, values)

    @property
    def variables(self) -> list[str]:
        return variables(self.factors.values())

    def designs(self, X: Matrix) -> Matrix | tuple[np.ndarray, ...]:
        """X as `fit` takes it."""
        return X if len(self.widths) == 1 else tuple(np.split(X, np.cumsum(self.widths)[:-1], 1))

    def term_numbers(self) -> np.ndarray:
        """For each column the number of its term, or −1 for an intercept."""
        numbers = np.full(len(self.names), -1)
        for number, term in enumerate(self.terms):
            numbers[term.columns] = number if term.factors else -1
        return numbers

    def without(self, terms: Iterable[Term]) -> np.ndarray:
        """A mask of the columns that are left when these terms are removed."""
        mask = np.ones(len(self.names), bool)
        for term in terms:
            mask[term.columns] = False
        return mask

    def encode(self, frame: pd.DataFrame, fitted: pd.DataFrame) -> Matrix:
        """The design of new rows, with NaN where a value is missing or a term is undefined."""
        kept = frame[self.variables].notna().all(axis=1).to_numpy()
        if not kept.any():
            return np.full((len(kept), len(self.names)), np.nan)
        rows = complete(frame[self.variables], kept)
        for name in self.variables:
            rows[name] = like(name, rows[name], fitted[name], self.levels.get(name))
        return in_rows(self.design(rows, fitted), kept)

    def design(self, rows: pd.DataFrame, fitted: pd.DataFrame) -> Matrix:
        """The design of complete rows whose columns have the types of the `fitted` ones."""
        for name, check in self.checks.items():
            check.require(self.factors[name], rows, fitted)
        values = {name: factor(rows) for name, factor in self.factors.items()}
        X, specs = _model_matrix(self.parts, values, self.categories, len(rows))
        names = [str(name) for spec in specs for name in spec.column_names]
        if self.implied_intercept:
            X, names = X[:, 1:], names[1:]
        if names != self.names:
            raise ValueError(
                "These rows do not give the columns of the fit, most likely because a term has a "
                f"level that the fit did not see: {sorted({*names} ^ {*self.names})[:5]}."
            )
        return self._with_missing_levels(X, values)

    def _with_missing_levels(self, X: Matrix, values: Mapping[str, Values]) -> Matrix:
        """X with NaN where a row has no level, as outside every band of `pd.cut`."""
        for term in self.terms:
            for name in term.factors & self.categories.keys():
                if not len(rows := np.flatnonzero(pd.isna(values[name].data))):
                    continue
                if not sparse.issparse(X):
                    X[rows, term.columns] = np.nan
                elif term.columns.stop > term.columns.start:
                    X = X + _missing(X.shape, rows, term.columns.start)
        return X


def _missing(shape: tuple[int, int], rows: np.ndarray, column: int) -> sparse.csr_array:
    return sparse.csr_array((np.full(len(rows), np.nan), (rows, np.full_like(rows, column))), shape)


def in_rows(values: Matrix, kept: np.ndarray) -> Matrix:
    """Values for the rows that are `kept`, with NaN put in for the others."""
    if sparse.issparse(values):
        ends = values.indptr[np.r_[0, np.cumsum(kept)]]
        whole = sparse.csr_array((values.data, values.indices, ends), (len(kept), values.shape[1]))
        return whole if kept.all() else whole + _missing(whole.shape, np.flatnonzero(~kept), 0)
    whole = np.full((len(kept), *np.shape(values)[1:]), np.nan)
    whole[kept] = values
    return whole


def only(X: Matrix, columns: np.ndarray) -> Matrix:
    """X with zeros outside a mask of columns. A sparse one keeps its pattern."""
    if not sparse.issparse(X):
        return X * columns
    return sparse.csr_array((X.data * columns[X.indices], X.indices, X.indptr), X.shape)


def _column_levels(factors: list[Factor], rows: pd.DataFrame) -> dict[str, list[object]]:
    declared = {name for factor in factors for name in factor.as_levels}
    bare = [factor.name for factor in factors if factor.is_column]
    for name in bare:
        if name not in declared:
            _refuse_if_ambiguous(name, rows[name])
    levels = {
        name: levels_of(name, rows[name])
        for name in variables(factors)
        if name in declared or (name in bare and is_text(rows[name]))
    }
    for name in bare:
        if len(levels.get(name, [])) == 1:
            raise ValueError(f"{name!r} has only the level {levels[name][0]!r} in the rows used.")
    return levels


def _size(term: list[tuple[str, str]], categories: Mapping[str, list[object]]) -> int:
    """The number of combinations of a term's levels."""
    return math.prod(len(categories.get(name, [0])) for name, _ in term)


def _model_matrix(
    parts: list[Part], values: Mapping[str, Values], categories: Mapping[str, list[object]], n: int
) -> tuple[Matrix, list[ModelSpec]]:
    """formulaic's designs side by side, and its description of each."""
    given = {
        name: _categorical(name, own, categories[name]) if name in categories else own.data
        for name, own in values.items()
    }

    levels = sum(_size(term, categories) - 1 for term in parts[0])
    is_sparse = len(parts) == 1 and levels >= _SPARSE_LEVELS and n * levels >= _SPARSE_CELLS

    def matrix(part: Part) -> pd.DataFrame:
        terms = [types.Term(types.Factor(f, eval_method=how) for f, how in term) for term in part]
        return SimpleFormula(terms).get_model_matrix(
            pd.DataFrame(index=range(n)),
            context=given,
            na_action="ignore",
            output="sparse" if is_sparse else "numpy",
        )

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("error", DataMismatchWarning)
        try:
            matrices = [matrix(part) for part in parts]
        except DataMismatchWarning as warning:
            levels = str(warning).partition("): ")[2].partition(". They")[0]
            raise ValueError(f"A term has a level that its levels= lacks: {levels}.") from None
        except FormulaicError as error:
            raise ValueError(f"The formula cannot be evaluated on this data. {error}") from None
    if is_sparse:
        X = sparse.csr_array(matrices[0].__wrapped__, dtype=float)
        X = X if 4 * np.diff(X.indptr).max() <= X.shape[1] else X.toarray()
    else:
        X = np.concatenate([np.asarray(matrix, float) for matrix in matrices], axis=1)
    return X, [matrix.model_spec for matrix in matrices]


def _categorical(name: str, values: Values, levels: list[object]) -> FactorValues:
    """A factor with the fit's levels. The first stands in where a row has none."""
    if not levels:
        raise ValueError(f"The term {name} has no value in any row.")
    if len(set(map(str, levels))) < len(levels):
        raise ValueError(f"{name!r} has two levels that print alike: rename one.")
    codes, seen = pd.factorize(values.data)
    seen, known = list(seen), {level: code for code, level in enumerate(levels)}
    # A level that the fit did not see is passed on: it is valid if `levels=` declared it.
    recoded = np.array([*(known.setdefault(level, len(known)) for level in seen), 0])[codes]
    data = pd.Series(pd.Categorical.from_codes(recoded, pd.Index(list(known), tupleize_cols=False)))

    def encoder(*args: object, **options: object) -> FactorValues:
        assert values.encoder is not None
        columns = as_columns(values.encoder(*args, **options))
        # formulaic leaves out a column whose key is a str that starts with two underscores.
        keyed = {UserString(k) if isinstance(k, str) else k: v for k, v in columns.items()}
        return FactorValues(keyed, metadata=columns.__formulaic_metadata__)

    return FactorValues(
        data, kind="categorical", spans_intercept=values.spans_intercept, encoder=encoder
    )


def _refuse_if_ambiguous(name: str, series: pd.Series) -> None:
    """A column of measurements that was read as text would otherwise become a factor."""
    if not is_text(series) or isinstance(series.dtype, pd.CategoricalDtype):
        return
    distinct = pd.Series(series.unique()).astype(str)
    parsed = pd.to_numeric(distinct.str.replace(",", "."), errors="coerce")
    if parsed.notna().mean() > 0.8 and (
        len(distinct) > 20 or (len(distinct) > 5 and (parsed % 1 > 0).any())
    ):
        stray = distinct[parsed.isna()].tolist()
        raise ValueError(
            f"{name!r} is text with {len(distinct):,} levels that look like numbers"
            f"{f', and {stray[0]!r}' if stray else ''}. Convert it to numbers, or write C(...) "
            "around it to take it as a factor."
        )
