"""One end of a profile-likelihood interval: where fixing a coefficient costs a given amount."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxglm.estimation.problem import Problem
from jaxglm.estimation.status import Status
from jaxglm.inference.differentiable import differentiable_fit
from jaxglm.inference.fitted import Fitted
from jaxglm.inference.fitting import first_pass
from jaxglm.inference.report import Estimates
from jaxglm.inference.restricted import fixing, penalised_drop
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.products import dot
from jaxglm.numerics.roots import search
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import epsilon, root


def robust_inflation(fitted: Fitted) -> Float[Array, " p"]:
    """Each robust standard error over the model's own, which is the root of its design effect."""
    estimates, (objective, _, inverse, accurate) = fitted.estimates, fitted.information()
    model, T = fitted.model, objective.design.basis.T
    sums, unit = model.sums(fitted.eta), model.domain.null.unit
    if pooled := model.likelihood.pooled_covariance(model.data, inverse, sums, unit):
        inverse = pooled[0]
    own = root(jnp.sum(dot(T, inverse) * T, axis=1) * fitted.scale)
    known = accurate & (own > 0) & ~jnp.isnan(estimates.stderr)
    return jnp.where(
        known, jnp.where(known, estimates.stderr, 1) / jnp.where(known, own, 1), jnp.nan
    )


def _drop(fitted: Fitted, restricted: Problem, refit: Estimates) -> Scalar:
    """By how much the deviance has risen in a refit, or else twice the loss."""
    model, estimates = fitted.model, fitted.estimates
    if model.problem.layout is None and model.likelihood.has_deviance:
        # A moderated fit reports the deviance at its own α; the refits are at the moderated one.
        least = estimates.deviance if estimates.alpha is None else model.sums(fitted.eta).deviance
        return refit.deviance - least
    at = Fitted.of(restricted, refit)
    drop = 2 * jnp.sum(at.model.terms(at.eta, True).loss - at.model.terms(fitted.eta, True).loss)
    # A covariance that is profiled out leaves n log det. This turns it into a sum of squares.
    return estimates.nobs * jnp.expm1(drop / estimates.nobs) if estimates.dispersion.ndim else drop


def profile_end(
    fitted: Fitted, critical: Scalar, column: Int[Array, ""], side: Scalar, traced: bool
) -> Scalar:
    """The value at which the deviance has risen by φ · critical². It is infinite if none does."""
    estimates, model, eps = fitted.estimates, fitted.model, epsilon(fitted.eta)
    estimate, diverging = estimates.coef[column], estimates.diverging[column]
    chosen = jnp.arange(len(estimates.coef)) == column

    def miss_at(value: Scalar, fit: Callable[[Problem], Estimates]) -> Scalar:
        if model.problem.penalty is not None:
            drop, usable = penalised_drop(fitted, chosen, value * chosen), True
        else:
            refit = fit(restricted := fixing(fitted, chosen, value * chosen))
            drop = _drop(fitted, restricted, refit)
            # What is left of a separated model may be separated still; its deviance is a limit.
            usable = (refit.status == Status.CONVERGED) | (estimates.status == Status.SEPARATED)
        return jnp.where(usable & jnp.isfinite(drop), root(drop / fitted.scale) - critical, jnp.nan)

    moves = model.problem.matrix.mv(chosen.astype(estimate.dtype))
    reach = 1 / jnp.max(jnp.abs(moves) / model.domain.null.unit[..., None])
    wald = critical * estimates.stderr[column]
    first = jnp.where(diverging, jnp.abs(estimate) + reach, jnp.where(wald > 0, wald, reach))
    exists = fitted.regular & ~estimates.aliased[column] & (fitted.scale > 0) & (critical > 0)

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

    def divide(linear: Callable[[Scalar], Scalar], b: Scalar) -> Scalar:
        slope = linear(jnp.ones_like(b))
        return jnp.where(slope > 0, b / jnp.where(slope > 0, slope, 1), 0)

    return estimate + side * jax.lax.custom_root(residual, first, lambda *_: distance(), divide)
