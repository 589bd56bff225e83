"""The multinomial family."""

from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, PRNGKeyArray

from jaxglm.designs.layout import Layout
from jaxglm.families.closed_form import VectorFamily
from jaxglm.families.domain import Domain, NullPredictor, Recession
from jaxglm.families.likelihood import Likelihood
from jaxglm.families.links import AbstractLink
from jaxglm.families.rows import Data, RowTerms
from jaxglm.families.softmax import MOST_CLASSES, softmax_terms
from jaxglm.families.vector import Parameterisation, VectorLikelihood
from jaxglm.numerics.shapes import Flag, Predictors, Rows, Scalar, Vector
from jaxglm.numerics.special import (
    epsilon,
    greatest,
    log_poisson_peak,
    log_total,
    logsumexp,
    where,
    xlogx,
)


def _saturated_log_prob(counts: Vector) -> Scalar:
    return jnp.sum(log_poisson_peak(counts)) - log_poisson_peak(jnp.sum(counts))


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
    predicts_shares = True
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
        return _saturated_log_prob(counts) - jnp.sum(xlogx(counts)) + xlogx(jnp.sum(counts))

    def draw(self, key: PRNGKeyArray, theta: Array, dispersion: Array) -> Array:
        return jax.random.categorical(key, _with_reference(theta))

    def inverse_mean(self, mean: Vector) -> Vector:
        return jnp.log(mean) - jnp.log1p(-jnp.sum(mean))

    def likelihood(
        self, link: AbstractLink, layout: Layout | None, dtype: DTypeLike, y: Array | None = None
    ) -> Likelihood:
        assert layout is not None
        k = layout.statistics
        if self.num_classes not in (None, k + 1):
            raise ValueError(f"theta must have num_classes − 1 elements; got {k}.")
        return _MultinomialLikelihood(self.with_classes(k + 1), link, k, dtype, y)  # pyright: ignore[reportCallIssue]

    def class_count(self) -> int | None:
        return self.num_classes

    def with_classes(self, count: int) -> "Multinomial":
        return Multinomial(count)

    def _ranks(self, y: ArrayLike, theta: ArrayLike) -> tuple[int, int]:
        counted = np.ndim(y) >= np.ndim(theta) > 0 and np.shape(y)[-1] == np.shape(theta)[-1] + 1
        return int(counted), super()._ranks(y, theta)[1]


class _MultinomialLikelihood(VectorLikelihood):
    """A row is one trial, with the shares of its counts. Its total is part of its weight."""

    def shares(self, y: Array) -> Vector:
        if not y.ndim:
            return (y == jnp.arange(self.family.class_count() or 0)).astype(y.dtype)
        return y / where(jnp.sum(y) > 0, jnp.sum(y), 1)

    def statistic(self, y: Array) -> Vector:
        return self.shares(y)[1:]

    def row_trials(self, y: Array) -> Scalar | None:
        return jnp.sum(y) if y.ndim else None

    def parameterisation(self, y: Array, eta: Array) -> Parameterisation:
        # The logits are taken from the greatest, so that no derivative cancels.
        top = greatest(_with_reference(self.theta(eta)))

        def gaps(eta: Array) -> Vector:
            logits = _with_reference(self.theta(eta))
            return where(top, 0, logits - jnp.sum(where(top, logits, 0)))

        return Parameterisation(
            gaps, lambda gaps: log_total(top, gaps), self.shares(y), jnp.zeros(())
        )

    def unit_deviance(self, y: Array, eta: Array) -> Scalar:
        return 2 * ((jnp.sum(xlogx(self.shares(y))) if y.ndim else 0) + self.loss(y, eta))

    def weighted_log_prob(self, y: Array, eta: Array, weight: Scalar) -> Scalar:
        half = weight * self.unit_deviance(y, eta) / 2
        if not y.ndim:
            return -half
        trials = where(jnp.abs(jnp.sum(y) - 1) < 1e-5, weight, 1)
        return weight / trials * _saturated_log_prob(trials * y) - jnp.sum(y) * half

    def mean(self, eta: Array) -> Vector:
        return jax.grad(jax.nn.logsumexp)(_with_reference(self.theta(eta)))

    def residual(self, y: Array, eta: Array) -> Array:
        return self.shares(y) - self.mean(eta)

    def pearson_residual(self, y: Array, eta: Array) -> Array:
        return self.residual(y, eta) / jnp.sqrt(self.mean(eta))

    def terms(self, data: Data, eta: Predictors, expected: Flag) -> RowTerms:
        if not (self.is_canonical and len(eta) < MOST_CLASSES):
            return super().terms(data, eta, expected)
        y = data.y.astype(eta.dtype)
        if y.ndim == 1:
            shares = (y == jnp.arange(len(eta) + 1)[:, None]).astype(y.dtype)
        else:
            shares = y / where(data.used, jnp.sum(y, axis=0), 1)
        return RowTerms(*map(data.weigh, softmax_terms(shares, eta)))

    def domain(
        self, y: Array, weight: Rows, shape: tuple[int, ...], null: NullPredictor | None
    ) -> Domain:
        if not self.is_canonical:
            return super().domain(y, weight, shape, null)
        y = self.placeholders(y, weight != 0)
        share = jax.lax.stop_gradient(weight / jnp.sum(weight))
        logs = jnp.log(jnp.sum(share * jax.vmap(self.shares, -1, -1)(y), axis=1) + 0.1 / len(share))
        return _Logits(NullPredictor.of(logs[1:] - logs[0], jnp.ones(shape, y.dtype)), y)


@dataclass(frozen=True)
class _Logits(Domain):
    """If the step that is left moves no logit by over 1/4, it corrects each probability to a
    positive one. The corrected scores are orthogonal to the design, so nothing is separated."""

    longest_step = 0.25

    @property
    def unconstrained(self) -> Flag:
        return True

    def score_rounding(self, data: Data, score: Predictors) -> Predictors:
        return jnp.abs(score)

    def recession(self, data: Data) -> Recession:
        """With each row's commonest class as its reference, the logit of a class that the row
        lacks gains by falling, as the predictor of a zero count does."""
        k = len(self.null.eta)
        counts = jax.vmap(Multinomial(k + 1).counts, -1, -1)(data.y)
        top = jnp.argmax(counts, axis=0)
        order = jnp.concatenate([top[None], np.c_[:k] + (np.c_[:k] >= top)])
        counts = jnp.take_along_axis(counts, order, axis=0)
        marks = (order[..., None] == np.arange(1, k + 1)).astype(counts.dtype)
        contrasts = where(data.used[:, None], marks[1:] - marks[0], 0)
        sides = where((counts[1:] == 0) & data.used, -1, 0).astype(counts.dtype)
        return Recession(sides, jnp.full_like(sides, np.log(epsilon(sides))), contrasts, counts)
