"""From what was measured and how a fit ended to the statistics that it reports."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxglm.estimation.certificate import Measures
from jaxglm.estimation.model import Model
from jaxglm.estimation.problem import Estimates
from jaxglm.estimation.status import Status
from jaxglm.inference.dispersion import most_likely
from jaxglm.inference.estimability import Undetermined
from jaxglm.inference.likelihood import log_likelihood
from jaxglm.models.vector.model import VectorModel
from jaxglm.numerics.basis import Basis, reciprocal_scale
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Scalar
from jaxglm.numerics.special import epsilon, root
from jaxglm.solvers.objective import Coefficients, Objective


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
    whole: Basis | None = None
    """The basis of all the rows, if the objective's is that of the rows not separated."""


def estimates(
    model: Model | VectorModel,
    objective: Objective,
    coef: Coefficients,
    found: Measures,
    outcome: Outcome,
) -> Estimates:
    """The statistics of a fit. Those that its outcome or its data leave undefined are NaN.

    NaN is put in last and by selection, so that it never enters another statistic's derivative.
    """
    problem, T = model.problem, objective.basis.T
    df_model = jnp.sum(~outcome.aliased if found.free is None else found.free).astype(coef.dtype)
    counted = True
    if objective.quadratic is not None and found.inverse is not None:
        df_model -= jnp.sum(found.inverse * objective.quadratic)
    elif objective.matrix_free:
        counted = objective.quadratic is None and _has_full_rank(objective, model.used)
    responses = len(found.pearson) if model.pooled else 1
    df_resid = (model.observations - df_model) / responses
    df_dispersion = df_resid - outcome.lost_df

    deviance = jnp.where(found.deviance < 0, 0, found.deviance)
    dispersion, estimable = _dispersion(model, found._replace(deviance=deviance), df_dispersion)
    estimable &= counted | (not isinstance(problem.dispersion, str))
    if isinstance(problem.dispersion, str):
        df_dispersion = jnp.where(found.exact, 0, df_dispersion)
    if found.likelihood is not None:
        likelihood, extra = found.likelihood
    else:
        assert isinstance(model, Model)
        rows = (model.response, model.prior, model.frequency)
        given = problem.dispersion if isinstance(problem.dispersion, str) else None
        likelihood, extra = log_likelihood(
            problem.family, model.forms, *rows, deviance, dispersion, given
        )

    extra = extra + int(problem.alpha_method is not None)
    alpha = None if problem.alpha_method is None else getattr(problem.family, "alpha", None)

    def where(defined: Array | bool, value: Array) -> Array:
        return jnp.where(model.valid & defined, value, jnp.nan)

    undetermined = _undetermined(objective, found, outcome)
    cov, slope, stderr = None, None, jnp.full_like(coef, jnp.nan)
    if problem.cov is not None and found.inverse is not None:
        factor, known = dispersion, estimable
        if found.scaling != "dispersion":
            known = (df_dispersion > 0) & ~jnp.asarray(found.exact)
            ratio = model.observations / responses / jnp.where(known, df_resid, 1)
            factor = ratio if found.scaling == "df" else jnp.ones_like(ratio)
        known &= outcome.regular
        known &= ~jnp.asarray(found.unknown) & (
            problem.alpha_method != "cox_reid" or df_dispersion > 0
        )
        if objective.sparsity is not None:
            known &= jnp.all(objective.sparsity.weights == 0)
        if found.slope is not None:
            slope = where(known, found.slope)
        # Each row of T is scaled apart, so that a standard error survives where its square cannot.
        scale = reciprocal_scale(jnp.max(jnp.abs(T), axis=1))
        inner = found.inverse if found.covariance is None else found.covariance
        variances = jnp.sum(dot(T * scale[:, None], inner) * T * scale[:, None], axis=1)
        cov = where(known, inner * factor)
        known &= ~outcome.aliased & ~outcome.diverging
        if undetermined.variance is not None:
            known &= ~undetermined.moves(jnp.eye(len(T), dtype=T.dtype), undetermined.variance)
        stderr = where(known, root(variances) * root(factor) / scale)
    return Estimates(
        coef=where(True, coef),
        cov=cov,
        basis=None if cov is None else T,
        stderr=stderr,
        dispersion=where(estimable, dispersion),
        deviance=where(True, deviance),
        pearson=where(True, deviance if model.pooled else found.pearson),
        mean_response=where(True, model.mean_response),
        nobs=where(True, jnp.sum(model.frequency)),
        log_likelihood=where(True, likelihood),
        aic=where(counted, 2 * (df_model + extra - likelihood)),
        df_model=where(counted, df_model),
        df_resid=where(counted, df_resid),
        df_dispersion=where(counted, df_dispersion),
        aliased=outcome.aliased & model.valid,
        diverging=outcome.diverging & model.valid,
        iterations=jnp.where(model.valid, outcome.iterations, 0),
        status=jnp.where(model.valid, outcome.status, Status.INVALID).astype(jnp.int32),
        correlation=None if found.correlation is None else where(True, found.correlation),
        alpha=None if alpha is None else where(True, alpha),
        cov_slope=slope,
        undetermined=undetermined,
        satterthwaite=found.satterthwaite,
    )


def _undetermined(objective: Objective, found: Measures, outcome: Outcome) -> Undetermined:
    rest, T = objective.basis, objective.basis.T
    whole = rest if outcome.whole is None else outcome.whole
    none, scale = jnp.zeros((2, len(T)), T.dtype), jnp.ones(len(T), T.dtype)
    directions = Undetermined(none, none, scale)
    if whole.null is not None and rest.null is not None and whole.scale is not None:
        # These depend on the design alone, so a batch that shares it finds them once.
        null = jnp.where(outcome.aliased, whole.null, rest.null)
        directions = Undetermined.of(null, whole.scale, outcome.aliased)
        unit = jnp.where(jnp.isfinite(objective.unit) & (objective.unit > 0), objective.unit, 1)
        directions = jax.tree.map(lambda a: a * unit.astype(a.dtype), directions)
    return directions if found.unseen is None else directions.with_variance(found.unseen, T)


def _dispersion(model: Model | VectorModel, found: Measures, df: Scalar) -> tuple[Array, Array]:
    """φ, finite even where it does not exist; and whether it does."""
    method = model.problem.dispersion
    if not isinstance(method, str):
        return method, jnp.array(True)
    total = found.pearson if method == "pearson" or model.pooled else found.deviance
    estimable = (df > 0) & jnp.all(jnp.isfinite(total))
    total = jnp.where(estimable, total, 1)
    if method != "ml":
        return total / jnp.where(estimable, df, 1), estimable
    if isinstance(model, VectorModel):
        return total / jnp.where(estimable, jnp.sum(model.frequency), 1), estimable
    likeliest = most_likely(model.forms, model.response, model.prior, model.frequency, total)
    return jnp.where(jnp.isnan(likeliest), 1, likeliest), estimable & ~jnp.isnan(likeliest)


def _has_full_rank(objective: Objective, used: Bool[Array, " n"]) -> Bool[Array, ""]:
    """Whether a vector with no pattern can be recovered from its product with Qᵀ Q."""
    basis = jax.lax.stop_gradient(objective.basis)
    probe = jnp.where(
        basis.aliased, 0, jnp.cos(jnp.arange(len(basis.aliased), dtype=basis.Qt.dtype) ** 1.5)
    )
    back = replace(objective, basis=basis).exact_solver(used.astype(probe.dtype))(
        dot(basis.Qt, dot(probe, basis.Qt))
    )
    return jnp.max(jnp.abs(back - probe)) < epsilon(probe) ** 0.33
