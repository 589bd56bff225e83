"""The fit of one GLM: fast, and `CONVERGED` only when that is proved.

Whatever it cannot prove it leaves `NOT_CONVERGED`, for `diagnosis` to look into.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.links import Identity
from jaxglm.models.measures import measure
from jaxglm.models.model import Model
from jaxglm.models.problem import Estimates, Problem
from jaxglm.models.report import Outcome, estimates
from jaxglm.models.start import starting_point
from jaxglm.models.status import Status
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.products import apply, dot
from jaxglm.solvers.implicit import Solved, implicit
from jaxglm.solvers.objective import Coefficients, Crowd, Objective


class Attempt(NamedTuple):
    """A first fit."""

    estimates: Estimates
    promising: Bool[Array, ""]
    """Whether it was interrupted with an optimum in sight, so that only more time is needed."""
    x: Coefficients
    basis: Basis


def _outcome(basis: Basis, ok: Array, iterations: Array) -> Outcome:
    status = jnp.where(ok, Status.CONVERGED, Status.NOT_CONVERGED)
    return Outcome(status, iterations, basis.aliased, jnp.zeros_like(basis.aliased), ok)


def attempt(
    problem: Problem,
    basis: Basis | None = None,
    *,
    crowd: Crowd | None = None,
    hasty: bool = True,
) -> Attempt:
    """Fit a model, in a basis that a batch shares or else in its own.

    A `hasty` attempt takes short cuts that now and then leave an optimum unproved, so it is for
    callers that can follow it with `diagnose`.
    """
    model, hasty = Model.of(problem), hasty and not problem.matrix_free
    basis = problem.design.basis(problem.matrix_free) if basis is None else basis
    # Least squares is solved in one exact step, and gains nothing from coarse ones.
    coarse = hasty and problem.y.dtype == jnp.float64 and problem.solver.takes_coarse_steps
    coarse = coarse and model.geometry.unconstrained and not isinstance(problem.link, Identity)
    objective = model.objective(basis, coarse)
    start = jnp.where(model.valid, starting_point(model, objective, hasty), jnp.nan)
    solution = problem.solver.minimise(objective, start, crowd)
    found = measure(model, objective, solution.x, refine=not hasty)
    proved = found.accurate & found.interior
    outcome = _outcome(basis, solution.converged & proved, solution.iterations)
    x = jnp.where(outcome.regular, solution.x - found.step, solution.x) if coarse else solution.x
    result = estimates(model, objective, apply(basis.T, x), found, outcome)
    return Attempt(result, solution.interrupted & found.interior, x, basis)


class _Frame(NamedTuple):
    """A basis without its rows, and whether the fit in it converged."""

    basis: Basis
    ok: Bool[Array, ""]


def _solve(packed: Packed[Problem]) -> Solved:
    result, _, x, basis = attempt(packed.unpack(), hasty=False)
    ok = result.status == Status.CONVERGED
    return Solved(x, _Frame(basis._replace(Qt=None, null=None), ok), ok, result)


def _rebuild(frame: _Frame, packed: Packed[Problem]) -> tuple[Model, Objective]:
    """The objective again, now differentiable. A failed model has all its rows removed."""
    problem, T = packed.unpack(), frame.basis.T
    X = problem.design.cleaned()
    Qt = (X * T).T if T.ndim == 1 else dot(T.T, X.T)
    frequency = jnp.ones_like(problem.y) if problem.frequency is None else problem.frequency
    model = Model.of(problem._replace(frequency=jnp.where(frame.ok, frequency, 0)))
    return model, model.objective(frame.basis._replace(Qt=Qt))


def _gradient(x: Coefficients, frame: _Frame, packed: Packed[Problem]) -> Coefficients:
    _, objective = _rebuild(frame, packed)
    return objective.gradient(x, objective.terms(x).score)


def _divide(
    x: Coefficients, frame: _Frame, packed: Packed[Problem], b: Coefficients
) -> Coefficients:
    _, objective = _rebuild(frame, packed)
    return objective.exact_solver(objective.terms(x).curvature)(b)


def _report(x: Coefficients, frame: _Frame, packed: Packed[Problem]) -> Estimates:
    model, objective = _rebuild(frame, packed)
    found = measure(model, objective, x, refine=True)
    # A fit that converged is valid, and looking at every element again would cost a pass.
    outcome = _outcome(frame.basis, frame.ok, jnp.int32(0))
    return estimates(
        replace(model, valid=frame.ok), objective, apply(frame.basis.T, x), found, outcome
    )


def differentiable_fit(packed: Packed[Problem]) -> Estimates:
    """`attempt`, for use under any JAX transform."""
    return implicit(_solve, _gradient, _divide, _report, packed)
