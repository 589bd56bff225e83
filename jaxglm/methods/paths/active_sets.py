"""The paths of a large lasso, one response and one fold at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxglm.estimation.model import Model
from jaxglm.estimation.problem import Problem
from jaxglm.estimation.status import Status
from jaxglm.inference.report import Estimates
from jaxglm.methods.paths.warm_starts import HeldOut, held_out_sums
from jaxglm.numerics.compiling import host_jit
from jaxglm.numerics.packing import Packed
from jaxglm.runtime.active_sets.columns import Columns
from jaxglm.runtime.active_sets.fit import Lasso, stacked
from jaxglm.runtime.padding import pad

Grid = Callable[[Callable[[], float]], np.ndarray]
"""From the way to find λ_max to a path's strengths."""

_TOLERANCE = 1e-5  # in η, far below a held-out loss's error


def fits_along(problem: Problem, columns: Columns, grid_of: Grid) -> tuple[np.ndarray, Estimates]:
    lasso = Lasso(problem._replace(cov=None), columns)
    grid = grid_of(lasso.largest_strength)
    return grid, stacked(lasso.estimates(grid))


def held_out(
    problem: Problem, columns: Columns, grid_of: Grid, folds: np.ndarray
) -> tuple[np.ndarray, HeldOut]:
    """The strengths for all the rows, and each fold's sums."""
    whole = Lasso(problem, columns)
    grid, narrow, sums = grid_of(whole.largest_strength), whole.narrow.unpack(), []
    frequency = np.asarray(narrow.frequency)
    for fold in folds:
        lasso = Lasso(problem._replace(frequency=frequency[: len(fold)] * ~fold), columns)
        if lasso.null.status != Status.CONVERGED:
            sums.append(HeldOut._make((grid * np.nan, grid * np.nan, np.float64(0))))
            continue
        points = lasso.points(grid, _TOLERANCE, False)
        test = narrow._replace(frequency=frequency * pad(fold, frequency.shape), dispersion=1.0)
        each = []
        for first in range(0, len(points), 8):
            for linear in lasso.descent.linear(
                np.array([point.coef for point in points[first : first + 8]])
            ):
                linear = pad(linear, (len(linear), len(frequency)))
                each.append(jax.device_get(_sums(Packed.of(test), linear)))
        deviance, likelihood, weight = np.transpose(each)
        fitted = np.array([point.converged for point in points])
        sums.append(HeldOut._make((*np.where(fitted, [deviance, likelihood], np.nan), weight[0])))
    return grid, stacked(sums)


@host_jit
def _sums(packed: Packed[Problem], linear: Array) -> tuple[Array, Array, Array]:
    test = Model.of(problem := packed.unpack())
    eta = test.predictors(linear.reshape(*problem.predictor_shape, -1))
    deviance, likelihood = held_out_sums(test, eta)
    feasible = jnp.isfinite(jnp.sum(test.terms(eta, False).loss))
    deviance = jnp.where(feasible, deviance, jnp.inf)
    return deviance, jnp.where(feasible, likelihood, -jnp.inf), jnp.sum(test.data.weight)
