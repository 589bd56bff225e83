"""Families for binary responses, proportions and counts."""

import math
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxglm.families.closed_form import ScalarFamily
from jaxglm.families.links import MeanLink
from jaxglm.numerics import draws
from jaxglm.numerics.packing import Parameter, parameter
from jaxglm.numerics.shapes import Flag, Rows, Scalar
from jaxglm.numerics.special import (
    log1p_remainder,
    log_poisson_peak,
    log_poisson_peaks,
    scaled_softpluses,
    softpluses,
    where,
    xlogx,
)
from jaxglm.numerics.tails import (
    Tails,
    at_and_below,
    log_binomial_tails,
    log_negative_binomial_tails,
    log_poisson_tails,
)


class _Proportion(ScalarFamily):
    means = (0.0, 1.0)
    canonical_link = "logit"
    support_advice = " Give y as successes / trials, and the trials as weights."

    def log_partition(self, theta: Scalar) -> Scalar:
        return softpluses(jnp.asarray(theta, jnp.result_type(float, theta)))[0]

    def inverse_mean(self, mean: Scalar) -> Scalar:
        return jnp.log(mean) - jnp.log1p(-mean)

    def conjugate(self, t: Scalar) -> Scalar:
        return xlogx(t) + xlogx(1 - t)

    def mean_loss(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        return -t * link.log_mean(eta) - (1 - t) * link.log_complement(eta)

    def unit_deviance(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        return 2 * (self.conjugate(t) + self.mean_loss(t, eta, link))


class Bernoulli(_Proportion):
    """A response of 0 or 1: θ = logit μ, A = log(1 + exp θ)."""

    response_type = "binary"

    def saturated_log_prob(self, y: Scalar, dispersion: Scalar) -> Scalar:
        return self.conjugate(y)

    def log_tails(self, y: Scalar, mean: Scalar, dispersion: Scalar) -> tuple[Tails, Tails]:
        return at_and_below(log_binomial_tails, y, mean, 1.0)

    def _draw(self, key: PRNGKeyArray, mean: Array, dispersion: Array) -> Array:
        return jax.random.bernoulli(key, mean, mode="high")


class Binomial(_Proportion):
    """A proportion of `weights` trials, with the Bernoulli's A. In `log_prob`, φ = 1 / trials."""

    response_type = "proportion"
    weights_are_precisions = True

    def saturated_log_prob(self, y: Scalar, dispersion: Scalar) -> Scalar:
        trials = 1 / dispersion
        peak = (
            log_poisson_peak(trials * y)
            + log_poisson_peak(trials * (1 - y))
            - log_poisson_peak(trials)
        )
        # The slope of x log x at 0 is taken as 0 here and in the deviance, whose x has no trials.
        at_edge = where(y == 0, y, 0) + where(y == 1, 1 - y, 0)
        return peak - xlogx(trials) * at_edge

    def log_tails(self, y: Scalar, mean: Scalar, dispersion: Scalar) -> tuple[Tails, Tails]:
        trials = jnp.round(1 / dispersion)
        return at_and_below(log_binomial_tails, y * trials, mean, trials)

    def _draw(self, key: PRNGKeyArray, mean: Array, dispersion: Array) -> Array:
        trials = jnp.round(1 / dispersion)
        return jax.random.binomial(key, trials, mean, dtype=mean.dtype) / trials


def _half_poisson_deviance(y: Scalar, mean: Scalar, log_mean: Scalar) -> Scalar:
    """y log(y / μ) − (y − μ), with an error that follows y − μ and not y."""
    gap = y - mean
    close = jnp.abs(gap) < mean / 2
    # One logarithm serves both cases. Near the mean, the second term restores the ratio's rounding.
    reciprocal = 1 / where(close, mean, 1)
    ratio = where(y == 0, 1, y) * reciprocal
    rest = where(close, (ratio - 1) - gap * reciprocal, log_mean)
    return y * (jnp.log(ratio) - rest) - gap


class Poisson(ScalarFamily):
    """Counts: θ = log μ, A = exp θ. For quasi-Poisson, fit with `dispersion="pearson"`."""

    means = (0.0, math.inf)
    canonical_link = "log"

    def log_partition(self, theta: Scalar) -> Scalar:
        return jnp.exp(theta)

    def inverse_mean(self, mean: Scalar) -> Scalar:
        return jnp.log(mean)

    def conjugate(self, t: Scalar) -> Scalar:
        return xlogx(t) - t

    def saturated_log_prob(self, y: Scalar, dispersion: Scalar) -> Scalar:
        return log_poisson_peak(y)

    def saturated_log_probs(self, y: Rows, dispersion: Array) -> Rows:
        return log_poisson_peaks(y)

    def mean_loss(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar | None:
        return None if self.is_canonical(link) else link.mean(eta) - t * link.log_mean(eta)

    def unit_deviance(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        return 2 * _half_poisson_deviance(t, link.mean(eta), link.log_mean(eta))

    def log_tails(self, y: Scalar, mean: Scalar, dispersion: Scalar) -> tuple[Tails, Tails]:
        return at_and_below(log_poisson_tails, y, mean)

    def _draw(self, key: PRNGKeyArray, mean: Array, dispersion: Array) -> Array:
        return draws.poisson(key, mean)


def _log1p_over(x: Scalar, alpha: Scalar) -> Scalar:
    """log(1 + α x) / α, which tends smoothly to x at α = 0."""
    u = alpha * x
    log = jnp.log1p(u)
    small = jnp.abs(u) < 0.05
    return where(small, x - x * u * log1p_remainder(u, log), log / where(small, 1, alpha))


class NegativeBinomial(ScalarFamily):
    """Counts with variance μ + α μ², for α ≥ 0.

    θ = log(μ / (1 + α μ)) and A = −log(1 − α exp θ) / α, so α = 0 is the Poisson.

    Where `alpha` is None a fit estimates it, and reports it as `fit.family.alpha`. "cox_reid"
    adjusts the likelihood for the coefficients, and goes with t tests. "ml" is `MASS::glm.nb`,
    whose z tests are too bold for a few rows.
    """

    alpha: Parameter = eqx.field(default=None, converter=parameter)
    method: Literal["cox_reid", "ml"] = eqx.field(default="cox_reid", static=True)

    means = (0.0, math.inf)
    default_link = "log"

    def __check_init__(self) -> None:
        if self.method not in ("cox_reid", "ml"):
            raise ValueError(f"method must be 'cox_reid' or 'ml'; got {self.method!r}.")

    @property
    def alpha_method(self) -> str | None:
        return self.method if self.alpha is None else None

    def with_alpha(self, alpha: Parameter) -> "NegativeBinomial":
        """The family at an α that is taken as it is, in any dtype and shape."""
        return eqx.tree_at(lambda f: f.alpha, self, alpha, is_leaf=lambda a: a is None)

    def _require_alpha(self) -> None:
        if self.alpha is None:
            raise ValueError("This NegativeBinomial has no alpha: give one, or use `fit.family`.")

    def log_partition(self, theta: Scalar) -> Scalar:
        self._require_alpha()
        return -_log1p_over(-jnp.exp(theta), self.alpha)

    def valid_parameters(self) -> Flag:
        return self.alpha is None or (self.alpha >= 0) & (self.alpha < math.inf)

    def inverse_mean(self, mean: Scalar) -> Scalar:
        self._require_alpha()
        return jnp.log(mean) - jnp.log1p(self.alpha * mean)

    def conjugate(self, t: Scalar) -> Scalar:
        return xlogx(t) - t * jnp.log1p(self.alpha * t) - _log1p_over(t, self.alpha)

    def saturated_log_prob(self, y: Scalar, dispersion: Scalar) -> Scalar:
        self._require_alpha()
        return log_poisson_peak(y) + self._peak_beyond_poisson(y)

    def saturated_log_probs(self, y: Rows, dispersion: Array) -> Rows:
        return log_poisson_peaks(y) + self._peak_beyond_poisson(y)

    def _peak_beyond_poisson(self, y: Scalar) -> Scalar:
        """The part of `saturated_log_prob` that depends on α."""
        # log_poisson_peak(1/α) − log_poisson_peak(y + 1/α), by Stirling's series where it cancels.
        alpha, log = self.alpha, jnp.log1p(self.alpha * y)
        small = alpha < 1e-2
        size, reduced = 1 / where(small, 1, alpha), alpha / (1 + alpha * y)
        series = sum(
            c * (reduced**k - alpha**k) for k, c in ((1, 1 / 12), (3, -1 / 360), (5, 1 / 1260))
        )
        exact = log_poisson_peak(size) - log_poisson_peak(y + size)
        return where(small, log / 2 + series, exact) - log

    def mean_loss(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        log_mean = link.log_mean(eta)
        partition, minus_theta = scaled_softpluses(
            log_mean, jnp.asarray(self.alpha, log_mean.dtype)
        )
        return partition + t * minus_theta

    def unit_deviance(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        # With k = (1 + α t) / (1 + α μ), the Poisson deviances of t from k μ and of 1/α from k/α.
        alpha, mean = self.alpha, link.mean(eta)
        gap, ratio = (t - mean) / (1 + alpha * mean), (1 + alpha * t) / (1 + alpha * mean)
        log = jnp.log(ratio)
        counts = _half_poisson_deviance(t, mean * ratio, link.log_mean(eta) + log)
        return 2 * (counts + alpha * gap * gap * log1p_remainder(alpha * gap, log))

    def log_tails(self, y: Scalar, mean: Scalar, dispersion: Scalar) -> tuple[Tails, Tails]:
        self._require_alpha()
        return at_and_below(log_negative_binomial_tails, y, mean, self.alpha)

    def _draw(self, key: PRNGKeyArray, mean: Array, dispersion: Array) -> Array:
        first, second = jax.random.split(key)
        size = 1 / where(self.alpha > 0, self.alpha, 1)
        mixing = jax.random.gamma(first, size, mean.shape, mean.dtype) / size
        return draws.poisson(second, mean * where(self.alpha > 0, mixing, 1))
