"""Families for measurements: Normal, and those whose variance is a higher power of the mean."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxglm.families.closed_form import ScalarFamily
from jaxglm.families.distribution import power_variance_tails
from jaxglm.families.links import MeanLink
from jaxglm.numerics import tweedie
from jaxglm.numerics.packing import Parameter, parameter
from jaxglm.numerics.shapes import Flag, Rows, Scalar
from jaxglm.numerics.special import HALF_LOG_2PI, box_cox, expm1, log_ndtr, log_poisson_peak, where
from jaxglm.numerics.tails import Tails, at_and_below, log_gamma_tails, log_poisson_tails


class Normal(ScalarFamily):
    """θ = μ, A = θ² / 2; φ is the variance."""

    means = (-math.inf, math.inf)
    canonical_link = "identity"
    is_normal = True
    has_dispersion = True
    weights_are_precisions = True

    def log_partition(self, theta: Scalar) -> Scalar:
        return theta**2 / 2

    def inverse_mean(self, mean: Scalar) -> Scalar:
        return mean

    def conjugate(self, t: Scalar) -> Scalar:
        return t**2 / 2

    def saturated_log_prob(self, y: Scalar, dispersion: Scalar) -> Scalar:
        return -HALF_LOG_2PI - jnp.log(dispersion) / 2

    def mean_loss(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        return (link.mean(eta) - t) ** 2 / 2

    def unit_deviance(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        return 2 * self.mean_loss(t, eta, link)

    def log_tails(self, y: Scalar, mean: Scalar, dispersion: Scalar) -> tuple[Tails, Tails]:
        z = (y - mean) / jnp.sqrt(dispersion)
        tails = log_ndtr(z), log_ndtr(-z)
        return tails, tails

    def _draw(self, key: PRNGKeyArray, mean: Array, dispersion: Array) -> Array:
        return mean + jnp.sqrt(dispersion) * jax.random.normal(key, mean.shape, mean.dtype)


class _Positive(ScalarFamily):
    means = (0.0, math.inf)
    default_link = "log"

    def in_support(self, y: Scalar) -> Flag:
        return y > 0


class _Scale(_Positive):
    def log_partition(self, theta: Scalar) -> Scalar:
        return -jnp.log(-theta)

    def inverse_mean(self, mean: Scalar) -> Scalar:
        return where(mean < 0, jnp.nan, -1 / mean)

    def conjugate(self, t: Scalar) -> Scalar:
        return -1 - jnp.log(t)

    def saturated_log_prob(self, y: Scalar, dispersion: Scalar) -> Scalar:
        peak = log_poisson_peak(1 / dispersion) - jnp.log(dispersion * y)
        return where(dispersion == 0, jnp.inf, peak)

    def mean_loss(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        return link.log_mean(eta) + t * jnp.exp(-link.log_mean(eta))

    def unit_deviance(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        log_ratio = jnp.log(t) - link.log_mean(eta)
        return 2 * (expm1(log_ratio) - log_ratio)

    def log_tails(self, y: Scalar, mean: Scalar, dispersion: Scalar) -> tuple[Tails, Tails]:
        tails = log_gamma_tails(1 / dispersion, y / (mean * dispersion))
        return tails, tails

    def _draw(self, key: PRNGKeyArray, mean: Array, dispersion: Array) -> Array:
        return mean * dispersion * jax.random.gamma(key, 1 / dispersion, dtype=mean.dtype)


class Exponential(_Scale):
    """Waiting times: the Gamma with φ = 1. The default link is the log."""


class Gamma(_Scale):
    """θ = −1 / μ, A = −log(−θ); φ is 1 / shape. The default link is the log."""

    has_dispersion = True


class InverseGaussian(_Positive):
    """θ = −1 / (2 μ²), A = −√(−2 θ), with variance φ μ³. The default link is the log."""

    has_dispersion = True

    def log_partition(self, theta: Scalar) -> Scalar:
        return -jnp.sqrt(-2 * theta)

    def inverse_mean(self, mean: Scalar) -> Scalar:
        return where(mean < 0, jnp.nan, -0.5 / mean**2)

    def conjugate(self, t: Scalar) -> Scalar:
        return 0.5 / t

    def saturated_log_prob(self, y: Scalar, dispersion: Scalar) -> Scalar:
        return -HALF_LOG_2PI - (jnp.log(dispersion) + 3 * jnp.log(y)) / 2

    def mean_loss(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        reciprocal = jnp.exp(-link.log_mean(eta))
        return reciprocal * (t * reciprocal / 2 - 1)

    def unit_deviance(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        return (t * jnp.exp(-link.log_mean(eta)) - 1) ** 2 / t

    def log_tails(self, y: Scalar, mean: Scalar, dispersion: Scalar) -> tuple[Tails, Tails]:
        return power_variance_tails(self, 3, y, mean, dispersion)

    def _draw(self, key: PRNGKeyArray, mean: Array, dispersion: Array) -> Array:
        # The two values with a given deviance, chosen at random (Michael, Schucany and Haas, 1976).
        first, second = jax.random.split(key)
        half = mean * dispersion * jax.random.normal(first, mean.shape, mean.dtype) ** 2 / 2
        ratio = 1 + half + jnp.sqrt(half * (2 + half))
        larger = jax.random.uniform(second, mean.shape, mean.dtype) * (1 + ratio) < 1
        return mean * where(larger, ratio, 1 / ratio)


class Tweedie(_Positive):
    """Variance φ μ ** power, for power ≥ 1. Below 2 the response may be 0.

    θ = μ ** (1 − power) / (1 − power) and A = μ ** (2 − power) / (2 − power), with log μ where
    the exponent is 0. The default link is the log. At power 1, y / φ is a Poisson count.
    """

    power: Parameter = eqx.field(converter=parameter)

    has_dispersion = True

    def log_partition(self, theta: Scalar) -> Scalar:
        a = 1 - self.power
        log_mean = jnp.log(where(a == 0, 1, a * theta)) / where(a == 0, 1, a)
        return _power_over(where(a == 0, theta, log_mean), 2 - self.power)

    def valid_parameters(self) -> Flag:
        return (self.power >= 1) & (self.power < math.inf)

    def in_support(self, y: Scalar) -> Flag:
        return (y > 0) | (self.power < 2)

    def inverse_mean(self, mean: Scalar) -> Scalar:
        return _power_over(jnp.log(mean), 1 - self.power)

    def conjugate(self, t: Scalar) -> Scalar:
        log = jnp.log(where(t == 0, 1, t))
        return where(
            t == 0, 0, t * _power_over(log, 1 - self.power) - _power_over(log, 2 - self.power)
        )

    def saturated_log_prob(self, y: Scalar, dispersion: Scalar) -> Scalar:
        power, log = jnp.asarray(self.power, y.dtype), jnp.log(where(y > 0, y, 1))
        log_xi = (jnp.log(dispersion) + (power - 2) * log).astype(y.dtype)
        return where(y == 0, 0, tweedie.log_peak(log_xi, power) - log)

    def saturated_log_probs(self, y: Rows, dispersion: Array) -> Rows:
        power, log = jnp.asarray(self.power, y.dtype), jnp.log(where(y > 0, y, 1))
        log_xi = (jnp.log(dispersion) + (power - 2) * log).astype(y.dtype)
        return where(y == 0, 0, tweedie.log_peaks(log_xi, power, y > 0) - log)

    def log_tails(self, y: Scalar, mean: Scalar, dispersion: Scalar) -> tuple[Tails, Tails]:
        counts = at_and_below(log_poisson_tails, y / dispersion, mean / dispersion)
        sizes = power_variance_tails(self, jnp.asarray(self.power, y.dtype), y, mean, dispersion)
        return jax.tree.map(lambda a, b: where(self.power == 1, a, b), counts, sizes)

    def _draw(self, key: PRNGKeyArray, mean: Array, dispersion: Array) -> Array:
        power = jnp.asarray(self.power, mean.dtype)
        return mean * tweedie.draw(key, dispersion * mean ** (power - 2), power)

    def mean_loss(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        # Shifted by constants, θ and A are smooth in the power through 1 and 2.
        log_mean = link.log_mean(eta)
        power = jnp.asarray(self.power, log_mean.dtype)
        # With t = 0 the second term must be 0, however far the mean has fallen.
        safe = where((t == 0) & ((1 - power) * log_mean > 80), 0, log_mean)
        return box_cox(log_mean, 2 - power) - t * box_cox(safe, 1 - power)

    def unit_deviance(self, t: Scalar, eta: Scalar, link: MeanLink) -> Scalar:
        log_mean, log = link.log_mean(eta), jnp.log(where(t == 0, 1, t))
        power = jnp.asarray(self.power, log_mean.dtype)
        gap = where(t == 0, 0, log_mean - log)
        positive = jnp.exp((2 - power) * log) * (box_cox(gap, 2 - power) - box_cox(gap, 1 - power))
        return 2 * where(t == 0, _power_over(log_mean, 2 - power), positive)


def _power_over(log_mean: Scalar, a: Scalar) -> Scalar:
    """μ ** a / a, or log μ at a = 0."""
    safe = where(a == 0, 1, a)
    return where(a == 0, log_mean, jnp.exp(safe * where(a == 0, 0, log_mean)) / safe)
