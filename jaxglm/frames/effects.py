"""Average marginal effects of the variables of a formula.

Each is an average over the rows of a function of η, so its gradient in the coefficients is Xᵀ times
that function's derivatives. A variable changes only the columns of its own terms, and those are
encoded on a small grid that stands for the rows.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, PyTree
from scipy import sparse

from jaxglm.frames.encoding import Matrix, variables
from jaxglm.frames.model_frame import ModelFrame
from jaxglm.frames.probes import jumps
from jaxglm.frames.specification import Specification
from jaxglm.frames.tables import as_column, is_text, levels_of
from jaxglm.inference.predictions import Predictor
from jaxglm.numerics.compiling import filter_jit
from jaxglm.numerics.precision import numpy_in_numpy_out
from jaxglm.numerics.sizes import in_blocks
from jaxglm.result import Fit
from jaxglm.runtime.hypotheses import wald_table

_CELLS = 2**18  # rows times levels that are worked on at a time


@numpy_in_numpy_out
@filter_jit
def _call(method: Callable[..., PyTree], *args: PyTree) -> PyTree:
    return method(*args)


class _Average(NamedTuple):
    """An average of each element of the mean, with its gradient."""

    value: Float[np.ndarray, " k"]
    gradient: Float[np.ndarray, "k P"]


def marginal_effects(
    specification: Specification, fit: Fit, level: float, outcomes: list[object], chosen: list[str]
) -> pd.DataFrame:
    """A row for each variable or level, and for each element of a mean that is a vector."""
    frame, model = specification.frame, _Averages(specification, fit)
    effects: dict[str, list[_Average]] = {}
    if unknown := [name for name in chosen if name not in frame.encoding.variables]:
        raise ValueError(f"The formula has no variable {unknown[0]!r}: {frame.encoding.variables}.")
    for name in chosen or frame.encoding.variables:
        if levels := compared_levels(frame, name):
            first, *others = model.at_levels(_Grid.of(frame, name, model.used), levels)
            for own, at in zip(levels[1:], others, strict=True):
                effects[f"{name}[{own}]"] = [_Average(*map(np.subtract, at, first)), first, at]
        elif (change := _derivative(frame, name, model.used)) is not None:
            effects[name] = [model.along(change)] * 3
    labels, columns = list(effects), [np.zeros(0)] * 3
    if effects:
        values = np.concatenate([parts[0].value for parts in effects.values()])
        J = np.hstack([[part.gradient for part in parts] for parts in effects.values()])
        columns = _call(Predictor.effects, fit._predictor(), values, J)
    index = pd.Index(labels, name="term")
    if outcomes:
        index = pd.MultiIndex.from_product([labels, outcomes], names=["term", "outcome"])
    df = None if fit._tested[2] is None else columns[2]
    return pd.DataFrame(wald_table(columns[0], columns[1], df, level, "effect"), index)


class _Grid(NamedTuple):
    """Rows that stand for those in use, as far as the terms of one variable can tell.

    There is one for each combination of the other variables in those terms. The terms are linear
    in a number that they read as it is, so such a number needs only its least and greatest values.
    """

    frame: ModelFrame
    name: str
    columns: np.ndarray
    """A mask of the columns of those terms."""
    rows: pd.DataFrame
    weights: sparse.csr_array
    """Each row in use, as a combination of `rows`."""

    @staticmethod
    def of(frame: ModelFrame, name: str, used: np.ndarray) -> "_Grid":
        encoding, fitted = frame.encoding, frame.rows
        reading = {key for key, factor in encoding.factors.items() if name in factor.variables}
        terms = [term for term in encoding.terms if term.factors & reading]
        factors = [encoding.factors[key] for term in terms for key in sorted(term.factors)]
        columns, kept = ~encoding.without(terms), np.flatnonzero(used)
        if not frame.is_row_wise:
            whole = sparse.eye_array(len(used), format="csr")
            return _Grid(frame, name, columns, fitted, whole[kept])
        others = [other for other in variables(factors) if other != name]
        linear = [other for other in others if _is_linear_in(frame, other)][:3]
        cell = np.zeros(len(kept), int)
        for other in (other for other in others if other not in linear):
            codes = pd.factorize(fitted[other])[0][kept]
            cell = pd.factorize(cell * (codes.max() + 1) + codes)[0]
        chosen = np.empty(cell.max() + 1, int)
        chosen[cell] = kept
        rows, cells, shares = fitted.iloc[chosen], cell[:, None], np.ones((len(kept), 1))
        for other in linear:
            x = fitted[other].to_numpy(float)[kept, None]
            up, down = (a / (np.ptp(x) or 1) for a in (x - x.min(), x.max() - x))
            cells = np.hstack([cells, cells + len(rows)])
            shares = np.hstack([shares * (down if np.ptp(x) else 1), shares * up])
            rows = pd.concat([rows.assign(**{other: end}) for end in (x.min(), x.max())])
        ends = np.arange(len(kept) + 1) * cells.shape[1]
        weights = sparse.csr_array((shares.ravel(), cells.ravel(), ends), (len(kept), len(rows)))
        return _Grid(frame, name, columns, rows.reset_index(drop=True), weights)

    def designs(self, values: list) -> list[Matrix]:
        """The design of `rows`, with the variable at each of these values."""
        size, frame = len(self.rows), self.frame
        if len(values) > 1 and not frame.is_row_wise:
            return [self.designs([value])[0] for value in values]
        rows = self.rows.iloc[np.tile(np.arange(size), len(values))].reset_index(drop=True)
        rows[self.name] = as_column(values).repeat(size).reset_index(drop=True)
        X = frame.encoding.encode(rows, frame.rows)
        return [X[k * size : (k + 1) * size] for k in range(len(values))]


class _Averages:
    """Averages over the rows in use, at a model's coefficients."""

    def __init__(self, specification: Specification, fit: Fit):
        frame, offset = specification.frame, specification.arrays["offset"]
        self.used = used = frame.total_weights > 0
        self.share = frame.total_weights[used] / frame.total_weights.sum()
        self.layout = layout = fit._layout
        self.X = self._widened(frame.X if used.all() else frame.X[used], 1)
        self.predictor, p = fit._predictor().for_means(), self.X.shape[1]
        self.shape = layout.predictor if layout else ()
        self.places = (layout.columns(p), layout.owners(p)) if layout else (np.arange(p), 0)
        self.coef = np.zeros((p, layout.predictors if layout else 1))
        self.coef[self.places] = fit._whole("coef")
        offset = layout.offsets(offset) if layout else offset
        self.offset = 0 if offset is None else offset[used].reshape(len(self.share), -1)

    def _widened(self, X: Matrix, fill: float = 0) -> Matrix:
        """With any columns that the likelihood adds."""
        if self.layout is None or not self.layout.added:
            return X
        return self.layout.with_added(X.toarray() if sparse.issparse(X) else X, fill)

    def _by_row(self, method: Callable[..., PyTree], *etas: np.ndarray) -> list[np.ndarray]:
        """A method of `Predictor`, for predictors that are on the last axis."""

        def block(*etas: np.ndarray) -> list[np.ndarray]:
            return _call(method, self.predictor, *(a.reshape(-1, *self.shape) for a in etas))

        return in_blocks(block, etas[0].shape[:-1], *etas)

    def _gradient(self, sums: Float[np.ndarray, "p k*m"]) -> Float[np.ndarray, "k P"]:
        by_predictor = sums.reshape(len(sums), -1, self.coef.shape[1]).transpose(0, 2, 1)
        return by_predictor[self.places].T

    def along(self, change: Matrix) -> _Average:
        """The mean's derivative, given that of X."""
        change = self._widened(change)
        etas = self.X @ self.coef + self.offset, change @ self.coef
        value, *slopes = self._by_row(Predictor.mean_changes, *etas)
        first, second = (self.share[:, None] * a.reshape(len(a), -1) for a in slopes)
        return _Average(self.share @ value, self._gradient(self.X.T @ first + change.T @ second))

    def at_levels(self, grid: _Grid, levels: list) -> Iterator[_Average]:
        """The mean, with the variable at each level in every row."""
        own, (n, m) = self._widened(grid.columns)[:, None], (len(self.share), self.coef.shape[1])
        rest = self.X @ (self.coef * ~own) + self.offset
        step = int(np.clip(_CELLS // len(grid.rows), 1, 64))
        size = _CELLS // 2 // min(step, len(levels))
        spans = [slice(first, first + size) for first in range(0, n, size)]
        blocks = [(self.X[s], grid.weights[s], self.share[s], rest[s, None]) for s in spans]
        for first in range(0, len(levels), step):
            designs = list(map(self._widened, grid.designs(levels[first : first + step])))
            linear, count = np.hstack([D @ (self.coef * own) for D in designs]), len(designs)
            values = on_X = on_grid = 0
            for X, weights, share, eta in blocks:
                eta = (weights @ linear).reshape(-1, count, m) + eta
                means, slopes = (
                    a.reshape(len(a), -1) for a in self._by_row(Predictor.mean_slopes, eta)
                )
                slopes = slopes * share[:, None]
                values, on_X = values + share @ means, on_X + X.T @ slopes
                on_grid = on_grid + weights.T @ slopes
            parts = (np.split(a, count, axis=-1) for a in (values, on_X, on_grid))
            for D, value, fixed, changed in zip(designs, *parts, strict=True):
                yield _Average(value, self._gradient(np.where(own, D.T @ changed, fixed)))


def _is_linear_in(frame: ModelFrame, name: str) -> bool:
    """Whether a variable is a number that the formula reads only as it is."""
    bare = (f.is_column for f in frame.encoding.factors.values() if name in f.variables)
    return frame.rows[name].dtype.kind in "iuf" and all(bare)


def _derivative(frame: ModelFrame, name: str, used: np.ndarray) -> Matrix | None:
    """dX/dx in the rows in use: NaN if X is not smooth, and None if x is no number that varies."""
    column, encoding = frame.rows[name], frame.encoding
    if column.dtype.kind not in "iuf" or not (spread := np.std(x := column.to_numpy(float)[used])):
        return None
    if _is_linear_in(frame, name):
        grid = _Grid.of(frame, name, used)
        zero, one = grid.designs([0.0, 1.0])
        return grid.weights @ sparse.csr_array(one - zero)

    def at(values: np.ndarray) -> Matrix:
        # Rows of weight 0 stay, so that a term that reads another column whole sees all of it.
        whole = column.to_numpy(float, copy=True)
        whole[used] = values
        return encoding.encode(frame.rows.assign(**{name: whole}), frame.rows)[used]

    def difference(step: np.ndarray) -> Matrix:
        low, high = np.maximum(x - step, x.min()), np.minimum(x + step, x.max())
        return sparse.diags_array(1 / (high - low)) @ (at(high) - at(low))

    # formulaic's transforms are NumPy, so this is a central difference.
    step = 1e-5 * np.where(x == 0, spread, np.clip(np.abs(x), 1e-3 * spread, spread))
    fine, coarse, X = difference(step), difference(4 * step), frame.X[used]
    ranges = X.max(axis=0) - X.min(axis=0)
    ranges = ranges.toarray().ravel() if sparse.issparse(X) else ranges
    # An infinite derivative, as of a square root at 0, grows as the step shrinks.
    size = abs(fine).mean(axis=0) + 1e-3 * ranges / spread
    settled = np.all(abs(fine - coarse).mean(axis=0) <= 0.05 * size)
    if not settled or _is_discontinuous(frame, frame.rows[used].reset_index(drop=True), name):
        return sparse.csr_array(np.full((len(x), 1), np.nan)) @ sparse.eye_array(1, X.shape[1])
    # Richardson extrapolation removes the error of the one-sided difference at each end.
    return (4 * fine - coarse) / 3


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
