"""Average marginal effects of the variables of a formula."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxglm.frames.model_frame import ModelFrame
from jaxglm.frames.probes import jumps
from jaxglm.frames.specification import Specification
from jaxglm.frames.tables import Foreign, as_column, is_text, levels_of
from jaxglm.inference.predictions import Predictor
from jaxglm.result import Fit
from jaxglm.runtime.hypotheses import wald_table
from jaxglm.runtime.predictions import predict


def marginal_effects(
    specification: Specification, fit: Fit, level: float, outcomes: list[object]
) -> pd.DataFrame:
    """A row for each variable or level, and for each element of a mean that is a vector."""
    weights, offset = specification.frame.total_weights, specification.arrays["offset"]
    used = weights > 0
    offset, weights = None if offset is None else offset[used], weights[used] / weights.sum()
    effects = {
        label: predict(Predictor.effect, fit._predictor(), X, offset, other, weights, discrete)
        for label, X, other, discrete in _changes(specification.frame, used)
    }
    effect, stderr, df = (np.ravel([parts[k] for parts in effects.values()]) for k in range(3))
    labels = list(effects)
    index = pd.Index(labels, name="term")
    if outcomes:
        index = pd.MultiIndex.from_product([labels, outcomes], names=["term", "outcome"])
    df = None if fit._tested[2] is None else df
    return pd.DataFrame(wald_table(effect, stderr, df, level, "effect"), index)


def _changes(
    frame: ModelFrame, used: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray, bool]]:
    """For a factor, the designs at its first level and another. For a number, X and dX/dx."""
    encoding, rows = frame.encoding, frame.rows[used].reset_index(drop=True)

    def at(name: str, values: Foreign) -> np.ndarray:
        # Rows of weight 0 stay, so that a term that reads another column whole sees all of it.
        column = frame.rows[name].to_numpy(float if np.ndim(values) else object, copy=True)
        column[used] = values
        changed = frame.rows.copy()
        changed[name] = as_column(column)
        return encoding.encode(changed, frame.rows)[used]

    def difference(name: str, x: np.ndarray, step: np.ndarray) -> np.ndarray:
        low, high = np.maximum(x - step, x.min()), np.minimum(x + step, x.max())
        return (at(name, high) - at(name, low)) / (high - low)[:, None]

    X = frame.X[used]
    for name in encoding.variables:
        if levels := compared_levels(frame, name):
            first = at(name, levels[0])
            for level in levels[1:]:
                yield f"{name}[{level}]", first, at(name, level), True
        elif (
            rows[name].dtype.kind in "iuf"
            and (spread := np.std(x := rows[name].to_numpy(float))) > 0
        ):
            # formulaic's transforms are NumPy, so dX/dx is a central difference.
            step = 1e-5 * np.where(x == 0, spread, np.clip(np.abs(x), 1e-3 * spread, spread))
            fine, coarse = difference(name, x, step), difference(name, x, 4 * step)
            # An infinite derivative, as of a square root at 0, grows as the step shrinks.
            size = np.abs(fine).mean(axis=0) + 1e-3 * np.ptp(X, axis=0) / spread
            settled = np.all(np.abs(fine - coarse).mean(axis=0) <= 0.05 * size)
            smooth = settled and not _is_discontinuous(frame, rows, name)
            # Richardson extrapolation removes the error of the one-sided difference at each end.
            yield name, X, (4 * fine - coarse) / 3 if smooth else np.full_like(X, np.nan), False


def compared_levels(frame: ModelFrame, name: str) -> list | None:
    """The levels of a variable that is not a number, however the formula reads it."""
    column = frame.rows[name]
    if column.dtype.kind == "b":
        return [False, True]
    if name in frame.encoding.levels or not is_text(column):
        return frame.encoding.levels.get(name)
    return levels_of(name, column) if column.nunique() <= frame.max_columns else None


def _is_discontinuous(frame: ModelFrame, rows: pd.DataFrame, variable: str) -> bool:
    return any(
        name in frame.encoding.categories or jumps(factor, rows, variable)
        for name, factor in frame.encoding.factors.items()
        if variable in factor.variables and not factor.is_column
    )
