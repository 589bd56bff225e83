"""Each row's residual and influence. A row that is not in use has NaN."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxglm.estimation.model import Model
from jaxglm.families.categorical import Multinomial
from jaxglm.families.forms import slope
from jaxglm.families.vectors import VonMises
from jaxglm.inference.fitted import Fitted
from jaxglm.inference.quantiles import quantile_residual
from jaxglm.inference.sandwich import leverages
from jaxglm.numerics.convex import derivatives
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.shapes import Rows
from jaxglm.numerics.special import epsilon, root

KINDS = ("deviance", "pearson", "response", "working", "quantile")


def residuals(fitted: Fitted, kind: str, uniform: Rows | None = None) -> Float[Array, "n *k"]:
    """The residuals of one kind, as R defines them. `uniform` is for quantile residuals."""
    model = fitted.model
    found = _scalar(fitted, kind, uniform) if isinstance(model, Model) else _vector(fitted, kind).T
    return jnp.where(model.used, found, jnp.nan).T


def _scalar(fitted: Fitted, kind: str, uniform: Rows | None) -> Rows:
    model, eta = fitted.model, fitted.eta
    link, gap = model.problem.link, model.y - fitted.means
    if kind == "response":
        return gap
    if kind == "deviance":
        deviances = jax.vmap(lambda y, eta: model.forms.row_deviance(y, eta, link))(model.y, eta)
        return jnp.where(
            jnp.isnan(deviances), jnp.nan, jnp.sign(gap) * root(model.prior * deviances)
        )
    if kind == "quantile":
        assert uniform is not None
        one = jax.vmap(quantile_residual, (None, 0, 0, None, 0, 0))
        dispersion = fitted.estimates.dispersion
        return one(
            model.problem.family, model.response, fitted.means, dispersion, model.prior, uniform
        )
    if kind == "working":
        return gap / jax.vmap(slope(lambda eta: model.forms.row_mean(eta, link)))(eta)
    _, score, w = model.terms_at(eta, True)
    informed = w * model.frequency > 0
    return jnp.sign(gap) * jnp.abs(score) / jnp.sqrt(jnp.where(informed, w * model.frequency, 1))


def _vector(fitted: Fitted, kind: str) -> Float[Array, "n *k"]:
    model = fitted.model
    forms, link = model.forms, model.problem.link

    def response(y: Array, eta: Array) -> Array:
        mean = forms.row_mean(eta, link)
        if isinstance(forms, Multinomial):
            return forms.shares(y) - mean
        if isinstance(forms, VonMises):
            return jnp.arctan2(jnp.sin(y - mean), jnp.cos(y - mean))
        return (y if forms is model.problem.family else forms.row_statistic(y)) - mean

    def pearson(y: Array, eta: Array) -> Array:
        chart = forms.row_chart(y, eta, link)
        _, mean, covariance = derivatives(chart.partition, chart.natural(eta))
        if isinstance(forms, Multinomial):
            return response(y, eta) / jnp.sqrt(forms.row_mean(eta, link))
        return (chart.statistic - mean) / jnp.sqrt(diagonal(covariance))

    eta = fitted.eta.reshape(*model.layout.predictor, -1)
    if kind == "response":
        return jax.vmap(response, -1)(model.y, eta)
    precision = model.weight / jnp.where(model.used, model.frequency, 1)
    return jnp.sqrt(precision)[:, None] * jax.vmap(pearson, -1)(model.y, eta)


class Influence(NamedTuple):
    """For each row, or for each copy of a row that has a frequency."""

    leverage: Float[Array, "*models n"]
    cooks_distance: Float[Array, "*models n"]
    standardized_residuals: Float[Array, "*models n"]
    """The deviance residuals over √(φ (1 − leverage)), as R's `rstandard`."""


def influence(fitted: Fitted) -> Influence:
    """A row whose leverage is 1 has no residual, and so no distance."""
    model, held = fitted.model, fitted.estimates
    objective, w, inverse, accurate = fitted.information()
    h = leverages(objective.basis.Qt, inverse, w / jnp.where(model.used, model.frequency, 1))
    free = 1 - h > epsilon(h) ** 0.6
    room = jnp.where(free, 1 - h, 1)
    distance = (
        (_scalar(fitted, "pearson", None) / room) ** 2 * h / (held.dispersion * held.df_model)
    )
    standardized = _scalar(fitted, "deviance", None) / jnp.sqrt(held.dispersion * room)
    known = model.used & fitted.regular & accurate
    others = (jnp.where(known & free, a, jnp.nan) for a in (distance, standardized))
    return Influence(jnp.where(known, jnp.minimum(h, 1), jnp.nan), *others)
