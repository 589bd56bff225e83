"""The optimality check: one exact pass over the rows, at the point where a solver stopped."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxglm.estimation.accuracy import is_accurate, is_exact
from jaxglm.estimation.model import Model
from jaxglm.families.rows import Sums
from jaxglm.numerics.basis import reciprocal_scale
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.products import apply, small_dot
from jaxglm.numerics.shapes import Coefficients, Flag, Predictors, Square
from jaxglm.numerics.special import epsilon, largest
from jaxglm.penalties.terms import Term
from jaxglm.solvers.objective import Objective


class Certificate(NamedTuple):
    """What that pass finds."""

    eta: Predictors
    sums: Sums
    penalty: Term
    """As it is at the point."""
    inverse: Square | None
    """Of the information, with any penalty's Hessian. None if the design is matrix-free."""
    step: Coefficients
    """Minus the scoring step that is left to take."""
    accurate: Bool[Array, ""]
    """Whether that step is negligible."""
    interior: Bool[Array, ""]
    """Whether a finite optimum exists, away from any edge of the domain."""
    inexact_inverse: Flag
    """Whether the inverse, though it vouches for the optimum, is too rough for errors."""
    exact_fit: Flag
    """Whether the residuals are only rounding error, which says nothing of a variance."""


def _cancels(T: Square, inverse: Square) -> Flag:
    """Whether a coefficient's variance is lost in the rounding of its terms. One row with a vast
    weight can make it far smaller than those of the basis's coefficients."""
    T, inverse = jax.lax.stop_gradient((T, inverse))
    T *= reciprocal_scale(jnp.max(jnp.abs(T), axis=1))[:, None]
    most = 1e-4 if epsilon(T) < 1e-10 else 0.1
    terms = apply(jnp.abs(T), jnp.sqrt(jnp.abs(diagonal(inverse)))) ** 2
    return jnp.any(epsilon(T) * terms > most * jnp.sum(small_dot(T, inverse) * T, axis=1))


def certify(
    model: Model, objective: Objective, x: Coefficients, *, refine: bool, margin: bool = True
) -> Certificate:
    """Check that x is an optimum, and not on its way to infinity or to an edge.

    To `refine` is to spend more on an ill-conditioned Hessian. With a `margin`, the step is widened
    by its rounding error, which is all that is left of it once separated rows have faded.
    """
    data, domain, design = model.data, model.domain, objective.design
    eta = model.predictors(design.mv(x))
    terms = loss, score, w = domain.certain_terms(data, model.terms(eta, True))
    gradient = objective.gradient(x, score)
    objective = objective.at_optimum(x, gradient, w)
    penalty, inexact = objective.penalty, False
    gradient = penalty.residual(gradient)
    if design.matrix_free:
        inverse, step = None, objective.exact_solver(w)(gradient)
        left = objective.hessian_product(w, step) - gradient
        accurate = jnp.max(jnp.abs(left)) <= 0.01 * jnp.max(jnp.abs(gradient))
        moves = jnp.abs(design.mv(step))
    else:
        inverse, accurate = objective.inverse(w, refine)
        if refine and penalty.is_smooth and penalty.is_convex and penalty.hessian is not None:
            inexact, accurate = ~accurate, jnp.all(design.basis.aliased | (diagonal(inverse) > 0))
        if refine and penalty.hessian is None:
            inexact = _cancels(design.basis.T, inverse)
        step, noise = apply(inverse, gradient), 0
        if margin:
            rounding = design.basis.rounding() * design.bound_rmv(
                domain.score_rounding(data, score)
            )
            noise = jnp.sum(jnp.abs(inverse) * (rounding + 16 * len(loss) / largest(x)), axis=1)
        moves = design.bound_mv(jnp.abs(step) + noise, by_row=refine)
    interior = penalty.couples_rows or domain.is_interior(data, terms, moves / objective.unit)

    sums, decrement, mass = (
        (model.likelihood.sums if refine else model.likelihood.fast_sums)(data, eta, terms),
        jnp.sum(gradient * step),
        design.mass(w),
    )
    close, exact = is_accurate(model, objective, x, eta, terms, sums, step, decrement, refine)
    accurate &= close & model.problem.solver.accepts(objective, step, decrement / mass)
    accurate &= design.basis.sound & (sums.deviance != jnp.inf)
    if penalty.error is not None:
        accurate &= penalty.error <= epsilon(x) ** 0.45 * jnp.sqrt(mass) * objective.unit
    if domain.unconstrained is not True or x.ndim < eta.ndim:
        accurate &= jnp.isfinite(jnp.sum(loss))
    if model.problem.reads_residuals and not sums.pearson.ndim:
        exact |= is_exact(model.problem, objective, x, mass, sums.pearson, decrement)
    return Certificate(
        eta, sums, penalty, inverse, step, accurate, jnp.asarray(interior), inexact, exact
    )
