"""Small problems padded to a few common shapes, so that they share compiled programs.

Compiling takes thousands of times as long as a small fit. The rows added have weight 0, and the
columns added are zeros, which are aliased.
"""

import numpy as np
from jax.typing import ArrayLike

from jaxglm.designs.matrix import first_ones
from jaxglm.estimation.problem import Problem
from jaxglm.inference.report import BY_COEFFICIENT, Estimates
from jaxglm.runtime.arguments import row_shapes

_MOST_CELLS = 2**18


def _bucket(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def _rows(n: int) -> int:
    """n rounded up: by a factor of up to 4 while a fit is very fast, then 2, then 1.5."""
    if n <= 4096:
        return next(rows for rows in (256, 1024, 4096) if n <= rows)
    whole = _bucket(n, 1)
    return whole // 4 * 3 if 2**15 < n <= whole // 4 * 3 else whole


def _pad(value: ArrayLike, *shape: int) -> np.ndarray:
    whole = np.zeros(shape)
    whole[tuple(map(slice, np.shape(value)))] = value
    return whole


def padded_rows(array: np.ndarray | None) -> np.ndarray | None:
    """A small array with zeros after its last row."""
    if array is None or len(array) > 2**15:
        return array
    return _pad(array, _rows(len(array)), *array.shape[1:])


def padded(problem: Problem, keep_columns: bool = False) -> Problem:
    """The problem with every row argument present and its shape rounded up, if it is small."""
    (n, p), layout = problem.X.shape, problem.layout
    m, several = (layout.predictors, bool(layout.widths)) if layout else (1, False)
    rows, columns, room = _rows(n), _bucket(p, 8), _MOST_CELLS * min(m, 4) // (m * m)
    if p > 32 or several or keep_columns or rows * columns > room:
        columns = p
    if rows * columns > 8 * room or problem.design is not None:
        return problem

    penalty = problem.penalty
    if penalty is not None and not several:
        given = [a != 0 for a in (problem.weights, problem.frequency) if a is not None]
        intercept = first_ones(problem.X, np.all([np.ones(n), *given], axis=0))
        if (penalty := penalty.for_columns(intercept, columns)) is None:
            penalty, columns = problem.penalty, p

    defaults = {"weights": 1.0, "frequency": 1.0, "offset": 0.0}
    changes = {}
    for name, each in row_shapes(problem).items():
        value = getattr(problem, name)
        if (value := defaults.get(name) if value is None else value) is not None:
            changes[name] = np.zeros((rows, *each), np.int32 if name == "cluster" else float)
            changes[name][:n] = value
    if problem.grouping is not None:
        changes["grouping"] = problem.grouping._replace(size=_bucket(problem.grouping.size, 16))
    start = problem.start
    return problem._replace(
        X=_pad(problem.X, rows, columns),
        start=start if start is None or several else _pad(start, columns * m),
        penalty=penalty,
        **changes,
    )


def trimmed(estimates: Estimates, problem: Problem) -> Estimates:
    """The estimates without those of the added columns."""
    size = len(problem.layout.columns(problem.p)) if problem.layout else problem.p
    kept = {name: getattr(estimates, name)[:size] for name in BY_COEFFICIENT}
    if estimates.basis is not None:
        k = estimates.basis.shape[1] * size // len(estimates.basis)
        kept["basis"] = estimates.basis[:size, :k]
        for name in ("cov", "cov_slope"):
            kept[name] = None if (square := getattr(estimates, name)) is None else square[:k, :k]
    kept["undetermined"] = estimates.undetermined._make(
        None if a is None else a[..., :size] for a in estimates.undetermined
    )
    if (clusters := estimates.satterthwaite) is not None and problem.grouping is not None:
        kept["satterthwaite"] = clusters.first(problem.grouping.size, size)
    return estimates._replace(**kept)
