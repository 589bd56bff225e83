"""From a formula and a frame to a design, and from new rows to one in the same encoding."""

import ast
import builtins
import math
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.transforms import TRANSFORMS

from jaxglm.frames.tables import Table, complete, is_text

_QUOTED = re.compile(r"`([^`]*)`")


class Names(NamedTuple):
    """What one factor of a formula mentions."""

    values: list[str]
    functions: list[str]
    as_levels: list[str]
    """The columns that it takes as categories, with `C(...)`."""


def names_in(factor: Any) -> Names:
    """formulaic's own list leaves out a column that is named like a transform, such as `scale`."""
    if factor.eval_method.value != "python":
        return Names([factor.expr] if factor.eval_method.value == "lookup" else [], [], [])
    tree = ast.parse(_QUOTED.sub(lambda match: f"Q({match[1]!r})", factor.expr.strip()))

    def name(node: ast.AST) -> str | None:
        if isinstance(node, ast.Call) and name(node.func) == "Q" and node.args:
            return getattr(node.args[0], "value", None)
        return node.id if isinstance(node, ast.Name) else None

    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    called = {id(call.func) for call in calls}
    return Names(
        [found for node in ast.walk(tree) if id(node) not in called and (found := name(node))],
        [found for call in calls if (found := name(call.func))],
        [found for c in calls if name(c.func) == "C" and c.args and (found := name(c.args[0]))],
    )


def _factors(parts: Iterable[Any]) -> list[Any]:
    return [factor for part in parts for term in part for factor in term.factors]


class Parsed(NamedTuple):
    """A formula's two sides. The right has a part for each design."""

    left: Any
    right: tuple[Any, ...]

    @staticmethod
    def of(formula: str, available: list[str]) -> "Parsed":
        """`available` is what a `.` stands for."""
        if not isinstance(formula, str):
            raise TypeError(f"formula must be text, such as 'y ~ x'; got {type(formula).__name__}.")
        context = {"__formulaic_variables_available__": available}
        try:
            parsed: Any = formulaic.Formula(formula, _context=context)
        except (FormulaicError, SyntaxError) as error:
            raise ValueError(
                f"The formula cannot be read. Put a name with spaces in `backticks`. {error}"
            ) from None
        left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
        if right is None:
            right = parsed if isinstance(parsed, formulaic.SimpleFormula) else parsed.root
        return Parsed(left, tuple(right) if isinstance(right, tuple) else (right,))

    def sides(self) -> list[Any]:
        return [*([] if self.left is None else [self.left]), *self.right]

    def outside(self, table: Table, scope: Mapping[str, Any]) -> dict[str, Any]:
        """The functions and constants that it takes from the caller's scope."""
        found = {}
        for factor in _factors(self.sides()):
            names = names_in(factor)
            if "offset" in names.functions:
                raise ValueError("Give an offset as offset= or exposure=, not in the formula.")
            lookup = factor.eval_method.value == "lookup"
            for name in names.functions + [n for n in names.values if n not in table.names]:
                builtin = name in TRANSFORMS or name in vars(builtins)
                if name in scope and name not in TRANSFORMS and not lookup:
                    if hasattr(scope[name], "shape") and np.shape(scope[name])[:1] == (
                        len(table.index),
                    ):
                        raise ValueError(f"The formula uses the array {name!r}: make it a column.")
                    found[name] = scope[name]
                elif name in names.values and (lookup or not builtin):
                    table.require([name], "The formula uses")
        return found


def variables(parts: Iterable[Any], available: Iterable[str]) -> list[str]:
    """The columns that these parts of a formula read."""
    mentioned = (name for factor in _factors(parts) for name in names_in(factor).values)
    available = set(available)
    return [name for name in dict.fromkeys(mentioned) if name in available]


def evaluate(
    part: Any, frame: pd.DataFrame, context: Mapping[str, Any], levelled: Iterable[str] = ()
) -> Any:
    """formulaic's matrix of a formula or a spec. Integers become floats, which do not overflow."""
    floats = {n: float for n in frame if frame[n].dtype.kind == "i" and n not in levelled}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("error", DataMismatchWarning)
        options = {} if isinstance(part, formulaic.ModelSpec) else {"na_action": "ignore"}
        try:
            return part.get_model_matrix(frame.astype(floats), context=dict(context), **options)
        except (FormulaicError, DataMismatchWarning) as error:
            raise ValueError(f"The formula cannot be evaluated on this data. {error}") from None


class Term(NamedTuple):
    """A term of a formula, and where its columns lie in the designs side by side."""

    name: str
    part: int
    factors: frozenset[str]
    """Empty for the intercept."""
    columns: slice


