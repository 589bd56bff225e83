"""From a solver's answer to `Estimates`: check that it is the optimum, then take its statistics."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxglm.inference.likelihood import log_likelihood
from jaxglm.models.geometry import Rows, Scalar
from jaxglm.models.model import Model
from jaxglm.models.problem import Estimates
from jaxglm.models.status import Status
from jaxglm.numerics.basis import reciprocal_scale
from jaxglm.numerics.elimination import diagonal
from jaxglm.numerics.inverse import inverse_gram
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.special import epsilon, largest
from jaxglm.solvers.objective import Coefficients, Objective


class Measures(NamedTuple):
    """What one pass over the rows finds at a point."""

    deviance: Scalar
    pearson: Scalar
    inverse: Float[Array, "p p"] | None
    """The inverse of the expected information, in the objective's basis."""
    step: Coefficients
    """Minus the scoring step that is left to take."""
    accurate: Bool[Array, ""]
    interior: Bool[Array, ""]
    """Whether it is proved that a finite optimum exists, away from any edge."""


def residual_sums(model: Model, eta: Rows, score: Rows, w: Rows) -> tuple[Scalar, Scalar]:
    """The deviance and Pearson's statistic."""
    link = model.problem.link
    deviances = jax.vmap(lambda y, eta: model.forms.row_deviance(y, eta, link))(model.y, eta)
    squares = jnp.where(w > 0, score * (score / jnp.where(w > 0, w, 1)), 0)
    return jnp.sum(model.weigh(deviances)).astype(eta.dtype), jnp.sum(squares)


def measure(
    model: Model, objective: Objective, x: Coefficients, *, refine: bool, doubt: bool = True
) -> Measures:
    """Take the statistics at x, and try to prove that it is not on the way to infinity or an edge.

    The proof: for any weights w ≥ 0 and the step δ that they give, the corrected scores s + w Q δ
    are orthogonal to the design. If each row at an edge keeps the sign of its score, then by
    Stiemke's lemma no direction improves some such row and harms none, so there is no separation.
    No size of η enters, so a far point raises no alarm. With `doubt`, δ is widened by its rounding
    error, which is all that is left of it once separated rows have faded.
    """
    Qt, eps = objective.basis.Qt, epsilon(x)
    eta = model.predictors(objective.linear(x))
    loss, score, w = model.terms_at(eta, True)
    low, high = model.geometry.at_edges(model.y)
    edge = (low | high) & model.used
    # A row at an edge whose score has rounded to 0 has no sign to keep, so it must have no weight.
    w = jnp.where(edge & (score == 0), 0, w)
    gradient = objective.gradient(x, score)
    if objective.matrix_free:
        inverse, step = None, objective.exact_solver(w)(gradient)
        left = objective.gradient(step, w * objective.linear(step)) - gradient
        accurate = jnp.max(jnp.abs(left)) <= 0.01 * jnp.max(jnp.abs(gradient))
        moves = jnp.abs(objective.linear(step))
    else:
        inverse, accurate = inverse_gram(
            Qt, w, objective.quadratic, objective.basis.aliased, refine
        )
        step = apply(inverse, gradient)
        rounding = eps * jnp.sum(jnp.abs(score)) + 16 * len(score) / largest(x)
        noise = rounding * jnp.sum(jnp.abs(inverse), axis=1) if doubt else 0
        moves = dot(jnp.abs(step) + noise, jnp.abs(Qt))
    share = 0.5
    if not model.geometry.unconstrained:
        # Against an edge at a finite η, steps shrink with the room left, which is about score / w.
        room = jnp.abs(score) / (w * objective.unit)
        share = jnp.where(model.geometry.sides(model.y) == 0, jnp.fmin(room, share), share)
    interior = jnp.all(~edge | (w * moves <= share * jnp.abs(score)))
    deviance, pearson = residual_sums(model, eta, score, w)
    change = jnp.sum(gradient * step) / jnp.sum(w)
    accurate &= model.problem.solver.accepts(objective, step, change) & objective.basis.sound
    if not model.geometry.unconstrained:
        accurate &= jnp.isfinite(jnp.sum(loss))
    return Measures(
        deviance, pearson, inverse, step, accurate & (deviance < largest(x) ** 0.9), interior
    )


