"""A constant predictor that suits a model's data, and the scale of each of its elements."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxglm.designs.layout import Layout
from jaxglm.families.categorical import Multinomial
from jaxglm.families.links import AbstractLink, MeanLink, is_identity_on_theta
from jaxglm.families.vector_forms import Chart, VectorForms, candidates
from jaxglm.families.vectors import MultivariateNormal
from jaxglm.numerics.convex import derivatives, descend
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.shapes import Rows, Scalar, Vector

_NEAR = 1e-3  # a Newton decrement; a tighter one would chase a class that never occurs


class Landmarks(NamedTuple):
    """Choices that the optimum does not depend on. They have no derivative."""

    predictor: Vector
    unit: Vector
    """For each predictor, a change over which a row's curvature changes markedly."""

    @staticmethod
    def of(
        forms: VectorForms, link: AbstractLink, layout: Layout, y: Array, weight: Rows
    ) -> "Landmarks":
        """`y` must be valid in every row."""
        y, share = jax.lax.stop_gradient((y, weight / jnp.sum(weight)))
        eta = forms.rough_predictor(y, share, link) if layout.predictor else None
        if eta is None:
            eta = _search(forms, link, layout, dot(share, jax.vmap(forms.row_statistic)(y)))
        shaped = eta.reshape(layout.predictor)
        if isinstance(forms, Multinomial) and is_identity_on_theta(link):
            unit = jnp.ones_like(eta)
        else:
            chart = forms.row_chart(y[0], shaped, link)
            mean = expected_statistic(chart, shaped)
            curvature = derivatives(lambda e: chart.loss(e.reshape(layout.predictor), mean), eta)[2]
            unit = diagonal(curvature) ** -0.5
            if isinstance(forms, MultivariateNormal) and len(eta) == y.shape[1]:
                unit *= jnp.sqrt(dot(share, y**2))
        unit = jnp.where(jnp.isfinite(unit) & (unit > 0), unit, 1)
        return jax.lax.stop_gradient(Landmarks(jnp.where(jnp.isfinite(eta), eta, 0), unit))


def expected_statistic(chart: Chart, eta: Array) -> Vector:
    return jax.grad(chart.partition)(chart.natural(eta))


def _search(forms: VectorForms, link: AbstractLink, layout: Layout, mean: Vector) -> Vector:
    """The η whose θ nearly has this mean, or comes nearest to it."""

    def in_theta(theta: Vector) -> Scalar:
        return forms.partition(theta) - jnp.sum(mean * theta)

    def in_eta(eta: Vector) -> Scalar:
        return in_theta(forms.row_theta(eta.reshape(layout.predictor), link))

    miss = in_eta
    if is_identity_on_theta(link) or isinstance(link, MeanLink):
        theta = descend(in_theta, forms.anchor(mean), enough=_NEAR).x
        if not isinstance(link, MeanLink):
            return theta
        _, slope, covariance = derivatives(in_theta, theta)
        precision = symmetric_inverse(covariance)[0]

        def in_mean(eta: Vector) -> Scalar:
            gap = link.mean(eta.reshape(layout.predictor)) - (mean + slope)
            return jnp.sum(gap * apply(precision, gap)) / 2

        miss = in_mean

    points = jnp.asarray(candidates(layout.predictors), mean.dtype)
    values = jax.vmap(miss)(points)
    best = points[jnp.argmin(jnp.where(jnp.isfinite(values), values, jnp.inf))]
    return descend(miss, best, enough=_NEAR).x
