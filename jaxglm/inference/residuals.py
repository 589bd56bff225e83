"""Each row's residual and influence. A row that is not in use has NaN.

A kind of residual that a likelihood does not define is refused as the program is traced.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxglm.families.scalar import FamilyLikelihood
from jaxglm.inference.fitted import Fitted
from jaxglm.inference.leverage import Leverage, as_matrices, row_products
from jaxglm.inference.quantiles import family_tails, quantile_residual
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.products import dot
from jaxglm.numerics.shapes import Predictors, Rows
from jaxglm.numerics.special import root


def residuals(fitted: Fitted, kind: str) -> Float[Array, "n *k"]:
    """The residuals of one of the `KINDS`, as R defines them."""
    if reason := _why_undefined(fitted, kind):
        name = type(fitted.model.problem.family).__name__
        raise ValueError(f"{name} has no {kind} residuals: {reason}.")
    return jnp.where(fitted.model.data.used, KINDS[kind](fitted), jnp.nan).T


def _why_undefined(fitted: Fitted, kind: str) -> str | None:
    likelihood = fitted.model.likelihood
    if kind == "deviance" and not likelihood.has_deviance:
        return (
            "they need the least loss that any η gives a row, which a density with a modelled "
            "scale lacks, and a Likelihood gives by its method saturated(y). Choose another kind, "
            "such as 'response' or 'quantile'"
        )
    if kind in ("pearson", "working") and not likelihood.has_information:
        return "they need the variance of a row's score. Give it a method information(y, eta)"
    if kind == "response" and not likelihood.defines("residual"):
        if not likelihood.defines("mean"):
            return "give it a method mean(eta)"
        y, eta = fitted.model.data.y[..., 0], fitted.eta[..., 0]
        if jnp.shape(likelihood.statistic(y)) != jnp.shape(likelihood.mean(eta)):
            return "its mean has not the shape of y. Give it a method statistic(y) that has"
    return None


def _weight_of_a_copy(fitted: Fitted) -> Rows:
    return fitted.model.data.weight / fitted.copies


def _response(fitted: Fitted) -> Array:
    return jax.vmap(fitted.model.likelihood.residual, -1, -1)(fitted.model.data.y, fitted.eta)


def _pearson(fitted: Fitted) -> Array:
    each = jax.vmap(fitted.model.likelihood.pearson_residual, -1, -1)
    return each(fitted.model.data.y, fitted.eta) * jnp.sqrt(_weight_of_a_copy(fitted))


def _working(fitted: Fitted) -> Predictors:
    """−W⁻¹ s, the step of Fisher scoring for the row alone. A redundant statistic's is 0."""
    _, score, w = fitted.model.terms(fitted.eta, True)
    if (null := fitted.model.likelihood.redundancy()) is not None:
        free = diagonal(null) == 0
        w = jnp.where((free & free[:, None])[..., None], w, 0)
    return -row_products(jax.vmap(symmetric_inverse, -1, -1)(as_matrices(w))[0], score)


def _deviance(fitted: Fitted) -> Rows:
    """Where η is a vector there is no one direction, and so no sign."""
    model, eta = fitted.model, fitted.eta
    deviances = jax.vmap(model.likelihood.unit_deviance, -1)(model.data.y, eta)
    sizes = jnp.where(jnp.isnan(deviances), jnp.nan, root(_weight_of_a_copy(fitted) * deviances))
    if eta.ndim > 1:
        return sizes
    if model.problem.layout is None and not _why_undefined(fitted, "response"):
        return jnp.sign(_response(fitted)) * sizes
    return -jnp.sign(model.terms(eta, False).score) * sizes


KINDS = {"deviance": _deviance, "pearson": _pearson, "response": _response, "working": _working}


def quantile_residuals(fitted: Fitted, key: Array) -> Rows:
    """`key` is the data of a JAX key. A row's draw does not depend on how many rows there are."""
    model, dispersion = fitted.model, fitted.estimates.dispersion

    def one(row: Array, y: Array, eta: Array, weight: Array) -> Array:
        own = jax.random.fold_in(jax.random.wrap_key_data(key), row)
        uniform = jax.random.uniform(own, (), jnp.float32, 2.0**-24).astype(y.dtype)
        if not isinstance(likelihood := model.likelihood, FamilyLikelihood):
            return quantile_residual(*likelihood.log_tails(y, eta), uniform)
        place = likelihood.mean(eta) if model.problem.layout is None else likelihood.theta(eta)
        tails = family_tails(model.problem.family, y, place, dispersion, weight)
        return quantile_residual(*tails, uniform)

    rows = jnp.arange(len(model.data.used))
    values = jax.vmap(one, (0, 0, -1, 0))(rows, model.data.y, fitted.eta, model.data.prior)
    return jnp.where(model.data.used, values, jnp.nan)


class Influence(NamedTuple):
    """For each row, or for each copy of a row that has a frequency."""

    leverage: Float[Array, "*models n"]
    """For m predictors, the trace of the row's m × m block of the hat matrix."""
    cooks_distance: Float[Array, "*models n"]
    """From one scoring step without the row."""
    standardized_residuals: Float[Array, "*models n"] | None
    """The deviance residuals over √(φ (1 − leverage / m)), as R's `rstandard`. None for a model
    that has no deviance."""


def influence(fitted: Fitted) -> Influence:
    """A row that is fitted exactly, whatever its y, has no residual and so no distance."""
    model, estimates = fitted.model, fitted.estimates
    objective, w, inverse, accurate = fitted.information()
    covariances = objective.design.row_covariances(inverse)
    hat, inverse_root, exact = Leverage.of(w / fitted.copies, covariances)
    score = model.terms(fitted.eta, True).score / fitted.copies
    left_out = row_products(inverse_root, row_products(inverse_root, score))
    scaled, standardized = left_out / fitted.scale, None
    if model.likelihood.has_deviance:
        standardized = _deviance(fitted) / jnp.sqrt(fitted.scale)
    if estimates.dispersion.ndim:
        precision, gaps = symmetric_inverse(estimates.dispersion)[0], _response(fitted)
        standardized = root(model.data.prior * jnp.sum(gaps * dot(precision, gaps), axis=0))
        scaled = scaled if model.likelihood.couples_rows(model.data) else dot(precision, left_out)
    distance = jnp.sum(jnp.atleast_2d(scaled * row_products(covariances, left_out)), axis=0)

    leverage, known = jnp.trace(hat), model.data.used & fitted.regular & accurate
    free = known & (jnp.trace(exact) == 0)
    room = jnp.sqrt(jnp.where(free, 1 - leverage / len(hat), 1))
    return Influence(
        jnp.where(known, jnp.minimum(leverage, len(hat)), jnp.nan),
        jnp.where(free, distance / estimates.df_model, jnp.nan),
        None if standardized is None else jnp.where(free, standardized / room, jnp.nan),
    )