class Outcome(NamedTuple):
    """How a fit ended."""

    status: Int[Array, ""]
    iterations: Int[Array, ""]
    aliased: Bool[Array, " p"]
    diverging: Bool[Array, " p"]
    regular: Bool[Array, ""]
    """Whether standard errors hold, for the coefficients that are neither of the above."""
    lost_df: Scalar | float = 0.0
    """The residual degrees of freedom in separated rows, which say nothing of the dispersion."""


def estimates(
    model: Model, objective: Objective, coef: Coefficients, found: Measures, outcome: Outcome
) -> Estimates:
    """The statistics of a fit. Those that its outcome or its data leave undefined are NaN.

    NaN is put in last and by selection, so that it never enters another statistic's derivative.
    """
    problem, T = model.problem, objective.basis.T
    df_model = jnp.sum(~outcome.aliased).astype(coef.dtype)
    counted = True
    if objective.quadratic is not None and found.inverse is not None:
        df_model -= jnp.sum(found.inverse * objective.quadratic)
    elif objective.matrix_free:
        counted = objective.quadratic is None and has_full_rank(objective, model.used)
    df_resid = jnp.sum(model.frequency) - df_model
    df_dispersion = df_resid - outcome.lost_df

    deviance = jnp.where(found.deviance < 0, 0, found.deviance)
    if isinstance(problem.dispersion, str):
        estimable = counted & (df_dispersion > 0)
        total = found.pearson if problem.dispersion == "pearson" else deviance
        dispersion = total / jnp.where(estimable, df_dispersion, 1)
    else:
        estimable, dispersion = True, problem.dispersion
    likelihood, extra = log_likelihood(
        problem.family,
        model.forms,
        model.y,
        model.prior,
        model.frequency,
        deviance,
        problem.dispersion,
    )

    def where(defined: Array | bool, value: Array) -> Array:
        return jnp.where(model.valid & defined, value, jnp.nan)

    cov, stderr = None, jnp.full_like(coef, jnp.nan)
    if problem.cov is not None and found.inverse is not None:
        known = outcome.regular & estimable & ~outcome.aliased & ~outcome.diverging
        # Each row of T is scaled apart, so that a standard error survives where its square cannot.
        scale = reciprocal_scale(jnp.max(jnp.abs(T), axis=1))
        scaled = dot(T * scale[:, None], dot(found.inverse, T.T * scale))
        cov = where(
            known & known[:, None], (scaled + scaled.T) / 2 * dispersion / scale / scale[:, None]
        )
        stderr = where(known, _root(diagonal(scaled)) * _root(dispersion) / scale)
    return Estimates(
        coef=where(True, coef),
        cov=cov,
        stderr=stderr,
        dispersion=where(estimable, dispersion),
        deviance=where(True, deviance),
        log_likelihood=where(True, likelihood),
        aic=where(counted, 2 * (df_model + extra - likelihood)),
        df_model=where(counted, df_model),
        df_resid=where(counted, df_resid),
        df_dispersion=where(counted, df_dispersion),
        aliased=outcome.aliased & model.valid,
        diverging=outcome.diverging & model.valid,
        iterations=jnp.where(model.valid, outcome.iterations, 0),
        status=jnp.where(model.valid, outcome.status, Status.INVALID).astype(jnp.int32),
    )


def _root(x: Array) -> Array:
    """√x, with a slope of 0 at 0."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


def has_full_rank(objective: Objective, used: Bool[Array, " n"]) -> Bool[Array, ""]:
    """Whether a vector with no pattern can be recovered from its product with Qᵀ Q."""
    basis = jax.lax.stop_gradient(objective.basis)
    probe = jnp.where(
        basis.aliased, 0, jnp.cos(jnp.arange(len(basis.aliased), dtype=basis.Qt.dtype) ** 1.5)
    )
    back = replace(objective, basis=basis).exact_solver(used.astype(probe.dtype))(
        dot(basis.Qt, dot(probe, basis.Qt))
    )
    return jnp.max(jnp.abs(back - probe)) < epsilon(probe) ** 0.33
