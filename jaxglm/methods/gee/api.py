"""`gee`: generalized estimating equations, for rows that are correlated within groups."""

from typing import Literal

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PyTree

from jaxglm.families.base import Family
from jaxglm.families.links import AbstractLink
from jaxglm.fit import fit_problem
from jaxglm.inference.covariance import Clustered
from jaxglm.methods.gee.correlation import CORRELATIONS, CorrelationStructure
from jaxglm.methods.gee.equations import GEE
from jaxglm.result import Fit
from jaxglm.runtime.arguments import resolve
from jaxglm.runtime.arrays import as_codes, as_numbers
from jaxglm.solvers.base import AbstractSolver

_MOST_CELLS = 2**28  # in the inverses of all the groups' unstructured correlations


def gee(
    X: ArrayLike,
    y: ArrayLike,
    family: Family,
    *,
    groups: ArrayLike,
    correlation: Literal["independence", "exchangeable", "ar1", "unstructured"] = "independence",
    time: ArrayLike | None = None,
    link: str | AbstractLink | None = None,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    cov: Clustered = "CR2",
    solver: AbstractSolver | None = None,
    start: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Fit:
    """Generalized estimating equations, for repeated measures, with a sandwich by group.

        fit = jg.gee(X, y, jg.Poisson(), groups=patient, correlation="ar1", time=week)

    Args:
        groups: each row's group, as labels of any kind. Rows may come in any order.
        correlation: the working correlation within a group. The fit reports its estimate.
        time: when each row was measured; by default its place among the rows of its group.
            `"ar1"` raises its correlation to the power of the time between rows, and
            `"unstructured"` has one for each pair of distinct times.
        cov: Bell and McCaffrey's sandwich, with t tests on Satterthwaite's degrees of freedom;
            or `"CR0"`, the plain one, or `"cluster"`, that times G / (G − 1), both with z tests.

    The other arguments are those of `fit`.
    """
    options = gee_arguments(groups, correlation, time, cov=cov, solver=solver, start=start)
    problem = resolve(X, y, family, link=link, offset=offset, weights=weights, **options)
    return fit_problem(problem, dtype)


def gee_arguments(
    groups: PyTree, correlation: str, time: PyTree = None, **others: object
) -> dict[str, PyTree]:
    """The arguments of `gee`, as those that `resolve` takes."""
    if not (isinstance(correlation, str) and correlation in CORRELATIONS):
        raise ValueError(
            f"correlation must be one of {', '.join(CORRELATIONS)}; got {correlation!r}."
        )
    if not getattr(others.get("solver"), "uses_hessian", True):
        raise ValueError("Estimating equations have no loss for optax: use Newton or IRLS.")
    structure = CorrelationStructure(correlation)
    if correlation == "unstructured":
        structure, time = _occasions(as_codes("groups", groups), time)
    elif correlation != "ar1":
        time = None
    elif time is not None and not isinstance(time, jax.Array):
        time = np.asarray(time) if np.asarray(time).dtype.kind in "mM" else as_numbers("time", time)
        # From the first time, so that a date or a timestamp keeps its digits.
        time = time - np.nanmin(time)
        time = time / np.timedelta64(1, "D") if time.dtype.kind == "m" else time
    return others | {
        "cluster": groups,
        "time": time,
        "method": GEE(structure),
        "dispersion": "pearson",
    }


def _occasions(
    groups: np.ndarray, time: ArrayLike | None
) -> tuple[CorrelationStructure, np.ndarray | None]:
    codes = None if time is None else as_codes("time", time)
    if isinstance(groups, jax.Array) or isinstance(codes, jax.Array):
        raise ValueError(
            "The size of an unstructured correlation depends on groups and time, so they cannot "
            "be traced: close over them."
        )
    count = max(int(groups.max(initial=0)) + 1, 1)
    times = int(
        np.bincount(groups[groups >= 0], minlength=1).max() if codes is None else codes.max() + 1
    )
    if count * times**2 > _MOST_CELLS or times > max(count, 8):
        raise ValueError(
            f"An unstructured correlation of {times} times cannot be estimated from {count} "
            "groups. Round the times to a few occasions, or use 'ar1' or 'exchangeable'."
        )
    structure = CorrelationStructure("unstructured", count, max(times, 1))
    return structure, None if codes is None else np.where(codes < 0, np.nan, codes)
