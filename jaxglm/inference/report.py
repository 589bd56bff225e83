"""From an optimum to the statistics that a fit reports."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxglm.estimation.model import Model
from jaxglm.estimation.optimum import Optimum
from jaxglm.families.rows import Sums
from jaxglm.inference.clusters import Satterthwaite
from jaxglm.inference.covariance import CovarianceEstimate, covariance
from jaxglm.inference.estimability import Undetermined
from jaxglm.numerics.basis import reciprocal_scale
from jaxglm.numerics.packing import floats_as
from jaxglm.numerics.products import small_dot
from jaxglm.numerics.shapes import Flag, Scalar
from jaxglm.numerics.special import epsilon, root, where
from jaxglm.solvers.objective import Objective


class Estimates(NamedTuple):
    """The numbers in a `Fit`, which documents them."""

    coef: Float[Array, " p"]
    cov: Float[Array, "k k"] | None
    """That of γ, where `coef` is `basis` times γ. The covariance of `coef` itself would cancel in a
    prediction from columns such as a year's powers."""
    basis: Float[Array, "p k"] | None
    stderr: Float[Array, " p"]
    dispersion: Float[Array, "*responses"]
    deviance: Scalar
    pearson: Scalar
    mean_response: Scalar
    nobs: Scalar
    log_likelihood: Scalar
    aic: Scalar
    df_model: Scalar
    df_resid: Scalar
    df_dispersion: Scalar
    aliased: Bool[Array, " p"]
    diverging: Bool[Array, " p"]
    iterations: Int[Array, ""]
    status: Int[Array, ""]
    correlation: Float[Array, "*times"] | None
    alpha: Scalar | None
    cov_slope: Float[Array, "k k"] | None
    undetermined: Undetermined
    satterthwaite: Satterthwaite | None

    def from_data_in(self, dtype: DTypeLike) -> "Estimates":
        """The dtype of the undetermined directions sets their tolerance, so it is the data's."""
        return self._replace(undetermined=floats_as(dtype, self.undetermined))


BY_COEFFICIENT = ("coef", "stderr", "aliased", "diverging")
"""The estimates that are vectors with an element for each coefficient."""
BY_BASIS = ("cov", "basis", "cov_slope", "undetermined", "satterthwaite")
"""The others whose shapes depend on the number of coefficients."""


def report(optimum: Optimum) -> Estimates:
    """The statistics of a fit. Those that its status or its data leave undefined are NaN.

    NaN is put in last and by selection, so that it never enters another statistic's derivative.
    """
    certificate, design, separated = (
        optimum.certificate,
        optimum.objective.design,
        optimum.separated,
    )
    model = optimum.model if separated is None else separated.model
    problem, data, likelihood, coef = model.problem, model.data, model.likelihood, optimum.coef
    aliased = design.aliased if separated is None else separated.aliased
    diverging = jnp.zeros_like(aliased) if separated is None else separated.diverging

    sums = certificate.sums._replace(
        deviance=where(certificate.sums.deviance < 0, 0, certificate.sums.deviance)
    )
    df_model, counted = _df_model(optimum, aliased)
    responses = len(sums.pearson) if sums.pearson.ndim else 1
    observations = likelihood.observations(data)
    df_resid = df_dispersion = (observations - df_model) / responses
    if separated is not None:
        df_dispersion -= separated.lost_df
    dispersion, estimable = _dispersion(model, sums, df_dispersion)
    if data.estimates_dispersion:
        estimable &= counted
        df_dispersion = where(certificate.exact_fit, 0, df_dispersion)
    if problem.method.has_likelihood:
        log_likelihood, parameters = likelihood.log_likelihood(
            data, certificate.eta, sums, dispersion
        )
    else:
        log_likelihood, parameters = jnp.nan + 0 * sums.deviance, 0
    alpha = None if problem.alpha_method is None else vars(problem.family)["alpha"]

    def reported(defined: Flag, value: Array) -> Array:
        return where(model.valid if defined is True else model.valid & defined, value, jnp.nan)

    errors, T = covariance(optimum), design.basis.T
    undetermined = _undetermined(optimum, aliased, errors)
    cov = cov_slope = None
    if errors is None:
        stderr = jnp.full_like(coef, jnp.nan)
    else:
        T = T if errors.basis is None else errors.basis
        factor, known = dispersion, estimable
        if errors.scaling != "dispersion":
            known = (df_dispersion > 0) & ~jnp.asarray(certificate.exact_fit)
            ratio = observations / responses / where(known, df_resid, 1)
            factor = ratio if errors.scaling == "df" else jnp.ones_like(ratio)
        known = known & certificate.penalty.has_errors() & optimum.regular & errors.known
        if problem.alpha_method == "cox_reid":
            known &= df_dispersion > 0
        if (derivative := problem.method.covariance_derivative(optimum)) is not None:
            cov_slope = reported(known, derivative)
        # Each row of T is scaled apart, so that a standard error survives where its square cannot.
        scale = reciprocal_scale(jnp.max(jnp.abs(T), axis=1))
        scaled = T * scale[:, None]
        variances = jnp.sum(small_dot(scaled, errors.matrix) * scaled, axis=1)
        cov = reported(known, errors.matrix * factor)
        known &= ~(aliased | diverging)
        if problem.cluster is not None:
            known &= variances >= 0  # or it is all rounding, or a difference of two sandwiches
        if undetermined.variance is not None:
            known &= ~undetermined.moves(jnp.eye(len(T), dtype=T.dtype), undetermined.variance)
        stderr = reported(known, root(variances) * root(factor) / scale)

    return Estimates(
        coef=reported(True, coef),
        cov=cov,
        basis=None if cov is None else T,
        stderr=stderr,
        dispersion=reported(estimable, dispersion),
        deviance=reported(True, sums.deviance),
        pearson=reported(True, sums.deviance if sums.pearson.ndim else sums.pearson),
        mean_response=reported(True, _mean_response(model)),
        nobs=reported(True, jnp.sum(data.frequency)),
        log_likelihood=reported(True, log_likelihood),
        aic=reported(counted, 2 * (parameters + (alpha is not None) + df_model - log_likelihood)),
        df_model=reported(counted, df_model),
        df_resid=reported(counted, df_resid),
        df_dispersion=reported(counted, df_dispersion),
        aliased=aliased & model.valid,
        diverging=diverging & model.valid,
        iterations=where(model.valid, optimum.iterations, 0),
        status=optimum.status,
        correlation=None
        if errors is None or errors.correlation is None
        else reported(True, errors.correlation),
        alpha=None if alpha is None else reported(True, alpha),
        cov_slope=cov_slope,
        undetermined=undetermined,
        satterthwaite=None if errors is None else errors.satterthwaite,
    )


