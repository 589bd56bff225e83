"""The multivariate normal, whose dispersion is a matrix."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxglm.designs.layout import Layout
from jaxglm.families.closed_form import VectorFamily
from jaxglm.families.domain import Domain, NullPredictor
from jaxglm.families.likelihood import Likelihood
from jaxglm.families.links import LINKS, AbstractLink, NamedLink
from jaxglm.families.rows import Data, RowTerms, Sums
from jaxglm.families.vector import VectorLikelihood
from jaxglm.numerics.draws import generic
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.precision import over_arrays
from jaxglm.numerics.products import apply, dot
from jaxglm.numerics.shapes import Flag, Predictors, Rows, Scalar, Square, Vector
from jaxglm.numerics.special import HALF_LOG_2PI, epsilon, where


@dataclass(frozen=True)
class _Means(Domain):
    def score_rounding(self, data: Data, score: Predictors) -> Predictors:
        return jnp.zeros_like(score)  # least squares has no separation for rounding to hide


class _MultivariateLikelihood(VectorLikelihood):
    """With one design and the identity link, least squares is the optimum for every covariance.

    Otherwise the covariance is profiled out, which leaves the loss (n / 2) log det(Σ r rᵀ).
    """

    shares_design: bool

    def __init__(
        self, family: "MultivariateNormal", link: AbstractLink, layout: Layout, dtype: DTypeLike
    ):
        super().__init__(family, link, layout.statistics, dtype, None)
        self.shares_design = not layout.widths

    def unit_deviance(self, y: Array, eta: Array) -> Scalar:
        return jnp.sum((y - self.theta(eta)) ** 2)

    def moment_predictor(self, y: Array, share: Rows) -> Vector | None:
        if isinstance(link := self.link, NamedLink):
            eta = link.predictor(dot(share, y))
            return where(jnp.isfinite(eta), eta, link.predictor(jnp.asarray(0.5, y.dtype)))
        return dot(share, y) if self.is_canonical else None

    def domain(
        self, y: Array, weight: Rows, shape: tuple[int, ...], null: NullPredictor | None
    ) -> Domain:
        y = self.placeholders(y, weight != 0)
        if null is None:
            eta, unit = self.null_predictor(y, weight, shape)
            sizes = jnp.sqrt(dot(y**2, weight / jnp.sum(weight))) if shape == (len(y),) else 1
            null = NullPredictor.of(eta, unit * sizes)
        return _Means(null, y)

    def couples_rows(self, data: Data) -> bool:
        return data.estimates_dispersion and not (self.is_canonical and self.shares_design)

    def _scatter(self, data: Data, eta: Predictors) -> tuple[Predictors, Square]:
        residuals = where(data.used, data.y - jax.vmap(self.theta, -1, -1)(eta), 0)
        return residuals, dot(data.weigh(residuals), residuals.T)

    def _precision(self, data: Data, scatter: Square) -> tuple[Square, Scalar]:
        count, spare = jnp.sum(data.frequency), jnp.eye(len(scatter), dtype=scatter.dtype)
        return symmetric_inverse(where(count > 0, scatter / where(count > 0, count, 1), spare))

    def terms(self, data: Data, eta: Predictors, expected: Flag) -> RowTerms:
        if not self.couples_rows(data):
            return super().terms(data, eta, expected)
        residuals, scatter = self._scatter(data, eta)
        precision, log_det = self._precision(data, scatter)
        J = jax.vmap(jax.jacfwd(self.theta), -1, -1)(eta).reshape(len(scatter), -1, eta.shape[-1])
        pulled = jnp.tensordot(precision, J, 1, precision="highest")
        score = -jnp.sum(pulled * residuals[:, None], axis=0).reshape(eta.shape)
        curvature = jnp.sum(pulled[:, None] * J[:, :, None], axis=0).reshape(
            eta.shape[:-1] + eta.shape
        )
        return RowTerms(data.frequency * log_det / 2, data.weigh(score), data.weigh(curvature))

    def sums(self, data: Data, eta: Predictors, terms: RowTerms) -> Sums:
        scatter = self._scatter(data, eta)[1]
        return Sums(jnp.trace(scatter), scatter)

    def log_likelihood(
        self, data: Data, eta: Predictors, sums: Sums, dispersion: Array
    ) -> tuple[Scalar, Array | int]:
        k, count = len(sums.pearson), jnp.sum(data.frequency)
        constant = k * (jnp.sum(data.frequency * jnp.log(data.prior)) / 2 - count * HALF_LOG_2PI)
        if not data.estimates_dispersion:
            return constant - (count * k * jnp.log(dispersion) + sums.deviance / dispersion) / 2, 0
        log_det = self._precision(data, sums.pearson)[1]
        known = constant - count * (where(jnp.isnan(log_det), 0, log_det) + k) / 2
        return where(jnp.isnan(log_det), jnp.inf, known), k * (k + 1) // 2

    def ml_dispersion(self, data: Data, sums: Sums) -> Array:
        count = jnp.sum(data.frequency)
        return sums.pearson / where(count > 0, count, 1)

    def rough_dispersion(self, data: Data, sums: Sums, coefficients: int) -> Array:
        if self.couples_rows(data):
            return jnp.ones_like(sums.deviance)
        return diagonal(self.ml_dispersion(data, sums))[:, None]

    def pooled_covariance(
        self, data: Data, inverse: Square, sums: Sums, unit: Array
    ) -> tuple[Square, Float[Array, "2 p"] | None] | None:
        if not data.estimates_dispersion or self.couples_rows(data):
            return (inverse, None) if data.estimates_dispersion else None
        spread = self.ml_dispersion(data, sums) * (unit[:, None] / unit)
        covariance = dot(inverse.reshape(-1, len(unit)), spread).reshape(inverse.shape)
        # A response that is fitted exactly, to rounding, has no errors.
        sizes = jnp.sum(data.weigh(data.y**2 + data.offset**2), axis=1)
        exact = diagonal(sums.pearson) <= (64 * epsilon(unit)) ** 2 * sizes
        return covariance, generic(len(inverse), unit.dtype) * jnp.tile(
            exact, len(inverse) // len(unit)
        )


class MultivariateNormal(VectorFamily):
    """θ = μ and A = ‖θ‖² / 2. The dispersion is a matrix, the covariance of y.

    A fit estimates it, and reports it as `dispersion`. In `log_prob` and `sample` it is a (k, k)
    matrix, or a number that stands for that multiple of the identity.
    """

    default_link = "identity"
    has_matrix_dispersion = True
    has_dispersion = True
    response_rank = 1

    def log_partition(self, theta: Vector) -> Scalar:
        return jnp.sum(theta**2, axis=-1) / 2

    def log_base_measure(self, y: Vector, dispersion: Scalar) -> Scalar:
        return _normal_density(self, y, jnp.zeros_like(y), dispersion)

    def log_prob(self, y: ArrayLike, theta: ArrayLike, dispersion: ArrayLike = 1.0) -> Array:
        ranks = (1, 1, 2 * (np.ndim(dispersion) > 1))
        return over_arrays(_normal_density, self, (y, theta, dispersion), ranks)

    def draw(self, key: PRNGKeyArray, theta: Array, dispersion: Array) -> Array:
        noise = jax.random.normal(key, theta.shape, theta.dtype)
        if dispersion.ndim < 2:
            return theta + jnp.sqrt(dispersion)[..., None] * noise
        return theta + dot(jnp.linalg.cholesky(dispersion), noise[..., None])[..., 0]

    def named_link(self, name: str) -> AbstractLink:
        return LINKS["canonical" if name == "identity" else name]

    def likelihood(
        self, link: AbstractLink, layout: Layout | None, dtype: DTypeLike, y: Array | None = None
    ) -> Likelihood:
        assert layout is not None
        return _MultivariateLikelihood(self, link, layout, dtype)

    def inverse_mean(self, mean: Vector) -> Vector:
        return mean


def _normal_density(_: object, y: Vector, mean: Vector, dispersion: Array) -> Scalar:
    matrix = dispersion if dispersion.ndim else dispersion * jnp.eye(len(y), dtype=y.dtype)
    precision, log_det = symmetric_inverse(matrix)
    return -(jnp.sum((y - mean) * apply(precision, y - mean)) + log_det) / 2 - len(y) * HALF_LOG_2PI
