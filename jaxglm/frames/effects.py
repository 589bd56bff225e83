"""Average marginal effects of the variables of a formula."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.frames.probes import jumps
from jaxglm.frames.study import Study
from jaxglm.frames.tables import as_column, is_text, levels_of
from jaxglm.inference.predictions import Predictor
from jaxglm.result import Fit
from jaxglm.runtime.hypotheses import wald_table
from jaxglm.runtime.predictions import predict


def marginal_effects(study: Study, fit: Fit, level: float, outcomes: list[Any]) -> pd.DataFrame:
    """A row for each variable or level, and for each element of a mean that is a vector."""
    arrays, encoding = study.arrays, study.encoding
    share = np.prod(
        [
            np.ones(len(encoding.X)),
            *(a for k in ("weights", "frequency") if (a := arrays[k]) is not None),
        ],
        axis=0,
    )
    used = share > 0
    offset = None if arrays["offset"] is None else arrays["offset"][used]
    labels, found = [], []
    for label, X, other, discrete in _changes(study, used):
        labels.append(label)
        weights = share[used] / share.sum()
        found.append(
            predict(Predictor.effect, fit._predictor(), X, offset, other, weights, discrete)
        )
    effect, stderr, df = (np.ravel([parts[k] for parts in found]) for k in range(3))
    index = pd.Index(labels, name="term")
    if outcomes:
        index = pd.MultiIndex.from_product([labels, outcomes], names=["term", "outcome"])
    df = None if fit._tested[2] is None else df
    return pd.DataFrame(wald_table(effect, stderr, df, level, "effect"), index)


def _changes(study: Study, used: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray, bool]]:
    """For a factor, the designs at its first level and another. For a number, X and its slope."""
    encoding, rows = study.encoding, study.rows[used].reset_index(drop=True)

    def at(name: str, values: Any) -> np.ndarray:
        # Rows of weight 0 stay, so that a term that reads another column whole sees all of it.
        column = study.rows[name].to_numpy(float if np.ndim(values) else object, copy=True)
        column[used] = values
        changed = study.rows.copy()
        changed[name] = as_column(column)
        return encoding.encode(changed)[used]

    def slope(name: str, x: np.ndarray, step: np.ndarray) -> np.ndarray:
        low, high = np.maximum(x - step, x.min()), np.minimum(x + step, x.max())
        return (at(name, high) - at(name, low)) / (high - low)[:, None]

    X = encoding.X[used]
    for name in encoding.variables:
        if levels := compared_levels(study, name):
            first = at(name, levels[0])
            for level in levels[1:]:
                yield f"{name}[{level}]", first, at(name, level), True
        elif name in encoding.numeric and (spread := np.std(x := rows[name].to_numpy(float))) > 0:
            # formulaic's transforms are NumPy, so the design's own slope is a central difference.
            step = 1e-5 * np.where(x == 0, spread, np.clip(np.abs(x), 1e-3 * spread, spread))
            fine, coarse = slope(name, x, step), slope(name, x, 4 * step)
            # An infinite slope, as of a square root at 0, grows as the step shrinks.
            size = np.abs(fine).mean(axis=0) + 1e-3 * np.ptp(X, axis=0) / spread
            settled = np.all(np.abs(fine - coarse).mean(axis=0) <= 0.05 * size)
            smooth = settled and not _has_step(study, rows, name)
            # Richardson's step removes the error of the one-sided difference at each end.
            yield name, X, (4 * fine - coarse) / 3 if smooth else np.full_like(X, np.nan), False


def compared_levels(study: Study, name: str) -> list[Any] | None:
    """The levels of a variable that is not a number, however the formula reads it."""
    column = study.rows[name]
    if column.dtype.kind == "b":
        return [False, True]
    if name in study.encoding.levels or not is_text(column):
        return study.encoding.levels.get(name)
    return levels_of(name, column) if column.nunique() <= study.max_columns else None


def _has_step(study: Study, rows: pd.DataFrame, variable: str) -> bool:
    return any(
        name in study.encoding.categories or jumps(factor, rows, variable)
        for name, factor in study.encoding.factors.items()
        if variable in factor.variables and not factor.is_column
    )