def _df_model(optimum: Optimum, aliased: Bool[Array, " p"]) -> tuple[Scalar, Flag]:
    """The rank, or under a penalty the effective degrees of freedom; and whether that is known."""
    penalty, inverse = optimum.certificate.penalty, optimum.certificate.inverse
    rank = jnp.sum(~aliased if penalty.free is None else penalty.free).astype(optimum.x.dtype)
    if penalty.free is not None and optimum.separated is not None:
        rank += jnp.sum(
            optimum.objective.design.aliased & ~aliased
        )  # only separated rows have them
    if inverse is None:
        return rank, penalty.hessian is None and _has_full_rank(
            optimum.objective, optimum.model.data.used
        )
    return rank if penalty.hessian is None else rank - jnp.sum(inverse * penalty.hessian), True


def _has_full_rank(objective: Objective, used: Bool[Array, " n"]) -> Bool[Array, ""]:
    """Whether a vector with no pattern can be recovered from its product with Qᵀ Q."""
    design = replace(objective.design, basis=jax.lax.stop_gradient(objective.design.basis))
    index = jnp.arange(len(design.aliased), dtype=design.dtype)
    probe = where(design.aliased, 0, jnp.cos(index**1.5))
    solve = replace(objective, design=design).exact_solver(used.astype(design.dtype))
    return jnp.max(jnp.abs(solve(design.rmv(design.mv(probe))) - probe)) < epsilon(probe) ** 0.33


def _dispersion(model: Model, sums: Sums, df: Scalar) -> tuple[Array, Flag]:
    """φ, finite even where it does not exist; and whether it does."""
    method = model.data.dispersion
    if not isinstance(method, str):
        return method, True
    total = sums.pearson if method == "pearson" or sums.pearson.ndim else sums.deviance
    estimable = (df > 0) & jnp.all(jnp.isfinite(total))
    total = where(estimable, total, 1)
    if method != "ml":
        return total / where(estimable, df, 1), estimable
    likeliest = model.likelihood.ml_dispersion(model.data, Sums(total, total))
    return where(jnp.isnan(likeliest), 1, likeliest), estimable & ~jnp.any(jnp.isnan(likeliest))


def _mean_response(model: Model) -> Scalar:
    """The mean of the statistic; for several, a sum that is weighted so as to tell their order."""
    data, total = model.data, jnp.sum(model.data.weight)
    sums = jnp.sum(data.weigh(jax.vmap(model.likelihood.statistic, -1, -1)(data.y)), axis=-1)
    sums = jnp.sum(sums * jnp.arange(1, len(sums) + 1)) if sums.ndim else sums
    return sums / where(total > 0, total, 1)


def _undetermined(
    optimum: Optimum, aliased: Bool[Array, " p"], errors: CovarianceEstimate | None
) -> Undetermined:
    rest, unit = optimum.objective.design.basis, optimum.objective.unit
    whole = rest if optimum.separated is None else optimum.separated.basis
    if whole.null is None or rest.null is None or whole.scale is None:
        none = jnp.zeros((2, len(rest.T)), rest.T.dtype)
        directions = Undetermined(none, none, jnp.ones_like(none[0]))
    else:
        # These depend on the design alone, so a batch that shares it finds them once.
        null = whole.null if whole is rest else where(aliased, whole.null, rest.null)
        unit = where(jnp.isfinite(unit) & (unit > 0), unit, 1).astype(null.dtype)
        directions = jax.tree.map(lambda a: a * unit, Undetermined.of(null, whole.scale, aliased))
    if errors is None or errors.unseen is None:
        return directions
    return directions.with_variance(errors.unseen, rest.T)
