"""The fit of one GLM: fast, and `CONVERGED` only when that is proved.

Whatever it cannot prove it leaves `NOT_CONVERGED`, for `diagnosis` to look into.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.links import Identity
from jaxglm.models.model import Model
from jaxglm.models.problem import Estimates, Problem
from jaxglm.models.report import Outcome, estimates, measure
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


def differentiable_fit(packed: Packed[Problem]) -> Estimates:
    """`attempt`, for use under any JAX transform."""

    def solve(packed: Packed[Problem]) -> Solved:
        result, _, x, basis = attempt(packed.unpack(), hasty=False)
        return Solved(
            x, basis._replace(Qt=None, null=None), result.status == Status.CONVERGED, result
        )

    def rebuild(frame: Basis, packed: Packed[Problem]) -> tuple[Model, Objective]:
        model = Model.of(packed.unpack())
        X = model.problem.design.cleaned()
        Qt = (X * frame.T).T if frame.T.ndim == 1 else dot(frame.T.T, X.T)
        return model, model.objective(frame._replace(Qt=Qt))

    def gradient(x: Coefficients, frame: Basis, packed: Packed[Problem]) -> Coefficients:
        _, objective = rebuild(frame, packed)
        return objective.gradient(x, objective.terms(x).score)

    def divide(
        x: Coefficients, frame: Basis, packed: Packed[Problem], b: Coefficients
    ) -> Coefficients:
        _, objective = rebuild(frame, packed)
        return objective.exact_solver(objective.terms(x).curvature)(b)

    def report(x: Coefficients, frame: Basis, packed: Packed[Problem]) -> Estimates:
        model, objective = rebuild(frame, packed)
        found = measure(model, objective, x, refine=True)
        return estimates(
            model,
            objective,
            apply(frame.T, x),
            found,
            _outcome(frame, jnp.array(True), jnp.int32(0)),
        )

    return implicit(solve, gradient, divide, report, packed)
