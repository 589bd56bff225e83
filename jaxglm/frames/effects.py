"""Average marginal effects of the variables of a formula."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.api.predictions import Predictor, predict
from jaxglm.api.result import Fit, wald_table
from jaxglm.frames.study import Study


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
    rows = study.rows[used].reset_index(drop=True)
    offset = None if arrays["offset"] is None else arrays["offset"][used]
    labels, found = [], []
    for label, X, other, discrete in _changes(study, rows):
        labels.append(label)
        weights = share[used] / share.sum()
        found.append(
            predict(Predictor.effect, fit._predictor(), X, offset, other, weights, discrete)
        )
    effect, stderr = np.reshape(found, (len(labels), 2, max(len(outcomes), 1))).transpose(1, 0, 2)
    index = pd.Index(labels, name="term")
    if outcomes:
        index = pd.MultiIndex.from_product([labels, outcomes], names=["term", "outcome"])
    df = fit.df_dispersion if fit._uses_t else None
    return pd.DataFrame(wald_table(effect.ravel(), stderr.ravel(), df, level, "effect"), index)


def _changes(
    study: Study, rows: pd.DataFrame
) -> Iterator[tuple[str, np.ndarray, np.ndarray, bool]]:
    """For a factor, the designs at its first level and another. For a number, X and its slope."""
    encoding = study.encoding

    def at(name: str, values: Any) -> np.ndarray:
        changed = rows.copy()
        changed[name] = values
        return encoding.encode(changed)

    X = encoding.encode(rows)
    for name in encoding.variables:
        boolean = rows[name].dtype.kind == "b"
        if levels := [False, True] if boolean else encoding.levels.get(name):
            first = at(name, levels[0])
            for level in levels[1:]:
                yield f"{name}[{level}]", first, at(name, level), True
        elif name in encoding.numeric and (spread := np.std(x := rows[name].to_numpy(float))) > 0:
            # formulaic's transforms are NumPy, so the design's own slope is a central difference.
            step = 1e-5 * np.where(x == 0, spread, np.clip(np.abs(x), 1e-3 * spread, spread))
            low, high = np.maximum(x - step, x.min()), np.minimum(x + step, x.max())
            yield name, X, (at(name, high) - at(name, low)) / (high - low)[:, None], False
