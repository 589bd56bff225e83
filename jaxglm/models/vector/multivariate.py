"""The multivariate normal, whose dispersion is a matrix."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxglm.estimation.certificate import Measures
from jaxglm.families.links import is_identity_on_theta
from jaxglm.inference.estimability import generic
from jaxglm.models.vector.model import VectorModel
from jaxglm.models.vector.objective import Scores
from jaxglm.numerics.basis import Basis
from jaxglm.numerics.inverse import symmetric_inverse
from jaxglm.numerics.ldl import diagonal
from jaxglm.numerics.products import dot
from jaxglm.numerics.special import HALF_LOG_2PI, epsilon
from jaxglm.solvers.objective import Objective, RowTerms


@dataclass(frozen=True)
class MultivariateModel(VectorModel):
    """With one design and the identity link, least squares is the optimum for every covariance.

    Otherwise the covariance is profiled out, which leaves the loss (n / 2) log det(Σ r rᵀ).
    """

    pooled = True

    @property
    def profiled(self) -> bool:
        ordinary = is_identity_on_theta(self.problem.link) and not self.layout.widths
        return isinstance(self.problem.dispersion, str) and not ordinary

    def _means(self, eta: Scores) -> Scores:
        return jax.vmap(self._mean, -1, -1)(eta)

    def _mean(self, eta: Array) -> Array:
        return self.forms.row_theta(eta.reshape(self.layout.predictor), self.problem.link)

    def _scatter(self, eta: Scores) -> tuple[Scores, Float[Array, "k k"]]:
        residuals = self.y - self._means(eta)
        return residuals, dot(self.weigh(residuals), jnp.where(self.used, residuals, 0).T)

    def _precision(self, scatter: Array) -> tuple[Array, Array]:
        count = jnp.sum(self.frequency)
        spare = jnp.eye(len(scatter), dtype=scatter.dtype)
        return symmetric_inverse(
            jnp.where(count > 0, scatter / jnp.where(count > 0, count, 1), spare)
        )

    def terms_at(self, eta: Scores, expected: Bool[Array, ""] | bool) -> RowTerms:
        if not self.profiled:
            return super().terms_at(eta, expected)
        residuals, scatter = self._scatter(eta)
        precision, log_det = self._precision(scatter)
        slopes = jax.vmap(jax.jacfwd(self._mean), -1, -1)(eta) * self.landmarks.unit[:, None]
        pulled = jnp.tensordot(precision, slopes, 1, precision="highest")
        return RowTerms(
            self.frequency * log_det / 2,
            self.weigh(-jnp.sum(pulled * residuals[:, None], axis=0)),
            self.weigh(jnp.sum(pulled[:, None] * slopes[:, :, None], axis=0)),
        )

    def objective_in(self, basis: Basis, coarse: bool = False) -> Objective:
        objective = super().objective_in(basis, coarse)
        return replace(objective, canonical=True, coupled=True) if self.profiled else objective

    def dispersions(self, found: Measures) -> Array:
        if self.profiled:
            return jnp.ones((), found.pearson.dtype)
        variances = jnp.diag(found.pearson)[:, None] / jnp.sum(self.frequency)
        return variances if isinstance(self.problem.dispersion, str) else self.problem.dispersion

    def summed(self, eta: Scores, found: Measures) -> Measures:
        _, scatter = self._scatter(eta)
        k, count, given = len(scatter), jnp.sum(self.frequency), self.problem.dispersion
        found = found._replace(deviance=jnp.trace(scatter), pearson=scatter)
        constant = k * (jnp.sum(self.frequency * jnp.log(self.prior)) / 2 - count * HALF_LOG_2PI)
        if not isinstance(given, str):
            likelihood = constant - (count * k * jnp.log(given) + found.deviance / given) / 2
            return found._replace(likelihood=(likelihood, 0))
        log_det = self._precision(scatter)[1]
        known = constant - count * (jnp.where(jnp.isnan(log_det), 0, log_det) + k) / 2
        likelihood = jnp.where(jnp.isnan(log_det), jnp.inf, known)
        covariance = found.inverse
        assert covariance is not None
        if not self.profiled:
            unit = self.landmarks.unit
            spread = scatter / jnp.where(count > 0, count, 1) * (unit[:, None] / unit)
            covariance = dot(covariance.reshape(-1, k), spread).reshape(covariance.shape)
        unseen = None
        if not self.profiled:
            # A response that is fitted exactly, to rounding, has no errors.
            sizes = jnp.sum(self.weigh(self.y**2 + self.offset**2), axis=1)
            exact = diagonal(scatter) <= (64 * epsilon(eta)) ** 2 * sizes
            unseen = generic(len(covariance), eta.dtype) * jnp.tile(exact, len(covariance) // k)
        return found._replace(
            unseen=unseen,
            likelihood=(likelihood, k * (k + 1) // 2),
            covariance=covariance,
            scaling="none" if given == "ml" else "df",
        )
