"""The multinomial family."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxglm.families.closed_form import VectorFamily
from jaxglm.families.forms import Flag
from jaxglm.families.links import AbstractLink, is_identity_on_theta
from jaxglm.families.vector_forms import Chart, VectorForms
from jaxglm.numerics.shapes import Scalar, Vector
from jaxglm.numerics.special import greatest, log_poisson_peak, log_total, logsumexp, xlogx


def _with_reference(theta: Array) -> Array:
    return jnp.pad(theta, [(0, 0)] * (theta.ndim - 1) + [(1, 0)])


class Multinomial(VectorFamily):
    """Classes: θⱼ = log(pⱼ / p₀) for j ≥ 1, and A = log(1 + Σ exp θⱼ).

    One y is a label from 0, or the counts of all classes. Shares that sum to 1 take their trials
    from `weights`, as a Binomial's do. A fit predicts the probabilities of all the classes.

        fit = jg.fit(X, labels, jg.Multinomial())  # coef is (p, classes − 1)
    """

    num_classes: int | None = eqx.field(default=None, static=True)

    response_type = "class"
    support_advice = " A label is a whole number from 0 to num_classes − 1; counts are at least 0."

    def __check_init__(self) -> None:
        count = self.num_classes
        if count is not None and not (isinstance(count, int | np.integer) and count >= 2):
            raise ValueError(f"num_classes must be a whole number of at least 2; got {count!r}.")

    def log_partition(self, theta: Vector) -> Scalar:
        return logsumexp(_with_reference(jnp.asarray(theta, jnp.result_type(float, theta))))

    def counts(self, y: ArrayLike) -> Vector:
        """A label as counts, and counts as they are."""
        y = jnp.asarray(y, jnp.result_type(float, y))
        if y.ndim:
            return y
        if self.num_classes is None:
            raise ValueError("A label does not tell how many classes there are: give num_classes.")
        return (y == jnp.arange(self.num_classes)).astype(y.dtype)

    def statistic(self, y: Array) -> Vector:
        return self.counts(y)[1:]

    def in_support(self, y: Array) -> Flag:
        if y.ndim:
            return jnp.all(y >= 0)
        return (y >= 0) & (y < (self.num_classes or jnp.inf)) & (y == jnp.round(y))

    def log_base_measure(self, y: Array, dispersion: Scalar) -> Scalar:
        if not jnp.ndim(y):
            return jnp.zeros_like(y, jnp.result_type(float, y))
        counts = y / dispersion
        return self._log_peak(counts) - jnp.sum(xlogx(counts)) + xlogx(jnp.sum(counts))

    def draw(self, key: PRNGKeyArray, theta: Array, dispersion: Array) -> Array:
        return jax.random.categorical(key, _with_reference(theta))

    def vector_forms(self, like: Vector, y: Array | None = None) -> VectorForms:
        if self.num_classes not in (None, len(like) + 1):
            raise ValueError(f"theta must have num_classes − 1 elements; got {len(like)}.")
        return Multinomial(len(like) + 1)

    def _ranks(self, y: Any, theta: Any) -> tuple[int, int]:
        counted = np.ndim(y) >= np.ndim(theta) > 0 and np.shape(y)[-1] == np.shape(theta)[-1] + 1
        return int(counted), super()._ranks(y, theta)[1]

    def shares(self, y: Array) -> Vector:
        """The share of a row's count that each class has."""
        if not y.ndim:
            return self.counts(y)
        return y / jnp.where(jnp.sum(y) > 0, jnp.sum(y), 1)

    def row_statistic(self, y: Array) -> Vector:
        return self.shares(y)[1:]

    def row_trials(self, y: Array) -> Scalar | None:
        return jnp.sum(y) if y.ndim else None

    def row_natural(self, mean: Vector) -> Vector:
        return jnp.log(mean) - jnp.log1p(-jnp.sum(mean))

    def row_chart(self, y: Array, eta: Array, link: AbstractLink) -> Chart:
        top = greatest(_with_reference(self.row_theta(eta, link)))

        def gaps(eta: Array) -> Vector:
            logits = _with_reference(self.row_theta(eta, link))
            return jnp.where(top, 0, logits - jnp.sum(jnp.where(top, logits, 0)))

        return Chart(gaps, lambda gaps: log_total(top, gaps), self.shares(y), jnp.zeros(()))

    def row_deviance(self, y: Array, eta: Array, link: AbstractLink) -> Scalar:
        saturated = jnp.sum(xlogx(self.shares(y))) if y.ndim else 0
        return 2 * (saturated + self.row_chart(y, eta, link).loss(eta))

    def _log_peak(self, counts: Vector) -> Scalar:
        return jnp.sum(log_poisson_peak(counts)) - log_poisson_peak(jnp.sum(counts))

    def row_log_prob(self, y: Array, eta: Array, link: AbstractLink, weight: Scalar) -> Scalar:
        half = weight * self.row_deviance(y, eta, link) / 2
        if not y.ndim:
            return -half
        trials = jnp.where(jnp.abs(jnp.sum(y) - 1) < 1e-5, weight, 1)
        return weight / trials * self._log_peak(trials * y) - jnp.sum(y) * half

    def row_mean(self, eta: Array, link: AbstractLink) -> Vector:
        return jax.grad(jax.nn.logsumexp)(_with_reference(self.row_theta(eta, link)))

    def rough_predictor(
        self, y: Float[Array, "n *response"], share: Float[Array, " n"], link: AbstractLink
    ) -> Vector | None:
        if not is_identity_on_theta(link):
            return None
        logs = jnp.log(jnp.sum(share[:, None] * jax.vmap(self.shares)(y), axis=0) + 0.1 / len(y))
        return logs[1:] - logs[0]