class Encoding:
    """The right side of a formula, as it was fitted to a frame that has no gaps."""

    def __init__(
        self, parts: tuple[Any, ...], frame: pd.DataFrame, context: Mapping[str, Any], limit: int
    ):
        self.context, self.variables = context, variables(parts, frame.columns)
        self.levelled = {n for f in _factors(parts) for n in names_in(f).as_levels if n in frame}
        bare = {f.expr for f in _factors(parts) if f.eval_method.value == "lookup"}
        for name in bare - self.levelled:
            _refuse_if_ambiguous(name, frame[name])
        self.levels = {
            name: _levels(name, frame[name])
            for name in self.variables
            if name in self.levelled or (name in bare and is_text(frame[name]))
        }
        self.numeric = [n for n in self.variables if frame[n].dtype.kind in "bif"]
        for part in parts:
            self._refuse_if_wide(part, frame, limit)
        matrices = [evaluate(part, frame[self.variables], context, self.levelled) for part in parts]
        self.specs = [matrix.model_spec for matrix in matrices]
        self.X = np.concatenate([np.asarray(matrix, float) for matrix in matrices], axis=1)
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
        for name, levels in self.levels.items():
            if len(levels) < 2 and name in bare:
                raise ValueError(f"{name!r} has only the level {levels[0]!r} in the rows used.")

    def _refuse_if_wide(self, part: Any, frame: pd.DataFrame, limit: int) -> None:
        def levels(factor: Any) -> int:
            names = names_in(factor)
            if "C" in names.functions and not names.as_levels and factor.expr.startswith("C("):
                call: Any = ast.parse(_QUOTED.sub(lambda m: f"Q({m[1]!r})", factor.expr)).body[0]
                inner = formulaic.Formula([f"I({ast.unparse(call.value.args[0])})"])
                numeric = all(name in self.numeric for name in names.values if name in frame)
                return len(np.unique(evaluate(inner, frame, self.context))) if numeric else 1
            read = names.as_levels if names.functions else names.values
            return math.prod(len(self.levels.get(name, [0])) for name in read)

        sizes = {term: math.prod(map(levels, term.factors)) for term in part}
        if sizes and max(sizes.values()) > limit:
            widest = max(sizes, key=lambda term: sizes[term])
            raise ValueError(
                f"The term {widest} would expand to about {sizes[widest]:,} columns, past the "
                f"limit of {limit:,}. If it holds numbers, convert it; if ids, use it as cluster=; "
                "or raise max_columns."
            )

    def designs(self, X: np.ndarray) -> Any:
        """X as `fit` takes it."""
        parts = np.split(X, np.cumsum(self.widths)[:-1], axis=1)
        return tuple(parts) if len(parts) > 1 else X

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        """The design of new rows, with NaN in those that have a gap."""
        kept = frame[self.variables].notna().all(axis=1).to_numpy()
        frame, X = (
            complete(frame[self.variables], kept),
            np.full((len(kept), len(self.names)), np.nan),
        )
        for name, levels in self.levels.items():
            values = frame[name].astype(object)
            if unseen := [value for value in values.unique() if value not in set(levels)]:
                raise ValueError(
                    f"{name!r} has the level {unseen[0]!r}, which the fit did not see. It saw "
                    f"{', '.join(map(repr, levels[:20]))}{', …' * (len(levels) > 20)}."
                )
            if name not in self.numeric:
                frame[name] = pd.Categorical(values, levels)
        for name in self.numeric:
            if kept.any() and is_text(frame[name]) and name not in self.levels:
                raise ValueError(
                    f"{name!r} held numbers in the fit, but now holds {frame[name].iloc[0]!r}."
                )
        if kept.any():
            parts = [evaluate(spec, frame, self.context, self.levelled) for spec in self.specs]
            X[kept] = np.concatenate([np.asarray(part, float) for part in parts], axis=1)
        return X


def _levels(name: str, series: Any) -> list[Any]:
    if isinstance(series.dtype, pd.CategoricalDtype):
        return series.cat.categories.tolist()
    try:
        return sorted(series.drop_duplicates().tolist())
    except TypeError:
        raise ValueError(f"{name!r} mixes numbers and text; make it one or the other.") from None


def _refuse_if_ambiguous(name: str, series: Any) -> None:
    """A column of measurements that was read as text would otherwise become a factor."""
    if series.dtype.kind in "mM":
        raise ValueError(f"{name!r} holds dates or durations: turn it into numbers, or use C(...).")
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
