"""What a factor does, found by evaluating it: whether it reads other rows, and whether it jumps.

A factor may be any Python, so no list of names could say.
"""

import numpy as np
import pandas as pd

from jaxglm.frames.factors import Factor, Values


class RowCheck:
    """A few rows of the fit, on which a factor must give alone what it gave among all the rows.

    `center(x)` does, since it keeps the fit's mean. `x - x.mean()` and `x.rank()` do not.
    """

    def __init__(self, factor: Factor, frame: pd.DataFrame, values: Values):
        self.factor, self.rows, array = factor, frame[factor.variables], values.array()
        self.categorical = values.encoder is not None
        outcome = pd.factorize(array[:, 0])[0][:, None] if self.categorical else array
        outcome = np.where(np.isfinite(outcome), outcome, 0)
        self.tolerance = 1e-6 * np.ptp(outcome, axis=0) + 1e-12 * np.abs(outcome).max(axis=0)
        # A cap or a rare class shows only in the extreme rows. Each goes twice, to stay a vector.
        inputs = [column for _, column in self.rows.items() if column.dtype.kind in "iufmM"]
        ends = {int(k) for a in (*outcome.T[:2], *inputs) for k in (a.argmin(), a.argmax())}
        some = np.random.default_rng(0).integers(len(frame), size=32)
        self.samples = [
            (rows, array[rows]) for rows in (some, *(np.full(2, k) for k in sorted(ends)))
        ]

    def _alone(self, rows: np.ndarray, fitted: np.ndarray) -> bool:
        try:
            again = self.factor(self.rows.iloc[rows].reset_index(drop=True))
        except ValueError:
            return False
        return self._agrees(again, slice(None), fitted)

    def _agrees(self, again: Values, rows: np.ndarray | slice, fitted: np.ndarray) -> bool:
        array = again.array()[rows]
        if array.shape != fitted.shape:
            return False
        if self.categorical or again.encoder is not None:
            return bool(np.all((array == fitted) | (pd.isna(array) & pd.isna(fitted))))
        return bool(np.isclose(array, fitted, 0, self.tolerance, equal_nan=True).all())

    def require(self, frame: pd.DataFrame) -> None:
        """Refuse rows for which the factor would not mean what it meant in the fit."""
        own = self.factor.variables and frame[self.factor.variables].equals(self.rows)
        if own and self._agrees(self.factor(frame), *self.samples[0]):
            return
        if not all(self._alone(*sample) for sample in self.samples):
            raise ValueError(
                f"The term {self.factor.name} does not give a row the value that it had in the "
                "fit: it depends on the other rows, or on something that has changed since. Write "
                "it with center(), scale() or fixed numbers, such as the edges of bands, or "
                "compute it as a column before the fit."
            )


def jumps(factor: Factor, rows: pd.DataFrame, variable: str) -> bool:
    """Whether a numeric factor is discontinuous in a variable, within that variable's range.

    Intervals are cut in four again and again, keeping the quarter whose change is least like the
    others'. What change is left when an interval has all but no width is a jump.
    """
    x = rows[variable].to_numpy(float)
    order = np.argsort(x)[np.linspace(0, len(x) - 1, min(len(x), 129)).astype(int)]
    # Neighbours show a small step on a steep curve, and far pairs one that moves with the row.
    first, second = np.r_[order[:-1], order], np.r_[order[1:], np.roll(order, len(order) // 2)]
    frame = rows[factor.variables].iloc[first.repeat(5)].reset_index(drop=True)
    low, high, each = x[first], x[second], np.arange(len(first))
    scale, oddness = None, np.zeros((len(first), 4))
    for _ in range(28):
        grid = np.linspace(low, high, 5, axis=1)
        frame[variable] = grid.ravel()
        values = factor(frame).array().reshape(*grid.shape, -1)
        values = np.where(np.isfinite(values), values, np.nan)
        if scale is None:
            spread = np.fmax.reduce(values, (0, 1)) - np.fmin.reduce(values, (0, 1))
            scale = np.where(spread > 0, spread, 1)
        changes = np.nan_to_num(np.diff(values, axis=1) / scale)
        oddness = np.abs(changes - np.median(changes, axis=1, keepdims=True)).max(axis=2)
        quarter = oddness.argmax(axis=1)
        low, high = grid[each, quarter], grid[each, quarter + 1]
    # Next to 0 an interval may still span many powers of ten, over which a logarithm does change.
    narrow = (np.abs(high - low) <= 1e-12 * np.abs(low)) | (np.sign(low) != np.sign(high))
    return bool(np.any(narrow & (oddness.max(axis=1) > 1e-4)))
