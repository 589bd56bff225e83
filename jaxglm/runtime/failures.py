"""Errors and warnings about values, which only concrete data can have."""

import sys
import warnings
from collections.abc import Mapping

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxglm.estimation.problem import Problem
from jaxglm.numerics.compiling import jit
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.shapes import Flag


class FitWarning(UserWarning):
    """A fit ended with a status other than `CONVERGED`."""


def warn_user(message: str) -> None:
    """Give a `FitWarning` that points at the first caller outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("jaxglm."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, FitWarning, stacklevel=level)


class RowError(ValueError):
    """An invalid value, with the position of its row for a caller who has a name for that."""

    row: int = 0


_RULES = {
    "family": (
        "family has a parameter outside its range: {value}. An alpha must be at least 0, "
        "a power at least 1."
    ),
    "penalty": (
        "penalty must have parameters in their ranges: no NaN, a finite strength of at least 0, an "
        "l1_ratio between 0 and 1, and factors of at least 0 or a positive semi-definite matrix."
    ),
    "dispersion": "dispersion must be positive and finite; got {value}.",
    "weights": "weights must be finite and not negative, but row {row} is {value}.",
    "frequency": "frequency must be finite and not negative, but row {row} is {value}.",
    "rows": "No row is left to fit: weights or frequency is 0 in every one.",
    "X": "X must be finite in {dtype}, but row {row} is {value}. A weight of 0 removes a row.",
    "offset": (
        "offset must be finite in {dtype}, but row {row} is {value}. A weight of 0 removes a row."
    ),
    "y": (
        "y must be finite and in the range of the {family} family, "
        "but row {row} is {value}.{advice}"
    ),
    "classes": (
        "y must have every class from 0 to the last, but class {row} never occurs, so its "
        "thresholds would coincide. Merge it with a neighbour, and number the classes from 0."
    ),
    "cluster": "{ids} must not be missing, but row {row} is. A weight of 0 removes a row.",
    "time": "time must be finite and differ within a group, but that of row {row} does not.",
}


@jit
def find_faults(packed: Packed[Problem]) -> dict[str, Flag]:
    """`Problem.faults`, compiled."""
    problem = packed.unpack()
    faults, mesh = problem.faults(problem.likelihood()), jax.sharding.get_abstract_mesh()
    # Rows on other processes' devices could not be read.
    return faults if mesh.empty else jax.lax.with_sharding_constraint(faults, jax.P())


def raise_first(problem: Problem, dtype: np.dtype, faults: Mapping[str, ArrayLike]) -> None:
    """Raise for the first fault, if there is one, naming its argument and its first bad row."""
    for name, rule in _RULES.items():
        if name not in faults or not np.any(bad := np.asarray(faults[name])):
            continue
        row, value = int(np.argmax(bad)), getattr(problem, name, None)
        if name == "family":
            value = ", ".join(f"{field}={number}" for field, number in vars(value).items())
        elif bad.ndim and value is not None:
            value = np.array2string(np.asarray(value[row]), threshold=12)
        family, ids = problem.family, "cluster" if problem.method.has_likelihood else "groups"
        facts = {"family": type(family).__name__, "advice": family.support_advice, "ids": ids}
        error = RowError(rule.format(row=row, value=value, dtype=dtype, **facts))
        error.row = row
        raise error
