"""`fit`: one model."""

import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxglm.estimation.problem import Estimates, Problem
from jaxglm.estimation.status import Status
from jaxglm.families.base import Family
from jaxglm.families.links import AbstractLink
from jaxglm.inference.covariance import Covariance
from jaxglm.inference.fitting import attempt, diagnose, differentiable_fit
from jaxglm.numerics.compiling import host_jit, jit
from jaxglm.numerics.packing import Joined, Packed, floats_as
from jaxglm.numerics.precision import evaluating, host_dtype
from jaxglm.penalties.shrinkage import Penalty
from jaxglm.result import Fit
from jaxglm.runtime.arguments import cast, place, resolve
from jaxglm.runtime.arrays import Origin, Placement, as_numpy
from jaxglm.runtime.devices import Devices, mesh_of_rows, with_rows_split
from jaxglm.runtime.failures import FitWarning, find_faults, raise_first
from jaxglm.runtime.memory import refuse_if_too_large
from jaxglm.runtime.padding import padded, trimmed
from jaxglm.runtime.streamed.choice import is_streamed
from jaxglm.solvers.objective import AbstractSolver

_traced = jit(differentiable_fit)


@partial(host_jit, static_argnums=1)
def _attempt(packed: Packed[Problem], joined: bool) -> Any:
    found = attempt(packed.unpack()).estimates
    return Joined.of(found) if joined else found


@host_jit
def _diagnose(packed: Packed[Problem]) -> Estimates:
    return diagnose(packed.unpack())


def fit(
    X: ArrayLike | tuple[ArrayLike, ...],
    y: ArrayLike,
    family: Family,
    *,
    link: str | AbstractLink | None = None,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    dispersion: ArrayLike | Literal["pearson", "deviance", "ml"] | None = None,
    cov: Covariance | None = "expected",
    cluster: ArrayLike | None = None,
    penalty: Penalty | None = None,
    solver: AbstractSolver | None = None,
    start: ArrayLike | tuple[ArrayLike, ...] | None = None,
    dtype: DTypeLike | None = None,
    devices: Devices = None,
) -> Fit:
    """Fit one generalized linear model. It works under `jit`, `vmap` and `grad`.

    Host data is fitted in float64 and comes back as NumPy. Once any argument is a JAX array, the
    fit follows JAX's dtype rules and returns JAX arrays.

        fit = jg.fit(X, y, jg.Poisson(), offset=np.log(exposure))

    Args:
        X: the (n, p) design, used as given: no intercept is added. It may be sparse, or on
            disk. A vector family also takes a tuple of designs, one for each predictor.
        y: the (n,) response, or (n, k) where each is a vector. A Binomial's is a proportion.
        family: a `Family`.
        link: a name or a `Link`; by default the family's own.
        offset: added to X β, and of its shape.
        weights: (n,) prior weights: Var y = φ V(μ) / w. A Binomial's are its trials. A weight of 0
            removes its row, whatever that holds.
        frequency: (n,) how often each row occurs; the same as repeating it.
        dispersion: φ, or the way to estimate it. By default Pearson's for the families
            that have one, and otherwise 1.
        cov: the expected or observed information's inverse, a sandwich ("HC0" to "HC3", or by
            cluster "CR2", "CR0" or "cluster"), or None to leave out the covariance and the errors.
        cluster: (n,) ids of any kind. Giving them selects "CR2", with Satterthwaite's t tests.
        penalty: a `Ridge`, an `ElasticNet` or `Firth()`.
        solver: `Newton` (the default), `IRLS` or `Optax`.
        start: coefficients to start from, if they are feasible and beat the default start.
        dtype: float32 or float64.
        devices: JAX devices, or how many, among which to divide the rows.

    Raises:
        ValueError: for shapes that disagree and, outside a JAX transform, for invalid values.
    """
    return fit_problem(resolve(locals()), dtype, devices=devices)


def fit_problem(
    problem: Problem, dtype: DTypeLike | None, warn: bool = True, devices: Devices = None
) -> Fit:
    """Fit a resolved problem, for a public function that a user has called."""
    placement, mesh = place(problem, problem, dtype), mesh_of_rows(devices)
    refuse_if_too_large(problem, 1, placement.dtype)
    streamed = mesh is None and is_streamed(problem, placement)
    if placement.origin == Origin.TRACED:
        if mesh is not None:
            raise ValueError("Under a JAX transform, shard X and y yourself in place of devices=.")
        return Fit.of(_traced(cast(problem, placement)), problem)

    on_host = placement.origin == Origin.HOST

    def whole() -> Packed[Problem]:
        if mesh is not None:
            return cast(with_rows_split(problem, placement, mesh), placement)
        return cast(padded(problem) if on_host else problem, placement)

    with evaluating(placement.dtype), nullcontext() if mesh is None else jax.set_mesh(mesh):
        if streamed:
            # SciPy's sparse matrices are slow to import.
            from jaxglm.runtime.streamed.fit import fit_streamed

            found = fit_streamed(problem, placement)
        else:
            found = _fit_whole(whole(), problem, placement)
    result = Fit.of(trimmed(found, problem) if on_host else found, problem)
    if warn and int(found.status) != Status.CONVERGED:
        warnings.warn(f"The fit ended {result.message}", FitWarning, stacklevel=3)
    return result


def _fit_whole(packed: Packed[Problem], problem: Problem, placement: Placement) -> Estimates:
    on_host = placement.origin == Origin.HOST
    found = _attempt(packed, on_host)
    found = found.on_host() if on_host else found
    status = int(found.status)
    if status == Status.INVALID:
        raise_first(problem, placement.dtype, find_faults(packed))
    if status == Status.CONVERGED or problem.matrix_free:
        return found
    with jax.enable_x64(host_dtype() == np.float64):
        found = _diagnose(packed)
        return as_numpy(found) if on_host else floats_as(placement.dtype, found)


def fit_as_traced(X: Any, y: Any, family: Family, **options: Any) -> Fit:
    """`fit` as it behaves under a transform, even on concrete data: it never raises for a value."""
    problem = resolve(options | {"X": X, "y": y, "family": family})
    return Fit.of(_traced(cast(problem, place(problem, problem, None))), problem)
