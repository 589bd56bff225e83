"""Marginal means of a factor and their pairwise contrasts, as R's emmeans defines them.

A mean is η at one level, averaged with equal weights over the levels of the other factors, with
each number at its mean. That is linear in the coefficients, so it is averaged one term at a time.
"""

import itertools
from collections.abc import Mapping
from functools import cache
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import sparse

from jaxglm.frames.effects import compared_levels
from jaxglm.frames.encoding import variables
from jaxglm.frames.model_frame import ModelFrame
from jaxglm.frames.tables import as_column
from jaxglm.inference.hypotheses import Values
from jaxglm.inference.multiple import METHODS
from jaxglm.result import Fit
from jaxglm.runtime.hypotheses import adjust_pvalues, linear_functions, wald_table

Adjustment = Literal["tukey", "holm", "bonferroni", "BH", "BY"] | None


def reference_rows(
    frame: ModelFrame, names: list[str], at: Mapping[str, object]
) -> tuple[pd.Index, Float[np.ndarray, "cells p"]]:
    """Each combination of the levels of these factors, and its averaged row of the design."""
    encoding, rows, weights = frame.encoding, frame.rows, frame.numbers("frequency")
    if unknown := [name for name in (*names, *at) if name not in encoding.variables]:
        raise ValueError(f"The formula has no variable {unknown[0]!r}: {encoding.variables}.")
    used, values = frame.total_weights > 0, {}
    for name in encoding.variables:
        if name in at:
            values[name] = list(pd.Index(np.atleast_1d(np.array(at[name], object))))
        elif levels := compared_levels(frame, name):
            values[name] = levels
        elif name in names:
            raise ValueError(f"{name!r} is no factor. Give its values, as at={{{name!r}: [0, 1]}}.")
        else:
            share = used * (1 if weights is None else weights)
            values[name] = [np.average(rows[name].to_numpy(float)[used], weights=share[used])]
    cells = list(itertools.product(*(values[name] for name in names)))

    @cache
    def averaged_over(others: tuple[str, ...]) -> np.ndarray:
        varied = [*names, *others]
        combinations = itertools.product(*(values[name] for name in varied))
        grid = dict(zip(varied, zip(*combinations, strict=True), strict=True))
        size = len(grid[varied[0]])
        columns = {
            k: as_column(list(grid[k]) if k in grid else own[:1] * size)
            for k, own in values.items()
        }
        X = encoding.encode(pd.DataFrame(columns), rows)
        each = size // len(cells)
        means = sparse.kron(sparse.eye_array(len(cells)), np.ones((1, each)) / each) @ X
        return means.toarray() if sparse.issparse(means) else means

    L = np.empty((len(cells), len(encoding.names)))
    for term in encoding.terms:
        read = variables(encoding.factors[key] for key in sorted(term.factors))
        others = tuple(name for name in read if name not in names and len(values[name]) > 1)
        L[:, term.columns] = averaged_over(others)[:, term.columns]
    index = pd.MultiIndex.from_tuples(cells, names=names)
    return index if len(names) > 1 else index.get_level_values(0), L


def _table(fit: Fit, value: Values, stderr: Values, df: Values, level: float, name: str) -> dict:
    by_t = fit._tested[2] is not None
    return wald_table(value, stderr, df if by_t else None, level, name) | {"df": df}


def marginal_means(
    fit: Fit, index: pd.Index, L: np.ndarray, offset: float, level: float, scale: str
) -> pd.DataFrame:
    """The means, whose intervals are those of η carried through the link."""
    if scale not in ("response", "link"):
        raise ValueError(f"scale must be 'response' or 'link'; got {scale!r}.")
    if fit._layout is not None:
        raise ValueError(
            f"Marginal means average one predictor, and a {type(fit.family).__name__} has "
            "several. Use marginal_effects, or predict."
        )
    eta, stderr, df = linear_functions(fit._predictor(), L)
    table = _table(fit, eta + offset, stderr, df, level, "mean")
    if scale == "response":
        offsets = np.full(len(L), offset)
        table["low"], table["high"] = np.asarray(fit.predict_interval(L, offsets, level)).T
        table["mean"], table["stderr"] = linear_functions(fit._predictor(), L, offsets)[:2]
    return pd.DataFrame(table, index)[["mean", "stderr", "df", "low", "high"]]


def pairwise(
    fit: Fit, index: pd.Index, L: np.ndarray, adjust: Adjustment, level: float
) -> pd.DataFrame:
    """The differences in η between levels of the last factor, within each cell of the others."""
    if adjust not in (None, "tukey", *METHODS):
        raise ValueError(f"adjust must be None, tukey, {', '.join(METHODS)}; got {adjust!r}.")
    if (layout := fit._layout) is not None and not (layout.added and len(layout.given_widths) == 1):
        raise ValueError(
            f"A contrast is of one predictor, and a {type(fit.family).__name__} has several. "
            "Use wald, or marginal_effects."
        )
    labels = index.to_frame(index=False)
    k = labels.iloc[:, -1].nunique()
    first, second = (np.add.outer(np.r_[: len(L) : k], a).ravel() for a in np.triu_indices(k, 1))
    contrasts = L[first] - L[second]
    contrasts = layout.with_added(contrasts) if layout else contrasts
    value, stderr, df = linear_functions(fit._predictor(), contrasts)
    table = pd.DataFrame(_table(fit, value, stderr, df, level, "estimate")).astype(float)
    for _, family in table.groupby(first // k):
        table.loc[family.index] = _adjusted(family, adjust, level)
    within = {name: labels[name].to_numpy()[first] for name in labels.columns[:-1]}
    levels = labels.iloc[:, -1].to_numpy()
    table.index = pd.MultiIndex.from_arrays(
        [*within.values(), levels[first], levels[second]], names=[*within, "first", "second"]
    )
    return table[["estimate", "stderr", "df", "statistic", "pvalue", "low", "high"]]


def _adjusted(table: pd.DataFrame, adjust: Adjustment, level: float) -> pd.DataFrame:
    """One family of comparisons. Its intervals are Tukey's, or else Bonferroni's."""
    from scipy import stats  # It is slow to import, and every `glm` would wait for it.

    tested, p, df = table.pvalue.notna(), table.pvalue.to_numpy(), table.df.to_numpy()
    if adjust is None or (count := tested.sum()) < 2:
        return table
    if adjust == "tukey":
        # Levels that have no estimate are not counted, as in emmeans.
        k = int(np.ceil((1 + np.sqrt(1 + 8 * count)) / 2))
        tail = stats.studentized_range.sf(np.abs(table.statistic) * 2**0.5, k, df)
        # That tail is 1 less an integral, and Bonferroni's bound is sharp where it has no digits.
        p = np.where(count * p < 1e-8, count * p, np.clip(tail, p, count * p))
        distinct, inverse = np.unique(np.where(tested, df, np.inf), return_inverse=True)
        critical = stats.studentized_range.ppf(level, k, distinct)[inverse] / 2**0.5
    else:
        p, critical = adjust_pvalues(p, adjust), stats.t.isf((1 - level) / 2 / count, df)
    half = critical * table.stderr
    return table.assign(pvalue=p, low=table.estimate - half, high=table.estimate + half)
