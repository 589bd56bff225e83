"""What a factor does, found by evaluating it: whether it reads other rows, and whether it jumps.

A factor may be any Python, so no list of names could say.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxglm.frames.factors import Factor, Values
from jaxglm.stored import stored_as


@stored_as("RowCheck")
class RowCheck(NamedTuple):
    """A few rows of the fit, on which a factor must give alone what it gave among all the rows.

    `center(x)` does, since it keeps the fit's mean. `x - x.mean()` and `x.rank()` do not.
    """

    samples: list[tuple[np.ndarray, np.ndarray]]
    """The positions of some rows, and the factor's values there. The first sample is random."""
    tolerance: np.ndarray

    @staticmethod
    def of(values: Values, inputs: pd.DataFrame) -> "RowCheck":
        array = values.array()
        outcome = array if values.encoder is None else pd.factorize(array[:, 0])[0][:, None]
        outcome = np.where(np.isfinite(outcome), outcome, 0)
        tolerance = 1e-6 * np.ptp(outcome, axis=0) + 1e-12 * np.abs(outcome).max(axis=0)
        # A cap or a rare class shows only in the extreme rows. Each goes twice, to stay a vector.
        ordered = [column for _, column in inputs.items() if column.dtype.kind in "iufmM"]
        ends = {int(k) for a in (*outcome.T[:2], *ordered) for k in (a.argmin(), a.argmax())}
        some = np.random.default_rng(0).integers(len(array), size=32)
        samples = (some, *(np.full(2, k) for k in sorted(ends)))
        return RowCheck([(rows, array[rows]) for rows in samples], tolerance)

    def _agree(self, new: np.ndarray, fitted: np.ndarray) -> bool:
        if new.shape != fitted.shape:
            return False
        if object in (new.dtype, fitted.dtype):
            return bool(np.all((new == fitted) | (pd.isna(new) & pd.isna(fitted))))
        return bool(np.isclose(new, fitted, 0, self.tolerance, equal_nan=True).all())

    def holds_alone(self, factor: Factor, fitted: pd.DataFrame) -> bool:
        """Whether the factor gives the samples their values without the other rows."""
        inputs = fitted[factor.variables]
        try:
            return all(
                self._agree(factor(inputs.iloc[sample].reset_index(drop=True)).array(), values)
                for sample, values in self.samples
            )
        except ValueError:
            return False

    def require(self, factor: Factor, rows: pd.DataFrame, fitted: pd.DataFrame) -> None:
        """Refuses rows in which the factor would not mean what it meant in the `fitted` rows."""
        names = factor.variables
        if rows is fitted or (names and rows[names].equals(fitted[names])):
            again = factor(rows).array()
            if all(self._agree(again[sample], values) for sample, values in self.samples):
                return
        if not self.holds_alone(factor, fitted):
            raise ValueError(
                f"The term {factor.name} does not give a row the value that it had in the "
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
