"""Each row's residual and influence. A row that is not in use has NaN."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxglm.inference.fitted import Fitted
from jaxglm.inference.quantiles import quantile_residual
from jaxglm.numerics.shapes import Rows
from jaxglm.numerics.special import derivative, epsilon, root

KINDS = ("deviance", "pearson", "response", "working", "quantile")


def residuals(fitted: Fitted, kind: str, uniform: Rows | None = None) -> Float[Array, "n *k"]:
    """The residuals of one kind, as R defines them. `uniform` is for quantile residuals."""
    model, eta = fitted.model, fitted.eta
    data, likelihood = model.data, model.likelihood
    if kind == "pearson":
        values = jax.vmap(likelihood.pearson_residual, -1, -1)(data.y, eta)
        values *= jnp.sqrt(data.weight / jnp.where(data.used, data.frequency, 1))
    elif kind == "quantile":
        each, dispersion = (
            jax.vmap(quantile_residual, (None, 0, 0, None, 0, 0)),
            fitted.estimates.dispersion,
        )
        values = each(
            model.problem.family, data.y, model.means(eta), dispersion, data.prior, uniform
        )  # pyright: ignore[reportArgumentType]
    else:
        values = jax.vmap(likelihood.residual, -1, -1)(data.y, eta)
    if kind == "working":
        values /= jax.vmap(derivative(likelihood.mean))(eta)
    if kind == "deviance":
        deviances = jax.vmap(likelihood.unit_deviance, -1)(data.y, eta)
        values = jnp.where(
            jnp.isnan(deviances), jnp.nan, jnp.sign(values) * root(data.prior * deviances)
        )
    return jnp.where(data.used, values, jnp.nan).T


class Influence(NamedTuple):
    """For each row, or for each copy of a row that has a frequency."""

    leverage: Float[Array, "*models n"]
    cooks_distance: Float[Array, "*models n"]
    standardized_residuals: Float[Array, "*models n"]
    """The deviance residuals over √(φ (1 − leverage)), as R's `rstandard`."""


def influence(fitted: Fitted) -> Influence:
    """A row whose leverage is 1 has no residual, and so no distance."""
    model, estimates = fitted.model, fitted.estimates
    objective, w, inverse, accurate = fitted.information()
    h = (
        objective.design.row_covariances(inverse)
        * w
        / jnp.where(model.data.used, model.data.frequency, 1)
    )
    free = 1 - h > epsilon(h) ** 0.6
    room = jnp.where(free, 1 - h, 1)
    distance = (
        (residuals(fitted, "pearson") / room) ** 2 * h / (estimates.dispersion * estimates.df_model)
    )
    standardized = residuals(fitted, "deviance") / jnp.sqrt(estimates.dispersion * room)
    known = model.data.used & fitted.regular & accurate
    others = (jnp.where(known & free, a, jnp.nan) for a in (distance, standardized))
    return Influence(jnp.where(known, jnp.minimum(h, 1), jnp.nan), *others)
