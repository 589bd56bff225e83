"""One end of a profile-likelihood interval: where holding a coefficient costs a given amount."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxglm.estimation.problem import Problem
from jaxglm.estimation.status import Status
from jaxglm.inference.fitted import Fitted
from jaxglm.inference.fitting import differentiable_fit, first_pass
from jaxglm.inference.report import Estimates
from jaxglm.inference.restricted import penalised_drop
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.products import dot
from jaxglm.numerics.roots import search
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import epsilon, root


def _fixing(problem: Problem, column: Int[Array, ""], value: Scalar) -> Problem:
    chosen = jnp.arange(problem.p) == column
    offset = value * jnp.sum(jnp.where(chosen, problem.matrix.cleaned(), 0), axis=1)
    offset += 0 if problem.offset is None else problem.offset
    return problem._replace(X=jnp.where(chosen, 0, problem.X), offset=offset, start=None, cov=None)


def robust_inflation(fitted: Fitted) -> Float[Array, " p"]:
    """Each robust standard error over the model's own, which is the root of its design effect."""
    estimates, (objective, _, inverse, accurate) = fitted.estimates, fitted.information()
    T = objective.design.basis.T
    own = root(jnp.sum(dot(T, inverse) * T, axis=1) * estimates.dispersion)
    known = accurate & (own > 0) & ~jnp.isnan(estimates.stderr)
    return jnp.where(
        known, jnp.where(known, estimates.stderr, 1) / jnp.where(known, own, 1), jnp.nan
    )


def profile_end(
    fitted: Fitted, critical: Scalar, column: Int[Array, ""], side: Scalar, traced: bool
) -> Scalar:
    """The value at which the deviance has risen by φ · critical². It is infinite if none does."""
    estimates, model = fitted.estimates, fitted.model
    problem = model.problem._replace(X=jnp.where(estimates.aliased, 0, model.problem.X))
    estimate, diverging, eps = (
        estimates.coef[column],
        estimates.diverging[column],
        epsilon(estimates.coef),
    )

    # A moderated fit holds the deviance at its own α, and the refits are at the moderated one.
    least = estimates.deviance if estimates.alpha is None else model.sums(fitted.eta).deviance

    def miss(refit: Estimates) -> Scalar:
        # What is left of a separated model may be separated still; its deviance is then a limit.
        usable = (refit.status == Status.CONVERGED) | (estimates.status == Status.SEPARATED)
        rise = root((refit.deviance - least) / estimates.dispersion) - critical
        return jnp.where(usable & jnp.isfinite(refit.deviance), rise, jnp.nan)

    def miss_at(value: Scalar, fit: Callable[[Problem], Estimates]) -> Scalar:
        if problem.penalty is None:
            return miss(fit(_fixing(problem, column, value)))
        drop = penalised_drop(fitted, jnp.arange(problem.p) == column, value + 0 * estimates.coef)
        return jnp.where(jnp.isnan(drop), jnp.nan, root(drop / estimates.dispersion) - critical)

    reach = model.domain.null.unit / jnp.max(jnp.abs(model.problem.matrix.cleaned()[:, column]))
    wald = critical * estimates.stderr[column]
    first = jnp.where(diverging, jnp.abs(estimate) + reach, jnp.where(wald > 0, wald, reach))

    exists = (
        fitted.regular & ~estimates.aliased[column] & (estimates.dispersion > 0) & (critical > 0)
    )

    def refitted(t: Scalar) -> tuple[Scalar, None]:
        # The signed root of the deviance is nearly straight, so secants converge at once.
        return miss_at(estimate + side * t, lambda one: first_pass(one, fast=False).estimates), None

    def unbounded(t: Scalar, value: Scalar) -> Bool[Array, ""]:
        return (diverging & (value < 0.01 - critical) & (t > 10 * first)) | (t > 1e4 * first)

    def distance() -> Scalar:
        end = search(
            refitted,
            first,
            0,
            tolerance=eps**0.5,
            value_at_low=-critical,
            give_up=unbounded,
            wanted=exists,
            max_evaluations=80,
        )
        solved = exists & (jnp.isinf(end.x) | (jnp.abs(end.value) < eps**0.3))
        return jnp.where(solved, end.x, jnp.nan)

    if not traced:
        return estimate + side * distance()

    def residual(t: Scalar) -> Scalar:
        value = estimate + side * jnp.where(jnp.isfinite(t), t, first)
        return miss_at(value, lambda one: differentiable_fit(Packed.of(one)))

    def divide(linear, b: Scalar) -> Scalar:
        slope = linear(jnp.ones_like(b))
        return jnp.where(slope > 0, b / jnp.where(slope > 0, slope, 1), 0)

    return estimate + side * jax.lax.custom_root(residual, first, lambda *_: distance(), divide)
