"""Small problems padded to a few common shapes, so that they share compiled programs.

Compiling takes thousands of times as long as a small fit. The rows added have weight 0, and the
columns added are zeros, which are aliased.
"""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxglm.models.penalties import default_factors
from jaxglm.models.problem import Estimates, Problem

_MOST_CELLS = 2**18


def _bucket(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def padded(problem: Problem) -> Problem:
    """The problem with every row argument present and its shape rounded up, if it is small."""
    n, p = problem.X.shape
    rows, columns = _bucket(n, 128), _bucket(p, 8) if p <= 32 else p
    if rows * columns > _MOST_CELLS:
        return problem

    def pad(value: Any, *shape: int) -> np.ndarray:
        whole = np.zeros(shape)
        whole[tuple(map(slice, np.shape(value)))] = value
        return whole

    penalty, ones = problem.penalty, np.ones(n)
    if penalty is not None:
        # The default factors are spelt out, or they would penalise the added columns into use.
        factors = penalty.factors
        if factors is None:
            given = [
                factor != 0 for factor in (problem.weights, problem.frequency) if factor is not None
            ]
            factors = default_factors(problem.X, np.all([ones, *given], axis=0))
        penalty = eqx.tree_at(
            lambda a: a.factors,
            penalty,
            pad(factors, *[columns] * factors.ndim),
            is_leaf=lambda a: a is None,
        )
    return problem._replace(
        X=pad(problem.X, rows, columns),
        y=pad(problem.y, rows),
        offset=pad(0 * ones if problem.offset is None else problem.offset, rows),
        weights=pad(ones if problem.weights is None else problem.weights, rows),
        frequency=pad(ones if problem.frequency is None else problem.frequency, rows),
        start=None if problem.start is None else pad(problem.start, columns),
        penalty=penalty,
    )


def trimmed(found: Estimates, p: int) -> Estimates:
    """The estimates as NumPy, for the first p columns. Every axis that they have is of columns."""
    return jax.tree.map(lambda a: np.array(a)[(slice(p),) * a.ndim], found)
