"""Generalized estimating equations, solved from the fit that takes the rows as independent.

With Z = W^½ Q and e the Pearson residuals, the equations are Zᵀ R⁻¹ e = 0, where R is estimated
anew at each point. They are the gradient of nothing, so the Newton loop judges its steps by slopes.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.estimation.certificate import Measures, residual_sums
from jaxglm.estimation.model import Model
from jaxglm.inference.covariance import by_cluster
from jaxglm.methods.gee.correlation import CORRELATIONS, Correlation
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Rows, Scalar
from jaxglm.numerics.special import root
from jaxglm.solvers.objective import Coefficients, Objective, RowTerms, Solution


@dataclass(frozen=True, kw_only=True)
class Equations(Objective):
    """Its curvature is a pair: the roots of the working weights, and R's parameters."""

    correlation: Correlation

    def gram(self, Qt: Array, w: Any) -> Float[Array, "p p"]:
        Z = (Qt * w[0]).T
        return dot(Z.T, self.correlation.solve(w[1], Z))

    def mass(self, w: Any) -> Scalar:
        return jnp.sum(w[0] ** 2)


def equations(model: Model, objective: Objective) -> Equations:
    """The estimating equations of a model, in the basis of its objective."""
    problem = model.problem
    assert problem.working is not None
    assert problem.cluster is not None
    correlation = CORRELATIONS[problem.working.kind](
        problem.working, problem.cluster, problem.time, model.used
    )

    def rows(linear: Rows, _: Bool[Array, ""] | bool) -> RowTerms:
        loss, score, w = model.terms_at(model.predictors(linear), True)
        roots = root(w)
        residuals = score / jnp.where(w > 0, roots, 1)
        square = jnp.sum(residuals**2) / jnp.maximum(jnp.sum(model.used), 1)
        parameters = correlation.estimate(residuals / jnp.sqrt(jnp.where(square > 0, square, 1)))
        score = roots * correlation.solve(parameters, residuals[:, None])[:, 0]
        curvature: Any = (roots, parameters)
        return RowTerms(jnp.where(jnp.isfinite(loss), 0, loss), score, curvature)

    return Equations(
        objective.basis,
        rows,
        unit=objective.unit,
        shift=objective.shift,
        uniform=False,
        user_score=objective.user_score,
        coupled=True,
        correlation=correlation,
    )


def solve(model: Model, objective: Objective, first: Solution) -> Solution:
    """Go on from the independent fit, if that has converged."""
    start = jnp.where(first.converged, first.x, jnp.nan)
    found = model.problem.solver.minimise(equations(model, objective), start)
    return found._replace(
        x=jnp.where(jnp.all(jnp.isfinite(found.x)), found.x, first.x),
        iterations=first.iterations + found.iterations,
    )


def measure(model: Model, objective: Objective, x: Coefficients, found: Measures) -> Measures:
    """`found`, with the residual sums at x, the sandwich and the working correlation."""
    system, eta = equations(model, objective), model.predictors(objective.linear(x))
    _, score, curvature = system.terms(x)
    bread = symmetric_inverse(system.hessian(curvature))[0]
    roots, parameters = curvature

    def weigh(linear: Rows) -> Rows:
        return roots * system.correlation.solve(parameters, (roots * linear)[:, None])[:, 0]

    sandwich = by_cluster(model, system, score, curvature, weigh, found._replace(inverse=bread))
    deviance, pearson = residual_sums(model, eta, *model.terms_at(eta, True)[1:])
    return sandwich._replace(
        deviance=deviance,
        pearson=pearson,
        likelihood=(jnp.full_like(deviance, jnp.nan), 0),
        correlation=system.correlation.reported(parameters),
    )
